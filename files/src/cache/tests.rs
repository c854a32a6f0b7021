use std::fs;

use tempfile::TempDir;

use super::*;

fn cache(size: u64) -> (TempDir, Cache) {
    let folder = TempDir::new().unwrap();
    let cache = Cache::new(&CacheOptions { dir: Some(folder.path().into()), size: Some(size) });
    (folder, cache)
}

fn writer(cache: &Cache, key: &Key) -> Writer {
    match cache.look_up(key, 0) {
        Some(Lookup::Missing(Some(writer))) => writer,
        _ => panic!("the entry is not free to make"),
    }
}

fn path(cache: &Cache, key: &Key) -> PathBuf {
    key.path(cache.root.as_ref().unwrap())
}

#[test]
fn no_damage_to_an_entry_gives_other_bytes() {
    let ((_folder, cache), key) = (cache(1 << 20), Key::new(Kind::Blocks, &1));
    let pieces: [&[u8]; 3] = [b"first", b"", b"third"];
    let mut writer = writer(&cache, &key);
    pieces.iter().for_each(|piece| writer.add(piece).unwrap());
    writer.finish().unwrap();
    let read = || [0, 1, 2, 3].map(|piece| cache.read(&key, piece));
    let sound = read();
    assert_eq!(sound, [Some(b"first".into()), Some(vec![]), Some(b"third".into()), None]);

    let bytes = fs::read(path(&cache, &key)).unwrap();
    let flipped = (0..8 * bytes.len()).map(|bit| {
        let mut bytes = bytes.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    for damaged in flipped.chain((0..bytes.len()).map(|length| bytes[..length].to_vec())) {
        fs::write(path(&cache, &key), damaged).unwrap();
        assert!(read().iter().zip(&sound).all(|(now, sound)| now.is_none() || now == sound));
    }
}

#[test]
fn one_makes_an_entry_until_it_gives_up_or_stalls() {
    let ((_folder, cache), key) = (cache(1 << 20), Key::new(Kind::Index, &1));
    let first = writer(&cache, &key);
    assert!(cache.look_up(&key, 0).is_none());
    drop(first);

    let stalled = writer(&cache, &key);
    let part = File::open(path(&cache, &key).with_extension("index.part")).unwrap();
    part.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    let Lookup::Missing(Some(next)) = cache.wait_for(&key, 0) else { panic!("it is not free") };
    stalled.put(b"late");
    assert!(!cache.has(&key));
    next.put(b"next");
    assert_eq!(cache.read(&key, 0).unwrap(), b"next");
}

#[test]
fn the_least_recently_used_go_first_and_indexes_last() {
    let (_folder, cache) = cache(10 << 12);
    let key = |number: u64| Key::new(if number == 0 { Kind::Index } else { Kind::Copy }, &number);
    for number in 0..10 {
        writer(&cache, &key(number)).put(b"a page");
        let time = SystemTime::now() - Duration::from_secs(100 - number);
        File::open(path(&cache, &key(number))).unwrap().set_modified(time).unwrap();
    }
    cache.read(&key(1), 0).unwrap();
    writer(&cache, &key(10)).put(b"a page");
    let gone = || (0..12).filter(|&number| !cache.has(&key(number))).collect::<Vec<_>>();
    assert_eq!(gone(), [2, 3, 11]);

    // One that can never fit costs no other.
    writer(&cache, &key(11)).put(&[0; 10 << 12 | 1]);
    assert_eq!(gone(), [2, 3, 11]);
}

#[test]
fn old_indexes_do_not_crowd_out_what_is_in_use() {
    let (_folder, cache) = cache(20 << 12);
    let keys = |kind| (0..15).map(move |number| Key::new(kind, &number));
    for key in keys(Kind::Index) {
        writer(&cache, &key).put(b"a page");
        let time = SystemTime::now() - Duration::from_secs(100);
        File::open(path(&cache, &key)).unwrap().set_modified(time).unwrap();
    }
    keys(Kind::Copy).for_each(|key| writer(&cache, &key).put(b"a page"));
    assert!(keys(Kind::Copy).all(|key| cache.has(&key)));
}
