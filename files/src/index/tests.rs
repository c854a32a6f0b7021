use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use tempfile::TempDir;

use super::*;
use crate::Reader;

const SIZE: usize = 100_003;

fn write(folder: &Path, name: &str, bytes: &[u8], seconds: u64) {
    fs::write(folder.join(name), bytes).unwrap();
    let file = File::open(folder.join(name)).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
}

/// Token files that were all written at one time.
fn shards(contents: &[&[u8]], seconds: u64) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (number, bytes) in contents.iter().enumerate() {
        write(folder.path(), &format!("{number}.bin"), bytes, seconds);
    }
    folder
}

fn options() -> Options {
    Options {
        dtype: "uint8".parse().ok(),
        seq_len: "1".parse().ok(),
        bad_files: BadFiles::Skip,
        ..Options::default()
    }
}

fn index(folder: &TempDir) -> Index {
    let paths = vec![folder.path().to_str().unwrap().into()];
    let source = super::FileSource {
        paths,
        options: options(),
        cache: crate::CacheOptions::off(),
        inherited: Vec::new(),
    };
    Index::build(&source, 1, &mut |_| Ok(())).unwrap()
}

#[test]
fn a_copy_has_the_same_revision_and_other_stamps() {
    let contents: [&[u8]; 2] = [&[1; SIZE], b"small"];
    let original = index(&shards(&contents, 1));
    let copy = index(&shards(&contents, 2));
    assert_eq!(original.revision(), copy.revision());
    assert_ne!(original.stamps(), copy.stamps());
    assert_eq!(original.digest(), copy.digest());
}

#[test]
fn stamps_follow_sizes_and_times_and_not_the_folder() {
    let stamps = |bytes: &[u8]| index(&shards(&[b"first", bytes], 1)).stamps();
    assert_eq!(stamps(b"abc"), stamps(b"abc"));
    assert_ne!(stamps(b"abc"), stamps(b"abcd"));
}

#[test]
fn rewriting_any_quarter_of_a_shard_or_its_end_changes_only_the_revision() {
    let of = |middle: &[u8]| index(&shards(&[&[1; SIZE], middle, &[1; SIZE]], 1));
    let before = of(&[0; SIZE]);
    let quarters = (0..=12).map(|step| step * SIZE / 16).map(|start| start..start + SIZE / 4);
    for range in quarters.chain(std::iter::once(SIZE - 1..SIZE)) {
        let mut bytes = vec![0; SIZE];
        bytes[range.clone()].fill(7);
        let after = of(&bytes);
        assert_ne!(before.revision(), after.revision(), "{range:?}");
        assert_eq!((before.digest(), before.stamps()), (after.digest(), after.stamps()));
    }
}

#[test]
fn small_shards_that_change_places_change_the_revision() {
    let revision = |contents: &[&[u8]]| index(&shards(contents, 1)).revision();
    assert_ne!(revision(&[b"abc", b"abd"]), revision(&[b"abd", b"abc"]));
}

fn assert_is_bug(error: &Error) {
    assert!(!error.is_skippable(), "{error}");
    let text = error.to_string();
    assert!(text.contains("a bug in shardfeed stopped the read at files/src/"), "{text}");
}

#[test]
fn our_panic_at_decoding_a_block_cannot_be_skipped() {
    let folder = shards(&[b"abc"], 1);
    let mut index = index(&folder);
    // The reader relies on indexing to have kept what it needs.
    Arc::get_mut(&mut index.files).unwrap()[0].1 = None;
    assert_is_bug(&Reader::new(Arc::new(index)).decode(0, &mut |_| Ok(())).err().unwrap());
}

#[test]
fn our_panic_at_reading_rows_is_an_error_of_a_sample_in_that_file() {
    let folder = shards(&[b"abc", b"def"], 1);
    let mut index = index(&folder);
    Arc::get_mut(&mut index.files).unwrap()[1].1 = None;
    let (_, planner, spans) = index.plan(2);
    let mut payload = vec![0; planner.size()];
    let mut reader = Reader::new(Arc::new(index));

    reader.fetch(1);
    let filled = reader.fill(&[0, 4], (&mut payload, &spans), &|_| {});
    let collected = reader.collect(&[0, 4], &|_| {});
    for misread in [filled.unwrap_err(), collected.unwrap_err()] {
        assert_is_bug(&misread.error);
        assert_eq!(misread.offset, 1);
    }
}
