//! Turns panics into errors, and tells ours from those of other people's parsers.

use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use crate::error::{Error, Result, bad};

/// Whose fault a panic is, by where its code lies.
enum Culprit {
    /// With the file, line and column.
    Us(String),
    Parser,
}

thread_local! {
    static PARSING: Cell<bool> = const { Cell::new(false) };
    /// Of the panic that is unwinding.
    static CULPRIT: Cell<Option<Culprit>> = const { Cell::new(None) };
}

/// Makes an [`Error::Bug`] of any panic in `work`.
pub fn catching_bugs<T>(work: impl FnOnce() -> T) -> Result<T> {
    install_hook();
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let place = match CULPRIT.take() {
            Some(Culprit::Us(place)) => place,
            // Somebody has replaced the hook.
            _ => "an unknown place".into(),
        };
        Error::Bug(format!(
            "a bug in shardfeed stopped the read at {place}: {}; the data may be fine, so please \
             report this",
            message(&*panic)
        ))
    })
}

/// Runs a format's reader. Some libraries' parsers panic on damaged input, which is then the file's
/// fault. Any other panic goes on to [`catching_bugs`].
pub(crate) fn parsing<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    install_hook();
    let before = PARSING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(parse));
    PARSING.set(before);
    result.unwrap_or_else(|panic| match CULPRIT.take() {
        Some(Culprit::Parser) => {
            Err(bad!("the parser failed on it, so it is probably damaged: {}", message(&*panic)))
        }
        other => {
            CULPRIT.set(other);
            panic::resume_unwind(panic)
        }
    })
}

/// Only a hook learns where a panic is. It keeps a parser's quiet, and lets any other be printed.
fn install_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let place = info.location();
            if PARSING.get() && place.is_some_and(|place| is_in_library(place.file())) {
                CULPRIT.set(Some(Culprit::Parser));
            } else {
                CULPRIT.set(place.map(|place| Culprit::Us(place.to_string())));
                print(info);
            }
        }));
    });
}

/// Whether a source file is a dependency's. Rust's own library does not count: either side may have
/// called it, and data is not to be dropped on a doubt.
fn is_in_library(source: &str) -> bool {
    let workspace = file!().trim_end_matches("files/src/panics.rs");
    let folder = source.strip_prefix(workspace).and_then(|rest| rest.split_once("/src/"));
    let is_ours = folder.is_some_and(|(folder, _)| folder.bytes().all(|b| b.is_ascii_lowercase()));
    let is_rusts =
        ["core", "alloc", "std"].iter().any(|part| source.contains(&format!("library/{part}/")));
    !is_ours && !is_rusts
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref().copied()).unwrap_or("it has no message")
}

#[cfg(test)]
mod tests {
    use arrow_array::Int32Array;

    use super::*;

    fn fail_in_a_library() -> Result<i32> {
        Ok(Int32Array::from(vec![1]).value(5))
    }

    #[test]
    fn a_librarys_panic_while_parsing_makes_the_file_bad() {
        let error = catching_bugs(|| parsing(fail_in_a_library)).unwrap().unwrap_err();
        assert!(error.is_skippable());
        assert!(error.to_string().starts_with("the parser failed"), "{error}");
    }

    #[test]
    fn a_librarys_panic_elsewhere_is_our_bug() {
        assert!(matches!(catching_bugs(fail_in_a_library), Err(Error::Bug(_))));
    }

    #[test]
    fn our_panic_while_parsing_is_a_bug_with_its_place() {
        let line = line!() + 1;
        let error = catching_bugs(|| parsing::<()>(|| panic!("oops"))).unwrap_err();
        assert!(!error.is_skippable());
        let start = format!("a bug in shardfeed stopped the read at files/src/panics.rs:{line}:");
        assert!(error.to_string().starts_with(&start), "{error}");
        assert!(error.to_string().contains("oops"), "{error}");
    }

    #[test]
    fn only_dependencies_count_as_libraries() {
        let dependencies = ["/cargo/parquet-60.2.0/src/a.rs", "parquet-60.2.0/src/a.rs"];
        assert_eq!(dependencies.map(is_in_library), [true; 2]);
        let others = ["files/src/tar.rs", "proto/src/copy.rs", "/rustc/5/library/core/src/a.rs"];
        assert_eq!(others.map(is_in_library), [false; 3]);
    }
}
