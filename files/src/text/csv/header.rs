//! Finds a CSV file's delimiter and header in its first rows.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{
    cell::Cells,
    rows::{Dialect, is_blank},
};
use crate::{
    error::{Result, bad},
    limits,
    options::{Options, Quote},
};

const SAMPLE_ROWS: usize = 32;

#[derive(Deserialize, Serialize)]
pub struct Header {
    pub dialect: Dialect,
    /// The rows above the data, but for blank ones.
    pub rows: usize,
    /// Empty for a column that has none.
    pub names: Vec<String>,
    /// A space follows each delimiter.
    pub spaced: bool,
}

/// The first rows, as one delimiter splits them.
struct Sample {
    dialect: Dialect,
    rows: Vec<Vec<String>>,
    has_names: bool,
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
    fn new(head: &[u8], whole: bool, dialect: Dialect, has_names: bool) -> Self {
        let records = dialect.reader(head).into_byte_records().map_while(|row| row.ok());
        let cells = |row: csv::ByteRecord| {
            let cells = row.iter().take(limits::FIELDS + 1);
            cells.map(|cell| String::from_utf8_lossy(cell).trim_end().into()).collect()
        };
        let mut rows: Vec<_> =
            records.filter(|row| !is_blank(row)).take(SAMPLE_ROWS).map(cells).collect();
        if !whole && rows.len() > 1 {
            rows.pop();
        }
        Self { dialect, rows, has_names }
    }

    /// The header's row. It is the first, unless that is plainly a title.
    fn header(&self) -> usize {
        let Some(width) = self.rows.last().map(Vec::len).filter(|_| self.has_names) else {
            return 0;
        };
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
        let heads_numbers = |column: usize| {
            second[column].contains(char::is_alphabetic) && is_numeric(below, column)
        };
        let splits = first.len() == 1
            && second.len() > 1
            && below.iter().all(|row| row.len() == second.len());
        self.has_names
            && self.header() == 0
            && words
            && below.len() > 1
            && (splits || (0..second.len()).any(heads_numbers))
    }

    /// Whether the first row has a word for each cell of the second, as no title or header of units has.
    fn starts_full(&self) -> bool {
        let [first, second, ..] = &self.rows[..] else { return false };
        let width = first.len().max(2);
        first.iter().all(|name| Cells::of(name).is_text())
            && (first.len(), filled(second)) == (width, width)
    }
}

impl Header {
    /// From the file's first bytes, which may be the `whole` of it. It may come with a warning.
    pub fn find(
        head: &[u8],
        whole: bool,
        options: &Options,
        is_tsv: bool,
    ) -> Result<(Self, Option<String>)> {
        // Excel's way of saying it.
        let stated = match head {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(*delimiter),
            _ => None,
        };
        let delimiters = match options.delimiter.or(stated) {
            Some(delimiter) => vec![delimiter],
            None if is_tsv => vec![b'\t'],
            None => b",;\t|".to_vec(),
        };
        let (quote, has_names) =
            (options.quote.unwrap_or(Quote::Double), options.header != Some(false));
        let split = |&delimiter| {
            let mut sample = Sample::new(head, whole, Dialect { delimiter, quote }, has_names);
            sample.rows.drain(..sample.rows.len().min(stated.is_some().into()));
            sample
        };
        let best = choose(delimiters.iter().map(split).collect(), options)?;
        let at = best.header();
        let (row, below) = best.rows[at..].split_first().ok_or_else(|| bad!("it is empty"))?;
        limits::check_fields(row.len())?;
        let mut header = Self {
            dialect: best.dialect,
            rows: at + usize::from(stated.is_some()) + usize::from(has_names),
            names: row.iter().map(|name| name.trim().to_owned()).collect(),
            spaced: row.len() > 1 && row[1..].iter().all(|name| name.starts_with(' ')),
        };
        if !has_names {
            header.names = (0..row.len()).map(|column| column.to_string()).collect();
            return Ok((header, None));
        }
        let is_sure = options.header.is_some();
        if !is_sure {
            check_for_numbers(&header.names)?;
        }
        let doubts = [
            (at > 0).then(|| format!("the text above the header, {:?}, is left out; pass header_bytes to skip it", excerpt(&best.rows[0][0]))),
            header.add_index(below, delimiters.len() == 1),
            header.doubt_of_data(below),
            header.number_repeats(),
            (options.delimiter.is_none() && best.has_doubtful_header()).then(|| {
                "its second row is read as data; pass header_bytes if that is the header, under a title".into()
            }),
        ];
        let doubt = doubts.into_iter().flatten().next().filter(|_| !is_sure);
        Ok((header, doubt.map(|doubt| format!("{doubt}, or header=True if it is read correctly"))))
    }

