//! WebDataset shards: tar files in which neighbouring members with one key make a sample.

mod sparse;

use std::{
    cell::Cell,
    collections::HashSet,
    io::{self, Read, Seek, SeekFrom},
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use self::sparse::Sparse;
use crate::{
    column::{Column, unexpected},
    error::{Result, bad, truncated},
    limits::{self, Allowance, PIECE},
    outline::{Access, Contents, Cut, FormatReader, Input, Outline, Pieces},
    schema::{self, Kind, Number, Origin, Style, Type},
    stream::{self, Compression, Cutter, Metered},
};

const KEY: &str = "__key__";
const CLASS: &str = "cls";
const RECORD: u64 = 512;

#[derive(Deserialize, Serialize)]
pub struct Tar;

impl FormatReader for Tar {
    const EXTENSIONS: &[&str] = &["tar", "tgz"];
    const ACCESS: Access = Access::Stream;
    type Contents = Self;

    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        outline(input)
    }
}

impl Contents for Tar {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        decode(input, cut, into)
    }

    fn recode(&self, input: &Input<'_>, run: &[&Cut], each: Pieces<'_>) -> Result<()> {
        stream::recode(stream::unpack(input)?.0, run, each)
    }
}

struct Member<'a> {
    name: &'a str,
    key: &'a str,
    field: String,
    /// It starts a sample.
    first: bool,
    /// The offset of the next header.
    end: u64,
    size: u64,
    sparse: Option<&'a Sparse>,
    data: &'a mut dyn Read,
}

/// The key and the field, unless WebDataset passes over such a member, or macOS has added it.
fn split(name: &str) -> Option<(&str, &str)> {
    let top = name.split('/').next()?;
    let is_meta = top.len() >= 4 && top.starts_with("__") && top.ends_with("__");
    let start = name.rfind('/').map_or(0, |slash| slash + 1);
    let dot = start + name[start..].find('.').filter(|&dot| dot > 0 && !is_meta)?;
    Some((&name[..dot], &name[dot + 1..]))
}

/// What a scan has found besides the members.
struct Scanned {
    /// Of the last entry.
    end: u64,
    size: u64,
    /// Of the first entry that is data, and yet belongs to no sample.
    warning: Option<String>,
}

/// Why an entry that gives no member is worth a word.
fn doubt_of(name: &str, kind: tar::EntryType) -> Option<String> {
    let is_link = kind.is_hard_link() || kind.is_symlink();
    let is_bare =
        kind.is_file() && !name.starts_with("__") && !name.rsplit('/').next()?.contains('.');
    let cause = match (is_link && split(name).is_some(), is_bare && !name.ends_with('/')) {
        (true, _) => "it is a link; make the shard with `tar --dereference --hard-dereference`",
        (_, true) => "its name has no extension to name a field",
        _ => return None,
    };
    Some(format!("the member {name:?} is left out, since {cause}"))
}

fn scan(
    shard: impl Read + Seek,
    mut each: impl FnMut(Member<'_>) -> Result<()>,
) -> Result<Scanned> {
    let left = Cell::new(PIECE);
    let mut archive = tar::Archive::new(Metered::new(shard, &left, limits::too_long("a header")));
    // So that shards that were joined with `cat` are read whole.
    archive.set_ignore_zeros(true);
    let (mut end, mut last_key, mut warning) = (0, None, None);
    for entry in archive.entries_with_seek()? {
        let mut entry = entry?;
        let size = entry.size();
        let padded = size.checked_next_multiple_of(RECORD);
        end =
            padded.and_then(|n| n.checked_add(entry.raw_file_position())).ok_or_else(truncated)?;
        let sparse = Sparse::of(&mut entry)?;
        let name = match &sparse {
            Some(sparse) => sparse.name.clone(),
            None => String::from_utf8_lossy(&entry.path_bytes()).into_owned(),
        };
        let kind = entry.header().entry_type();
        if kind.is_gnu_sparse() {
            return Err(bad!(
                "the member {name:?} is sparse; make the shard without --sparse, or with --format=pax"
            ));
        }
        if let Some((key, field)) = split(&name).filter(|_| kind.is_file() || kind.is_contiguous())
        {
            let first = last_key.as_deref() != Some(key);
            last_key = Some(key.to_owned());
            left.set(size);
            let (name, field, data) = (&name, field.to_lowercase(), &mut entry);
            each(Member { name, key, field, first, end, size, sparse: sparse.as_ref(), data })?;
        } else if warning.is_none() {
            warning = doubt_of(&name, kind);
        }
        left.set(PIECE);
    }
    Ok(Scanned { end, size: archive.into_inner().seek(SeekFrom::End(0))?, warning })
}

fn outline(input: &Input<'_>) -> Result<Outline<Tar>> {
    let origin = Origin { file: input.number, line: 0 };
    let compressed = Compression::of(&input.object.head(4)?).is_some();
    let mut cutter = Cutter::new(input, !compressed, 0);
    // Each field with the number of samples that have it, and the last of those.
    let mut fields: Vec<(String, (usize, usize))> = Vec::new();
    let (mut keys, mut sample_end) = (HashSet::new(), None);
    let is_class =
        |field: &str| field == CLASS && input.options.image.is_some() && input.options.wants(CLASS);
    let each = |Member { name, key, field, first, end, data, .. }: Member<'_>| {
        if is_class(&field) {
            class(name, data)?;
        }
        if first {
            if let Some(end) = sample_end {
                cutter.row(end);
            }
            if !keys.insert(key.to_owned()) {
                return Err(bad!(
                    "the member {name:?} is not next to the other members with the key {key:?}; make the \
                     shard with `tar --sort=name`"
                ));
            }
        }
        sample_end = Some(end);
        match schema::position(&fields, &field, 0).map(|index| &mut fields[index].1) {
            Some((count, last)) if *last != keys.len() => {
                (*count, *last) = (*count + 1, keys.len())
            }
            None if field != KEY => fields.push((field, (1, keys.len()))),
            _ => return Err(bad!("the member {name:?} comes twice")),
        }
        limits::check_fields(fields.len())
    };
    let Scanned { end, size, warning } = match compressed {
        true => scan(Forward(stream::unpack(input)?.0, 0), each),
        false => scan(input.object.cursor(0..input.object.size).skimming(), each),
    }?;
    // A shard closes with records of zeros.
    if end.saturating_add(RECORD) > size {
        return Err(truncated());
    }
    if let Some(end) = sample_end {
        cutter.row(end);
    }

    let warnings = warning
        .into_iter()
        .chain(doubt_of_dots(&fields, keys.len()).filter(|_| input.options.columns.is_empty()))
        .collect();
    let (wanted, unwanted): (Vec<_>, Vec<_>) =
        fields.into_iter().partition(|(name, _)| input.options.wants(name));
    let members = wanted.into_iter().map(|(name, (count, _))| {
        let kind =
            if is_class(&name) { Kind::Number(Number::plain(DType::INT64)) } else { Kind::Bytes };
        (name, Type { nullable: count < keys.len(), ..Type::new(kind, origin) })
    });
    let fields = [(KEY.into(), Type::new(Kind::Text, origin))].into_iter().chain(members).collect();
    Ok(Outline {
        warnings,
        schema: Type::new(Kind::Struct(fields, Style::Members), origin),
        unwanted: unwanted.into_iter().map(|(name, _)| name).collect(),
        cuts: cutter.finish(input)?,
        contents: Tar,
    })
}

