use std::{
    fmt, fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};
use shardfeed_proto::token;
use tonic::metadata::AsciiMetadataValue;

use crate::Error;

/// What a server with `--token-file` asks for.
#[derive(Clone, Deserialize, Serialize)]
pub struct Token {
    source: Source,
    /// A rotation may leave the file empty for a moment.
    #[serde(skip)]
    last_good: Arc<Mutex<Option<AsciiMetadataValue>>>,
}

#[derive(Clone, Deserialize, Serialize)]
enum Source {
    Text(String),
    File(PathBuf),
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Text(_) => f.write_str("the token"),
            Source::File(path) => path.display().fmt(f),
        }
    }
}

impl Token {
    pub fn text(token: String) -> Self {
        Self { source: Source::Text(token), last_good: Arc::default() }
    }

    /// It is read for each call, so it can be rotated. Of several lines, the last counts.
    pub fn file(path: PathBuf) -> Self {
        Self { source: Source::File(path), last_good: Arc::default() }
    }

    pub(crate) fn header(&self) -> Result<AsciiMetadataValue, Error> {
        // After a fork, the lock may be held by a thread that no longer exists.
        let last_good = self.last_good.try_lock().ok();
        match (self.read(), last_good) {
            (Ok(header), Some(mut last)) => Ok(last.insert(header).clone()),
            (Ok(header), None) => Ok(header),
            (Err(why), last) => last
                .and_then(|last| last.clone())
                .ok_or_else(|| Error::Invalid(format!("cannot use {self:?}: {why}"))),
        }
    }

    fn read(&self) -> Result<AsciiMetadataValue, String> {
        let bytes = match &self.source {
            Source::Text(text) => text.clone().into_bytes(),
            Source::File(path) => fs::read(path).map_err(|error| error.to_string())?,
        };
        let token = token::parse(&bytes)?.pop().unwrap_or_default();
        let mut header =
            AsciiMetadataValue::try_from(format!("Bearer {token}")).expect("it is ASCII");
        header.set_sensitive(true);
        Ok(header)
    }
}
