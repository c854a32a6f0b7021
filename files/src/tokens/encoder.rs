//! Makes a document of each row: from its text, from its columns of ids, or by the user's code.

use std::{borrow::Cow, ops::Range, sync::Arc};

use shardfeed_proto::{DType, mix::mix, v1::node::Kind as Value};

use super::{Callable, Encoded, IDS, LABELS, Length, Samples, Tokenizer, segment::Builder};
use crate::{
    Index, Row, activity,
    error::{Error, Result, bad, usage},
    number::Class,
    options::Token,
    schema::{Kind, Number, Type},
    text::json,
};

const TEXT: &str = "text";
const ATTENTION_MASK: &str = "attention_mask";
/// Other libraries take these to say what to train on, or where the documents within a row end.
const MEANINGFUL: [&str; 5] =
    ["assistant_masks", "completion_mask", "loss_mask", "position_ids", "seq_lengths"];
/// Rows that a callable is given together, and that share a seed.
const BATCH: usize = 64;

/// By its name, with dots if it is nested.
type Field = (String, Type);
/// Integers of some type.
pub type Numbers<'a> = (DType, &'a [u8]);

pub enum Encoder {
    Text { field: Field, tokenizer: Arc<Tokenizer>, bos: Option<u32>, eos: Option<u32> },
    Columns { ids: Field, labels: Option<Field>, mask: Option<Field> },
    Callable(Arc<dyn Callable>),
}

fn leaves(name: String, of: &Type) -> Vec<Field> {
    let dot = if name.is_empty() { "" } else { "." };
    match &of.kind {
        Kind::Struct(fields, _) => {
            fields.iter().flat_map(|(own, it)| leaves(format!("{name}{dot}{own}"), it)).collect()
        }
        _ => vec![(name, of.clone())],
    }
}

fn holds_text(of: &Type) -> bool {
    matches!(of.kind, Kind::Text | Kind::Bytes | Kind::Json(_) | Kind::Null)
}

fn holds_ids(of: &Type) -> bool {
    let is_integer =
        |it: &Number| matches!(Class::of(it.dtype), Some(Class::Signed | Class::Unsigned));
    match &of.kind {
        Kind::Number(number) => is_integer(number) && number.shape.len() == 1,
        Kind::List(item, _) => match &item.kind {
            Kind::Number(number) => is_integer(number),
            kind => matches!(kind, Kind::Null),
        },
        _ => false,
    }
}

impl Encoder {
    pub fn of(index: &Index, callable: Option<Arc<dyn Callable>>) -> Result<Self> {
        if let Some(name) = index.callable() {
            let lack = || usage!("the tokenizer {name} is Python code, which cannot be run here");
            return callable.map(Self::Callable).ok_or_else(lack);
        }
        let (options, fields) = (&index.options, leaves(String::new(), &index.schema));
        let named = |name: &str| fields.iter().find(|field| field.0 == name).cloned();
        // What else `columns` names is for the filter.
        let choose = |usual: &str, holds: fn(&Type) -> bool| {
            let wanted: Vec<_> = options.columns.iter().filter_map(|it| named(it)).collect();
            let mut fitting = wanted.into_iter().filter(|(_, of)| holds(of));
            let only = fitting.next().filter(|_| options.has_filter || fitting.next().is_none());
            named(usual).or(only).or_else(|| fields.first().filter(|_| fields.len() == 1).cloned())
        };
        let listed = || Vec::from_iter(fields.iter().map(|(name, _)| name));
        let is_of_ids = options.pack.is_some() && named(IDS).is_some();
        if let Some(tokenizer) = &index.tokenizer {
            let id = |token: &Option<Token>| token.as_ref().map(Token::id);
            match choose(TEXT, holds_text) {
                Some(field) if holds_text(&field.1) => {
                    let (bos, eos) = (id(&options.bos), id(&options.eos));
                    return Ok(Self::Text { field, tokenizer: tokenizer.clone(), bos, eos });
                }
                _ if is_of_ids => {}
                Some((name, of)) => return Err(usage!("the field {name:?} is {of}, and not text")),
                None => {
                    return Err(usage!(
                        "there is no field {TEXT:?} to tokenise; name one of {:?} with columns, or \
                         pass a callable as the tokenizer",
                        listed()
                    ));
                }
            }
        }
        let ids = choose(IDS, holds_ids).filter(|(name, of)| name == IDS || holds_ids(of));
        let ids = ids.ok_or_else(|| {
            usage!("pack needs a tokenizer, or a field {IDS:?}; the fields are {:?}", listed())
        })?;
        let labels = named(LABELS).filter(|_| ids.0 != LABELS);
        if let Some((name, of)) = [&ids].into_iter().chain(&labels).find(|it| !holds_ids(&it.1)) {
            return Err(usage!(
                "the field {name:?} is {of}, and not a list of integers; columns can leave it out"
            ));
        }
        if let Some(name) = MEANINGFUL.iter().find(|it| named(it).is_some()) {
            return Err(usage!(
                "the field {name:?} would be lost in packing; apply it in a callable as the \
                 tokenizer, or leave it out with columns"
            ));
        }
        Ok(Self::Columns { ids, labels, mask: named(ATTENTION_MASK) })
    }

