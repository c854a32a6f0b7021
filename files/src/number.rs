//! Converting between element types.

use half::{bf16, f16};
use shardfeed_proto::{DType, copy};

use crate::error::{Result, bad};

/// The kinds of type that can be converted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
}

impl Class {
    pub fn of(dtype: DType) -> Option<Self> {
        Some(match dtype.name() {
            "bool" => Self::Bool,
            "int8" | "int16" | "int32" | "int64" => Self::Signed,
            "uint8" | "uint16" | "uint32" | "uint64" => Self::Unsigned,
            "float16" | "bfloat16" | "float32" | "float64" => Self::Float,
            _ => return None,
        })
    }
}

pub fn is_float(dtype: DType) -> bool {
    Class::of(dtype) == Some(Class::Float)
}

pub fn can_convert(from: DType, to: DType) -> bool {
    from == to
        || (is_float8(from) && is_float(to))
        || (Class::of(from).is_some() && (is_float(to) || !is_float(from)))
}

/// These can be converted from, but not to.
pub fn is_float8(dtype: DType) -> bool {
    dtype.name().starts_with("float8_")
}

fn float8(name: &str, byte: u8) -> f64 {
    let (fraction_bits, bias) = match (name, byte) {
        ("float8_e5m2", _) => return f16::from_le_bytes([0, byte]).into(),
        ("float8_e8m0fnu", ..=0xfe) => return 2_f64.powi(i32::from(byte) - 127),
        ("float8_e4m3fn", _) if byte & 0x7f != 0x7f => (3, 7),
        ("float8_e4m3fnuz", _) if byte != 0x80 => (3, 8),
        ("float8_e5m2fnuz", _) if byte != 0x80 => (2, 16),
        _ => return f64::NAN,
    };
    let (exponent, one) = (i32::from(byte & 0x7f) >> fraction_bits, 1 << fraction_bits);
    let digits = (byte & (one - 1)) + if exponent > 0 { one } else { 0 };
    let size = f64::from(digits) * 2_f64.powi(exponent.max(1) - bias - fraction_bits);
    if byte >= 0x80 { -size } else { size }
}

/// The type that holds a table's values of both.
pub fn promote(a: DType, b: DType) -> Option<DType> {
    let wider = if a.size() >= b.size() { a } else { b };
    match (Class::of(a)?, Class::of(b)?) {
        _ if a == b => Some(a),
        (Class::Bool, _) | (_, Class::Bool) => None,
        (one, other) if one == other => Some(wider),
        (Class::Float, _) | (_, Class::Float) => Some(DType::FLOAT64),
        _ => Some(DType::INT64),
    }
}

/// Elements at a time. They pass through `i64` or `f64`, in loops that the compiler vectorizes.
const STAGE: usize = 128;

/// Runs `$body` with `$T` as the Rust type of an integer type, or else `$other`.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr, $other:expr) => {
        with_integer!(@ $dtype, $T => $body, $other; "int8" i8, "int16" i16, "int32" i32,
            "int64" i64, "uint8" u8, "uint16" u16, "uint32" u32, "uint64" u64, "bool" u8)
    };
    (@ $dtype:expr, $T:ident => $body:expr, $other:expr; $($name:literal $type:ty),*) => {
        match $dtype.name() {
            $($name => { type $T = $type; $body })*
            _ => $other,
        }
    };
}

fn load<const N: usize, T>(from: &[u8], into: &mut [T], mut read: impl FnMut([u8; N]) -> T) {
    into.iter_mut().zip(from.as_chunks().0).for_each(|(into, bytes)| *into = read(*bytes));
}

fn store<const N: usize, T: Copy>(
    from: &[T],
    into: &mut [u8],
    mut write: impl FnMut(T) -> [u8; N],
) {
    into.as_chunks_mut().0.iter_mut().zip(from).for_each(|(into, value)| *into = write(*value));
}

