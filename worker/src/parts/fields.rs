//! Checks at the start that the samples of all parts can go into one batch.

use std::{cell::RefCell, io, os::unix::process::parent_id, time::Duration};

use shardfeed_files::Index;
use shardfeed_sys::{
    helper::{Forked, Helper},
    slot::Slot,
};

use super::{Drawn, Part};
use crate::{Factory, PartsOf, Progress, Task, inherited, template};

/// Samples that take longer are left to the batches that have them.
const PATIENCE: Duration = Duration::from_secs(20);

/// Of the parts whose rows go into a batch as they are stored, by name. There may be a warning.
pub fn compare_stored(plain: &[(&str, &Index)]) -> Result<Option<String>, String> {
    let mut packs = plain.iter().filter_map(|(name, index)| Some((name, index.seq_len()?)));
    if let Some((name, seq_len)) = packs.next()
        && let Some((other, its)) = packs.find(|(_, own)| *own != seq_len)
    {
        return Err(format!(
            "the part {name:?} has a seq_len of {seq_len}, but {other:?} has {its}; make them the \
             same, or give a collate that joins them"
        ));
    }
    let fields = |index: &Index| {
        let mut fields: Vec<_> =
            index.fields().into_iter().map(|it| (it.name, it.r#type)).collect();
        fields.sort_unstable();
        fields
    };
    let mut all =
        plain.iter().filter(|(_, index)| index.samples() > 0).map(|(name, it)| (name, fields(it)));
    let (Some((name, first)), mut warning) = (all.next(), None) else { return Ok(None) };
    for (other, own) in all {
        let [names, its_names] =
            [&first, &own].map(|it| Vec::from_iter(it.iter().map(|(name, _)| name)));
        if names != its_names {
            return Err(format!(
                "the part {name:?} has the fields {names:?}, but {other:?} has {its_names:?}; make them \
                 the same with columns, raw or a transform, or give a collate that joins them"
            ));
        }
        let differing =
            first.iter().zip(&own).find(|(a, b)| a.1 != b.1 && a.1 != "null" && b.1 != "null");
        warning = warning.or(differing.map(|((field, one), (_, its))| {
            let what = if field.is_empty() { "a row".into() } else { format!("the field {field:?}") };
            format!(
                "{what} is {one} in the part {name:?}, but {its} in {other:?}, so batches may convert \
                 it or fail; make them agree with cast or a transform"
            )
        }));
    }
    Ok(warning)
}

/// Each folder of images numbers its own.
pub fn compare_classes<'a>(parts: impl Iterator<Item = (&'a str, &'a Index)>) -> Option<String> {
    let mut folders = parts.filter(|(_, index)| !index.classes.is_empty());
    let (name, first) = folders.next()?;
    let (other, _) = folders.find(|(_, index)| index.classes != first.classes)?;
    Some(format!(
        "the parts {name:?} and {other:?} have different classes, so a label means another class in \
         each; Files([...]) of both folders numbers the classes together"
    ))
}

/// Loads each part's first sample in a fork, where the user's code can do the template no harm. What
/// fails there is reported when it is read.
pub fn compare_loaded(
    parts: &mut [Part],
    user: &mut dyn PartsOf,
    factory: &mut dyn Factory,
) -> Result<(), String> {
    let child = match Helper::fork(|| factory.around_fork(&mut template::fork)) {
        Ok(Forked::Child(child)) => child,
        Ok(Forked::Parent(mut helper)) => {
            let has_answer =
                matches!(Helper::ready([&helper].into_iter(), Some(PATIENCE)), Ok(Some(_)));
            return has_answer
                .then(|| helper.channel.receive::<String>().ok())
                .flatten()
                .map_or(Ok(()), Err);
        }
        Err(_) => return Ok(()),
    };
    child.live(|channel| {
        inherited::separate_offsets()?;
        factory.start_worker(0, parent_id());
        let (channel, (slot, _)) = (&RefCell::new(channel), Slot::create()?);
        let progress = Progress::of_helper(&slot, channel, 0);
        let mut drawn = Drawn { samples: Vec::new(), rows: Vec::new() };
        for (number, part) in
            parts.iter_mut().enumerate().filter(|(_, it)| it.selection.length() > 0)
        {
            let task = Task { samples: vec![part.selection.stored_index(0)], ..Task::default() };
            if let Some(files) = &mut part.files {
                let Some(mut row) =
                    files.picked(&task, true, progress).ok().and_then(|mut it| it.pop())
                else {
                    continue;
                };
                row.offsets = vec![drawn.samples.len()];
                drawn.rows.push(row);
            }
            drawn.samples.push((number, task.samples[0]));
        }
        user.misfit(drawn)
            .map_or(io::Result::Ok(()), |text| channel.borrow_mut().send(&text, Vec::new()))
    })
}
