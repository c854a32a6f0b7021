//! Object stores and web servers, through `object_store`.

mod aws;
mod aws_credentials;
mod azure;
mod client;
mod google;
pub mod hub;
mod keys;
mod object;
mod transport;

use std::{
    mem,
    path::Path,
    process,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, ObjectMeta, path::Path as Key};
use percent_encoding::percent_decode_str;

use self::client::{Client, Location, REQUESTS, Service};
pub use self::object::{Copies, Object};
use super::{Found, Listed, Stamp};
use crate::{
    error::{Result, bad, usage},
    pattern::Matcher,
};

/// A folder of a bucket, a container or a web server.
pub struct Prefix {
    service: Service,
    /// As `s3://bucket` or `https://host:port`.
    origin: String,
    /// Empty, or with a slash at its end.
    root: String,
    /// Of a web address, with its `?`. It may be a signature, and so is never shown.
    query: String,
    pub copies: Copies,
    /// With the process that it belongs to.
    client: Mutex<Option<(u32, Arc<Client>)>>,
    /// The process that has locked `client` last.
    locker: AtomicU32,
}

impl Prefix {
    /// Also returns the pattern below the prefix.
    pub fn of(scheme: &str, address: &str) -> Result<(Self, String)> {
        let service = Service::of(scheme)?;
        let is_web = service == Service::Web;
        let address = address.split_once('#').filter(|_| is_web).map_or(address, |(it, _)| it);
        let (address, query) =
            address.split_at(address.find('?').filter(|_| is_web).unwrap_or(address.len()));
        let (host, key) = address.split_once('/').unwrap_or((address, ""));
        if host.contains('@') {
            return Err(usage!("a name or password before an @ would show in logs; leave it out"));
        }
        let plain = key.find(['*', '?', '[', '{']);
        let end = key[..plain.unwrap_or(key.len())].rfind('/').map_or(0, |slash| slash + 1);
        let (root, rest) = key.split_at(end);
        let mut prefix = Self::new(service, format!("{scheme}://{host}"), root, query);
        if plain.is_none() && !rest.is_empty() && !is_web {
            let found = prefix.look_up(&[rest.into()]);
            prefix.disconnect();
            if let [Found::Folder] = found?[..] {
                prefix.root = format!("{key}/");
                return Ok((prefix, String::new()));
            }
        }
        Ok((prefix, rest.trim_end_matches('/').into()))
    }

    fn new(service: Service, origin: String, root: &str, query: &str) -> Self {
        let (root, query, copies) = (root.into(), query.into(), Copies::default());
        Self { service, origin, root, query, copies, client: None.into(), locker: 0.into() }
    }

    /// The folder above it that has this URL, unless that is above the bucket.
    pub fn ancestor(&self, url: &str) -> Option<Self> {
        let root = url.strip_prefix(&self.origin)?.strip_prefix('/')?;
        Some(Self::new(self.service, self.origin.clone(), root, &self.query))
    }

    pub fn query(&self) -> &str {
        &self.query
    }

    pub fn is_s3(&self) -> bool {
        self.service == Service::S3
    }

    pub fn url(&self, path: &Path) -> String {
        format!("{}/{}{}", self.origin, self.root, path.display())
    }

    /// Tells this version of this object from all others, if the store says enough for that.
    pub fn identity(&self, file: &Listed) -> Option<String> {
        let Stamp::Version(Some(version)) = &file.stamp else { return None };
        // An ETag of a web server may be only a time and a size, and the query may choose the file.
        let (url, endpoint) = (self.url(&file.path), self.service.endpoint());
        Some(format!("{:?}", (endpoint, url, &self.query, file.size, version)))
    }

    fn locate(&self, path: &Path) -> Result<Location> {
        let key = format!("{}{}", self.root, path.display());
        if self.service != Service::Web {
            let key = Key::parse(key).map_err(|error| usage!("{error}"))?;
            return Ok(Location { key, address: None });
        }
        let url = reqwest::Url::parse(&(self.url(path) + &self.query)).ok();
        let address = url.and_then(|url| url.as_str().parse().ok());
        let address = address.ok_or_else(|| usage!("{} is not a web address", self.url(path)))?;
        Ok(Location {
            key: Key::from(&*percent_decode_str(&key).decode_utf8_lossy()),
            address: Some(address),
        })
    }

