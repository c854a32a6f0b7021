//! CSV files.

pub mod cell;
mod header;
mod quotes;
mod rows;

use std::{
    cell::Cell,
    io::{self, Read},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use self::{
    cell::{Cells, Oddities},
    header::Header,
    quotes::{Checked, Strays},
    rows::Rows,
};
use super::{Text, misencoded};
use crate::{
    column::{Column, unexpected},
    error::{Error, Result, bad},
    limits::FIELDS,
    options::Options,
    outline::{Access, Contents, Cut, Empty, FormatReader, Input, Outline, Pieces, extension},
    schema::{self, Kind, Origin, Style, Type},
    stream::{self, Cutter},
};

const HEAD: u64 = 1 << 20;

pub struct Csv;

impl FormatReader for Csv {
    const EXTENSIONS: &[&str] = &["csv", "tsv"];
    const ACCESS: Access = Access::Stream;
    const WHEN_EMPTY: Empty = Empty::NoRows;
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

    fn recode(&self, input: &Input<'_>, run: &[&Cut], each: Pieces<'_>) -> Result<()> {
        stream::recode(Text::open(input)?.reader, run, each)
    }

    fn common(&mut self) -> Option<&mut Arc<[u8]>> {
        Some(&mut self.0)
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
    let (header, doubt) = Header::find(&head, whole, input.options, is_tsv)?;
    let (dialect, strays) = (header.dialect, Cell::new(Strays::default()));

    let text = Checked::new(io::Cursor::new(head).chain(reader), dialect, &strays);
    let mut rows = Rows::new(text, dialect, crlf);
    for _ in 0..header.rows {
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
    let mut merged = None;
    while rows.advance()? {
        let (width, count) = (columns.len(), rows.row.len());
        if count < named || count > FIELDS + 1 || rows.row.iter().skip(width).any(|c| !c.is_empty())
        {
            if input.options.header == Some(false) {
                let line = rows.line();
                return Err(bad!("line {line} has {count} cells, but the first row has {width}"));
            }
            let length = offset.map_or(String::new(), |_| format!("={body}"));
            return Err(bad!(
                "line {} has {count} cells, but the header in line {} has {width}; if that is a \
                 title, pass header_bytes{length}; if {:?} does not separate cells, pass delimiter",
                rows.line(),
                origin.line,
                char::from(dialect.delimiter),
            ));
        }
        let mut cells = rows.cells();
        for (column, oddities) in columns.iter_mut().zip(&mut oddities) {
            let cell = cells.next().unwrap_or(Ok(""))?;
            let sort = Cells::of(cell);
            column.join(sort);
            oddities.note(cell, sort, || rows.line());
        }
        if merged.is_none() && quotes::joins_rows(&rows.row, dialect.delimiter) {
            merged = Some(rows.line());
        }
        cutter.row(end(&rows));
    }
    Cells::read_marks(&mut columns, dialect.delimiter, input.options.decimal);

    let quoting = Strays { merged, ..strays.get() }.warning(input.options.quote);
    let empty = (rows.empty_rows > 0)
        .then(|| format!("rows whose cells are all empty are left out: {}", rows.empty_rows));
    let of_cells = doubts_of_cells(&header, &columns, &oddities, input.options);
    let warnings = [doubt, quoting].into_iter().flatten().chain(of_cells).chain(empty).collect();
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

fn doubts_of_cells(
    header: &Header,
    columns: &[Cells],
    oddities: &[Oddities],
    options: &Options,
) -> Vec<String> {
    let wanted = || {
        let all = (0..columns.len())
            .map(|index| column_name(&header.names, index))
            .zip(columns)
            .zip(oddities);
        all.filter(|((name, _), _)| options.wants(name))
    };
    // Semicolons are what those who write a decimal comma separate cells with.
    let is_guess = options.decimal.is_none() && header.dialect.delimiter != b';';
    let comma = wanted().find(|((_, cells), _)| is_guess && cells.has_decimal_comma());
    let comma = comma.map(|((name, _), _)| {
        format!(
            "a comma in the column {name:?} is read as a decimal mark; pass decimal=\",\" if it is \
             one, or decimal=\".\" to keep such cells as text"
        )
    });
    let texts = wanted().filter(|((_, cells), _)| cells.is_text());
    comma.into_iter().chain(texts.filter_map(|((name, _), odd)| odd.warning(&name))).collect()
}

fn decode(input: &Input<'_>, header: &[u8], cut: &Cut, into: &mut Column<'_>) -> Result<()> {
    let header: Header = postcard::from_bytes(header).expect("indexing wrote it");
    // The parser would drop a byte-order mark that a block's first cell happens to start with.
    let text = b"\n".chain(Text::of_block(input, cut)?);
    let mut rows = Rows::new(text, header.dialect, false);
    if stream::bytes_of(cut).is_none() {
        for _ in 0..header.rows {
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
