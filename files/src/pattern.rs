//! Braces and globs in a source.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::{
    error::{Result, usage},
    limits::PIECE,
};

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// The most names that braces may give.
const NAMES: usize = 1 << 20;

/// Expands `{a,b}` and `{000..127}` as a shell does, but not within each other. Other braces stay.
pub fn expand_braces(pattern: &str) -> Result<Vec<String>> {
    let most = NAMES.min(PIECE as usize / pattern.len().max(1));
    // Each choice with the plain text before it. They are all counted before any name is made.
    let (mut groups, mut plain, mut count) = (Vec::new(), String::new(), 1);
    for piece in pattern.split_inclusive('}') {
        let group = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
        let (before, inner) = group.unwrap_or((piece, ""));
        let choices = choices(inner, most / count)
            .ok_or_else(|| usage!("its braces give more names than the limit of {most}"))?;
        match &choices[..] {
            [] => plain += piece,
            [only] => plain.extend([before, only]),
            _ => {
                count *= choices.len();
                groups.push((std::mem::take(&mut plain) + before, choices));
            }
        }
    }
    let name = |number: usize| {
        let (mut name, mut period) = (String::new(), count);
        for (before, choices) in &groups {
            period /= choices.len();
            name.extend([before.as_str(), &choices[number / period % choices.len()]]);
        }
        name + &plain
    };
    Ok((0..count).map(name).collect())
}

/// Empty if these braces offer no choice. `None` if there are more than `room`.
fn choices(inner: &str, room: usize) -> Option<Vec<String>> {
    if inner.contains(',') {
        return Some(inner.split(',').map(str::to_owned).collect::<Vec<_>>())
            .filter(|all| all.len() <= room);
    }
    let (from, to) = inner.split_once("..").unwrap_or_default();
    let (Ok(first), Ok(last)) = (from.parse::<u64>(), to.parse::<u64>()) else {
        return Some(Vec::new());
    };
    let padded = [from, to].iter().any(|end| end.len() > 1 && end.starts_with('0'));
    let width = if padded { from.len().max(to.len()).min(255) } else { 0 };
    let numbers = (first.min(last)..=first.max(last)).map(|number| format!("{number:0width$}"));
    (first.abs_diff(last) < room as u64).then(|| numbers.collect())
}

/// Chooses among the paths below a folder. A folder that matches is taken with all that it holds.
pub struct Matcher {
    taken: GlobSet,
    on_the_way: GlobSet,
    /// A pattern asks for names that are otherwise left out.
    hidden_too: bool,
    literal_starts: Vec<String>,
}

fn has_name_from(path: &Path, first: u8) -> bool {
    path.iter().any(|name| name.as_encoded_bytes().first() == Some(&first) && name != "..")
}

/// In these, `*` does not match a slash.
pub fn glob_set(globs: impl IntoIterator<Item = String>) -> Result<GlobSet> {
    let (mut set, invalid) = (GlobSetBuilder::new(), |error: globset::Error| usage!("{error}"));
    for glob in globs {
        set.add(GlobBuilder::new(&glob).literal_separator(true).build().map_err(invalid)?);
    }
    set.build().map_err(invalid)
}

/// With more than a few, one listing of what they have in common is the quicker.
fn literal_starts(globs: &[String]) -> Vec<String> {
    const FEW: usize = 16;
    let literal = |glob: &String| glob.chars().take_while(|&it| !"*?[{\\".contains(it)).collect();
    let mut starts: Vec<String> = globs.iter().map(literal).collect();
    starts.sort_unstable();
    starts.dedup_by(|later, earlier| later.starts_with(&**earlier));
    if starts.len() > FEW {
        let pairs = starts[0].chars().zip(starts[starts.len() - 1].chars());
        return vec![pairs.take_while(|(first, last)| first == last).map(|(it, _)| it).collect()];
    }
    starts
}

impl Matcher {
    pub fn new(globs: &[String]) -> Result<Self> {
        let folders = |glob: &String| -> Vec<_> {
            glob.match_indices('/').map(|(end, _)| glob[..end].to_owned()).collect()
        };
        let with_contents = |glob: &String| [glob.clone(), format!("{glob}/**")];
        let is_hidden =
            |glob: &String| b"._".iter().any(|&first| has_name_from(glob.as_ref(), first));
        Ok(Self {
            taken: glob_set(globs.iter().flat_map(with_contents))?,
            on_the_way: glob_set(globs.iter().flat_map(folders))?,
            hidden_too: globs.iter().any(is_hidden),
            literal_starts: literal_starts(globs),
        })
    }

    /// Each path that is taken starts with exactly one of these.
    pub fn literal_starts(&self) -> &[String] {
        &self.literal_starts
    }

    fn sees(&self, path: &Path) -> bool {
        self.hidden_too || !has_name_from(path, b'.')
    }

    pub fn takes(&self, path: &Path) -> bool {
        self.sees(path) && self.taken.is_match(path)
    }

    pub fn enters(&self, folder: &Path) -> bool {
        self.takes(folder) || (self.sees(folder) && self.on_the_way.is_match(folder))
    }

    /// Such a file is found, so that the user can be told of it, but is read only as part of a split.
    pub fn passes_over(&self, path: &Path) -> bool {
        !self.hidden_too && has_name_from(path, b'_')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_as_in_a_shell() {
        let expand = |pattern| expand_braces(pattern).unwrap().join(" ");
        assert_eq!(expand("t-{008..010}.tar"), "t-008.tar t-009.tar t-010.tar");
        assert_eq!(expand("{9..10}"), "9 10");
        assert_eq!(expand("{a,b}/{0..1}"), "a/0 a/1 b/0 b/1");
        assert_eq!(expand("{x}/a}{1..1}{"), "{x}/a}1{");
    }

    #[test]
    fn too_many_names_are_refused() {
        for pattern in ["{0..18446744073709551615}", "{0..9999}{0..9999}"] {
            assert!(expand_braces(pattern).unwrap_err().to_string().contains("limit"));
        }
    }
}