    pub fn disconnect(&self) {
        if let Ok(mut kept) = self.client.try_lock() {
            kept.take_if(|(pid, _)| *pid == process::id());
        }
    }

    fn client(&self) -> Result<Arc<Client>> {
        let connect = || Client::new(self.service, &self.origin).map(Arc::new);
        let mut kept = loop {
            match self.client.try_lock() {
                Ok(kept) => break kept,
                // After a fork, the thread that holds the lock is gone.
                Err(_) if self.locker.load(Relaxed) != process::id() => return connect(),
                Err(_) => thread::sleep(crate::cache::POLL / 10),
            }
        };
        self.locker.store(process::id(), Relaxed);
        // A fork has none of the threads and must touch none of the connections, even to close them.
        mem::forget(kept.take_if(|(pid, _)| *pid != process::id()));
        if kept.is_none() {
            *kept = Some((process::id(), connect()?));
        }
        Ok(kept.as_ref().expect("it was just made").1.clone())
    }

    fn listed(&self, object: &ObjectMeta) -> Listed {
        let (key, stamp) = match keys::unmask(object.location.as_ref()) {
            Some(key) => (key, Stamp::Unaddressable),
            None => (object.location.to_string(), Stamp::Version(object::version(object))),
        };
        let path = key.strip_prefix(&self.root).unwrap_or(&key).trim_start_matches('/').into();
        let is_fresh =
            self.service == Service::Web && super::is_recent(object.last_modified.timestamp());
        Listed { path, size: object.size, stamp, inode: None, is_fresh }
    }

    pub fn look_up(&self, names: &[String]) -> Result<Vec<Found>> {
        self.find(names, true)
    }

    /// Unless it `seeks_folders`, it spares the request that tells one from nothing.
    pub fn find(&self, names: &[String], seeks_folders: bool) -> Result<Vec<Found>> {
        let client = self.client()?;
        let one = async |name: &String| {
            let at = self.locate(name.as_ref())?;
            let file = |object| Found::File(Listed { path: name.into(), ..self.listed(&object) });
            let head = client.get(&at, GetOptions { head: true, ..GetOptions::default() });
            let failed = |error| client.explain(error).at(self.url(name.as_ref()));
            match head.await.map(|answer| answer.meta) {
                // Some stores answer for a folder as for an empty object.
                Ok(object) if object.size > 0 => Ok(file(object)),
                Err(object_store::Error::NotFound { .. }) if !seeks_folders => Ok(Found::Nothing),
                // An answer to HEAD has no body to give a refusal's cause, and a listing has.
                answer => match (client.has_any(&format!("{}/", at.key)).await, answer) {
                    (Ok(true), _) => Ok(Found::Folder),
                    (_, Ok(object)) => Ok(file(object)),
                    (Ok(false), Err(object_store::Error::NotFound { .. })) => Ok(Found::Nothing),
                    (Err(error), _) | (_, Err(error)) => Err(failed(error)),
                },
            }
        };
        client.runtime.block_on(stream::iter(names).map(one).buffered(REQUESTS).try_collect())
    }

    pub fn walk(&self, matcher: &Matcher) -> Result<Vec<Listed>> {
        if self.service == Service::Web {
            return Err(usage!(
                "a web server cannot be listed; name a file, or a range such as part-{{00..15}}.tar"
            ));
        }
        let (client, mut files) = (self.client()?, Vec::new());
        for start in matcher.literal_starts() {
            let take = |page: &[ObjectMeta]| {
                let listed =
                    page.iter().filter(|it| !keys::is_marker(it)).map(|it| self.listed(it));
                files.extend(listed.filter(|file| matcher.takes(&keys::tidy(&file.path))));
                true
            };
            let done =
                client.runtime.block_on(client.list(&(self.root.clone() + start), None, take));
            done.map_err(|error| client.explain(error).at(self.url(Path::new(""))))?;
        }
        Ok(files)
    }

    pub fn open(&self, file: &Listed) -> Result<Object> {
        let Stamp::Version(version) = &file.stamp else {
            return Err(bad!(
                "its key cannot be requested, because it contains //, a . or .. segment, or a \
                 control character; rename it"
            ));
        };
        let copies = self.identity(file).filter(|_| self.copies.cache.is_on() && !file.is_fresh);
        let copies = copies.map(|identity| (self.copies.clone(), identity));
        Ok(Object::new(
            self.client()?,
            self.locate(&file.path)?,
            file.size,
            version.clone(),
            copies,
        ))
    }
}
