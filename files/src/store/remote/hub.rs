//! A model's `tokenizer.json` from the Hugging Face hub, under the variables of the hub's own client.

use std::{env, fs, path::PathBuf};

use http::{Request, StatusCode, header::AUTHORIZATION};
use object_store::client::{HttpConnector, HttpRequestBody};
use tokio::runtime;

use super::{
    client::{client_options, install_tls, misconfigured, variable},
    transport::Transport,
};
use crate::{
    activity,
    cache::{Cache, Key, Kind, Lookup},
    error::{Error, Result, usage},
};

pub const FILE: &str = "tokenizer.json";
const TRIES: u32 = 3;

/// Whether a text has the form `name` or `owner/name`.
pub fn is_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
            && word.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    };
    text.splitn(2, '/').all(is_word) && !text.ends_with(".json")
}

/// The hub's own if that answers, since it may have changed. Otherwise a copy from earlier.
pub fn tokenizer(model: &str, cache: &Cache) -> Result<Vec<u8>> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = format!("{}/{model}/resolve/main/{FILE}", endpoint.trim_end_matches('/'));
    let key = Key::new(Kind::Copy, &url);
    let copy = || copy_of_client(model).or_else(|| cache.read(&key, 0));
    let is_yes = |text: String| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase());
    if variable("HF_HUB_OFFLINE").is_some_and(is_yes) {
        return copy().ok_or_else(|| usage!("HF_HUB_OFFLINE is set, and it was never downloaded"));
    }
    let bytes = match download(&url) {
        Ok(bytes) => bytes,
        Err(error) => {
            let warning = format!("an earlier download of {model:?} is used, since {error}");
            return copy().inspect(|_| activity::warn(warning)).ok_or(error);
        }
    };
    if cache.read(&key, 0).is_some_and(|kept| kept != bytes) {
        cache.remove(&key);
    }
    if let Some(Lookup::Missing(Some(writer))) = cache.look_up(&key, 0) {
        writer.put(&bytes);
    }
    Ok(bytes)
}

fn home() -> Option<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").map(Into::into).or(Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(Into::into).or_else(|| Some(caches()?.join("huggingface")))
}

/// What Transformers, or another user of the hub's client, has downloaded.
fn copy_of_client(model: &str) -> Option<Vec<u8>> {
    let models = variable("HF_HUB_CACHE").map(Into::into).or_else(|| Some(home()?.join("hub")))?;
    let folder = models.join(format!("models--{}", model.replace('/', "--")));
    let commit = fs::read_to_string(folder.join("refs/main")).ok()?;
    fs::read(folder.join("snapshots").join(commit.trim()).join(FILE)).ok()
}

fn token() -> Option<String> {
    let file = || variable("HF_TOKEN_PATH").map(Into::into).or_else(|| Some(home()?.join("token")));
    variable("HF_TOKEN").or_else(|| fs::read_to_string(file()?).ok())
}

fn download(url: &str) -> Result<Vec<u8>> {
    install_tls();
    let transport = Transport { tries: Some(TRIES), key_tag: None };
    let client = transport.connect(&client_options()).map_err(misconfigured)?;
    let mut request = Request::get(url);
    if let Some(token) = token() {
        request = request.header(AUTHORIZATION, format!("Bearer {}", token.trim()));
    }
    let request = request
        .body(HttpRequestBody::empty())
        .map_err(|error| usage!("HF_ENDPOINT or HF_TOKEN cannot be used: {error}"))?;
    let unreachable = |error| Error::Unreachable(format!("the hub cannot be reached: {error}"));
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let answer = client.execute(request).await.map_err(unreachable)?;
        match answer.status() {
            StatusCode::OK => Ok(answer.into_body().bytes().await.map_err(unreachable)?.into()),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Err(usage!(
                "the hub answers {status}: it has no such model, or wants a token in HF_TOKEN"
            )),
            StatusCode::NOT_FOUND => Err(usage!("the hub has no model of that name with a {FILE}")),
            status => Err(Error::Unreachable(format!("the hub answers {status}"))),
        }
    })
}