fn class(name: &str, data: &mut dyn Read) -> Result<i64> {
    let mut digits = Vec::new();
    data.take(RECORD).read_to_end(&mut digits)?;
    let number = str::from_utf8(&digits).ok().and_then(|text| text.trim().parse().ok());
    number.ok_or_else(|| bad!("the member {name:?} is not an integer; leave it out with columns"))
}

/// `22.05.png` is the field `05.png` of the sample `22`. That is rarely meant where the samples have
/// no field in common, or where all members make one sample.
fn doubt_of_dots(fields: &[(String, (usize, usize))], samples: usize) -> Option<String> {
    let mut dotted = fields.iter().map(|(name, _)| name).filter(|name| name.contains('.'));
    let field = match samples {
        1 => dotted.find(|name| name.contains(|char: char| char.is_ascii_digit())),
        _ => dotted.next().filter(|_| fields.iter().all(|(_, (count, _))| *count < samples)),
    }?;
    Some(format!(
        "a member's key ends at the first dot of its name, so there are fields such as {field:?}, and \
         samples may be merged; rename the members, or name the fields with columns"
    ))
}

fn decode(input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
    let (fields, mut open) = (into.of.fields(), false);
    let keys = schema::position(fields, KEY, 0).ok_or_else(unexpected)?;
    let each = |member: Member<'_>| {
        if member.first {
            into.end_struct(std::mem::replace(&mut open, true).into())?;
            into.parts[keys].bytes(member.key.as_bytes())?;
        }
        let Some(field) = schema::position(fields, &member.field, 0) else { return Ok(()) };
        if let Kind::Number(_) = fields[field].1.kind {
            return into.parts[field].integer(class(member.name, member.data)?);
        }
        into.parts[field].bytes_with(|values| {
            let start = values.len();
            values.reserve(member.size.min(cut.weight) as usize);
            if member.data.read_to_end(values)? as u64 != member.size {
                return Err(truncated());
            }
            if let Some(sparse) = member.sparse {
                Allowance::of_block(member.size, input.options.shuffle_window)
                    .check(sparse.size)?;
                let stored = values.split_off(start);
                values.extend(sparse.expand(&stored)?);
            }
            Ok(())
        })
    };
    match stream::bytes_of(cut) {
        Some(range) if input.options.columns.is_empty() => {
            scan(input.object.cursor(range).greedy(), each)
        }
        Some(range) => scan(input.object.cursor(range), each),
        None => scan(Forward(stream::unpack(input)?.0, 0), each),
    }?;
    into.end_struct(open.into())
}

/// A stream and its position. It seeks by reading on.
struct Forward<R>(R, u64);

impl<R: Read> Read for Forward<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&count| self.1 += count as u64)
    }
}

impl<R: Read> Seek for Forward<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let bytes = match to {
            SeekFrom::Current(bytes @ 0..) => bytes as u64,
            SeekFrom::End(0) => u64::MAX,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        match io::copy(&mut self.take(bytes), &mut io::sink())? {
            count if count == bytes || bytes == u64::MAX => Ok(self.1),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}
