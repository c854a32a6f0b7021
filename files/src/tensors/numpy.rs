//! `.npy` and `.npz` files.

use std::{
    collections::HashMap,
    io::{self, Read},
};

use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr};
use shardfeed_proto::DType;

use super::{
    Coding, Contents, choose,
    value::{Place, Storage, Value, View},
    zip,
};
use crate::{
    error::{Result, bad},
    limits,
    outline::{Access, FormatReader, Input, Outline},
};

/// NumPy refuses a longer header too.
const HEADER: usize = 10_000;

pub struct Npy;

impl FormatReader for Npy {
    const EXTENSIONS: &[&str] = &["npy"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Contents;

    fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
        outline_array(input)
    }
}

pub struct Npz;

impl FormatReader for Npz {
    const EXTENSIONS: &[&str] = &["npz"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Contents;

    fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
        outline_archive(input)
    }
}

/// Reads the header, and no more. The array's storage is the whole file.
pub fn array(mut file: impl Read, storage: usize) -> Result<Value> {
    let mut header = vec![0; 12];
    file.read_exact(&mut header)?;
    let (start, length) = match header.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[_, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(bad!("it is not a .npy file")),
    };
    if length > HEADER {
        return Err(bad!("its header is longer than the limit of {HEADER} bytes"));
    }
    header.resize((start + length).max(12), 0);
    file.read_exact(&mut header[12..])?;
    // A plain array's header has a dict and a tuple. The parser's time doubles with each level more.
    let brackets = header[start..].iter().filter(|byte| b"[({".contains(byte)).count();
    if brackets > 3 {
        return Ok(refused("a structured array, or a header nested beyond the limit"));
    }
    // The library does not know `|O8`, which Python 2 wrote.
    if header.windows(3).any(|bytes| bytes == b"'|O") {
        return Ok(refused("an object array, which is a pickle"));
    }
    check_size(&header[start..])?;

    let parsed = NpyHeader::from_reader(&header[..])?;
    let npyz::DType::Plain(plain) = parsed.dtype() else {
        return Ok(refused("a structured array"));
    };
    let is_fortran = parsed.order() == Order::Fortran;
    view(&plain, parsed.shape(), is_fortran, (Place::Numbered(storage), header.len() as u64))
}

pub fn refused(what: &str) -> Value {
    Value::Refused(bad!("it holds {what}, and only numbers and text can be read"))
}

/// An array that starts at this offset of its storage.
pub fn view(
    of: &TypeStr,
    shape: &[u64],
    is_fortran: bool,
    (storage, offset): (Place, u64),
) -> Result<Value> {
    let (size, bits) = (of.size_field(), of.size_field().saturating_mul(8));
    let (name, coding) = match of.type_char() {
        TypeChar::Bool => ("bool".into(), None),
        TypeChar::Int => (format!("int{bits}"), None),
        TypeChar::Uint => (format!("uint{bits}"), None),
        TypeChar::Float => (format!("float{bits}"), None),
        TypeChar::Complex => (format!("complex{bits}"), None),
        TypeChar::UnicodeStr if size > 0 => ("uint32".into(), Some(Coding::Utf32)),
        TypeChar::ByteStr if size > 0 => ("uint8".into(), Some(Coding::Bytes)),
        _ => (String::new(), None),
    };
    let Some(dtype) = DType::from_name(&name) else {
        return Ok(refused(&format!("an array of {of}")));
    };
    limits::check_depth(shape.len())?;
    let mut shape = shape.to_vec();
    if is_fortran {
        shape.reverse();
    }
    shape.extend(coding.map(|_| size));
    let mut view = View::packed(dtype, &shape, storage);
    view.dimensions.pop_if(|_| coding.is_some());
    if is_fortran {
        view.dimensions.reverse();
    }
    let (big_endian, text) =
        (of.endianness() == Endianness::Big, coding.map(|coding| (coding, size)));
    Ok(Value::Tensor(View { offset, big_endian, text, ..view }.into()))
}

/// The library multiplies a shape's sizes without a check. They are the numbers in the header's tuple.
fn check_size(header: &[u8]) -> Result<()> {
    let header = String::from_utf8_lossy(header);
    let shape = header.split(['(', ')']).nth(1).unwrap_or_default();
    let mut sizes = shape.split(',').filter_map(|size| size.trim().parse::<u64>().ok());
    match sizes.try_fold(1_u64, |elements, size| elements.checked_mul(size.max(1))) {
        Some(_) => Ok(()),
        None => {
            Err(bad!("its header is wrong: the shape ({shape}) is beyond the limit of any file"))
        }
    }
}

fn outline_array(input: &Input<'_>) -> Result<Outline<Contents>> {
    let storage = Storage::plain(0, input.object.size);
    let root = array(input.object.cursor(0..storage.size), 0)?;
    // Also if the selected rows are all there.
    if let Some(view) = root.tensor().filter(|view| !view.is_empty()) {
        view.check(&storage)?;
    }
    choose::outline(input, &root, &mut |_| Ok(storage))
}

fn outline_archive(input: &Input<'_>) -> Result<Outline<Contents>> {
    let mut archive = zip::open(input)?;
    limits::check_fields(archive.len())?;
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        let Some(name) = member.name()?.strip_suffix(".npy").map(str::to_owned) else {
            entries.push((member.name()?.as_ref().into(), Value::Other));
            continue;
        };
        let value = match array(member, index).map_err(|error| error.at(&name))? {
            Value::Refused(error) => Value::Refused(
                error.at(format_args!("the field {name:?}, which columns can leave out")),
            ),
            value => value,
        };
        entries.push((name.into(), value));
    }
    let mut checked = HashMap::new();
    choose::outline(input, &Value::Dict(entries.into()), &mut |index| {
        if let Some(storage) = checked.get(&index) {
            return Ok(*storage);
        }
        let storage = zip::locate(input, &mut archive, index)?;
        // NumPy verifies the checksum, and so does reading to the end here.
        let mut member = archive.by_index(index)?.take(storage.size + 1);
        match io::copy(&mut member, &mut io::sink())? == storage.size {
            true => Ok(*checked.entry(index).or_insert(storage)),
            false => Err(bad!("it is damaged: a member is not of the size that it states")),
        }
    })
}
