//! Looks for the damage that reading every log would not show, because recovery mends it or no record depends on it.

use std::io;

use crate::recovery::{SET_ASIDE_PREFIX, is_ours, read_checkpoints};
use crate::{Disk, Error, Journal, checkpoint, journal};

/// A line for each file that is damaged, other than segments.
pub fn check_files(disk: &dyn Disk) -> Result<Vec<String>, Error> {
    let all = disk.list()?;
    let set_aside = all.iter().filter(|(name, _)| name.starts_with(SET_ASIDE_PREFIX));
    let mut damage: Vec<_> = set_aside
        .map(|(name, _)| format!("{name:?} was set aside when both checkpoints were lost"))
        .collect();
    let files = all.iter().filter(|(name, _)| is_ours(name)).cloned().collect();
    let copies = read_checkpoints(disk, &files)?;
    let Some(newest) = copies.iter().flatten().max_by_key(|copy| copy.head.journal_position) else {
        if files.is_empty() {
            return Err(io::Error::other("it is not a Dormouse data folder").into());
        }
        damage.push("both checkpoints are damaged, so no record can be read".into());
        return Ok(damage);
    };
    let (head, state) = (newest.head, newest.state()?);
    if files.get(journal::NAME).is_none_or(|&bytes| bytes < state.journal_bytes) {
        damage.push("the journal is missing or cut short".into());
    } else if let Some(bad) = copies.iter().position(Option::is_none) {
        // A power cut during a checkpoint leaves one copy torn, which is no damage. After a clean stop it is.
        let mut journal =
            Journal::new(disk.open(journal::NAME)?, head.salt, state.journal_bytes, head.journal_position);
        if head.is_final && journal.replay_next(head.journal_position + 1)?.is_none() {
            damage.push(format!(
                "{} is damaged; the next start mends it from the other copy",
                checkpoint::NAMES[bad]
            ));
        }
    }
    for shard in &state.producers.shards {
        if shard.read(disk, head.salt)?.is_none() {
            damage.push(format!(
                "{} is damaged, so a resend by its producers cannot be recognised",
                shard.name()
            ));
        }
    }
    Ok(damage)
}
