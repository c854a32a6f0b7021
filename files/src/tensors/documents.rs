//! Token files whose rows are documents. Those end where the `.idx` file says, or else after `eos`.

use std::{any::Any, io::Read};

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use super::{
    token_headers,
    tokens::{self, Array, Tokens},
};
use crate::{
    column::Column,
    error::{Result, bad, usage},
    limits::Allowance,
    number::{self, Class},
    outline::{Access, Contents, Cut, FormatReader, Input, Outline},
    schema::{Kind, Number, Origin, Style, Type},
    tokens::{IDS, Length, Lengths},
};

const SCANNED_AT_ONCE: u64 = 256 << 10;

/// A block's range is in tokens.
#[derive(Deserialize, Serialize)]
pub struct Documents {
    pub dtype: DType,
    pub header: u64,
    /// With the first token of each block.
    blocks: Vec<(u64, Lengths)>,
}

impl Documents {
    /// Those of a file, if it is such a file.
    pub fn of(contents: &dyn Contents) -> Option<&Self> {
        (contents as &dyn Any).downcast_ref()
    }

    pub fn lengths(&self, cut: &Cut) -> &Lengths {
        &self.blocks[self.blocks.partition_point(|(first, _)| *first < cut.range.start)].1
    }
}

impl FormatReader for Documents {
    const EXTENSIONS: &[&str] = Tokens::EXTENSIONS;
    const ACCESS: Access = Access::InPlace;
    type Contents = Self;

    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        let array = tokens::array(input)?;
        let (dtype, width) = (array.dtype, array.dtype.size() as u64);
        let eos = eos_as(dtype, input)?;
        let (mut cuts, mut blocks, mut end) = (Vec::<Cut>::new(), Vec::new(), 0);
        let each = &mut |length: u64| {
            if cuts.last().is_none_or(|cut| cut.weight >= input.options.plain_block_bytes()) {
                cuts.push(Cut::new(0, 0, end..end));
                blocks.push((end, Lengths::default()));
            }
            let (cut, block) = cuts.last_mut().zip(blocks.last_mut()).expect("there is one");
            end += length;
            *cut = Cut::new(cut.rows + 1, cut.weight + length * width, cut.range.start..end);
            block.1.push(Length::Tokens(length));
        };
        let listed =
            input.beside("idx")?.map(|index| token_headers::documents(&index, dtype, each));
        let mut warnings = Vec::from_iter(array.warning.clone());
        if listed.transpose().map_err(|error| error.at("its .idx file"))? != Some(true) {
            warnings.extend(scan(input, &array, &eos, each)?);
        }
        if end != array.bytes / width {
            let found = array.bytes / width;
            return Err(bad!(
                "the documents of its .idx file have {end} tokens, but it has {found}"
            ));
        }

        let of = |kind| Type::new(kind, Origin { file: input.number, line: 0 });
        let ids = of(Kind::List(of(Kind::Number(Number::plain(DType::INT64))).into(), None));
        Ok(Outline {
            schema: of(Kind::Struct(vec![(IDS.into(), ids)], Style::Dict)),
            unwanted: Vec::new(),
            warnings,
            cuts,
            contents: Self { dtype, header: array.header, blocks },
        })
    }
}

/// The bytes of `eos` in such a file.
fn eos_as(dtype: DType, input: &Input<'_>) -> Result<Vec<u8>> {
    if !matches!(Class::of(dtype), Some(Class::Signed | Class::Unsigned)) {
        return Err(usage!("it holds {}, and token ids are integers", dtype.name()));
    }
    let eos = input.options.eos.as_ref().expect("pack needs it").id();
    let mut bytes = vec![0; dtype.size()];
    number::convert(DType::INT64, &i64::from(eos).to_le_bytes(), dtype, &mut bytes)
        .map_err(|_| usage!("eos is {eos}, which does not fit in its {}", dtype.name()))?;
    Ok(bytes)
}

/// Gives `each` the length of every document. There may be a warning.
fn scan(
    input: &Input<'_>,
    &Array { header, bytes, .. }: &Array,
    eos: &[u8],
    each: &mut dyn FnMut(u64),
) -> Result<Option<String>> {
    let mut file = input.object.cursor(header..header + bytes).scanning();
    let (width, mut start, mut chunk) = (eos.len() as u64, 0, Vec::new());
    // An id of 0 has no byte that is rare.
    let (place, byte) = (0..).zip(eos).max_by_key(|(_, byte)| **byte).expect("it has bytes");
    for offset in (0..bytes).step_by(SCANNED_AT_ONCE as usize) {
        chunk.resize(SCANNED_AT_ONCE.min(bytes - offset) as usize, 0);
        file.read_exact(&mut chunk)?;
        for found in memchr::memchr_iter(*byte, &chunk).filter(|it| it & (eos.len() - 1) == place) {
            if chunk[found - place..].starts_with(eos) {
                let end = (offset + found as u64) / width + 1;
                each(end - std::mem::replace(&mut start, end));
            }
        }
    }
    if start < bytes / width {
        each(bytes / width - start);
    }
    Ok((start == 0 && bytes > 0).then(|| {
        "it has no eos, and so is one document; check eos and dtype if it should be many".into()
    }))
}

impl Contents for Documents {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        Allowance::of_any_block(input.options.shuffle_window).check(cut.weight)?;
        let start = self.header + cut.range.start * self.dtype.size() as u64;
        let (ids, mut end) = (&mut into.parts[0], 0);
        ids.items()?.elements(self.dtype, &input.object.read(start, cut.weight)?)?;
        for length in self.lengths(cut).iter() {
            end += length.tokens();
            ids.end_list(end)?;
        }
        into.end_struct(cut.rows)
    }
}
