//! A `tokenizer.json`.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex, Weak},
};

use sha2::{Digest, Sha256};
use tokenizers::EncodeOptions;

use crate::{
    activity::{self, Heartbeat, Running},
    cache::Cache,
    error::{Error, Result, bad, usage},
    index::{
        hex,
        progress::{Progress, Report},
    },
    limits,
    options::{Options, Token},
    panics::parsing,
    store::hub,
};

/// A longer text is encoded in chunks, which bounds the tokeniser's memory.
const CHUNK: usize = 1 << 20;
/// The text on each side of a chunk's end that has to agree with a token's ending there.
const CONTEXT: usize = 1 << 10;
const ENDS_TRIED: usize = 64;

/// Those in use, by their digests or their names on the hub. A thousand parts may name one.
static LOADED: Mutex<Vec<(String, Weak<Tokenizer>)>> = Mutex::new(Vec::new());

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Of its file.
    pub digest: String,
}

impl Tokenizer {
    /// The one that the options name, if any. It turns their `bos` and `eos` into ids.
    pub fn of(
        options: &mut Options,
        cache: &Cache,
        report: Report<'_>,
    ) -> Result<Option<Arc<Self>>> {
        let name = options.tokenizer.clone().filter(|_| options.callable().is_none());
        let load = |name: String| {
            Self::load(&name, cache, report)
                .map_err(|error| usage!("the tokenizer {name:?} cannot be loaded: {error}"))
        };
        let tokenizer = name.map(load).transpose()?;
        for (option, token) in [("bos", &mut options.bos), ("eos", &mut options.eos)] {
            if let Some(token) = token {
                let id = look_up(token, tokenizer.as_deref()).map_err(|error| error.at(option))?;
                *token = Token::Id(id);
            }
        }
        Ok(tokenizer)
    }

    fn load(name: &str, cache: &Cache, report: Report<'_>) -> Result<Arc<Self>> {
        if hub::is_name(name) {
            return shared(name, || {
                let (model, cache) = (name.to_owned(), cache.clone());
                let download = Running::start(move || hub::tokenizer(&model, &cache))?;
                Self::parse(&download.wait(&mut |Heartbeat { warnings, .. }| {
                    report(Progress { warnings, ..Progress::default() })
                })?)
            });
        }
        let path = Path::new(name);
        let bytes = match path.is_dir() {
            true => read(&path.join(hub::FILE)).map_err(|error| error.at(hub::FILE))?,
            false => read(path)?,
        };
        shared(&hex(&Sha256::digest(&bytes)), || Self::parse(&bytes))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let inner = parsing(|| {
            tokenizers::from_bytes(json).map_err(|error| {
bad!("the tokenizers crate cannot read it: {error}; if it is a valid {}, use it in a callable", hub::FILE)})
        })?;
        Ok(Self { inner, digest: hex(&Sha256::digest(bytes)) })
    }

    /// Gives `each` the text's ids, a chunk at a time.
    pub fn encode(&self, text: &str, each: &mut dyn FnMut(&[tokenizers::Token])) -> Result<()> {
        // A chunk is encoded with some text before it, whose tokens are `known`.
        let (mut start, mut known) = (0, 0);
        loop {
            let rest = &text[start..];
            if rest.len() <= CHUNK + CONTEXT {
                each(self.ids(rest)?.get(known..).unwrap_or_default());
                return Ok(());
            }
            let (context, end, count) = self.chunk_end(rest)?;
            each(self.ids(&rest[..end])?.get(known..).unwrap_or_default());
            (start, known) = (start + context, count);
            activity::step();
        }
    }

    fn ids(&self, text: &str) -> Result<Vec<tokenizers::Token>> {
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let mut ids = Vec::with_capacity(text.len() / 3);
        parsing(|| {
            let result = self.inner.encode_into(text, &options, &mut ids);
            result.map_err(|error| bad!("the tokenizer failed: {error}"))
        })?;
        Ok(ids)
    }

    /// Finds a place near the end of a chunk where a token ends whatever follows. Returns where its
    /// context starts, the place, and the tokens of the context.
    fn chunk_end(&self, text: &str) -> Result<(usize, usize, usize)> {
        let boundary = |offset| (0..=offset).rfind(|&it| text.is_char_boundary(it)).unwrap_or(0);
        let bytes = text.as_bytes();
        let is_word_end = |&it: &usize| bytes[it] == b' ' && !bytes[it - 1].is_ascii_whitespace();
        let words = (CHUNK / 2..CHUNK).rev().filter(is_word_end).take(ENDS_TRIED);
        for end in words.chain((CHUNK - ENDS_TRIED..CHUNK).map(boundary)) {
            let (start, after) = (boundary(end - CONTEXT), boundary(end + CONTEXT));
            let before = self.ids(&text[start..end])?;
            if self.ids(&text[start..after])?.starts_with(&before) {
                return Ok((start, end, before.len()));
            }
        }
        Ok((boundary(CHUNK), boundary(CHUNK), 0))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    limits::check_piece("it", fs::metadata(path)?.len())?;
    Ok(fs::read(path)?)
}

fn shared(key: &str, load: impl FnOnce() -> Result<Tokenizer>) -> Result<Arc<Tokenizer>> {
    let find = |all: &[(String, Weak<_>)]| all.iter().find(|it| it.0 == key)?.1.upgrade();
    // After a fork, the thread that holds the lock may be gone.
    if let Some(known) = LOADED.try_lock().ok().and_then(|all| find(&all)) {
        return Ok(known);
    }
    let tokenizer = Arc::new(load()?);
    if let Ok(mut all) = LOADED.try_lock() {
        all.retain(|(_, known)| known.strong_count() > 0);
        all.push((key.into(), Arc::downgrade(&tokenizer)));
    }
    Ok(tokenizer)
}

fn look_up(token: &Token, tokenizer: Option<&Tokenizer>) -> Result<u32, Error> {
    match (token, tokenizer) {
        (&Token::Id(id), _) if i32::try_from(id).is_err() => {
            Err(usage!("{id} does not fit in int32"))
        }
        (&Token::Id(id), Some(own)) if own.inner.id_to_token(id).is_none() => {
            Err(usage!("the tokenizer has no token with the id {id}"))
        }
        (&Token::Id(id), _) => Ok(id),
        (Token::Text(text), Some(own)) => {
            own.inner.token_to_id(text).ok_or_else(|| usage!("the tokenizer has no token {text:?}"))
        }
        (Token::Text(text), None) => {
            Err(usage!("only a tokenizer.json can look up {text:?}; pass the token's id"))
        }
    }
}
