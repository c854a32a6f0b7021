//! A folder of class folders. Each file is one sample and one block, and indexing opens none.

use serde::{Deserialize, Serialize};
use shardfeed_proto::DType;

use crate::{
    column::Column,
    error::Result,
    limits::Allowance,
    options::Options,
    outline::{Access, Contents, Cut, FormatReader, Input, Outline},
    schema::{Kind, Number, Origin, Style, Type},
};

const IMAGE: &str = "image";
const LABEL: &str = "label";

#[derive(Deserialize, Serialize)]
pub struct Images {
    pub label: u32,
}

impl Images {
    /// The schema, and the fields that `columns` leaves out.
    pub fn schema(has_labels: bool, options: &Options) -> (Type, Vec<String>) {
        let of = |kind| Type::new(kind, Origin::default());
        let label =
            has_labels.then(|| (LABEL.into(), of(Kind::Number(Number::plain(DType::INT64)))));
        let all = [(IMAGE.to_owned(), of(Kind::Bytes))].into_iter().chain(label);
        let (wanted, unwanted): (Vec<_>, Vec<_>) = all.partition(|(name, _)| options.wants(name));
        (of(Kind::Struct(wanted, Style::Dict)), unwanted.into_iter().map(|it| it.0).collect())
    }

    pub fn cut(size: u64) -> Cut {
        Cut::new(1, size.max(1), 0..size)
    }
}

impl FormatReader for Images {
    /// Those of torchvision's `ImageFolder`, so that the samples are the same.
    const EXTENSIONS: &[&str] = &["jpg", "jpeg", "png", "webp", "bmp", "pgm", "ppm", "tif", "tiff"];
    const ACCESS: Access = Access::InPlace;
    const IS_DETECTED: bool = false;
    type Contents = Self;

    /// Of a file by itself.
    fn outline(input: &Input<'_>) -> Result<Outline<Self>> {
        let ((schema, unwanted), cuts) =
            (Self::schema(false, input.options), vec![Self::cut(input.object.size)]);
        Ok(Outline { schema, unwanted, warnings: Vec::new(), cuts, contents: Self { label: 0 } })
    }
}

impl Contents for Images {
    fn decode(&self, input: &Input<'_>, _: &Cut, into: &mut Column<'_>) -> Result<()> {
        for field in &mut into.parts {
            if let Kind::Bytes = field.of.kind {
                Allowance::of_any_block(input.options.shuffle_window).check(input.object.size)?;
                field.bytes(&input.object.read(0, input.object.size)?)?;
            } else {
                field.integer(self.label.into())?;
            }
        }
        into.end_struct(1)
    }
}
