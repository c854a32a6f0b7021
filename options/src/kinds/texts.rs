//! Words, names and other texts.

use std::{marker::PhantomData, str::FromStr};

use clap::{Arg, ArgAction, ArgMatches, ValueEnum, builder::EnumValueParser};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use shardfeed_proto::DType;

use super::Kind;
use crate::units::{parsed, strings};

pub struct Text;

impl Kind for Text {
    type Value = String;

    fn flag(flag: Arg) -> Arg {
        flag
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
        String::deserialize(from).map(Some)
    }
}

/// A variant of an enum. Its option's help lists them where it says `{words}`.
pub struct Word<T>(PhantomData<T>);

impl<T: DeserializeOwned + ValueEnum + Send + Sync + 'static> Kind for Word<T> {
    type Value = T;

    fn flag(flag: Arg) -> Arg {
        flag.value_parser(|text: &str| serde_json::from_value::<T>(text.into()))
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
        T::deserialize(from).map(Some)
    }

    fn words() -> Vec<String> {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        values.map(|value| value.get_name().to_owned()).collect()
    }
}

/// A [`Word`] whose variants `--help` lists after the help.
pub struct Choice<T>(PhantomData<T>);

impl<T: DeserializeOwned + ValueEnum + Send + Sync + 'static> Kind for Choice<T> {
    type Value = T;

    fn flag(flag: Arg) -> Arg {
        flag.value_parser(EnumValueParser::<T>::new())
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
        Word::key(from)
    }

    fn words() -> Vec<String> {
        Word::<T>::words()
    }
}

/// One name, or several. A flag separates them by commas, and may be repeated.
pub struct Names;

impl Kind for Names {
    type Value = Vec<String>;
    const PYTHON_TYPE: &str = "str | Sequence[str]";
    const PYTHON_CONVERSION: Option<&str> = Some("names");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("NAMES").value_delimiter(',').action(ArgAction::Append)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
        Ok(Some(strings(from)?).filter(|names| !names.is_empty()))
    }

    fn from_flags(flags: &ArgMatches, name: &str) -> Option<Vec<String>> {
        Some(flags.get_many(name)?.cloned().collect())
    }
}

/// A key, or an index in decimal.
pub struct Selector;

impl Kind for Selector {
    type Value = String;
    const PYTHON_TYPE: &str = "int | str";
    const PYTHON_CONVERSION: Option<&str> = Some("text");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("KEY").allow_negative_numbers(true)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
        parsed(from)
    }
}

/// A Python callable, named like a source.
pub struct Callable;

impl Kind for Callable {
    type Value = String;
    const PYTHON_TYPE: &str = "str | Callable[[Any], Any]";
    const PYTHON_CONVERSION: Option<&str> = Some("source_name");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("CALLABLE")
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
        Text::key(from)
    }
}

/// A path, a model's name or a [`Callable`].
pub struct Tokenizer;

impl Kind for Tokenizer {
    type Value = String;
    const PYTHON_TYPE: &str = "str | os.PathLike[str] | Callable[[Any], Any]";
    const PYTHON_CONVERSION: Option<&str> = Some("tokenizer");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("NAME")
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
        Text::key(from)
    }
}

/// A token of a vocabulary. In a flag, digits are an id.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(untagged, expecting = "expected a token, or its id from 0 to 2147483647")]
pub enum Token {
    Id(u32),
    Text(String),
}

impl Token {
    /// Once it has been looked up.
    pub fn id(&self) -> u32 {
        match self {
            Self::Id(id) => *id,
            Self::Text(text) => panic!("{text:?} has not been looked up"),
        }
    }
}

impl Kind for Token {
    type Value = Self;
    const PYTHON_TYPE: &str = "int | str";

    fn flag(flag: Arg) -> Arg {
        let parse = |text: &str| text.parse().map_or_else(|_| Self::Text(text.into()), Self::Id);
        flag.value_name("TOKEN").value_parser(move |text: &str| Ok::<_, String>(parse(text)))
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(from).map(Some)
    }
}

/// A JSON object as a flag, and a table in the config file.
pub struct Keywords;

impl Kind for Keywords {
    type Value = Map<String, Value>;
    const PYTHON_TYPE: &str = "Mapping[str, Any]";
    const PYTHON_CONVERSION: Option<&str> = Some("keywords");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("JSON").value_parser(|text: &str| {
            serde_json::from_str::<Self::Value>(text)
                .map_err(|error| format!("{error}; write it like '{{\"split\": \"train\"}}'"))
        })
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self::Value>, D::Error> {
        Map::deserialize(from).map(Some)
    }
}

impl Kind for DType {
    type Value = Self;
    const PYTHON_TYPE: &str = "Any";
    const PYTHON_CONVERSION: Option<&str> = Some("type_name");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("TYPE").value_parser(Self::from_str)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(from).map(Some)
    }
}

/// What separates a CSV file's cells.
pub struct Delimiter(u8);

impl FromStr for Delimiter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.as_bytes() {
            b"\\t" => Ok(Self(b'\t')),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(Self(byte)),
            _ => Err(format!(
                "a delimiter is one ASCII character, other than a quote or a line break, not {text:?}"
            )),
        }
    }
}

impl Kind for Delimiter {
    type Value = u8;

    fn flag(flag: Arg) -> Arg {
        flag.value_name("CHARACTER").value_parser(|text: &str| text.parse().map(|Self(byte)| byte))
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u8>, D::Error> {
        Ok(parsed(from)?.map(|Self(byte)| byte))
    }
}