/// Both are little-endian, and have equally many elements.
#[allow(clippy::unnecessary_cast, reason = "the macro's body serves every width")]
pub fn convert(from: DType, source: &[u8], to: DType, target: &mut [u8]) -> Result<()> {
    if from == to {
        target.copy_from_slice(source);
        return Ok(());
    }
    if to == DType::INT64 && from.size() < to.size() {
        let wide = target.as_chunks_mut().0;
        with_integer!(from, T => {
            copy::widen(source.as_chunks().0, wide, |bytes| T::from_le_bytes(bytes) as i64);
            return Ok(());
        }, {});
    }
    let unfit = || bad!("a value of {} does not fit in {}", from.name(), to.name());
    let stages = source.chunks(STAGE * from.size()).zip(target.chunks_mut(STAGE * to.size()));
    for (source, target) in stages {
        let count = source.len() / from.size();
        if is_float(to) {
            let reals = &mut [0.0; STAGE][..count];
            match from.name() {
                "float64" => load(source, reals, f64::from_le_bytes),
                "float32" => load(source, reals, |bytes| f32::from_le_bytes(bytes).into()),
                "float16" => load(source, reals, |bytes| f16::from_le_bytes(bytes).into()),
                "bfloat16" => load(source, reals, |bytes| bf16::from_le_bytes(bytes).into()),
                name if is_float8(from) => load(source, reals, |[byte]| float8(name, byte)),
                _ => with_integer!(from, T => load(source, reals, |b| T::from_le_bytes(b) as f64),
                    return Err(unfit())),
            }
            // Through f32, as torch does.
            match to.name() {
                "float64" => store(reals, target, f64::to_le_bytes),
                "float32" => store(reals, target, |x| (x as f32).to_le_bytes()),
                "float16" => store(reals, target, |x| f16::from_f32(x as f32).to_le_bytes()),
                _ => store(reals, target, |x| bf16::from_f32(x as f32).to_le_bytes()),
            }
        } else {
            let integers = &mut [0; STAGE][..count];
            with_integer!(from, T => load(source, integers, |bytes| T::from_le_bytes(bytes) as i64),
                return Err(unfit()));
            let mut range = with_integer!(to,
                T => T::MIN as i64..=(T::MAX as u64).min(i64::MAX as u64) as i64,
                return Err(unfit()));
            if to == DType::BOOL {
                range = 0..=1;
            }
            // Above that, a uint64 has wrapped.
            let least = if from.name() == "uint64" { 0 } else { *range.start() };
            if !integers.iter().fold(true, |fit, n| fit & (least <= *n) & (n <= range.end())) {
                return Err(unfit());
            }
            with_integer!(to, T => store(integers, target, |n| (n as T).to_le_bytes()), {});
        }
    }
    Ok(())
}

/// Reverses the bytes of each number.
pub fn swap_bytes(dtype: DType, bytes: &mut [u8]) {
    let parts = if dtype.name().starts_with("complex") { 2 } else { 1 };
    bytes.chunks_exact_mut(dtype.size() / parts).for_each(<[u8]>::reverse);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(value: i64, through: &str) -> Option<i64> {
        let through = DType::from_name(through).unwrap();
        let (narrow, mut back) = (&mut [0; 8][..through.size()], [0; 8]);
        convert(DType::INT64, &value.to_le_bytes(), through, narrow).ok()?;
        convert(through, narrow, DType::INT64, &mut back).ok()?;
        Some(i64::from_le_bytes(back))
    }

    #[test]
    fn integers_survive_or_are_refused() {
        for (dtype, least, most) in [("int8", -128, 127), ("uint16", 0, 65535), ("bool", 0, 1)] {
            assert_eq!([least, most].map(|n| converted(n, dtype)), [Some(least), Some(most)]);
            assert_eq!([least - 1, most + 1].map(|n| converted(n, dtype)), [None, None]);
        }
        let uint64 = DType::from_name("uint64").unwrap();
        assert!(convert(uint64, &[255; 8], DType::INT64, &mut [0; 8]).is_err());
        assert_eq!(converted(-1, "uint64"), None);
    }
}
