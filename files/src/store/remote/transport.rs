//! Every request to a store, or for its credentials, goes through here. It is tried until a whole
//! answer has come, which is more than `object_store` does: that gives up on a listing that breaks off,
//! and tells nobody while it waits.

use std::{
    hash::{BuildHasher, RandomState},
    process,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use http::{
    HeaderValue, Method, StatusCode, Uri,
    header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE, RETRY_AFTER},
};
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
        HttpService, ReqwestConnector,
    },
};

use super::keys;
use crate::{activity, limits::PIECE};

/// A signature is good for a quarter of an hour.
const PATIENCE: Duration = Duration::from_secs(10 * 60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A host that has never answered is more likely to be mistyped than down.
const TRIES_OF_STRANGER: u32 = 5;
/// Shorter trouble is not worth a word.
const WARN_AFTER: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A bit for each host that has answered this process or its parents, by the host's checksum.
static ANSWERED: AtomicU64 = AtomicU64::new(0);
/// With the process, since a fork warns other listeners.
static WARNED: Mutex<Option<(u32, Instant)>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, Default)]
pub struct Transport {
    /// Otherwise only time limits them.
    pub tries: Option<u32>,
    /// The element that holds a key in this service's listings.
    pub key_tag: Option<&'static str>,
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Retrying { transport: *self, inner }))
    }
}

#[derive(Debug)]
struct Retrying {
    transport: Transport,
    inner: HttpClient,
}

#[async_trait]
impl HttpService for Retrying {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Some(address) = request.extensions().get::<Uri>() else {
            return self.insist(&request).await;
        };
        *request.uri_mut() = address.clone();
        let answer = self.insist(&request).await?;
        if request.method() != Method::HEAD || !matches!(answer.status().as_u16(), 403 | 405 | 501)
        {
            return Ok(answer);
        }
        // A signed address is good for one method. One byte tells as much.
        *request.method_mut() = Method::GET;
        request.headers_mut().insert(RANGE, HeaderValue::from_static("bytes=0-0"));
        let mut answer = self.insist(&request).await?;
        let size = answer
            .headers()
            .get(CONTENT_RANGE)
            .and_then(|range| range.to_str().ok()?.rsplit_once('/')?.1.parse::<u64>().ok());
        if let Some(size) = size {
            answer.headers_mut().insert(CONTENT_LENGTH, size.into());
            *answer.status_mut() = StatusCode::OK;
        }
        Ok(answer)
    }
}

/// A wait that a timeout bounds is no hang.
async fn patiently<T>(wait: impl Future<Output = T>) -> T {
    let mut wait = std::pin::pin!(wait);
    loop {
        activity::step();
        if let Ok(answer) = tokio::time::timeout(FIRST_PAUSE, &mut wait).await {
            return answer;
        }
    }
}

impl Retrying {
    async fn insist(&self, request: &HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().authority().map_or("", |host| host.as_str());
        let (start, host_bit) = (Instant::now(), 1 << (crc32fast::hash(host.as_bytes()) % 64));
        let mut tries = 0;
        loop {
            let answer = patiently(self.try_once(request, host_bit)).await;
            tries += 1;
            let Some(trouble) = trouble(&answer) else { return answer };
            let is_stranger = ANSWERED.load(Relaxed) & host_bit == 0;
            if self.transport.tries.is_some_and(|most| tries >= most)
                || (is_stranger && tries >= TRIES_OF_STRANGER)
                || start.elapsed() > PATIENCE
            {
                return answer;
            }
            let pause = pause(tries, &answer);
            if start.elapsed() + pause > WARN_AFTER && !is_stranger {
                warn(host, &trouble);
            }
            patiently(tokio::time::sleep(pause)).await;
        }
    }

    async fn try_once(
        &self,
        request: &HttpRequest,
        host_bit: u64,
    ) -> Result<HttpResponse, HttpError> {
        let (mut head, body) = self.inner.execute(request.clone()).await?.into_parts();
        ANSWERED.fetch_or(host_bit, Relaxed);
        let text = |value: Option<&HeaderValue>| Some(value?.to_str().ok()?.to_owned());
        let length = text(head.headers.get(CONTENT_LENGTH)).and_then(|it| it.parse::<u64>().ok());
        let length = length.filter(|_| request.method() != Method::HEAD).unwrap_or(0);
        let range = text(request.headers().get(RANGE));
        if let (Some(range), StatusCode::OK) = (&range, head.status) {
            let last = length.saturating_sub(1);
            if *range != format!("bytes=0-{last}") {
                // The library refuses it, and reads nothing.
                return Ok(HttpResponse::from_parts(head, body));
            }
            // A server that knows no ranges has sent all, and all was asked for.
            let all = format!("bytes 0-{last}/{length}").try_into().expect("it is ASCII");
            head.headers.insert(CONTENT_RANGE, all);
            head.status = StatusCode::PARTIAL_CONTENT;
        }

        let (mut bytes, mut body) =
            (Vec::with_capacity(length.min(PIECE) as usize), body.bytes_stream());
        while let Some(more) = body.try_next().await.map_err(broken_off)? {
            bytes.extend_from_slice(&more);
            if bytes.len() as u64 > PIECE {
                let cause = crate::limits::too_long("the answer");
                return Err(HttpError::new(HttpErrorKind::Unknown, cause));
            }
        }
        if let (Some(tag), None, Ok(listing)) =
            (self.transport.key_tag, range, str::from_utf8(&bytes))
        {
            bytes = keys::mask(listing, tag).into();
        }
        Ok(HttpResponse::from_parts(head, bytes.into()))
    }
}

fn broken_off(error: HttpError) -> HttpError {
    HttpError::new(HttpErrorKind::Interrupted, error)
}

/// What is wrong, if another try may fix it.
fn trouble(answer: &Result<HttpResponse, HttpError>) -> Option<String> {
    match answer {
        Ok(answer) => matches!(answer.status().as_u16(), 408 | 429 | 500 | 502..=504)
            .then(|| format!("answers {}", answer.status())),
        Err(error) => match error.kind() {
            HttpErrorKind::Connect => Some("cannot be reached".into()),
            HttpErrorKind::Timeout => Some("does not answer in time".into()),
            HttpErrorKind::Request | HttpErrorKind::Interrupted => Some("breaks off".into()),
            _ => None,
        },
    }
}

/// It doubles, and half of it is random, so that many readers do not come back together.
fn pause(tries: u32, answer: &Result<HttpResponse, HttpError>) -> Duration {
    let most = FIRST_PAUSE.saturating_mul(1 << (tries - 1).min(16)).min(LONGEST_PAUSE);
    let share = (RandomState::new().hash_one(process::id()) % 1000) as f64 / 1000.0;
    let asked = || answer.as_ref().ok()?.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok();
    let asked = Duration::from_secs(asked().unwrap_or(0)).min(4 * LONGEST_PAUSE);
    most.mul_f64(0.5 + share / 2.0).max(asked)
}

fn warn(host: &str, trouble: &str) {
    if let Ok(mut last) = WARNED.try_lock()
        && last.is_none_or(|(pid, time)| pid != process::id() || time.elapsed() > WARNING_INTERVAL)
    {
        *last = Some((process::id(), Instant::now()));
        let minutes = PATIENCE.as_secs() / 60;
        activity::warn(format!(
            "the store at {host} {trouble}; retrying for up to {minutes} minutes"
        ));
    }
}
