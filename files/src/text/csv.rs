//! CSV files.

use std::{
    cell::Cell,
    io::{self, Read},
    sync::Arc,
};

use csv::ByteRecord;
use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use super::{
    Text,
    cell::{self, Cells, Oddities},
    header::{self, Header},
    misencoded,
    quotes::Checked,
};
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad},
    limits::{self, FIELDS, PIECE},
    outline::{Access, Contents, Cut, FormatReader, Input, Outline, extension},
    schema::{self, Kind, Origin, Style, Type},
    stream::{self, Cutter, Metered},
};

const HEAD: u64 = 1 << 20;

pub struct Csv;

impl FormatReader for Csv {
    const EXTENSIONS: &[&str] = &["csv", "tsv"];
    const ACCESS: Access = Access::Stream;
    type Contents = PackedHeader;

    fn outline(input: &Input<'_>) -> Result<Outline<PackedHeader>> {
        outline(input)
    }
}

/// A [`Header`] as bytes, so that files can share it.
#[derive(Deserialize, Serialize)]
pub struct PackedHeader(Arc<[u8]>);

impl Contents for PackedHeader {
    fn decode(&self, input: &Input<'_>, cut: &Cut, into: &mut Column<'_>) -> Result<()> {
        decode(input, &self.0, cut, into)
    }

    fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        Some(&mut self.0)
    }
}

struct Rows<'a> {
    reader: csv::Reader<Metered<Box<dyn Read + 'a>, Cell<u64>>>,
    row: ByteRecord,
    /// Lines end with two bytes, of which the parser stops after the first.
    crlf: bool,
    /// Those that were passed over, and had delimiters.
    empty_rows: u64,
}

impl<'a> Rows<'a> {
    fn new(text: impl Read + 'a, delimiter: u8, crlf: bool) -> Self {
        let text: Box<dyn Read> = Box::new(text.chain(&b"\n"[..]));
        let metered = Metered::new(text, Cell::new(PIECE), limits::too_long("a row"));
        Self {
            reader: header::reader(metered, delimiter),
            row: ByteRecord::new(),
            crlf,
            empty_rows: 0,
        }
    }

    /// Moves to the next row that is not blank. False at the end.
    fn advance(&mut self) -> Result<bool> {
        loop {
            self.reader.get_ref().left.set(PIECE);
            let read = self.reader.read_byte_record(&mut self.row).map_err(|error| {
                let csv::ErrorKind::Io(error) = error.into_kind() else { return unexpected() };
                Error::from(error)
            })?;
            if !read || !header::is_blank(&self.row) {
                return Ok(read);
            }
            self.empty_rows += u64::from(self.row.len() > 1);
        }
    }

    /// Where the row starts.
    fn line(&self) -> u64 {
        let within = self.row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.reader.position().line().saturating_sub(within + u64::from(!self.crlf)).max(1)
    }

    fn cells(&self) -> impl Iterator<Item = Result<&str>> {
        let text = |cell| str::from_utf8(cell).map_err(|_| misencoded(self.line(), cell));
        self.row.iter().map(text)
    }
}

/// As pandas has it, also after a second round trip.
fn column_name(names: &[String], index: usize) -> String {
    if !names[index].is_empty() {
        return names[index].clone();
    }
    let mut name = format!("Unnamed: {index}");
    while names.contains(&name) {
        name += ".1";
    }
    name
}

