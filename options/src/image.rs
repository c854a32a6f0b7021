//! The value of the option `image`.

use clap::Arg;
use serde::{Deserialize, Deserializer, Serialize, de};
use shardfeed_proto::DType;

use crate::kinds::Kind;

const LONGEST_SIDE: u32 = 8192;

/// It goes into the fingerprint as JSON, without what is not set.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as {\"size\": 224}")]
pub struct Image {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Sides>,
    pub crop: Crop,
    #[serde(skip_serializing_if = "Option::is_none")]
    scale: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resize: Option<Sides>,
    pub flip: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    mean: Option<[f64; 3]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    std: Option<[f64; 3]>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Crop {
    Random,
    #[default]
    Center,
    None,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(untagged, expecting = "size and resize are a number of pixels, or [height, width]")]
pub enum Sides {
    One(u32),
    /// The height comes first.
    Two([u32; 2]),
}

impl Sides {
    /// The width, and then the height.
    pub fn dimensions(self) -> [u32; 2] {
        match self {
            Self::One(side) => [side; 2],
            Self::Two([height, width]) => [width, height],
        }
    }
}

impl Image {
    /// The least and the largest share of the area that a random crop takes.
    pub fn scale(&self) -> [f64; 2] {
        self.scale.unwrap_or([0.08, 1.0])
    }

    /// The least and the largest width of a random crop, over its height.
    pub fn ratio(&self) -> [f64; 2] {
        self.ratio.unwrap_or([3.0 / 4.0, 4.0 / 3.0])
    }

    /// For each channel, the factor and the offset that take a level from 0 to 255 to the output.
    pub fn normalization(&self) -> Option<[[f32; 2]; 3]> {
        let (mean, std) = self.mean.zip(self.std)?;
        Some([0, 1, 2].map(|it| [1.0 / 255.0 / std[it], -mean[it] / std[it]].map(|it| it as f32)))
    }

    pub fn dtype(&self) -> DType {
        if self.mean.is_some() { DType::FLOAT32 } else { DType::UINT8 }
    }

    fn checked(self) -> Result<Self, String> {
        let Self { size, crop, scale, ratio, resize, mean, std, .. } = self;
        let mut sides = size.into_iter().chain(resize).flat_map(Sides::dimensions);
        let is_range = |[least, most]: [f64; 2]| 0.0 < least && least <= most && most.is_finite();
        let covers = |(resize, size): (Sides, Sides)| {
            resize.dimensions().into_iter().zip(size.dimensions()).all(|(own, its)| own >= its)
        };
        let mut levels = mean.into_iter().chain(std).flatten();
        let cause = if sides.any(|side| !(1..=LONGEST_SIDE).contains(&side)) {
            &format!("a side has from 1 to {LONGEST_SIDE} pixels")
        } else if size.is_none() && (crop == Crop::Random || resize.is_some()) {
            "a random crop and resize need size"
        } else if crop != Crop::Random && scale.or(ratio).is_some() {
            "scale and ratio are for the crop \"random\""
        } else if crop != Crop::Center && resize.is_some() {
            "resize is for the crop \"center\""
        } else if !resize.zip(size).is_none_or(covers) {
            "resize cannot be less than size"
        } else if !is_range(self.scale()) || !is_range(self.ratio()) {
            "scale and ratio are each [least, most], and above 0"
        } else if mean.is_some() != std.is_some() {
            "mean and std go together"
        } else if levels.any(|it| !(0.0..=1.0).contains(&it))
            || std.is_some_and(|it| it.contains(&0.0))
        {
            "mean and std are on the scale from 0 to 1, and std is above 0"
        } else {
            return Ok(self);
        };
        Err(cause.into())
    }
}

impl Kind for Image {
    type Value = Self;
    const PYTHON_TYPE: &str = "Mapping[str, Any]";
    const PYTHON_CONVERSION: Option<&str> = Some("table");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("JSON").value_parser(|text: &str| {
            let hint = |error| format!("{error}; write it like '{{\"size\": 224}}'");
            serde_json::from_str::<Self>(text).map_err(hint)?.checked()
        })
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(from)?.checked().map(Some).map_err(de::Error::custom)
    }
}
