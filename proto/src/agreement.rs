//! Whether two ranks of a job read one epoch between them.

use crate::v1::PassSettings;

impl PassSettings {
    /// A warning, if this is the same pass as another rank's and has other settings.
    pub fn disagreement(&self, other: &Self) -> Option<String> {
        if self.number != other.number || *self == (Self { rank: self.rank, ..*other }) {
            return None;
        }
        // Without a shuffle these two decide only the random draws, in which ranks may well differ.
        let order = |value| if self.shuffle && other.shuffle { value } else { 0 };
        let values = |it: &Self| {
            [
                ("world_size", it.world_size.to_string()),
                ("batch_size", it.batch_size.to_string()),
                ("shuffle", if it.shuffle { "True" } else { "False" }.into()),
                ("seed", order(it.seed).to_string()),
                ("epoch", order(it.epoch).to_string()),
                ("starting position", it.start.to_string()),
            ]
        };
        let differing =
            values(self).into_iter().zip(values(other)).filter(|(own, theirs)| own != theirs);
        let texts: Vec<_> = differing
            .map(|((name, own), (_, theirs))| format!("{name} ({own} and {theirs})"))
            .collect();
        (!texts.is_empty()).then(|| {
            format!(
                "ranks {} and {} differ in {}, so some samples are read twice and others never; give \
                 all ranks the same, or give separate runs separate job names",
                self.rank,
                other.rank,
                texts.join(", ")
            )
        })
    }
}