fn outline(input: &Input<'_>) -> Result<Outline<PackedHeader>> {
    let Text { mut reader, offset } = Text::open(input)?;
    let mut head = Vec::new();
    reader.by_ref().take(HEAD).read_to_end(&mut head)?;
    let first_line = head.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if first_line.contains(&0) {
        return Err(misencoded(1, first_line));
    }
    let (crlf, is_tsv) = (first_line.ends_with(b"\r"), extension(input.path) == "tsv");
    let whole = (head.len() as u64) < HEAD;
    let header = Header::find(&head, whole, input.options.delimiter, is_tsv)?;

    let text = Checked::new(io::Cursor::new(head).chain(reader), header.delimiter);
    let mut rows = Rows::new(text, header.delimiter, crlf);
    for _ in 0..=header.titles {
        rows.advance()?;
    }
    rows.cells().try_for_each(|cell| cell.map(drop))?;
    // The last row may end with the line break that we have added.
    let end = |rows: &Rows<'_>| match offset {
        Some(start) => (start + rows.reader.position().byte()).min(input.object.size),
        None => rows.reader.position().byte(),
    };
    let (origin, body) = (Origin { file: input.number, line: rows.line() }, end(&rows));
    let mut cutter = Cutter::new(input, offset.is_some(), body);
    let mut columns = vec![Cells::default(); header.names.len()];
    let mut oddities = vec![Oddities::default(); columns.len()];
    let named = header.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    while rows.advance()? {
        let (width, count) = (columns.len(), rows.row.len());
        if count < named || count > FIELDS + 1 || rows.row.iter().skip(width).any(|c| !c.is_empty())
        {
            let length = offset.map_or(String::new(), |_| format!("={body}"));
            return Err(bad!(
                "line {} has {count} cells, but the header in line {} has {width}; if that is a \
                 title, pass header_bytes{length}; if {:?} does not separate cells, pass delimiter",
                rows.line(),
                origin.line,
                char::from(header.delimiter),
            ));
        }
        let mut cells = rows.cells();
        for (column, oddities) in columns.iter_mut().zip(&mut oddities) {
            let cell = cells.next().unwrap_or(Ok(""))?;
            let sort = Cells::of(cell);
            column.join(sort);
            oddities.note(cell, sort, || rows.line());
        }
        cutter.row(end(&rows));
    }
    Cells::read_marks(&mut columns, header.delimiter);

    let texts = header.names.iter().zip(&columns).zip(&oddities);
    let texts = texts.filter(|((name, cells), _)| cells.is_text() && input.options.wants(name));
    let empty = (rows.empty_rows > 0)
        .then(|| format!("rows whose cells are all empty are left out: {}", rows.empty_rows));
    let warnings =
        texts.filter_map(|((name, _), oddities)| oddities.warning(name)).chain(empty).collect();
    let fields = header.names.iter().zip(columns).enumerate();
    let (wanted, unwanted): (Vec<_>, Vec<_>) = fields
        // A delimiter at the end of each line makes no column.
        .filter(|(_, (name, cells))| !name.is_empty() || !matches!(cells.kind(), Kind::Null))
        .map(|(index, (_, cells))| {
            (column_name(&header.names, index), Type::new(Kind::Cells(cells), origin))
        })
        .partition(|(name, _)| input.options.wants(name));
    Ok(Outline {
        schema: Type::new(Kind::Struct(wanted, Style::Dict), origin),
        unwanted: unwanted.into_iter().map(|(name, _)| name).collect(),
        warnings,
        cuts: cutter.finish(input)?,
        contents: PackedHeader(postcard::to_stdvec(&header).expect("it is plain").into()),
    })
}

fn decode(input: &Input<'_>, header: &[u8], cut: &Cut, into: &mut Column<'_>) -> Result<()> {
    let header: Header = postcard::from_bytes(header).expect("indexing wrote it");
    // The parser would drop a byte-order mark that a block's first cell happens to start with.
    let text = b"\n".chain(Text::of_block(input, cut)?);
    let mut rows = Rows::new(text, header.delimiter, false);
    if stream::bytes_of(cut).is_none() {
        for _ in 0..=header.titles {
            rows.advance()?;
        }
    }
    let place =
        |index| schema::position(into.of.fields(), &column_name(&header.names, index), index);
    let places: Vec<_> = (0..header.names.len()).map(place).collect();
    while rows.advance()? {
        for (cell, place) in rows.cells().zip(&places) {
            if let Some(place) = place {
                let at =
                    |error: Error| error.at(format_args!("field {:?}", into.of.fields()[*place].0));
                let cell = cell?;
                let cell = cell.strip_prefix(' ').filter(|_| header.spaced).unwrap_or(cell);
                add(cell, &mut into.parts[*place]).map_err(at)?;
            }
        }
        into.end_struct(1)?;
    }
    Ok(())
}

fn add(cell: &str, column: &mut Column<'_>) -> Result<()> {
    match &column.of.kind {
        Kind::Text if !cell.is_empty() => column.bytes(cell.as_bytes()),
        Kind::Number(number) if !cell::is_null(cell) => match cell.trim_ascii().parse() {
            _ if number.dtype == DType::BOOL => {
                column.boolean(cell::boolean(cell).ok_or_else(unexpected)?)
            }
            Ok(integer) => column.integer(integer),
            Err(_) => column.real(cell::real(cell).ok_or_else(unexpected)?),
        },
        _ => column.nulls(1),
    }
}
