//! Braces and globs in a source.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::{
    error::{Result, usage},
    limits::{ELEMENTS, PIECE},
};

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Expands `{a,b}` and `{000..127}` as a shell does, but not within each other. Other braces stay.
pub fn expand_braces(pattern: &str) -> Result<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while !rest.is_empty() {
        let end = rest.find('}').map_or(rest.len(), |close| close + 1);
        let (piece, after) = rest.split_at(end);
        let group = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
        let room = (ELEMENTS / names.len()).min(4 * PIECE as usize / pattern.len() / names.len());
        let (before, choices) = match group.map(|(before, inner)| (before, choices(inner, room))) {
            Some((before, choices)) if !choices.is_empty() => (before, choices),
            _ => (piece, vec![String::new()]),
        };
        if choices.len() > room {
            return Err(usage!("its braces give more names than the limit of {ELEMENTS}"));
        }
        if let [only] = &choices[..] {
            names.iter_mut().for_each(|name| name.extend([before, only]));
        } else {
            let join = |name: &String| choices.iter().map(|c| [name, before, c].concat()).collect();
            names = names.iter().flat_map::<Vec<_>, _>(join).collect();
        }
        rest = after;
    }
    Ok(names)
}

/// At most one more than `room`.
fn choices(inner: &str, room: usize) -> Vec<String> {
    if inner.contains(',') {
        return inner.split(',').map(str::to_owned).collect();
    }
    let Some((from, to)) = inner.split_once("..") else { return Vec::new() };
    let (Ok(first), Ok(last)) = (from.parse::<u64>(), to.parse::<u64>()) else { return Vec::new() };
    let padded = [from, to].iter().any(|end| end.len() > 1 && end.starts_with('0'));
    let width = if padded { from.len().max(to.len()).min(255) } else { 0 };
    if first.abs_diff(last) >= room as u64 {
        return vec![String::new(); room + 1];
    }
    (first.min(last)..=first.max(last)).map(|number| format!("{number:0width$}")).collect()
}

/// Chooses among the paths below a folder. A folder that matches is taken with all that it holds.
pub struct Matcher {
    taken: GlobSet,
    on_the_way: GlobSet,
    /// A pattern asks for names that are otherwise left out.
    hidden_too: bool,
}

fn is_hidden(path: &Path) -> bool {
    path.iter().any(|name| matches!(name.as_encoded_bytes(), [b'.' | b'_', ..] if name != ".."))
}

impl Matcher {
    pub fn new(globs: &[String]) -> Result<Self> {
        let invalid = |error: globset::Error| usage!("{error}");
        let set = |globs: &mut dyn Iterator<Item = String>| {
            let mut set = GlobSetBuilder::new();
            for glob in globs {
                set.add(GlobBuilder::new(&glob).literal_separator(true).build().map_err(invalid)?);
            }
            set.build().map_err(invalid)
        };
        let folders = |glob: &String| -> Vec<_> {
            glob.match_indices('/').map(|(end, _)| glob[..end].to_owned()).collect()
        };
        let with_contents = |glob: &String| [glob.clone(), format!("{glob}/**")];
        Ok(Self {
            taken: set(&mut globs.iter().flat_map(with_contents))?,
            on_the_way: set(&mut globs.iter().flat_map(folders))?,
            hidden_too: globs.iter().any(|glob| is_hidden(Path::new(glob))),
        })
    }

    pub fn takes(&self, path: &Path) -> bool {
        (self.hidden_too || !is_hidden(path)) && self.taken.is_match(path)
    }

    pub fn enters(&self, folder: &Path) -> bool {
        self.takes(folder)
            || ((self.hidden_too || !is_hidden(folder)) && self.on_the_way.is_match(folder))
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
