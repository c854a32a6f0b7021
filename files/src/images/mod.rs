//! Images: folders of them as a format, and the field that the option `image` decodes.

mod field;
pub mod folder;

pub use self::field::{Batch, ImageField};
