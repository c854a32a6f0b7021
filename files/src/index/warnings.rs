//! Keeps each warning once, however many files give it.

const MOST: usize = 8;

#[derive(Default)]
pub struct Warnings(Vec<Warning>);

struct Warning {
    /// Its text without what differs from file to file.
    kind: String,
    file: String,
    text: String,
    others: usize,
}

impl Warnings {
    pub fn add(&mut self, file: impl FnOnce() -> String, text: String) {
        let kind = kind_of(&text);
        match self.0.iter_mut().find(|known| known.kind == kind) {
            Some(known) => known.others += 1,
            None => self.0.push(Warning { kind, file: file(), text, others: 0 }),
        }
    }

    pub fn finish(self) -> Vec<String> {
        let text = |Warning { file, text, others, .. }| match others {
            0 => format!("{file:?}: {text}"),
            _ => format!("{file:?}: {text} ({others} more are alike)"),
        };
        self.0.into_iter().map(text).take(MOST).collect()
    }
}

/// Without its numbers, and what it has in quotes.
fn kind_of(text: &str) -> String {
    let text = text.replace("\\\\", "").replace("\\\"", "");
    text.split('"').step_by(2).flat_map(str::chars).filter(|char| !char.is_ascii_digit()).collect()
}
