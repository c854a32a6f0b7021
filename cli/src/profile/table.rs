//! A profile by line of the user's code.

use std::collections::BTreeMap;

use shardfeed_proto::v1::{ProfileResponse, ProfileStage};

use super::names;

const MAX_ROWS: usize = 15;
/// The most library functions below one row.
const MAX_CALLEES: usize = 3;
/// Smaller shares of the busy time get no row, and are not listed below one.
const LEAST_ROW: f64 = 0.005;
const LEAST_CALLEE: f64 = 0.02;

#[derive(Default)]
struct Row {
    seconds: f64,
    /// The library functions in which that time was spent.
    callees: BTreeMap<String, f64>,
}

pub fn of(profile: &ProfileResponse) -> String {
    let ProfileResponse { dataset, seconds, workers, .. } = profile;
    let title = names::one_line(dataset);
    if *workers == 0 {
        return format!(
            "{title}: no workers in {seconds:.1} s\nThe dataset is being built, or it is iterable \
             and no trainer is reading it."
        );
    }
    let percent = |part: f64| 100.0 * part / profile.worker_seconds.max(f64::EPSILON);
    let (busy, cpu) = (percent(profile.busy_seconds), percent(profile.cpu_seconds));
    let noun = if *workers == 1 { "worker" } else { "workers" };
    let mut lines = vec![format!(
        "{title}: {workers} {noun} for {seconds:.1} s, busy {busy:.0}% of the time, on a CPU {cpu:.0}%"
    )];
    if profile.stacks.is_empty() {
        lines.push(
            "The workers were idle: no trainer was reading, or all had enough batches.".into(),
        );
        return lines.join("\n");
    }
    let total: f64 = profile.stacks.iter().map(|stack| stack.seconds).sum();
    lines.push("\n share  seconds  where the busy time went".into());
    lines.extend(body(profile, total));

    let unsampled = profile.stacks.iter().filter(|it| it.stage() == ProfileStage::NotSampled);
    if unsampled.map(|stack| stack.seconds).sum::<f64>() > total / 4.0 {
        let hint =
            "\nSampling starts at a worker's next sample. For slow samples, raise --seconds.";
        lines.push(hint.into());
    }
    if busy < 50.0 {
        let hint =
            "\nThe workers were mostly idle, so faster loading may not speed up the trainers.";
        lines.push(hint.into());
    }
    lines.join("\n")
}

fn body(profile: &ProfileResponse, total: f64) -> Vec<String> {
    let line = |seconds: f64, text: &str| {
        format!("{:5.1}% {seconds:8.2}  {text}", 100.0 * seconds / total)
    };
    let mut rows = Vec::from_iter(rows(profile));
    rows.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
    let shown =
        rows.iter().take(MAX_ROWS).filter(|(_, it)| it.seconds >= LEAST_ROW * total).count();
    let rest = rows.split_off(shown);

    let mut lines = Vec::new();
    for (place, row) in rows {
        lines.push(line(row.seconds, &place));
        let mut callees = Vec::from_iter(row.callees);
        callees.retain(|&(_, seconds)| seconds >= LEAST_CALLEE * total);
        callees.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        for (callee, seconds) in callees.into_iter().take(MAX_CALLEES) {
            lines.push(format!("{:19}{:4.1}% inside {callee}", "", 100.0 * seconds / total));
        }
    }
    if !rest.is_empty() {
        let seconds = rest.iter().map(|(_, row)| row.seconds).sum();
        lines.push(line(seconds, &format!("({} more)", rest.len())));
    }
    lines
}

/// A stack counts for its innermost line that is the user's, or else for its outermost.
fn rows(profile: &ProfileResponse) -> BTreeMap<String, Row> {
    let mut rows = BTreeMap::<_, Row>::new();
    for stack in &profile.stacks {
        let frames = names::frames(profile, stack);
        let own = frames.iter().rposition(|frame| !frame.library).unwrap_or(0);
        let stage = || format!("({})", names::stage(stack.stage()));
        let row = rows.entry(frames.get(own).map_or_else(stage, |it| names::line(it))).or_default();
        row.seconds += stack.seconds;
        if let Some(callee) = frames.iter().skip(own + 1).next_back() {
            *row.callees.entry(names::function(callee)).or_default() += stack.seconds;
        }
    }
    rows
}
