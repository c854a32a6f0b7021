//! A connection to one store. Each process has its own, with a runtime that runs only while a call
//! waits.

use std::{env, str::FromStr, sync::Arc, time::Duration};

use http::Uri;
use object_store::{
    ClientOptions, GetOptions, GetResult, ObjectMeta, ObjectStore, RetryConfig,
    http::HttpBuilder,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};
use tokio::{
    runtime::{self, Runtime},
    sync::Semaphore,
};

use super::{aws, azure, google, transport::Transport};
use crate::{
    error::{Error, Result, usage},
    store::changed,
};

/// At a time, in each process.
pub const REQUESTS: usize = 64;

const SECRETS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_TOKEN",
    "GOOGLE_BEARER_TOKEN",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    S3,
    Google,
    Azure,
    Web,
}

impl Service {
    pub fn of(scheme: &str) -> Result<Self> {
        match scheme {
            "s3" => Ok(Self::S3),
            "gs" => Ok(Self::Google),
            "az" => Ok(Self::Azure),
            "http" | "https" => Ok(Self::Web),
            _ => Err(usage!(
                "{scheme}:// cannot be read; only paths, s3://, gs://, az:// and http(s):// can"
            )),
        }
    }

    /// What tells apart two stores with buckets of the same name.
    pub fn endpoint(self) -> Vec<Option<String>> {
        match self {
            Self::S3 => aws::endpoint(),
            Self::Google => vec![google::endpoint()],
            Self::Azure => azure::endpoint(),
            Self::Web => Vec::new(),
        }
    }
}

/// A variable that is set to nothing counts as unset, as templates of deployments leave many so.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The library's settings that variables with this prefix give.
pub fn settings<K: FromStr>(prefix: &str) -> impl Iterator<Item = (K, String)> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(move |name| name.starts_with(prefix))
        .filter_map(|name| Some((name.to_ascii_lowercase().parse().ok()?, variable(&name)?)))
}

pub fn client_options() -> ClientOptions {
    ClientOptions::new()
        // Only an address that the user wrote with http:// makes use of this.
        .with_allow_http(true)
        .with_read_timeout(Duration::from_secs(15))
        // A slow link is fine, as long as it is not silent.
        .with_timeout_disabled()
}

#[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
pub fn install_tls() {
    // It fails only if there is one already.
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// [`Transport`] does the retries.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// A store as its service's module has set it up.
pub struct Bucket<S> {
    pub store: S,
    /// How to give credentials, if there are none.
    pub advice: Option<&'static str>,
}

/// Where an object is.
#[derive(Clone)]
pub struct Location {
    pub key: Path,
    /// Of a web server's. The library would escape it in its own way, and ask for another file.
    pub address: Option<Uri>,
}

pub struct Client {
    store: Arc<dyn ObjectStore>,
    /// A web server has none.
    lister: Option<Arc<dyn PaginatedListStore>>,
    advice: Option<&'static str>,
    pub requests: Semaphore,
    pub runtime: Runtime,
}

impl Client {
    pub fn new(service: Service, origin: &str) -> Result<Self> {
        install_tls();
        let (_, name) = origin.split_once("://").expect("it is a URL");
        let client = match service {
            Service::S3 => aws::connect(name).and_then(Self::of_bucket),
            Service::Google => google::connect(name).and_then(Self::of_bucket),
            Service::Azure => azure::connect(name).and_then(Self::of_bucket),
            Service::Web => Self::of_web(origin),
        };
        client.map_err(|error| error.at(format_args!("cannot use {origin}")))
    }

    fn of_bucket<S: ObjectStore + PaginatedListStore>(bucket: Bucket<S>) -> Result<Self> {
        let store = Arc::new(bucket.store);
        Ok(Self { lister: Some(store.clone()), advice: bucket.advice, ..Self::of_store(store)? })
    }

    fn of_web(url: &str) -> Result<Self> {
        let builder = HttpBuilder::new().with_url(url).with_client_options(client_options());
        let builder = builder.with_retry(no_retries()).with_http_connector(Transport::default());
        Self::of_store(Arc::new(builder.build().map_err(misconfigured)?))
    }

    fn of_store(store: Arc<dyn ObjectStore>) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { store, lister: None, advice: None, requests: Semaphore::new(REQUESTS), runtime })
    }

    pub async fn get(
        &self,
        at: &Location,
        mut options: GetOptions,
    ) -> object_store::Result<GetResult> {
        if let Some(address) = &at.address {
            options.extensions.insert(address.clone());
        }
        self.store.get_opts(&at.key, options).await
    }

    /// Gives `take` the objects whose keys start so, page by page, for as long as it returns true.
    pub async fn list(
        &self,
        start: &str,
        max_keys: Option<usize>,
        mut take: impl FnMut(&[ObjectMeta]) -> bool,
    ) -> object_store::Result<()> {
        let Some(lister) = &self.lister else { return Ok(()) };
        let mut options = PaginatedListOptions { max_keys, ..PaginatedListOptions::default() };
        loop {
            let start = Some(start).filter(|start| !start.is_empty());
            let page = lister.list_paginated(start, options.clone()).await?;
            // Azure ends with an empty marker. A page with no objects is not the end.
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if !take(&page.result.objects) || options.page_token.is_none() {
                return Ok(());
            }
        }
    }

    pub async fn has_any(&self, start: &str) -> object_store::Result<bool> {
        let mut found = false;
        let take = |page: &[ObjectMeta]| {
            found = !page.is_empty();
            !found
        };
        self.list(start, Some(1), take).await?;
        Ok(found)
    }

    pub fn explain(&self, error: object_store::Error) -> Error {
        let text = describe(&error);
        let is_refusal = ["401 Unauthorized", "403 Forbidden"].iter().any(|it| text.contains(it));
        match (error, self.advice) {
            (object_store::Error::Precondition { .. }, _) => changed(),
            (object_store::Error::NotSupported { .. }, _) => usage!(
                "its server does not answer requests for ranges; use one that does, such as nginx"
            ),
            (_, Some(advice)) if is_refusal => {
                Error::Unreachable(format!("{text}; no credentials were given: {advice}"))
            }
            _ => Error::Unreachable(text),
        }
    }
}

pub fn misconfigured(error: object_store::Error) -> Error {
    Error::Usage(describe(&error))
}

/// With its root cause, and without secrets.
fn describe(error: &object_store::Error) -> String {
    let mut text = error.to_string();
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
    if let Some(root) = causes.last().map(ToString::to_string).filter(|root| !text.contains(root)) {
        text = format!("{text}: {root}");
    }
    // The rest of an error's body may repeat the token and the signature.
    if let Some((before, body)) = text.split_once('<') {
        let tag = |name| body.split_once(&format!("<{name}>"))?.1.split('<').next();
        let told: Vec<_> = ["Code", "Message"].into_iter().filter_map(tag).collect();
        text = format!("{before}{}", told.join(": "));
    }
    // So may the query of a URL.
    let bare = |word| match str::split_once(word, '?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    };
    text = text.split(' ').map(bare).collect::<Vec<_>>().join(" ");
    for secret in SECRETS.into_iter().filter_map(variable).filter(|secret| secret.len() > 3) {
        text = text.replace(&secret, "[secret]");
    }
    text
}
