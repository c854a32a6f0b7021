//! Parquet and Arrow IPC. Their libraries decode a block into Arrow arrays, which are then copied.

mod arrays;
mod compact;
pub mod ipc;
pub mod parquet;
mod tensors;
mod types;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, Schema};

use self::types::Leaf;
use crate::{
    column::Column,
    error::{Error, Result, bad},
    limits,
    outline::{Cut, Input},
    schema::{self, Kind, Origin, Style, Type},
};

/// In a file of fewer rows, ragged lists may well add up as if they had one length.
const FEW_ROWS: u64 = 1000;

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        bad!("it is damaged: {error}")
    }
}

/// Takes the record batches of a block.
type Sink<'a> = &'a mut dyn FnMut(&RecordBatch) -> Result<()>;

/// The places of the wanted columns.
fn projection(input: &Input<'_>, schema: &Schema) -> Vec<usize> {
    let wanted = schema.fields().iter().enumerate().filter(|(_, f)| input.options.wants(f.name()));
    wanted.map(|(index, _)| index).collect()
}

/// The type of a file's rows, and the names of the unwanted columns. `leaves` has an entry for each
/// leaf of the wanted ones, and `probe` decodes a block.
fn row_type(
    input: &Input<'_>,
    arrow: &Schema,
    leaves: Vec<Leaf>,
    cuts: &[Cut],
    probe: impl FnOnce(&Cut, Sink<'_>) -> Result<()>,
) -> Result<(Type, Vec<String>)> {
    limits::check_fields(leaves.len())?;
    let (origin, mut leaves) = (Origin { file: input.number, line: 0 }, leaves.into_iter());
    let (mut fields, mut unwanted, mut lists) = (Vec::new(), Vec::new(), types::Lists::default());
    for field in arrow.fields() {
        let name = field.name().clone();
        if !input.options.wants(&name) {
            unwanted.push(name);
        } else if schema::position(&fields, &name, 0).is_some() {
            return Err(bad!("two of its columns are called {name:?}"));
        } else {
            let of = types::convert(&tensors::nested_type(field), origin, &mut leaves, &mut lists);
            let of = of.map_err(|error| error.at(format_args!("field {name:?}")))?;
            fields.push((name, of));
        }
    }
    // Counts of values only suggest that lists have one length, and tell nothing of inner lengths.
    let few = cuts.iter().map(|cut| cut.rows).sum::<u64>() < FEW_ROWS;
    let doubtful = lists.nested || (lists.even && (few || input.number == 0));
    if let Some(cut) = cuts.first().filter(|_| doubtful) {
        probe(cut, &mut |batch| {
            let columns = fields.iter_mut().zip(columns(batch)?);
            columns.for_each(|((_, of), array)| types::refute(of, &array));
            Ok(())
        })?;
    }
    Ok((Type::new(Kind::Struct(fields, Style::Dict), origin), unwanted))
}

fn append(batch: &RecordBatch, into: &mut Column<'_>) -> Result<()> {
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    arrays::append_fields(names.zip(&columns(batch)?), 0..batch.num_rows(), into)
}

fn columns(batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    let fields = batch.schema_ref().fields().iter();
    fields.zip(batch.columns()).map(|(field, array)| tensors::nested(field, array)).collect()
}

fn warnings(input: &Input<'_>, arrow: &Schema) -> Vec<String> {
    let wanted = arrow.fields().iter().filter(|field| input.options.wants(field.name()));
    wanted.filter_map(|field| tensors::doubt(field)).collect()
}