    /// Where only the order of `columns` has said which field holds the documents.
    pub fn warning(&self, index: &Index) -> Option<String> {
        let ((name, _), holds): (_, fn(&Type) -> bool) = match self {
            Self::Text { field, .. } if field.0 != TEXT => (field, holds_text),
            Self::Columns { ids, .. } if ids.0 != IDS => (ids, holds_ids),
            _ => return None,
        };
        let mut others = leaves(String::new(), &index.schema).into_iter();
        let (other, _) = others.find(|(own, of)| own != name && own != LABELS && holds(of))?;
        Some(format!(
            "of the fields that columns names, only the first, {name:?}, makes the documents, and \
             {other:?} is for the filter"
        ))
    }

    /// All that the tokens depend on besides the rows. A callable has to be tried for that.
    pub fn facts(&self) -> Option<String> {
        match self {
            Self::Text { field, tokenizer, bos, eos } => {
                Some(format!("{:?}", (&field.0, &tokenizer.digest, bos, eos)))
            }
            Self::Columns { ids, labels, mask } => {
                Some(format!("{:?}", (&ids.0, labels.is_some(), mask.is_some())))
            }
            Self::Callable(_) => None,
        }
    }

    /// Adds the first `rows` of a decoded block, which are these rows of their file. `on_fault` says
    /// whether to go on after one that cannot be tokenised.
    pub fn encode(
        &self,
        (index, block): (&Index, &[u8]),
        rows: Range<u64>,
        into: &mut Builder,
        on_fault: &dyn Fn(u64, Error) -> Result<()>,
    ) -> Result<()> {
        let all: Vec<_> = rows.clone().zip(0..).map(|(_, index)| Row { block, index }).collect();
        for (batch, first) in all.chunks(BATCH).zip(rows.step_by(BATCH)) {
            let about_to = |offset: usize| activity::at_row(Some(first + offset as u64));
            let mut answers = Vec::new().into_iter();
            if let Self::Callable(callable) = self {
                let (root, payload) = index.list(batch, None, &|_| {}).map_err(|it| it.error)?;
                let samples = Samples { root, payload, seed: mix(0, first) };
                answers = callable.encode(samples, &about_to).map_err(Error::Usage)?.into_iter();
            }
            for (offset, &row) in batch.iter().enumerate() {
                about_to(offset);
                if let Err(fault) = self.add(row, answers.next(), into) {
                    on_fault(first + offset as u64, fault)?;
                    into.skip(Length::Failed);
                }
            }
            activity::at_row(None);
        }
        Ok(())
    }

    fn add(&self, row: Row<'_>, answer: Option<Encoded>, into: &mut Builder) -> Result<()> {
        match self {
            Self::Text { field, tokenizer, bos, eos } => {
                let text = text(row, field)?;
                into.extend(bos.iter().copied());
                tokenizer.encode(&text, &mut |ids| into.extend(ids.iter().map(|it| it.id())))?;
                into.extend(eos.iter().copied());
                into.end(None)
            }
            Self::Columns { ids, labels, mask } => {
                let mask = mask
                    .as_ref()
                    .filter(|(_, of)| matches!(of.kind, Kind::List(..) | Kind::Number(_)));
                if let Some((dtype, bytes)) = mask.and_then(|it| numbers(row, it).ok())
                    && bytes.chunks(dtype.size()).any(|it| it.iter().all(|&byte| byte == 0))
                {
                    return Err(bad!(
                        "its {ATTENTION_MASK} has zeros, so its padding would be packed as text; cut \
                         that off with a callable as the tokenizer"
                    ));
                }
                let labels = labels.as_ref().map(|field| numbers(row, field)).transpose()?;
                into.add(numbers(row, ids)?, labels)
            }
            Self::Callable(_) => match answer.expect("each sample has one") {
                Encoded::Tokens { ids, labels } => {
                    into.add((DType::INT64, &ids), labels.as_deref().map(|it| (DType::INT64, it)))
                }
                Encoded::Dropped => {
                    into.skip(Length::Dropped);
                    Ok(())
                }
                Encoded::Failed(reason) => Err(Error::Bad(reason)),
            },
        }
    }
}

fn null(name: &str) -> Error {
    bad!("the field {name:?} is missing or null; a filter can leave such rows out")
}

fn text<'a>(row: Row<'a>, (name, of): &Field) -> Result<Cow<'a, str>> {
    if row.is_null(of) {
        return Err(null(name));
    }
    let bytes = &row.values(of)[row.extent(of)];
    let is_not_text = || bad!("the field {name:?} is not valid text");
    match of.kind {
        Kind::Json(_) => match json::node(bytes).kind {
            Some(Value::Text(text)) => Ok(text.into()),
            Some(Value::Null(_)) => Err(null(name)),
            _ => Err(is_not_text()),
        },
        _ => str::from_utf8(bytes).map(Into::into).map_err(|_| is_not_text()),
    }
}

fn numbers<'a>(row: Row<'a>, (name, of): &Field) -> Result<Numbers<'a>> {
    if row.is_null(of) {
        return Err(null(name));
    }
    let (of, items) = match &of.kind {
        Kind::List(item, _) => (&**item, row.extent(of)),
        _ => (of, row.index..row.index + 1),
    };
    match &of.kind {
        _ if row.has_null(of, items.clone()) => Err(bad!("the field {name:?} has a null in it")),
        Kind::Number(number) => Ok((
            number.dtype,
            &row.values(of)[items.start * number.bytes()..items.end * number.bytes()],
        )),
        _ => Ok((DType::INT64, &[])),
    }
}
