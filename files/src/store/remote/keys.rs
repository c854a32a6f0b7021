//! Keys in a listing that are no file's name.
//!
//! `object_store` fails a whole listing for one key that it cannot address, such as `logs//a`, and
//! takes the folder marker `a/` for the file `a`. So such keys are masked before it sees them.

use std::path::{Path, PathBuf};

use object_store::{ObjectMeta, path::Path as Key};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// It starts with a character for private use.
const MASK: &str = "\u{f8ff}masked:";

/// `tag` is the element of the XML that holds a key.
pub fn mask(listing: &str, tag: &str) -> String {
    let (open, close) = (format!("<{tag}>"), format!("</{tag}>"));
    let mut pieces = listing.split(&open);
    let mut masked = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (key, rest) = piece.split_at(piece.find(&close).unwrap_or(0));
        masked += &open;
        let text = quick_xml::escape::unescape(key).unwrap_or(key.into());
        if Key::parse(&text).is_ok_and(|parsed| parsed.as_ref() == text) {
            masked += key;
        } else {
            masked += MASK;
            masked.extend(utf8_percent_encode(&text, NON_ALPHANUMERIC));
        }
        masked += rest;
    }
    masked
}

pub fn unmask(key: &str) -> Option<String> {
    Some(percent_decode_str(key.strip_prefix(MASK)?).decode_utf8_lossy().into_owned())
}

/// What consoles, Hadoop and Spark put in place of a folder.
pub fn is_marker(object: &ObjectMeta) -> bool {
    let key = object.location.as_ref();
    unmask(key).is_some_and(|key| key.ends_with('/'))
        || (object.size == 0 && key.ends_with("_$folder$"))
}

/// Without empty parts, as a glob would be written for it.
pub fn tidy(path: &Path) -> PathBuf {
    path.components().collect()
}
