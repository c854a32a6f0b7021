use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The element type of a tensor, one of those that `batch.proto` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DType {
    name: &'static str,
    size: u8,
}

const fn dtype(name: &'static str, size: u8) -> DType {
    DType { name, size }
}

impl DType {
    pub const BOOL: Self = dtype("bool", 1);
    pub const UINT8: Self = dtype("uint8", 1);
    pub const UINT16: Self = dtype("uint16", 2);
    pub const INT32: Self = dtype("int32", 4);
    pub const INT64: Self = dtype("int64", 8);
    pub const FLOAT32: Self = dtype("float32", 4);
    pub const FLOAT64: Self = dtype("float64", 8);

    const ALL: [Self; 24] = [
        Self::FLOAT32,
        Self::INT64,
        Self::UINT8,
        Self::FLOAT64,
        Self::BOOL,
        dtype("int8", 1),
        dtype("int16", 2),
        dtype("int32", 4),
        dtype("uint16", 2),
        dtype("uint32", 4),
        dtype("uint64", 8),
        dtype("float16", 2),
        dtype("bfloat16", 2),
        dtype("float128", 16),
        dtype("complex32", 4),
        dtype("complex64", 8),
        dtype("complex128", 16),
        dtype("complex256", 32),
        dtype("float8_e4m3fn", 1),
        dtype("float8_e4m3fnuz", 1),
        dtype("float8_e5m2", 1),
        dtype("float8_e5m2fnuz", 1),
        dtype("float8_e8m0fnu", 1),
        dtype("float4_e2m1fn_x2", 1),
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|dtype| dtype.name == name).copied()
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        self.size.into()
    }
}

impl std::str::FromStr for DType {
    type Err = String;

    /// Also takes the name as torch prints it.
    fn from_str(name: &str) -> Result<Self, String> {
        Self::from_name(name.trim_start_matches("torch.")).ok_or_else(|| {
            format!("{name:?} is not an element type, such as uint16, int64 or bfloat16")
        })
    }
}

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
