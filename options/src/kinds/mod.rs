//! The kinds of value that an option can take. A kind says how its value is written as a flag, as a
//! config key and in Python.

mod numbers;
mod texts;

use clap::{Arg, ArgMatches};
use serde::{
    Deserialize, Deserializer,
    de::value::{Error, StrDeserializer},
};

pub use self::{
    numbers::{Count, Dimensions, Switch, Whole},
    texts::{Callable, Choice, Delimiter, Keywords, Names, Selector, Text, Token, Tokenizer, Word},
};

pub trait Kind {
    type Value: Clone + Send + Sync + 'static;

    /// A kind with [words](Self::words) is a `Literal` of those instead.
    const PYTHON_TYPE: &str = "str";
    /// A function in `_loader/settings.py`, for a Python value that a config key would not take.
    const PYTHON_CONVERSION: Option<&str> = None;

    /// Gives a flag its parser, and a name for its value.
    fn flag(flag: Arg) -> Arg;

    /// Reads a config key's value. `None` counts as not set.
    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self::Value>, D::Error>;

    fn from_flags(flags: &ArgMatches, name: &str) -> Option<Self::Value> {
        flags.get_one(name).cloned()
    }

    /// All that it can be, if it is one of a few words.
    fn words() -> Vec<String> {
        Vec::new()
    }
}

/// A config key's value.
pub(crate) struct Written<K: Kind>(pub Option<K::Value>);

impl<'de, K: Kind> Deserialize<'de> for Written<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        K::key(from).map(Self)
    }
}

/// The default that a table gives as text.
pub(crate) fn default<K: Kind>(text: &str) -> K::Value {
    match K::key(StrDeserializer::<Error>::new(text)) {
        Ok(Some(value)) => value,
        _ => panic!("the default {text:?} is not a value of its option"),
    }
}
