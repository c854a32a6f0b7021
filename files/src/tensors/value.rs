//! What a tensor file holds, whichever its format.

use std::rc::Rc;

use shardfeed_proto::DType;

use super::{Coding, Source};
use crate::{
    error::{Error, Result, bad, usage},
    limits,
};

#[derive(Clone)]
pub enum Value {
    Tensor(Rc<View>),
    List(Rc<[Value]>),
    Tuple(Rc<[Value]>),
    /// The tensors of a `TensorDataset`.
    Dataset(Rc<[Value]>),
    /// An integer key is written in decimal.
    Dict(Rc<[(Rc<str>, Value)]>),
    /// An array that cannot be read. It is an error only if it is asked for.
    Refused(Error),
    Bool(bool),
    Integer(i64),
    Real(f64),
    Text(Rc<str>),
    None,
    /// Such as a set or a date.
    Other,
}

/// A tensor, as a view of some of a storage.
#[derive(Clone)]
pub struct View {
    pub dtype: DType,
    pub big_endian: bool,
    /// The size and the stride in bytes of each dimension.
    pub dimensions: Vec<(u64, u64)>,
    pub offset: u64,
    pub storage: Place,
    /// If so, an element is a text, which has this many values of `dtype`.
    pub text: Option<(Coding, u64)>,
}

#[derive(Clone, Copy)]
pub enum Place {
    /// The format's parser can turn the number into a [`Storage`].
    Numbered(usize),
    Known(Storage),
}

#[derive(Clone, Copy)]
pub struct Storage {
    pub offset: u64,
    pub size: u64,
    pub source: Source,
}

impl Storage {
    pub fn plain(offset: u64, size: u64) -> Self {
        Self { offset, size, source: Source::File }
    }
}

impl View {
    /// With no gaps, and its last dimension varying fastest.
    pub fn packed(dtype: DType, shape: &[u64], storage: Place) -> Self {
        let mut stride = dtype.size() as u64;
        let mut dimensions: Vec<_> = shape.iter().map(|&size| (size, 0)).collect();
        for dimension in dimensions.iter_mut().rev() {
            dimension.1 = stride;
            stride = stride.saturating_mul(dimension.0);
        }
        Self { dtype, big_endian: false, dimensions, offset: 0, storage, text: None }
    }

    pub fn shape(&self) -> Vec<u64> {
        self.dimensions.iter().map(|&(size, _)| size).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.dimensions.iter().any(|&(size, _)| size == 0)
    }

    /// Once this has passed, no arithmetic on its sizes and offsets can overflow.
    pub fn check(&self, storage: &Storage) -> Result<()> {
        limits::check_depth(self.dimensions.len())?;
        let element = self.dtype.size() as u64;
        let end = self.dimensions.iter().try_fold(element, |end, &(size, stride)| {
            end.checked_add((size - 1).checked_mul(stride)?)
        });
        let bytes = self.dimensions.iter().try_fold(element, |n, &(size, _)| n.checked_mul(size));
        match (end.and_then(|end| end.checked_add(self.offset)), bytes) {
            (Some(end), Some(..0x1000_0000_0000_0000)) if end <= storage.size => Ok(()),
            _ => Err(bad!(
                "it is truncated or its header is wrong: a tensor of {} {:?} is beyond the limit \
                 of its storage, which has {} bytes",
                self.dtype.name(),
                self.shape(),
                storage.size
            )),
        }
    }

    /// Without the dimension `axis`, of which only `index` is kept.
    pub fn at(&self, axis: usize, index: u64) -> Self {
        let mut view = self.clone();
        let (_, stride) = view.dimensions.remove(axis);
        view.offset = view.offset.saturating_add(index.saturating_mul(stride));
        view
    }
}

/// An index as Python reads it.
pub fn index(select: &str, length: u64, of: &str) -> Result<u64> {
    let index = select.parse::<i64>().ok();
    let index =
        index.and_then(|i| if i < 0 { length.checked_add_signed(i) } else { Some(i as u64) });
    index
        .filter(|&index| index < length)
        .ok_or_else(|| usage!("select={select} is out of range for {of} of length {length}"))
}

impl Value {
    pub fn tensor(&self) -> Option<&View> {
        if let Self::Tensor(view) = self { Some(view) } else { None }
    }

    /// Those of a list or a tuple.
    pub fn items(&self) -> Option<&[Self]> {
        if let Self::List(items) | Self::Tuple(items) = self { Some(items) } else { None }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(entries) = self else { return None };
        entries.iter().rev().find(|(own, _)| **own == *key).map(|(_, value)| value)
    }

    /// `self[select]`.
    pub fn select(&self, select: &str) -> Result<Self> {
        match self {
            Self::Tensor(view) => {
                let length = view.dimensions.first().map_or(0, |&(size, _)| size);
                Ok(Self::Tensor(view.at(0, index(select, length, "a tensor")?).into()))
            }
            Self::List(items) | Self::Tuple(items) => {
                Ok(items[index(select, items.len() as u64, "a list")? as usize].clone())
            }
            Self::Dict(_) => self.get(select).cloned().ok_or_else(|| self.no_key(select)),
            Self::Refused(error) => Err(error.clone()),
            _ => Err(usage!("select={select} meets an element that is not a tensor, list or dict")),
        }
    }

    pub fn no_key(&self, select: &str) -> Error {
        let entries = if let Self::Dict(entries) = self { &entries[..] } else { &[] };
        let keys: Vec<_> = entries.iter().take(20).map(|(key, _)| key).collect();
        usage!("select={select} is not one of the keys {keys:?}")
    }

    pub fn holds_tensors(&self) -> bool {
        match self {
            Self::Tensor(_) | Self::Dataset(_) | Self::Refused(_) => true,
            Self::List(items) | Self::Tuple(items) => items.iter().any(Self::holds_tensors),
            Self::Dict(entries) => entries.iter().any(|(_, value)| value.holds_tensors()),
            _ => false,
        }
    }
}
