//! Members with holes, as bsdtar and `tar --format=pax --sparse` write them.

use std::io::Read;

use super::RECORD;
use crate::error::{Result, bad};

pub struct Sparse {
    pub name: String,
    /// With its holes.
    pub size: u64,
}

impl Sparse {
    pub fn of(entry: &mut tar::Entry<'_, impl Read>) -> Result<Option<Self>> {
        // Asking such an entry would read its data.
        if entry.header().entry_type().is_pax_global_extensions() {
            return Ok(None);
        }
        let (mut is_sparse, mut version, mut name, mut size) = (false, None, None, None);
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let Some(key) = record.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let value = String::from_utf8_lossy(record.value_bytes());
            is_sparse = true;
            match key {
                b"major" => version = value.parse::<u8>().ok(),
                b"name" => name = Some(value.into_owned()),
                b"realsize" => size = value.parse().ok(),
                _ => {}
            }
        }
        match (version, name, size) {
            (Some(1), Some(name), Some(size)) => Ok(Some(Self { name, size })),
            _ if is_sparse => Err(bad!(
                "a member is sparse in a form before 1.0; make the shard without --sparse"
            )),
            _ => Ok(None),
        }
    }

    /// What is stored starts with lines of numbers: a count of pieces, and the offset and the length of
    /// each. The pieces follow from the next record on.
    pub fn expand(&self, stored: &[u8]) -> Result<Vec<u8>> {
        self.pieces(stored)
            .ok_or_else(|| bad!("it is damaged: the map of {:?} does not fit", self.name))
    }

    fn pieces(&self, stored: &[u8]) -> Option<Vec<u8>> {
        let (mut lines, mut map_bytes) = (stored.split(|&byte| byte == b'\n'), 0_usize);
        let mut number = || {
            let line = lines.next()?;
            map_bytes += line.len() + 1;
            str::from_utf8(line).ok()?.parse::<usize>().ok()
        };
        let map: Vec<_> =
            (0..number()?).map(|_| Some((number()?, number()?))).collect::<Option<_>>()?;
        let mut rest = stored.get(map_bytes.next_multiple_of(RECORD as usize)..)?;
        let mut whole = vec![0; self.size as usize];
        for (offset, length) in map {
            whole.get_mut(offset..)?.get_mut(..length)?.copy_from_slice(rest.split_off(..length)?);
        }
        Some(whole)
    }
}
