//! Finds a CSV file's delimiter and header in its first rows.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::cell::Cells;
use crate::{
    error::{Result, bad},
    limits,
};

const SAMPLE_ROWS: usize = 32;

#[derive(Deserialize, Serialize)]
pub struct Header {
    pub delimiter: u8,
    /// The rows above it, but for blank ones.
    pub titles: usize,
    /// Empty for a column that has none.
    pub names: Vec<String>,
    /// A space follows each delimiter.
    pub spaced: bool,
}

pub fn reader<R: std::io::Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

/// A lone `""` is how a single column spells null.
pub fn is_blank(row: &csv::ByteRecord) -> bool {
    row.as_slice().trim_ascii().is_empty() && (row.len() > 1 || !row.as_slice().is_empty())
}

/// The first rows, as one delimiter splits them.
struct Sample {
    delimiter: u8,
    rows: Vec<Vec<String>>,
}

fn filled(row: &[String]) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

fn is_numeric(rows: &[Vec<String>], column: usize) -> bool {
    let mut cells = Cells::default();
    rows.iter().filter_map(|row| row.get(column)).for_each(|cell| cells.add(cell));
    cells.is_numeric()
}

impl Sample {
    fn new(head: &[u8], whole: bool, delimiter: u8) -> Self {
        let records = reader(head, delimiter).into_byte_records().map_while(|row| row.ok());
        let cells = |row: csv::ByteRecord| {
            let cells = row.iter().take(limits::FIELDS + 1);
            cells.map(|cell| String::from_utf8_lossy(cell).trim_end().into()).collect()
        };
        let mut rows: Vec<_> =
            records.filter(|row| !is_blank(row)).take(SAMPLE_ROWS).map(cells).collect();
        if !whole && rows.len() > 1 {
            rows.pop();
        }
        Self { delimiter, rows }
    }

    /// The header's row. It is the first, unless that is plainly a title.
    fn header(&self) -> usize {
        let Some(width) = self.rows.last().map(Vec::len) else { return 0 };
        let is_full = |row: &Vec<String>| row.len() == width && filled(row) >= 2.max(width / 2 + 1);
        let Some(at @ 1..) = self.rows.iter().position(is_full) else { return 0 };
        let (names, below) = (&self.rows[at], &self.rows[at + 1..]);
        let named = |name: &String| matches!(Cells::of(name).kind(), crate::schema::Kind::Text);
        // A spreadsheet fills a title's row up with empty cells.
        let padded =
            |row: &Vec<String>| row.len() == width && filled(row) == 1 && !row[0].is_empty();
        let proven = (0..width).any(|column| named(&names[column]) && is_numeric(below, column))
            || (self.rows[..at].iter().all(padded) && filled(names) == width);
        if proven && names.iter().all(|name| name.is_empty() || named(name)) { at } else { 0 }
    }

    /// How much this looks like a table. More is better.
    fn score(&self) -> (bool, bool, usize) {
        let rows = &self.rows[self.header()..];
        let width = rows.first().map_or(0, Vec::len);
        let fits = |row: &Vec<String>| row.len() >= width && filled(&row[width..]) == 0;
        (width > 1, width > 1 && rows.iter().all(fits), width)
    }

    /// Whether the second row could as well be the header: it is all words, and either stands above
    /// numbers or is the first of rows that all split into several cells.
    fn has_doubtful_header(&self) -> bool {
        let [first, second, below @ ..] = &self.rows[..] else { return false };
        let words = second.iter().all(|cell| cell.is_empty() || Cells::of(cell).is_text());
        let heads_numbers = |column: usize| !second[column].is_empty() && is_numeric(below, column);
        let splits = first.len() == 1
            && second.len() > 1
            && below.iter().all(|row| row.len() == second.len());
        self.header() == 0
            && words
            && below.len() > 1
            && (splits || (0..second.len()).any(heads_numbers))
    }
}

impl Header {
    /// From the file's first bytes, which may be the `whole` of it.
    pub fn find(head: &[u8], whole: bool, given: Option<u8>, is_tsv: bool) -> Result<Self> {
        // Excel's way of saying it.
        let stated = match head {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(*delimiter),
            _ => None,
        };
        let delimiters = match given.or(stated) {
            Some(delimiter) => vec![delimiter],
            None if is_tsv => vec![b'\t'],
            None => b",;\t|".to_vec(),
        };
        let mut samples: Vec<_> = delimiters.iter().map(|&d| Sample::new(head, whole, d)).collect();
        if stated.is_some() {
            samples
                .iter_mut()
                .for_each(|sample| drop(sample.rows.drain(..sample.rows.len().min(1))));
        }
        samples.sort_by_cached_key(|sample| std::cmp::Reverse(sample.score()));
        let best = &samples[0];
        if let Some(other) = samples.get(1).filter(|s| s.score().1 && s.header() == best.header()) {
            let [one, other] = [best, other].map(|sample| char::from(sample.delimiter));
            return Err(bad!(
                "its cells may be separated by {one:?} or by {other:?}; pass delimiter"
            ));
        }
        let rivals = if best.score().0 { &samples[..1] } else { &samples[..] };
        if given.is_none() && rivals.iter().any(Sample::has_doubtful_header) {
            return Err(bad!(
                "its first row may be a title, or its second a row of units; pass header_bytes to \
                 pass over a title, or delimiter to read it as it is"
            ));
        }
        let at = best.header();
        let row = best.rows.get(at).ok_or_else(|| bad!("it is empty"))?;
        let spaced = row.len() > 1 && row[1..].iter().all(|name| name.starts_with(' '));
        let names: Vec<_> = row.iter().map(|name| name.trim().to_owned()).collect();
        check_names(&names)?;
        Ok(Self {
            delimiter: best.delimiter,
            titles: at + usize::from(stated.is_some()),
            names,
            spaced,
        })
    }
}

fn check_names(names: &[String]) -> Result<()> {
    limits::check_fields(names.len())?;
    let mut seen = HashSet::new();
    let twice = names.iter().find(|name| !name.is_empty() && !seen.insert(*name));
    // Years, and pandas's 0, 1, 2, are names all the same.
    let mut cells = Cells::default();
    names.iter().for_each(|name| cells.add(name));
    if cells.is_numeric() && (cells.is_fractional() || twice.is_some()) {
        return Err(bad!("its first row holds numbers, where the columns' names should be"));
    }
    twice.map_or(Ok(()), |name| Err(bad!("two of its columns are called {name:?}")))
}
