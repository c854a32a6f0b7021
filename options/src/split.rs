//! Hugging Face's notation for a split, such as `train[:90%]`.

use std::{ops::Range, str::FromStr};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    /// Picks files.
    pub name: Option<String>,
    pub slice: Option<Slice>,
}

/// A bound below 0 counts from the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slice {
    from: Option<i64>,
    to: Option<i64>,
    unit: Unit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Samples,
    /// Rounded to the closest sample.
    Percent,
    /// Each is a hundredth, rounded down, so that all are equal.
    WholePercent,
}

impl FromStr for Split {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((name, slice)) = text.split_once('[') else {
            return Ok(Self { name: Some(text.into()), slice: None });
        };
        if text.contains('+') {
            return Err(format!(
                "split {text:?} has both + and a slice, and only one split can be sliced"
            ));
        }
        let slice = Slice::parse(slice).ok_or_else(|| {
            format!(
                "split {text:?} is not like \"train[:90%]\" or \"[1000:]\", with whole numbers and at \
                 most 100%"
            )
        })?;
        Ok(Self { name: Some(name.into()).filter(|_| !name.is_empty()), slice: Some(slice) })
    }
}

impl Slice {
    /// From what follows the `[`.
    fn parse(text: &str) -> Option<Self> {
        let (bounds, rounding) = text.split_once(']')?;
        let (from, to) = bounds.split_once(':')?;
        let unit = match (bounds.contains('%'), rounding) {
            (false, "") => Unit::Samples,
            (true, "" | "(closest)") => Unit::Percent,
            (true, "(pct1_dropremainder)") => Unit::WholePercent,
            _ => return None,
        };
        let bound = |text: &str| match text.trim() {
            "" => Some(None),
            text => {
                // `datasets` takes the 10 of `[10:20%]` for a percentage, which few would mean.
                let is_bare = unit == Unit::Samples || text == "0";
                let digits = if is_bare { text } else { text.strip_suffix('%')? };
                let number: i64 = digits.replace('_', "").parse().ok()?;
                (unit == Unit::Samples || number.unsigned_abs() <= 100).then_some(Some(number))
            }
        };
        Some(Self { from: bound(from)?, to: bound(to)?, unit })
    }

    /// Of a dataset of this length.
    pub fn range(self, length: u64) -> Result<Range<u64>, String> {
        if self.unit == Unit::WholePercent && length < 100 {
            return Err(format!("pct1_dropremainder needs 100 samples, and there are {length}"));
        }
        let place = |bound: i64| {
            let (bound, length) = (i128::from(bound), i128::from(length));
            let place = match self.unit {
                Unit::Samples => bound,
                Unit::WholePercent => bound * (length / 100),
                Unit::Percent => {
                    let (whole, rest) =
                        ((bound * length).div_euclid(100), (bound * length).rem_euclid(100));
                    // As Python's `round` does, a half goes to the even number.
                    whole + i128::from(rest > 50 || (rest == 50 && whole % 2 != 0))
                }
            };
            (if place < 0 { place + length } else { place }).clamp(0, length) as u64
        };
        let start = self.from.map_or(0, place);
        Ok(start..self.to.map_or(length, place).max(start))
    }
}
