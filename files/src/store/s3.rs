//! S3, through `object_store`. Each process has a client and a runtime of its own, which runs only
//! while a call waits.

use std::{
    env, mem,
    path::Path,
    process,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, future, stream};
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path as Key,
};
use tokio::runtime::{self, Runtime};

use super::{Found, Listed, Stamp, changed};
use crate::{
    error::{Error, Result, usage},
    pattern::Matcher,
};

const TRIES: usize = 5;
/// Requests at a time, in each process.
const CONCURRENCY: usize = 16;
/// A long read is split, so that its parts come side by side.
const PART: usize = 8 << 20;

const SECRETS: [&str; 3] = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"];
const CREDENTIALS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];

pub struct Prefix {
    bucket: String,
    /// Empty, or with a slash at its end.
    root: String,
    client: Mutex<Option<(u32, Arc<Client>)>>,
}

struct Client {
    store: AmazonS3,
    runtime: Runtime,
}

pub struct Object {
    client: Arc<Client>,
    key: Key,
    etag: Option<String>,
}

impl Prefix {
    /// From what follows `s3://`. Also returns the pattern below the prefix.
    pub fn of(url: &str) -> Result<(Self, String)> {
        let (bucket, key) = url.split_once('/').unwrap_or((url, ""));
        let plain = key.find(['*', '?', '[', '{']);
        let end = key[..plain.unwrap_or(key.len())].rfind('/').map_or(0, |slash| slash + 1);
        let (root, rest) = key.split_at(end);
        let mut prefix = Self { bucket: bucket.into(), root: root.into(), client: None.into() };
        if plain.is_none() && !rest.is_empty() {
            let found = prefix.look_up(&[rest.into()]);
            prefix.disconnect();
            if let [Found::Folder] = found?[..] {
                prefix.root = format!("{key}/");
                return Ok((prefix, String::new()));
            }
        }
        Ok((prefix, rest.trim_end_matches('/').into()))
    }

    pub fn url(&self, path: &Path) -> String {
        format!("s3://{}/{}{}", self.bucket, self.root, path.display())
    }

    fn key(&self, path: &Path) -> Result<Key> {
        Key::parse(format!("{}{}", self.root, path.display())).map_err(|error| usage!("{error}"))
    }

    pub fn disconnect(&self) {
        if let Ok(mut kept) = self.client.try_lock() {
            *kept = None;
        }
    }

    fn client(&self) -> Result<Arc<Client>> {
        // After a fork, the thread that holds the lock may be gone.
        let Ok(mut kept) = self.client.try_lock() else {
            return Client::new(&self.bucket).map(Arc::new);
        };
        // A fork has none of the threads and must touch none of the connections, even to close them.
        mem::forget(kept.take_if(|(pid, _)| *pid != process::id()));
        if kept.is_none() {
            *kept = Some((process::id(), Arc::new(Client::new(&self.bucket)?)));
        }
        Ok(kept.as_ref().expect("it was just made").1.clone())
    }

    fn listed(&self, object: ObjectMeta) -> Listed {
        let key = object.location.as_ref();
        let path = key.strip_prefix(&self.root).unwrap_or(key).into();
        Listed { path, size: object.size, stamp: Stamp::ETag(object.e_tag) }
    }

    pub fn look_up(&self, names: &[String]) -> Result<Vec<Found>> {
        let client = self.client()?;
        let one = async |name: &String| {
            let (key, failed) =
                (self.key(name.as_ref())?, |e| explain(e).at(self.url(name.as_ref())));
            match client.store.head(&key).await {
                // Some stores answer for a folder as for an empty object.
                Ok(object) if object.size > 0 => Ok(Found::File(self.listed(object))),
                // An answer to HEAD has no body to give a refusal's cause, and a listing has.
                answer => match (
                    listing(|| async { client.store.list(Some(&key)).try_next().await }).await,
                    answer,
                ) {
                    (Ok(Some(_)), _) => Ok(Found::Folder),
                    (_, Ok(object)) => Ok(Found::File(self.listed(object))),
                    (Ok(None), Err(object_store::Error::NotFound { .. })) => Ok(Found::Nothing),
                    (Err(error), _) | (_, Err(error)) => Err(failed(error)),
                },
            }
        };
        client.runtime.block_on(stream::iter(names).map(one).buffered(CONCURRENCY).try_collect())
    }

