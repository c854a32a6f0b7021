//! The list of file formats.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// Passes each format, with the type that reads it in the `files` crate, to the macro `$then`.
#[macro_export]
macro_rules! with_formats {
    ($then:ident) => {
        $then! {
            Pt => tensors::torch::Pt,
            Safetensors => tensors::safetensors::Safetensors,
            Npy => tensors::numpy::Npy,
            Npz => tensors::numpy::Npz,
            Tokens => tensors::tokens::Tokens,
            Parquet => tables::parquet::Parquet,
            Arrow => tables::ipc::Arrow,
            Jsonl => text::json::Json,
            Csv => text::csv::Csv,
            Tar => tar::Tar,
            Text => text::plain::Plain,
            Images => images::folder::Images,
        }
    };
}

macro_rules! format_enum {
    ($($name:ident => $reader:ty,)*) => {
        #[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize, ValueEnum)]
        #[serde(rename_all = "lowercase")]
        pub enum Format {
            $($name,)*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}
with_formats!(format_enum);

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
