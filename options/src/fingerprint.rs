//! What the options add to a dataset's fingerprint. Saved states hold that, so it is a stored format.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    DatasetOptions, FileOptions, FileSettings, Fingerprint, Format, GeneralSettings, Quote,
    declaration::Chosen,
};

impl DatasetOptions {
    /// An iterable dataset has lanes for a length. `files` is the digest of a source made of files,
    /// and `selection` that of the samples that a slice or a filter leaves.
    pub fn fingerprint(
        &self,
        length: Option<u64>,
        lanes: Option<u32>,
        [files, selection]: [Option<&str>; 2],
    ) -> String {
        let found = json!({"files": files, "selection": selection, "lanes": lanes, "length": length.filter(|_| lanes.is_none())});
        let facts = facts(Chosen::all(self, GeneralSettings::declarations()), found);
        Sha256::digest(facts)[..12].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Of one part of a dataset. Its `identity` has its transform, which may be the dataset's.
    pub fn part_fingerprint(&self, length: u64, identity: &str) -> String {
        Self { transform: None, ..self.clone() }.fingerprint(
            Some(length),
            None,
            [Some(identity), None],
        )
    }
}

impl FileOptions {
    /// The options that change the order or the content of files of this format, as JSON.
    pub fn facts(&self, format: Format) -> String {
        let stride = self.stride.filter(|_| self.stride != self.seq_len);
        // These only confirm the default, and so end a warning.
        let header = self.header.filter(|&header| !header);
        let quote = self.quote.filter(|&quote| quote != Quote::Double);
        let options = Self { stride, header, quote, ..self.clone() };
        facts(Chosen::all(&options, FileSettings::declarations()), json!({"format": format}))
    }
}

/// The object `found` with these options added, as JSON with sorted keys and no nulls.
fn facts(options: Vec<Chosen>, mut found: Value) -> String {
    for Chosen { declaration, value, is_default } in options {
        found[declaration.name] = match declaration.fingerprint {
            Fingerprint::Never => continue,
            Fingerprint::UnlessDefault if is_default => continue,
            Fingerprint::UnlessDefault | Fingerprint::Always => value,
            Fingerprint::As(reduce) => json!(value.as_str().and_then(reduce)),
        };
    }
    found.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    found.sort_all_objects();
    found.to_string()
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;

    use super::*;
    use crate::{BadFiles, Rows, Start};

    fn full() -> DatasetOptions {
        DatasetOptions {
            version: Some("2".into()),
            args: serde_json::from_str(r#"{"split": "train", "crop": [1, 2.5]}"#).unwrap(),
            collate: Some("python:/app/data.py:pad".into()),
            transform: Some("python:data:flip".into()),
            ..DatasetOptions::default()
        }
    }

    #[test]
    fn fingerprints_are_unchanged() {
        assert_eq!(
            DatasetOptions::default().fingerprint(Some(60_000), None, [None; 2]),
            "afef87b606cdf362f998da3e"
        );
        assert_eq!(full().fingerprint(Some(10), None, [None; 2]), "633c74c5eb1ae9f7764f37ed");
    }

    #[test]
    fn where_and_how_a_dataset_runs_is_not_in_its_fingerprint() {
        let moved = DatasetOptions {
            collate: Some("python:/mnt/data.py:pad".into()),
            workers: NonZero::new(77).unwrap(),
            start: Start::Spawn,
            ..full()
        };
        assert_eq!(
            moved.fingerprint(Some(10), None, [None; 2]),
            full().fingerprint(Some(10), None, [None; 2])
        );
    }

    #[test]
    fn file_options_at_their_defaults_leave_no_trace_but_for_the_window() {
        let options = FileOptions {
            encoding: Some("utf_8".into()),
            seq_len: NonZero::new(8),
            stride: NonZero::new(8),
            bad_files: BadFiles::Skip,
            ..FileOptions::default()
        };
        assert_eq!(
            options.facts(Format::Tokens),
            r#"{"format":"tokens","seq_len":8,"shuffle_window":268435456}"#
        );
    }

    #[test]
    fn the_facts_of_file_options_are_unchanged() {
        let options = FileOptions {
            columns: vec!["b".into(), "a".into()],
            select: Some("-1".into()),
            rows: Rows::Last,
            dtype: "uint16".parse().ok(),
            header_bytes: 4,
            seq_len: NonZero::new(8),
            stride: NonZero::new(2),
            cast: "int64".parse().ok(),
            delimiter: Some(b';'),
            encoding: Some("latin_1".into()),
            shuffle_window: 1000,
            ..FileOptions::default()
        };
        let expected = concat!(
            r#"{"cast":"int64","columns":["b","a"],"delimiter":59,"dtype":"uint16","#,
            r#""encoding":"windows-1252","format":"csv","header_bytes":4,"rows":"last","#,
            r#""select":"-1","seq_len":8,"shuffle_window":1000,"stride":2}"#,
        );
        assert_eq!(options.facts(Format::Csv), expected);
    }
}
