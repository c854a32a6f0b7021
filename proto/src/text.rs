//! Keeping users' text within a size.

/// Shortens `text` to at most `limit` bytes by taking out its middle, since a traceback has its
/// origin at one end and its cause at the other. `limit` must leave room for the mark.
pub fn clip(text: &mut String, limit: usize) {
    const MARK: &str = " [...] ";
    if text.len() <= limit {
        return;
    }
    let half = (limit - MARK.len()) / 2;
    let boundary = |at: &usize| text.is_char_boundary(*at);
    let from = (0..=half).rev().find(boundary).unwrap_or(0);
    let to = (text.len() - half..).find(boundary).unwrap_or(text.len());
    text.replace_range(from..to, MARK);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_keeps_both_ends_and_whole_characters() {
        for limit in 20..30 {
            let mut text = format!("start{}end", "語".repeat(100));
            clip(&mut text, limit);
            assert!(text.len() <= limit && text.starts_with("start") && text.ends_with("end"));
        }
    }
}
