//! What a table says of one option.

use clap::Arg;
use serde::Serialize;
use serde_json::Value;

use crate::{Format, kinds::Kind};

/// An entry of a table may set any of the public fields from `if_unset` on.
pub struct Declaration {
    pub name: &'static str,
    /// The entry's doc comment, with the words that the option takes in place of `{words}`.
    pub help: String,
    /// As a user would write it.
    pub default: Option<&'static str>,
    /// The function in `_loader/settings.py` that turns a Python value into a config key's.
    pub python_conversion: Option<&'static str>,
    /// For the help of an option with no fixed default: what happens without it.
    pub if_unset: Option<&'static str>,
    /// What stands for the value in `--help`, in place of what its kind says.
    pub value_name: Option<&'static str>,
    /// In place of `SHARDFEED_` and the name in capitals.
    pub variable: Option<&'static str>,
    pub formats: Formats,
    pub fingerprint: Fingerprint,
    /// The keyword's annotation. By default its kind's.
    pub python_type: String,
    /// The keyword's default as Python code, in place of `default`.
    pub python_default: Option<&'static str>,
    /// The keyword's text in the docstring, in place of the help.
    pub python_help: Option<&'static str>,
    pub(crate) finish_flag: fn(Arg) -> Arg,
}

/// The formats that take a file option.
pub enum Formats {
    All,
    Only(&'static [Format]),
    Except(&'static [Format]),
}

impl Formats {
    pub fn contains(&self, format: Format) -> bool {
        match self {
            Self::All => true,
            Self::Only(formats) => formats.contains(&format),
            Self::Except(formats) => !formats.contains(&format),
        }
    }
}

/// Whether an option joins the fingerprint. One that changes samples or their order has to.
pub enum Fingerprint {
    Never,
    /// The usual case. It leaves no trace at its default, so adding it changes no fingerprint.
    UnlessDefault,
    Always,
    /// What this makes of its text, if it is set and this makes anything of it.
    As(fn(&str) -> Option<&str>),
}

impl Declaration {
    pub(crate) fn new<K: Kind>(
        name: &'static str,
        help: &str,
        default: Option<&'static str>,
    ) -> Self {
        let words = K::words();
        let listed = match words.split_last() {
            Some((last, others)) => format!("{} or {last}", others.join(", ")),
            None => String::new(),
        };
        Self {
            name,
            help: help.trim().replace("{words}", &listed),
            default,
            python_conversion: K::PYTHON_CONVERSION,
            if_unset: None,
            value_name: None,
            variable: None,
            formats: Formats::All,
            fingerprint: Fingerprint::UnlessDefault,
            python_type: match &words[..] {
                [] => K::PYTHON_TYPE.into(),
                words => format!("Literal{words:?}"),
            },
            python_default: None,
            python_help: None,
            finish_flag: K::flag,
        }
    }

    pub(crate) fn flag(&self) -> Arg {
        let capitals = self.name.to_uppercase();
        let help = match self.default.or(self.if_unset) {
            Some(default) => format!("{} [default: {default}]", self.help),
            None => self.help.clone(),
        };
        let flag = Arg::new(self.name)
            .long(self.name.replace('_', "-"))
            .env(self.variable.map_or_else(|| format!("SHARDFEED_{capitals}"), str::to_owned))
            .value_name(capitals)
            .help(help);
        let flag = (self.finish_flag)(flag);
        match self.value_name {
            Some(name) => flag.value_name(name),
            None => flag,
        }
    }
}

/// An option with the value that it has for one dataset.
pub(crate) struct Chosen {
    pub declaration: Declaration,
    pub value: Value,
    pub is_default: bool,
}

impl Chosen {
    pub fn all<T: Default + Serialize>(options: &T, declarations: Vec<Declaration>) -> Vec<Self> {
        let values = serde_json::json!(options);
        let defaults = serde_json::json!(T::default());
        let one = |declaration: Declaration| {
            let value = values[declaration.name].clone();
            Self { is_default: value == defaults[declaration.name], value, declaration }
        };
        declarations.into_iter().map(one).collect()
    }
}