    /// R and pandas may write an index before each row, and no cell for it in the header.
    fn add_index(&mut self, below: &[Vec<String>], knows_delimiter: bool) -> Option<String> {
        let (width, mut labels) = (self.names.len(), HashSet::new());
        let is_indexed = below.iter().all(|row| row.len() == width + 1 && labels.insert(&row[0]))
            && below.iter().any(|row| !row[width].is_empty())
            // A row of words would rather be the header, under a title.
            && below[0].iter().any(|cell| Cells::of(cell).is_numeric())
            && (width > 1 || knows_delimiter);
        is_indexed.then(|| {
            self.names.insert(0, String::new());
            "its rows have a cell more than its header, and the first is read as an index; name that column".into()
        })
    }

    fn doubt_of_data(&self, below: &[Vec<String>]) -> Option<String> {
        let numbered = self.names.iter().filter(|name| !name.is_empty()).enumerate();
        let is_counting = numbered.clone().all(|(column, name)| *name == column.to_string());
        let all_whole = below.iter().flatten().all(|cell| cell.parse::<i64>().is_ok());
        // That is how pandas names the columns of an array.
        if is_counting && (self.names.len() > 2 || !all_whole) {
            return None;
        }
        let (_, name) = self.names.iter().enumerate().find(|&(column, name)| {
            let cells = below.iter().filter_map(|row| row.get(column)).map(|cell| cell.trim());
            is_like(name, &cells.filter(|cell| !cell.is_empty()).collect::<Vec<_>>())
        })?;
        Some(format!(
            "its first row is read as the header, but {:?} looks like data; pass header=False if it is",
            excerpt(name)
        ))
    }

    /// A name that comes again gets a number, as in pandas.
    fn number_repeats(&mut self) -> Option<String> {
        let mut taken: HashSet<_> = self.names.iter().cloned().collect();
        let (mut counts, mut first) = (HashMap::new(), None);
        for name in self.names.iter_mut().filter(|name| !name.is_empty()) {
            let Some(count) = counts.get_mut(name) else {
                counts.insert(name.clone(), 0);
                continue;
            };
            let new = loop {
                *count += 1;
                let new = format!("{name}.{count}");
                if taken.insert(new.clone()) {
                    break new;
                }
            };
            first.get_or_insert_with(|| {
                format!("a second column {name:?} is read as {new:?}; pass header=False if the first row is data")
            });
            *name = new;
        }
        first
    }
}

/// The one that looks most like a table.
fn choose(mut samples: Vec<Sample>, options: &Options) -> Result<Sample> {
    samples.sort_by_cached_key(|sample| std::cmp::Reverse(sample.score()));
    let best = &samples[0];
    if let Some(other) = samples.get(1).filter(|s| s.score().1 && s.header() == best.header()) {
        let [one, other] = [best, other].map(|sample| char::from(sample.dialect.delimiter));
        return Err(bad!("its cells may be separated by {one:?} or by {other:?}; pass delimiter"));
    }
    let rivals = if best.score().0 { &samples[..1] } else { &samples[..] };
    let may_have_title = |sample: &Sample| sample.has_doubtful_header() && !sample.starts_full();
    if options.delimiter.is_none() && options.header.is_none() && rivals.iter().any(may_have_title)
    {
        return Err(bad!(
            "its first row may be a title, or its second a row of units; pass header_bytes to \
             pass over a title, or header=True to read it as it is"
        ));
    }
    Ok(samples.swap_remove(0))
}

/// Whether a column's name could as well be one of its cells.
fn is_like(name: &str, cells: &[&str]) -> bool {
    let is_year = |cell: &str| cell.parse().is_ok_and(|year: u16| (1800..2200).contains(&year));
    let is_number = |cell: &str| Cells::of(cell).is_numeric();
    let extension = |cell: &str| cell.rsplit_once('.').map(|(_, end)| end.to_owned());
    // Dates, times and ids differ only in their digits.
    let form = |cell: &str| cell.replace(|c: char| c.is_ascii_digit(), "0");
    let all =
        |alike: &dyn Fn(&str) -> bool| !cells.is_empty() && cells.iter().all(|cell| alike(cell));
    match name {
        _ if is_year(name) => all(&is_year),
        _ if is_number(name) => cells.iter().any(|cell| is_number(cell)),
        _ => {
            cells.contains(&name)
                || all(&|cell| form(cell) == form(name))
                || all(&|cell| extension(cell).is_some_and(|end| Some(end) == extension(name)))
        }
    }
}

fn excerpt(cell: &str) -> String {
    cell.chars().take(40).collect()
}

fn check_for_numbers(names: &[String]) -> Result<()> {
    let (mut seen, mut cells) = (HashSet::new(), Cells::default());
    let repeats = names.iter().any(|name| !name.is_empty() && !seen.insert(name));
    names.iter().for_each(|name| cells.add(name));
    // Years, and pandas's 0, 1, 2, are names all the same.
    if cells.is_numeric() && (cells.is_fractional() || repeats) {
        return Err(bad!(
            "its first row holds numbers, where the columns' names should be; pass header=False \
             if it has no header, or else header=True"
        ));
    }
    Ok(())
}