    pub fn walk(&self, matcher: &Matcher) -> Result<Vec<Listed>> {
        let (client, root) = (self.client()?, self.key(Path::new(""))?);
        let files = listing(|| {
            let all = client.store.list(Some(&root)).map_ok(|object| self.listed(object));
            all.try_filter(|file| future::ready(matcher.takes(&file.path))).try_collect()
        });
        client.runtime.block_on(files).map_err(|error| explain(error).at(self.url(Path::new(""))))
    }

    pub fn open(&self, file: &Listed) -> Result<Object> {
        let etag = if let Stamp::ETag(etag) = &file.stamp { etag.clone() } else { None };
        Ok(Object { client: self.client()?, key: self.key(&file.path)?, etag })
    }
}

/// The library tries a listing again only until its headers have come, and not if its body fails.
async fn listing<T, F>(list: impl Fn() -> F) -> object_store::Result<T>
where
    F: Future<Output = object_store::Result<T>>,
{
    for _ in 1..TRIES {
        match list().await {
            Err(error) if error.to_string().contains("list response body") => {}
            result => return result,
        }
    }
    list().await
}

fn is_anonymous() -> bool {
    let instance = env::var("AWS_EC2_METADATA_DISABLED");
    !instance.is_ok_and(|disabled| disabled.eq_ignore_ascii_case("false"))
        && CREDENTIALS.iter().all(|name| env::var_os(name).is_none())
}

impl Client {
    #[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
    fn new(bucket: &str) -> Result<Self> {
        // It fails only if there is one already.
        let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
        let backoff =
            BackoffConfig { max_backoff: Duration::from_secs(5), base: 3.0, ..Default::default() };
        let retry = RetryConfig { backoff, max_retries: TRIES - 1, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
        for (key, value) in [
            // Only an endpoint that the user wrote with http:// makes use of this.
            (ClientConfigKey::AllowHttp, "true"),
            (ClientConfigKey::ReadTimeout, "15s"),
            // A slow link is fine, as long as it is not silent.
            (ClientConfigKey::Timeout, "1h"),
        ] {
            if env::var_os(format!("AWS_{}", key.as_ref().to_uppercase())).is_none() {
                builder = builder.with_config(AmazonS3ConfigKey::Client(key), value);
            }
        }
        // Otherwise it would ask the instance metadata address, which nobody has told it to.
        if is_anonymous() {
            builder = builder.with_skip_signature(true);
        }
        let store = builder.build().map_err(|error| usage!("cannot use S3: {}", explain(error)))?;
        Ok(Self { store, runtime: runtime::Builder::new_current_thread().enable_all().build()? })
    }
}

impl Object {
    pub fn fill(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        let parts = reads
            .iter_mut()
            .flat_map(|(start, into)| (*start..).step_by(PART).zip(into.chunks_mut(PART)));
        let all = stream::iter(parts).map(|(start, into)| self.get(start, into));
        self.client.runtime.block_on(all.buffer_unordered(CONCURRENCY).try_collect())
    }

    async fn get(&self, start: u64, mut into: &mut [u8]) -> Result<()> {
        let range = Some((start..start + into.len() as u64).into());
        let options = GetOptions { range, if_match: self.etag.clone(), ..GetOptions::default() };
        let answer = self.client.store.get_opts(&self.key, options).await;
        let mut body = answer.map_err(explain)?.into_stream();
        let wrong =
            || Error::Unreachable("the store did not send the bytes that it was asked for".into());
        while let Some(bytes) = body.try_next().await.map_err(explain)? {
            into.split_off_mut(..bytes.len()).ok_or_else(wrong)?.copy_from_slice(&bytes);
        }
        if into.is_empty() { Ok(()) } else { Err(wrong()) }
    }
}

fn explain(error: object_store::Error) -> Error {
    if let object_store::Error::Precondition { .. } = error {
        return changed();
    }
    let mut text = error.to_string();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    if let Some(root) = causes.last().map(ToString::to_string).filter(|root| !text.contains(root)) {
        text = format!("{text}: {root}");
    }
    // The rest of an error's body may repeat the token and the signature.
    if let Some((before, body)) = text.split_once('<') {
        let tag = |name| body.split_once(&format!("<{name}>"))?.1.split('<').next();
        let told: Vec<_> = ["Code", "Message"].into_iter().filter_map(tag).collect();
        text = format!("{before}{}", told.join(": "));
    }
    for secret in SECRETS.iter().filter_map(|name| env::var(name).ok()).filter(|s| s.len() > 3) {
        text = text.replace(&secret, "[secret]");
    }
    if is_anonymous() && text.contains("403") {
        text += "; no credentials were given: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                 AWS_EC2_METADATA_DISABLED=false for an instance's role";
    }
    Error::Unreachable(text)
}
