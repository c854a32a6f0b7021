//! Counts, sizes, times and switches.

use std::{marker::PhantomData, num::ParseIntError, str::FromStr, time::Duration};

use clap::{
    Arg,
    builder::{ValueParser, ValueParserFactory},
};
use serde::{Deserialize, Deserializer, Serialize};

use super::Kind;
use crate::units::{Size, Timeout, count, parsed, positive};

/// A whole number from 0 up.
pub struct Whole<T>(PhantomData<T>);

impl<T> Kind for Whole<T>
where
    T: Clone + Send + Sync + 'static,
    T: FromStr<Err = ParseIntError> + ValueParserFactory<Parser: Into<ValueParser>>,
{
    type Value = T;
    const PYTHON_TYPE: &str = "int";

    fn flag(flag: Arg) -> Arg {
        flag.value_name("N").value_parser(T::value_parser().into())
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
        parsed(from)
    }
}

/// A whole number from 1 up, in a `NonZero` type.
pub struct Count<T>(PhantomData<T>);

impl<T: Clone + FromStr<Err = ParseIntError> + Send + Sync + 'static> Kind for Count<T> {
    type Value = T;
    const PYTHON_TYPE: &str = "int";

    fn flag(flag: Arg) -> Arg {
        flag.value_name("N").value_parser(positive::<T>)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
        count(from)
    }
}

impl Kind for Size {
    type Value = u64;
    const PYTHON_TYPE: &str = "int | str";

    fn flag(flag: Arg) -> Arg {
        flag.value_name("SIZE").value_parser(|text: &str| text.parse().map(|Self(bytes)| bytes))
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
        Ok(parsed(from)?.map(|Self(bytes)| bytes))
    }
}

impl Kind for Timeout {
    type Value = Option<Duration>;
    const PYTHON_TYPE: &str = "float | str | None";
    const PYTHON_CONVERSION: Option<&str> = Some("timeout");

    fn flag(flag: Arg) -> Arg {
        flag.value_name("TIME").value_parser(|text: &str| text.parse().map(|Self(time)| time))
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self::Value>, D::Error> {
        Ok(parsed(from)?.map(|Self(time)| time))
    }
}

/// True or false.
pub struct Switch;

impl Kind for Switch {
    type Value = bool;
    const PYTHON_TYPE: &str = "bool";

    fn flag(flag: Arg) -> Arg {
        flag.value_name("BOOL").value_parser(ValueParser::bool()).hide_possible_values(true)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<bool>, D::Error> {
        bool::deserialize(from).map(Some)
    }
}

/// Some of a tensor's dimensions.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Dimensions {
    Last(u8),
    All,
}

impl FromStr for Dimensions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "all" => Ok(Self::All),
            _ => text
                .parse()
                .map(Self::Last)
                .map_err(|_| format!("{text:?} is neither a count of dimensions nor \"all\"")),
        }
    }
}

impl Kind for Dimensions {
    type Value = Self;
    const PYTHON_TYPE: &str = "int | Literal[\"all\"]";

    fn flag(flag: Arg) -> Arg {
        flag.value_name("N").value_parser(Self::from_str)
    }

    fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        parsed(from)
    }
}
