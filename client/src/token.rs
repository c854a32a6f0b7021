use std::{fmt, fs, path::PathBuf};

use serde::{Deserialize, Serialize};
use shardfeed_proto::token;
use tonic::metadata::AsciiMetadataValue;

use crate::Error;

/// What a server with `--token-file` asks for.
#[derive(Clone, Deserialize, Serialize)]
pub enum Token {
    Text(String),
    /// It is read for each call, so it can be rotated. Of several lines, the last counts.
    File(PathBuf),
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("the token"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

impl Token {
    pub(crate) fn header(&self) -> Result<AsciiMetadataValue, Error> {
        let unusable = |why: String| Error::Invalid(format!("cannot use {self:?}: {why}"));
        let bytes = match self {
            Self::Text(text) => text.clone().into_bytes(),
            Self::File(path) => fs::read(path).map_err(|error| unusable(error.to_string()))?,
        };
        let token = token::parse(&bytes).map_err(unusable)?.pop().unwrap_or_default();
        let mut header =
            AsciiMetadataValue::try_from(format!("Bearer {token}")).expect("it is ASCII");
        header.set_sensitive(true);
        Ok(header)
    }
}
