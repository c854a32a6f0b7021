//! The field that holds images, and their way into a batch.

use std::sync::Arc;

use shardfeed_proto::mix::mix;

use crate::{
    Format, Index, Misread, Reader, Row,
    error::{Result, bad, usage},
    options::Image,
    panics::{catching_bugs, parsing},
    schema::{Kind, Number, Style, Type},
};

/// The ends of the names of tar members that hold images.
const MEMBERS: [&str; 4] = ["jpg", "jpeg", "png", "webp"];
/// Keeps the images' draws apart from those of the generators that a batch's seed also seeds.
const DRAWS: u64 = 4;

#[derive(Clone, PartialEq)]
pub struct ImageField {
    /// With dots if it is nested.
    name: String,
    options: Image,
}

/// The images of a batch's rows.
pub struct Batch<'a> {
    pub field: &'a Type,
    pub options: &'a Image,
    /// Each one's bytes, the shape of its tensor, and its seed.
    pub each: Vec<(&'a [u8], [u64; 3], u64)>,
}

/// Its bytes, if it is a column of them or of Hugging Face's images.
fn bytes_of(field: &Type) -> Option<&Type> {
    match (&field.kind, field.fields()) {
        (Kind::Bytes, _) => Some(field),
        (_, fields) if fields.iter().all(|(name, _)| name == "bytes" || name == "path") => {
            fields.iter().map(|(_, of)| of).find(|of| matches!(of.kind, Kind::Bytes))
        }
        _ => None,
    }
}

/// All that may hold images.
fn candidates<'a>(prefix: &str, of: &'a Type) -> Vec<(String, &'a Type)> {
    let within = |(name, field): &'a (String, Type)| match bytes_of(field) {
        Some(_) => vec![(format!("{prefix}{name}"), field)],
        None => candidates(&format!("{prefix}{name}."), field),
    };
    of.fields().iter().flat_map(within).collect()
}

fn value<'a>(field: &Type, row: Row<'a>) -> Option<&'a [u8]> {
    bytes_of(field).filter(|of| !row.is_null(of)).map(|of| &row.values(of)[row.extent(of)])
}

impl ImageField {
    /// `None` without the option, or without rows.
    pub fn of(index: &Index) -> Result<Option<Self>> {
        let Some(options) = index.options.image.as_ref().filter(|_| index.samples() > 0) else {
            return Ok(None);
        };
        let mut found = candidates("", &index.schema);
        let all = Vec::from_iter(index.fields().into_iter().map(|field| field.name));
        if let Some(wanted) = &options.field {
            found.retain(|(name, _)| name == wanted);
        } else if let Kind::Struct(_, Style::Members) = index.schema.kind {
            found.retain(|(name, _)| {
                name.rsplit('.').next().is_some_and(|it| MEMBERS.contains(&it))
            });
        } else if found.len() > 1 {
            let block = Reader::new(Arc::new(index.clone())).decode(0, &mut |_| Ok(()));
            index.store.disconnect();
            let block = block.map_err(|error| error.at(index.name(index.blocks[0].file)))?;
            let block = &block.pieces().concat();
            let rows = (0..index.blocks[0].rows() as usize).map(|index| Row { block, index });
            found.retain(|(_, of)| {
                rows.clone().filter_map(|row| value(of, row)).any(shardfeed_images::is_image)
            });
        }
        match (&found[..], &options.field) {
            ([(name, _)], _) => Ok(Some(Self { name: name.clone(), options: options.clone() })),
            ([], Some(wanted)) => Err(usage!(
                "image names the field {wanted:?}, which holds no bytes; there are {all:?}"
            )),
            ([], None) => Err(usage!(
                "no field seems to hold images; name one of {all:?} with \"field\" in image"
            )),
            _ => {
                let names = Vec::from_iter(found.iter().map(|(name, _)| name));
                Err(usage!("{names:?} all hold images; name one with \"field\" in image"))
            }
        }
    }

    /// The schema as it is after decoding.
    pub fn delivered(&self, schema: &Type) -> Type {
        fn replace(of: &mut Type, slot: usize, new: &Type) {
            match &mut of.kind {
                _ if of.slot == slot => *of = new.clone(),
                Kind::Struct(fields, _) => {
                    fields.iter_mut().for_each(|it| replace(&mut it.1, slot, new))
                }
                _ => {}
            }
        }
        let [width, height] = self.options.size.map_or([None; 2], |it| it.dimensions().map(Some));
        let number =
            Type { kind: Kind::Number(Number::plain(self.options.dtype())), ..Type::default() };
        let list = |of: Type, length: Option<u32>| Type {
            kind: Kind::List(of.into(), length.map(u64::from)),
            ..Type::default()
        };
        let mut delivered = schema.clone();
        replace(
            &mut delivered,
            self.find(schema).slot,
            &[width, height, Some(3)].into_iter().fold(number, list),
        );
        delivered
    }

    fn find<'a>(&self, schema: &'a Type) -> &'a Type {
        candidates("", schema)
            .into_iter()
            .find(|it| it.0 == self.name)
            .expect("it was found there")
            .1
    }

    /// `place` gives a row's offset in the whole batch, which has this seed.
    pub fn batch<'a>(
        &'a self,
        index: &'a Index,
        rows: &[Row<'a>],
        (seed, place): (u64, &dyn Fn(usize) -> usize),
    ) -> Result<Batch<'a>, Misread> {
        let (field, options) = (self.find(&index.schema), &self.options);
        let one = |(offset, &row): (usize, &Row<'a>)| {
            let read = || {
                let bytes =
                    value(field, row).ok_or_else(|| bad!("it has no image in {:?}", self.name))?;
                let shape = guarded(|| shardfeed_images::shape(bytes, options))?;
                Ok((bytes, shape, mix(mix(seed, DRAWS), place(offset) as u64)))
            };
            read().map_err(|error| Misread { offset, error })
        };
        Ok(Batch {
            field,
            options,
            each: rows.iter().enumerate().map(one).collect::<Result<_, _>>()?,
        })
    }
}

fn guarded<T>(decode: impl FnOnce() -> Result<T, shardfeed_images::Error>) -> Result<T> {
    catching_bugs(|| parsing(|| decode().map_err(|error| bad!("{error}"))))?
}

impl Batch<'_> {
    /// The bytes of one image's tensor.
    pub fn size(&self, offset: usize) -> usize {
        self.each[offset].1.iter().product::<u64>() as usize * self.options.dtype().size()
    }

    pub fn decode(&self, offset: usize, tensor: &mut [u8]) -> Result<(), Misread> {
        let (bytes, _, seed) = self.each[offset];
        guarded(|| shardfeed_images::decode(bytes, self.options, seed, tensor))
            .map_err(|error| Misread { offset, error })
    }
}

impl Index {
    /// Says where in its file a sample is whose image cannot be decoded.
    pub fn place_image(&self, sample: u64, Misread { offset, error }: Misread) -> Misread {
        let row = (self.format != Format::Images).then(|| self.row_in_file(sample));
        Misread {
            offset,
            error: row.into_iter().fold(error, |it, row| it.at(format!("row {row}"))),
        }
    }
}
