use safetensors::{Dtype, tensor::Metadata};
use shardfeed_proto::DType;

use super::{
    Contents, choose,
    value::{Place, Storage, Value, View},
};
use crate::{
    error::{Result, bad},
    limits,
    outline::{Access, FormatReader, Input, Outline},
};

pub struct Safetensors;

impl FormatReader for Safetensors {
    const EXTENSIONS: &[&str] = &["safetensors"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Contents;

    fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
        outline(input)
    }
}

fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
    let length = u64::from_le_bytes(input.object.read(0, 8)?.try_into().expect("it has 8 bytes"));
    limits::check_piece("its header", length)?;
    let metadata: Metadata = serde_json::from_slice(&input.object.read(8, length)?)
        .map_err(|error| bad!("it is not a safetensors file, or its header is damaged: {error}"))?;
    let data = input.object.range(8 + length, metadata.data_len() as u64)?;

    // By name, as the library lists them.
    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    let entries = tensors.iter().enumerate().map(|(storage, (name, tensor))| {
        let shape: Vec<_> = tensor.shape.iter().map(|&size| size as u64).collect();
        let value = match dtype(tensor.dtype) {
            Some(dtype) => {
                Value::Tensor(View::packed(dtype, &shape, Place::Numbered(storage)).into())
            }
            None => Value::Refused(bad!("{name:?} is of {}, which cannot be read", tensor.dtype)),
        };
        (name.as_str().into(), value)
    });
    choose::outline(input, &Value::Dict(entries.collect()), &mut |storage| {
        let (start, end) = tensors[storage].1.data_offsets;
        Ok(Storage::plain(data.start + start as u64, (end - start) as u64))
    })
}

fn dtype(dtype: Dtype) -> Option<DType> {
    DType::from_name(match dtype {
        Dtype::BOOL => "bool",
        Dtype::U8 => "uint8",
        Dtype::U16 => "uint16",
        Dtype::U32 => "uint32",
        Dtype::U64 => "uint64",
        Dtype::I8 => "int8",
        Dtype::I16 => "int16",
        Dtype::I32 => "int32",
        Dtype::I64 => "int64",
        Dtype::F16 => "float16",
        Dtype::BF16 => "bfloat16",
        Dtype::F32 => "float32",
        Dtype::F64 => "float64",
        Dtype::C64 => "complex64",
        Dtype::F8_E5M2 => "float8_e5m2",
        Dtype::F8_E4M3 => "float8_e4m3fn",
        Dtype::F8_E8M0 => "float8_e8m0fnu",
        Dtype::F8_E4M3FNUZ => "float8_e4m3fnuz",
        Dtype::F8_E5M2FNUZ => "float8_e5m2fnuz",
        _ => return None,
    })
}
