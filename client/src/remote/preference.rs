//! Which of the usable replicas a pass reads from.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use super::{fleet::Fleet, view::Replica};
use crate::{Warning, background::Reporter};

/// How often a replica is asked whether its pool is back.
const REBUILD_POLL: Duration = Duration::from_millis(250);

/// Of several, those with one revision, so that an epoch is not mixed from two versions of the code.
/// Of those, the ones that are not being built again, if there are any.
pub fn preferred<T>(
    mut replicas: Vec<Replica>,
    known_revision: &str,
    fleet: &Fleet,
    reporter: &Reporter<T>,
) -> Vec<Replica> {
    let chosen = choose_revision(&replicas, known_revision);
    let differs = |replica: &mut Replica| ![&chosen, ""].contains(&&replica.dataset().revision[..]);
    for replica in replicas.extract_if(.., differs) {
        fleet.with(replica.id, |member| {
            if !std::mem::replace(&mut member.warned_of_revision, true) {
                reporter.warn(Warning::Dataset(format!(
                    "the replica {} has other code or files for {:?} than the others (revision {}, \
                     not {chosen}), so it is not used while they are available",
                    member.label,
                    replica.dataset().name,
                    replica.dataset().revision,
                )));
            }
        });
    }

    for replica in replicas.iter().filter(|replica| replica.dataset().rebuilding) {
        fleet
            .with(replica.id, |member| _ = member.due.get_or_insert(Instant::now() + REBUILD_POLL));
    }
    if !replicas.iter().all(|replica| replica.dataset().rebuilding) {
        replicas.retain(|replica| !replica.dataset().rebuilding);
    }
    replicas
}

/// The one that the loader knows while any replica has it, and else the most common. Ranks that see
/// the same replicas choose the same. A server of release 0.1 has none, and goes with any.
pub fn choose_revision(replicas: &[Replica], known: &str) -> String {
    let revisions =
        || replicas.iter().map(|one| &one.dataset().revision).filter(|one| !one.is_empty());
    let rank = |own: &&String| {
        (*own == known, revisions().filter(|other| other == own).count(), Reverse(own.to_string()))
    };
    revisions().max_by_key(rank).cloned().unwrap_or_default()
}
