//! Secrets in files that may be replaced while the server runs.

use std::{
    fs::File,
    io::Read,
    path::PathBuf,
    sync::{Arc, Mutex},
};

const MAX_BYTES: u64 = 1 << 20;

/// Makes a value of the files' contents. Its error must not quote them.
type Parse<T> = fn(&[Vec<u8>]) -> Result<T, String>;

type Contents = Result<Vec<Vec<u8>>, String>;

pub struct Rotating<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    /// What the files held when they were last read, and the last good value.
    last: Mutex<(Contents, Arc<T>)>,
}

fn read(paths: &[PathBuf]) -> Contents {
    let one = |path: &PathBuf| {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(size) if size as u64 > MAX_BYTES => {
                Err("it is larger than the limit of 1 MiB".into())
            }
            Ok(_) => Ok(bytes),
            Err(error) => Err(error.to_string()),
        }
        .map_err(|cause: String| format!("cannot read {}: {cause}", path.display()))
    };
    paths.iter().map(one).collect()
}

fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}

impl<T> Rotating<T> {
    pub fn new(paths: Vec<PathBuf>, parse: Parse<T>) -> Result<Self, String> {
        let contents = read(&paths)?;
        let value =
            parse(&contents).map_err(|why| format!("cannot use {}: {why}", names(&paths)))?;
        Ok(Self { paths, parse, last: Mutex::new((Ok(contents), value.into())) })
    }

    /// By what the files hold now. A rotation is seldom atomic, so a bad state changes nothing.
    pub fn get(&self) -> Arc<T> {
        let mut last = self.last.lock().unwrap();
        let contents = read(&self.paths);
        if contents != last.0 {
            let files = names(&self.paths);
            match contents
                .as_ref()
                .map_err(String::clone)
                .and_then(|contents| (self.parse)(contents))
            {
                Ok(value) => {
                    tracing::info!("read {files} again");
                    last.1 = value.into();
                }
                Err(why) => tracing::warn!("keeping what {files} held before: {why}"),
            }
            last.0 = contents;
        }
        last.1.clone()
    }
}
