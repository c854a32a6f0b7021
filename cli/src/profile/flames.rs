//! A profile as a flame graph.

use inferno::flamegraph::{self, Options};
use shardfeed_proto::v1::{ProfileResponse, ProfileStack};

use super::names;

pub fn of(profile: &ProfileResponse) -> anyhow::Result<Vec<u8>> {
    let folded = |stack: &ProfileStack| {
        let mut line = names::stage(stack.stage()).to_owned();
        for frame in names::frames(profile, stack) {
            // A semicolon separates frames. The bracket keeps a name's end from being read as a count.
            line +=
                &format!(";{} ({})", frame_name(&frame.function), frame_name(&names::place(frame)));
        }
        format!("{line} {}", (1000.0 * stack.seconds).ceil())
    };
    let lines: Vec<_> = profile.stacks.iter().map(folded).collect();
    let mut options = Options::default();
    options.title = format!("Busy time of the workers of {}", names::one_line(&profile.dataset));
    options.count_name = "ms".into();
    options.hash = true;
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(svg)
}

fn frame_name(text: &str) -> String {
    names::one_line(text).replace(';', ",")
}
