//! What has come of a source's documents.

use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Counts {
    /// Those that a split and a filter leave, and the tokeniser has not dropped.
    pub documents: u64,
    /// Of those documents.
    pub tokens: u64,
    pub packs: u64,
    /// The share of the packs' slots.
    pub padding: f64,
    /// Samples for which a callable has returned `None`.
    pub dropped_by_tokenizer: u64,
    /// Documents, as `too_long` says.
    pub dropped: u64,
    pub truncated: u64,
    /// Packs that are left out, since their loss would be NaN.
    pub packs_without_labels: u64,
    /// Those of `tokens` that are in no sample.
    pub lost_tokens: u64,
}

impl Counts {
    /// What has been lost without the user's code deciding so.
    pub fn warning(&self) -> Option<String> {
        let causes = [
            (self.dropped, "documents longer than seq_len are dropped"),
            (self.truncated, "documents longer than seq_len are truncated"),
            (self.packs_without_labels, "packs with no label to learn from are left out"),
        ];
        let causes = causes.iter().filter(|(count, _)| *count > 0);
        let causes: Vec<_> = causes.map(|(count, what)| format!("{count} {what}")).collect();
        let Self { lost_tokens, tokens, .. } = self;
        (!causes.is_empty()).then(|| {
            format!("{lost_tokens} of {tokens} tokens are not read: {}", causes.join(", and "))
        })
    }
}
