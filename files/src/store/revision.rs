//! What can be seen cheaply of whether a file has been rewritten.

use sha2::{Digest, Sha256};

use super::{Listed, Object, Stamp};
use crate::error::Result;

/// So many ranges of so many bytes are read, at equal distances from a file's start to its end.
const RANGES: u64 = 6;
const RANGE_BYTES: u64 = 512;

/// Equal for equal bytes, wherever they lie and whenever they were written.
pub type Revision = [u8; 32];

impl Listed {
    /// A digest of the size, and of an object's ETag or a few ranges of a local file.
    pub fn revision(&self, object: &Object) -> Result<Revision> {
        let mut digest = Sha256::new_with_prefix(self.size.to_le_bytes());
        match &self.stamp {
            Stamp::Version(etag) => digest.update(etag.as_deref().unwrap_or_default()),
            Stamp::Unaddressable => {}
            Stamp::Modified(..) if self.size <= RANGES * RANGE_BYTES => {
                digest.update(object.read(0, self.size)?);
            }
            Stamp::Modified(..) => {
                let last = self.size - RANGE_BYTES;
                let starts = (0..RANGES).rev().map(|steps| last - last / (RANGES - 1) * steps);
                // A disk can then fetch them all at once.
                object.will_need(starts.clone().map(|start| start..start + RANGE_BYTES));
                for start in starts {
                    digest.update(object.read(start, RANGE_BYTES)?);
                }
            }
        }
        Ok(digest.finalize().into())
    }

    /// Adds what is known of its contents without a look at them.
    pub fn add_unread(&self, digest: &mut Sha256) {
        digest.update(self.size.to_le_bytes());
        if let Stamp::Version(Some(etag)) = &self.stamp {
            digest.update(etag);
        }
    }

    /// The size, and the modification time or the ETag, as one line.
    pub fn stamp(&self) -> String {
        match &self.stamp {
            Stamp::Modified(seconds, nanos) => format!("{} {seconds}.{nanos:09}\n", self.size),
            Stamp::Version(etag) => format!("{} {etag:?}\n", self.size),
            Stamp::Unaddressable => String::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_known_by_its_etag_and_is_not_read() {
        let of = |path: &str, etag: &str| {
            let file = Listed {
                path: path.into(),
                size: 9,
                stamp: Stamp::Version(Some(etag.into())),
                inode: None,
                is_fresh: false,
            };
            // Any read of this would fail.
            (file.revision(&Vec::new().into()).unwrap(), file.stamp())
        };
        assert_eq!(of("a", "one"), of("b", "one"));
        assert_ne!(of("a", "one").0, of("a", "two").0);
        assert_ne!(of("a", "one").1, of("a", "two").1);
    }
}
