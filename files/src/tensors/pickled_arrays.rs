//! NumPy's arrays and numbers in a pickle. An array's data stays in the file.

use npyz::TypeStr;
use shardfeed_proto::DType;

use super::{
    Member, Source, numpy,
    pickle::{Arena, Item, Object, malformed},
    torch::Foreign,
    value::{Place, Storage, Value},
};
use crate::{
    error::Result,
    limits,
    number::{self, Class},
};

/// The bytes of the longest number or text that is read, and of the longest name of a type.
const SCALAR: usize = 1 << 10;
const TYPE_NAME: usize = 32;

/// What a pickle may name of NumPy, and what comes of calling it.
pub enum Numpy {
    /// It makes an array, which gets its data as its state.
    Reconstruct,
    FromBuffer,
    Scalar,
    MakeType,
    /// Such as `<f4`.
    Type(String),
    /// Bytes that are pickled as this text, with their count.
    Latin1(Item, u64),
    Array,
}

pub fn global(module: &str, name: &str) -> Option<Numpy> {
    let within = module.strip_prefix("numpy._core.").or(module.strip_prefix("numpy.core."));
    Some(match (within.unwrap_or(module), name) {
        ("numpy", "dtype") => Numpy::MakeType,
        ("numpy", "ndarray") => Numpy::Array,
        _ if within.is_none() => return None,
        ("multiarray", "_reconstruct") => Numpy::Reconstruct,
        ("multiarray", "scalar") => Numpy::Scalar,
        ("numeric", "_frombuffer") => Numpy::FromBuffer,
        _ => return None,
    })
}

/// Reads them from the objects of a pickle.
pub struct Arrays<'a> {
    pub arena: &'a Arena<Foreign>,
    /// Where the pickle starts in the file, unless it is compressed.
    pub start: Option<u64>,
}

impl Arrays<'_> {
    pub fn call(&self, callee: &Numpy, arguments: &[Item]) -> Result<Foreign> {
        Ok(match (callee, arguments) {
            (Numpy::Reconstruct, _) => Foreign::Numpy(Numpy::Array),
            (Numpy::MakeType, &[name, ..]) => {
                let name = self.arena.text(name)?.chars().take(TYPE_NAME).collect::<String>();
                Foreign::Numpy(Numpy::Type(format!("|{name}")))
            }
            (Numpy::Scalar, &[of, data, ..]) => {
                Foreign::Value(self.scalar(of, data).unwrap_or(Value::Other))
            }
            (Numpy::FromBuffer, &[data, of, shape, order]) => {
                Foreign::Value(self.array(of, shape, &**self.arena.text(order)? == "F", data)?)
            }
            (Numpy::FromBuffer, _) => {
                Foreign::Value(numpy::refused("an array with its axes in another order"))
            }
            _ => return Err(malformed()),
        })
    }

    pub fn build(&self, object: &Numpy, state: Item) -> Result<Foreign> {
        Ok(match (object, self.arena.list(state)?) {
            (Numpy::Type(name), &[_, order, ..]) => {
                let order = self.arena.text(order)?.chars().take(1);
                Foreign::Numpy(Numpy::Type(order.chain(name.chars().skip(1)).collect()))
            }
            (Numpy::Array, &[_, shape, of, Item::Bool(is_fortran), data]) => {
                Foreign::Value(self.array(of, shape, is_fortran, data)?)
            }
            _ => return Err(malformed()),
        })
    }

    fn type_name(&self, of: Item) -> Result<&str> {
        if let Foreign::Numpy(Numpy::Type(name)) = self.arena.foreign(of)? {
            Ok(name)
        } else {
            Err(malformed())
        }
    }

    fn array(&self, of: Item, shape: Item, is_fortran: bool, data: Item) -> Result<Value> {
        let (name, shape) = (self.type_name(of)?, self.arena.list(shape)?);
        limits::check_depth(shape.len())?;
        let shape: Vec<_> = shape.iter().map(|size| size.count()).collect::<Result<_>>()?;
        let storage =
            if shape.contains(&0) { Some(Storage::plain(0, 0)) } else { self.storage(data) };
        match (name.parse::<TypeStr>(), storage) {
            _ if name.get(1..2) == Some("O") => Ok(numpy::refused("an object array")),
            (Ok(of), Some(storage)) => {
                numpy::view(&of, &shape, is_fortran, (Place::Known(storage), 0))
            }
            (Ok(_), None) => {
                Ok(numpy::refused("an array that is compressed, or pickled by Python 2"))
            }
            (Err(_), _) => Ok(numpy::refused(&format!("an array of {name:?}"))),
        }
    }

    fn storage(&self, data: Item) -> Option<Storage> {
        match self.arena.get(data)? {
            Object::Bytes(bytes, offset) => {
                Some(Storage::plain(self.start? + offset, bytes.len() as u64))
            }
            &Object::Foreign(Foreign::Numpy(Numpy::Latin1(text, size))) => {
                let Object::Text(text, Some(offset)) = self.arena.get(text)? else { return None };
                let member =
                    Member { offset: self.start? + offset, stored: text.len() as u64, size };
                Some(Storage { offset: 0, size, source: Source::Latin1(member) })
            }
            _ => None,
        }
    }

    /// As Python's own number or text, if one can hold it.
    fn scalar(&self, of: Item, data: Item) -> Option<Value> {
        let mut bytes: Vec<u8> = match self.arena.get(data)? {
            Object::Bytes(bytes, _) if bytes.len() <= SCALAR => bytes.to_vec(),
            &Object::Foreign(Foreign::Numpy(Numpy::Latin1(text, size)))
                if size <= SCALAR as u64 =>
            {
                self.arena.text(text).ok()?.chars().map(|char| char as u8).collect()
            }
            _ => return None,
        };
        let of = self.type_name(of).ok()?.parse().ok()?;
        let array = numpy::view(&of, &[], false, (Place::Numbered(0), 0)).ok()?;
        let view = array.tensor()?;
        if view.big_endian {
            number::swap_bytes(view.dtype, &mut bytes);
        }
        if view.text.is_some() {
            let units =
                bytes.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_le_bytes(unit)));
            return units
                .collect::<Option<String>>()
                .filter(|_| view.dtype.size() == 4)
                .map(|text| Value::Text(text.into()));
        }
        let wide = |to| {
            let mut wide = [0; 8];
            number::convert(view.dtype, &bytes, to, &mut wide).ok().map(|()| wide)
        };
        match Class::of(view.dtype).filter(|_| bytes.len() == view.dtype.size())? {
            Class::Bool => Some(Value::Bool(bytes[0] != 0)),
            Class::Float => wide(DType::FLOAT64).map(f64::from_le_bytes).map(Value::Real),
            _ => wide(DType::INT64).map(i64::from_le_bytes).map(Value::Integer),
        }
    }
}
