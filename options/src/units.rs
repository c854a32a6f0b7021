//! Times, sizes and counts, as people write them in flags and in files.

use std::{
    fmt,
    num::{IntErrorKind, ParseIntError},
    str::FromStr,
    time::Duration,
};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};

/// Longer times are refused, since adding them to a clock could overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// "30s", "2m" or a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub Duration);

/// A [`Time`] above zero, or "none".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeout(pub Option<Duration>);

/// "512MiB", "2GB" or a number of bytes, above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text).ok(),
        };
        match time {
            Some(time) if time <= LONGEST => Ok(Self(time)),
            Some(_) => Err(format!("{text:?} is longer than the limit of a year")),
            None => Err(format!("{text:?} is not a time such as 30s, 2m or 500ms")),
        }
    }
}

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        match text.parse()? {
            Time(Duration::ZERO) => {
                Err("a timeout must be above zero; \"none\" turns it off".into())
            }
            Time(time) => Ok(Self(Some(time))),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().parse().ok().filter(|&ByteSize(bytes)| bytes > 0);
        size.map(|size| Self(size.0))
            .ok_or_else(|| format!("{text:?} is not a size such as 512MiB or 2GB"))
    }
}

/// A whole number of a type that has no zero.
pub fn positive<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: ParseIntError| match error.kind() {
        IntErrorKind::PosOverflow => format!("{text} is too large"),
        _ => format!("{text:?} is not a whole number of at least 1"),
    })
}

/// In a file, a value is the text that a flag would take, or a bare number.
struct Scalar;

impl de::Visitor<'_> for Scalar {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

pub fn parsed<'de, D: Deserializer<'de>, T>(from: D) -> Result<Option<T>, D::Error>
where
    T: FromStr<Err: fmt::Display>,
{
    from.deserialize_any(Scalar)?.parse().map(Some).map_err(de::Error::custom)
}

pub fn count<'de, D: Deserializer<'de>, T>(from: D) -> Result<Option<T>, D::Error>
where
    T: FromStr<Err = ParseIntError>,
{
    positive(&from.deserialize_any(Scalar)?).map(Some).map_err(de::Error::custom)
}

/// One string, or a list of them.
pub fn strings<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Strings::deserialize(from)? {
        Strings::One(text) => vec![text],
        Strings::Many(texts) => texts,
    })
}
