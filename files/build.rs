//! Digests the readers' source code. The cache's keys have the digest in them, so that no build takes
//! an index or a recoded block from another that may have read the file differently.

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
};

fn main() {
    println!("cargo::rerun-if-changed=src");
    let mut digest = DefaultHasher::new();
    for entry in walkdir::WalkDir::new("src").sort_by_file_name() {
        let path = entry.expect("the sources can be listed").into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            digest.write(&fs::read(path).expect("the sources can be read"));
        }
    }
    println!("cargo::rustc-env=READERS_DIGEST={:016x}", digest.finish());
}
