//! Reads ranges of a remote object, many at a time, through the copies in the cache.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, GetResult, ObjectMeta};

use super::client::{Client, Location, REQUESTS};
use crate::{
    activity,
    cache::{self, Cache, Key, Kind, Lookup},
    error::{Error, Result},
    store::changed,
};

/// The most that one request asks for, and one copy holds.
const PART: u64 = 2 << 20;
/// An object of this size costs no more than a range of it, so it is fetched whole and kept.
const SMALL: u64 = 128 << 10;
/// A copy is kept in pieces of this size, so that a read of some of it need not check all.
const PIECE: usize = 2 * SMALL as usize;
/// Readers look at a file's first bytes several times, so one copy holds this many.
const HEAD: u64 = 128;

#[derive(Clone, Default)]
pub struct Copies {
    pub cache: Cache,
    /// The objects are read whole at indexing, and by other ranges later. So their copies are cut at
    /// fixed offsets, if they all have room or are there. Otherwise a copy is just what was asked for.
    pub are_scanned: bool,
    pub have_room: bool,
}

#[derive(Clone)]
pub struct Object {
    client: Arc<Client>,
    key: Location,
    size: u64,
    version: Option<String>,
    /// With the object's identity.
    copies: Option<(Copies, String)>,
    whole: OnceLock<Bytes>,
    /// The store has said that it still has this version.
    is_confirmed: Arc<AtomicBool>,
}

/// The ETag or, from a web server that gives none, the time of the last change.
pub fn version(object: &ObjectMeta) -> Option<String> {
    let time = Some(object.last_modified).filter(|time| time.timestamp() != 0);
    object.e_tag.clone().or_else(|| Some(format!("W/{}", time?.timestamp())))
}

/// Azure lists an ETag without the quotes that its headers have.
fn bare(version: &str) -> &str {
    version.trim_start_matches("W/").trim_matches('"')
}

impl Object {
    pub fn new(
        client: Arc<Client>,
        key: Location,
        size: u64,
        version: Option<String>,
        copies: Option<(Copies, String)>,
    ) -> Self {
        let (whole, is_confirmed) = Default::default();
        Self { client, key, size, version, copies, whole, is_confirmed }
    }

    /// The ranges to fetch for this one.
    fn parts(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let is_kept = || {
            let first = start - start % PART;
            self.copy_of(&(first..self.size.min(first + PART)))
                .is_some_and(|(it, key)| it.has(&key))
        };
        let is_aligned = self
            .copies
            .as_ref()
            .is_some_and(|(it, _)| it.are_scanned && (it.have_room || is_kept()));
        let (start, end) = match (self.size <= SMALL, is_aligned) {
            _ if start == end => (0, 0),
            (true, _) => (0, self.size),
            (_, true) => (start - start % PART, end.next_multiple_of(PART).min(self.size)),
            _ if end <= HEAD => (0, HEAD),
            _ => (start, end),
        };
        (start..end).step_by(PART as usize).map(move |start| start..end.min(start + PART))
    }

    pub fn fill(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        let mut wanted = Vec::new();
        for (start, into) in reads {
            let (mut start, mut into) = (*start, &mut **into);
            for part in self.parts(start..start + into.len() as u64) {
                let length = into.len().min(part.end.saturating_sub(start) as usize);
                let own = into.split_off_mut(..length).expect("it is no longer");
                wanted.push(((start - part.start) as usize, part, own));
                start += length as u64;
            }
            if !into.is_empty() {
                return Err(crate::error::truncated());
            }
        }
        let all = stream::iter(wanted).map(|(offset, part, into)| self.read(part, offset, into));
        let at_once = if self.size <= SMALL { 1 } else { REQUESTS };
        self.client.runtime.block_on(all.buffer_unordered(at_once).try_collect())
    }

    fn copy_of(&self, part: &Range<u64>) -> Option<(&Cache, Key)> {
        let (copies, identity) = self.copies.as_ref()?;
        Some((&copies.cache, Key::new(Kind::Copy, &(identity, part, PIECE))))
    }

    /// Fills `into` from this offset in a part.
    async fn read(&self, part: Range<u64>, mut offset: usize, mut into: &mut [u8]) -> Result<()> {
        if let Some(whole) = self.whole.get() {
            into.copy_from_slice(&whole[offset..][..into.len()]);
            return Ok(());
        }
        let _request = self.client.requests.acquire().await;
        while !into.is_empty() {
            let (bytes, start) = match self.look_up(&part, (offset / PIECE) as u32).await {
                Lookup::Found(piece) => (Bytes::from(piece), offset % PIECE),
                Lookup::Missing(writer) => {
                    let bytes = self.download(part.clone()).await?;
                    if let Some(writer) = writer {
                        writer.put_all(bytes.chunks(PIECE));
                    }
                    (bytes, offset)
                }
            };
            let length = into.len().min(bytes.len() - start);
            let own = into.split_off_mut(..length).expect("it is no longer");
            own.copy_from_slice(&bytes[start..][..length]);
            offset += length;
            if self.size <= SMALL {
                self.whole.get_or_init(|| bytes);
            }
        }
        Ok(())
    }

    /// Waits while another is making the copy.
    async fn look_up(&self, part: &Range<u64>, piece: u32) -> Lookup {
        let Some((cache, key)) = self.copy_of(part) else { return Lookup::Missing(None) };
        loop {
            activity::step();
            match cache.look_up(&key, piece) {
                Some(lookup) => return lookup,
                None => tokio::time::sleep(cache::POLL).await,
            }
        }
    }

    async fn download(&self, part: Range<u64>) -> Result<Bytes> {
        let options = GetOptions { range: Some(part.clone().into()), ..GetOptions::default() };
        let bytes = self.ask(options).await?.bytes().await.map_err(|e| self.client.explain(e))?;
        match bytes.len() as u64 == part.end - part.start {
            true => Ok(bytes),
            false => Err(Error::Unreachable(
                "the store did not send the bytes that it was asked for".into(),
            )),
        }
    }

    async fn ask(&self, options: GetOptions) -> Result<GetResult> {
        // A weak ETag never matches, and some servers ignore the condition. So the answer is checked.
        let if_match = self.version.clone().filter(|version| !version.starts_with("W/"));
        let answer = self.client.get(&self.key, GetOptions { if_match, ..options }).await;
        let answer = answer.map_err(|error| self.client.explain(error))?;
        let is_other = |(own, now): (&str, String)| bare(own) != bare(&now);
        let versions = self.version.as_deref().zip(version(&answer.meta));
        if answer.meta.size != self.size || versions.is_some_and(is_other) {
            return Err(changed());
        }
        self.is_confirmed.store(true, Relaxed);
        Ok(answer)
    }

    /// Asks the store whether the object is still the same, unless a download has shown that.
    pub fn confirm(&self) -> Result<()> {
        if self.is_confirmed.load(Relaxed) {
            return Ok(());
        }
        let head = self.ask(GetOptions { head: true, ..GetOptions::default() });
        self.client.runtime.block_on(head).map(drop)
    }

    /// The object has been recoded, so its copies are of little use.
    pub fn demote_copies(&self) {
        let copies = self.parts(0..self.size).filter_map(|part| self.copy_of(&part));
        copies.for_each(|(cache, key)| cache.demote(&key));
    }
}
