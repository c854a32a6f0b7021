//! Finding files in the file system.

use std::{
    fs::{self, Metadata},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::{Found, Inode, Listed, Stamp};
use crate::{
    error::{Error, Result},
    pattern::Matcher,
};

/// The deepest folder that exists, whatever characters its name has, and the rest.
pub fn split(source: &str) -> (PathBuf, String) {
    let path = Path::new(source);
    let root = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let rest = path.strip_prefix(root).expect("it is an ancestor");
    (root.to_owned(), rest.to_string_lossy().into_owned())
}

fn listed(path: &Path, metadata: &Metadata) -> Listed {
    let stamp = Stamp::Modified(metadata.mtime(), metadata.mtime_nsec());
    let inode =
        Inode { number: metadata.ino(), changed: (metadata.ctime(), metadata.ctime_nsec()) };
    let is_fresh = inode.changed.1 == 0 && super::is_recent(inode.changed.0);
    Listed { path: path.to_owned(), size: metadata.len(), stamp, inode: Some(inode), is_fresh }
}

pub fn identity(file: &Listed) -> Option<String> {
    let Inode { number, changed } = file.inode?;
    Some(format!("{:?}", (file.path.file_name()?, file.stamp(), number, changed)))
}

pub fn look_up(root: &Path, name: impl AsRef<Path>) -> Result<Found> {
    let path = root.join(&name);
    let refuse = |cause: &dyn std::fmt::Display| format!("{}: {cause}", path.display());
    match fs::metadata(&path) {
        Ok(metadata) if metadata.is_dir() => Ok(Found::Folder),
        Ok(metadata) if metadata.is_file() => Ok(Found::File(listed(name.as_ref(), &metadata))),
        Ok(_) => Err(Error::Usage(refuse(&"a pipe or a device cannot be read more than once"))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Found::Nothing),
        Err(error) => Err(Error::Unreachable(refuse(&error))),
    }
}

pub fn walk(root: &Path, matcher: &Matcher) -> Result<Vec<Listed>> {
    let root = &Path::new(".").join(root);
    let relative = |path: &Path| path.strip_prefix(root).expect("it is below").to_owned();
    let entries = WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
    let mut files = Vec::new();
    for entry in entries.filter_entry(|entry| matcher.enters(&relative(entry.path()))) {
        match entry.and_then(|entry| Ok((relative(entry.path()), entry.metadata()?))) {
            Ok((path, metadata)) if metadata.is_file() && matcher.takes(&path) => {
                files.push(listed(&path, &metadata));
            }
            Ok(_) => {}
            Err(error) => match error.path().map(relative) {
                Some(path) if path != Path::new("") && !matcher.enters(&path) => {}
                Some(path) if matcher.passes_over(&path) => {}
                // A link to nothing. If it would be data, indexing finds it bad.
                Some(path) if error.io_error().is_some_and(|e| e.kind() == ErrorKind::NotFound) => {
                    files.push(Listed::absent(path));
                }
                _ => return Err(Error::Unreachable(error.to_string())),
            },
        }
    }
    Ok(files)
}
