//! What the uplink keeps on disk: one entry of the `uplink` table for each route and source partition.
//!
//! The key is the text `ROUTE/TOPIC-ID/PARTITION`. The value is a version byte, then a [`Position`] in
//! postcard's encoding, in which the order and types of the fields below are the format. The table's other
//! entries, `ROUTE/usage` and `clock`, are encoded in the same way.

use dormouse_records::partition_for_key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const VERSION: u8 = 1;

/// How far one source partition has been mirrored: everything below `next`, except for `intents`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Where the records went. Producer ids and floors mean nothing anywhere else.
    pub destination: Option<Destination>,
    /// The first source offset that no intent has covered.
    pub next: i64,
    /// Source records below this offset are sent marked with their origin.
    pub marked_below: i64,
    /// At most one for each upstream partition.
    pub intents: Vec<Intent>,
    /// The gateway's name when the intents were made.
    pub sender: Option<String>,
    pub receipts: Vec<Receipt>,
    pub kept: Option<Kept>,
    /// How many batches have been delivered marked.
    pub marked_batches: u64,
}

/// One life of one topic in one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    pub cluster_id: String,
    pub topic: String,
    pub topic_id: Uuid,
}

/// The records owed to one upstream partition: those of the source offsets `from..end` that `placement`
/// puts there. The ones in `from..to` make up the next batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub placement: Placement,
    pub partition: i32,
    pub from: i64,
    pub to: i64,
    pub end: i64,
    /// No record of the batch is older, however it is split.
    pub oldest_timestamp_ms: i64,
    /// How many corrections of the clock apply to it.
    pub corrections: u32,
    /// The centre may hold these records already, and cannot tell us.
    pub marked: bool,
    /// Without one, the batch has never been sent.
    pub ticket: Option<Ticket>,
}

/// The rule that gives each record its upstream partition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Placement {
    /// By murmur2 of the key, as Kafka's Java producer does; without a key, by the source partition.
    ByKey { partitions: i32 },
    /// By the source partition.
    Kept { partitions: i32 },
}

impl Placement {
    pub fn partition(self, key: Option<&[u8]>, source_partition: i32) -> i32 {
        match (self, key) {
            (Self::ByKey { partitions: partitions @ 2.. }, Some(key)) => {
                partition_for_key(key, partitions as usize) as i32
            }
            (Self::ByKey { partitions } | Self::Kept { partitions }, _) => source_partition % partitions,
        }
    }
}

/// Where a batch landed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub partition: i32,
    /// Counts the batches to that partition.
    pub number: u32,
    /// The epoch of the leader that took it.
    pub reign: i32,
    /// Its first upstream offset. If an inquiry found it, the last of the log at that time.
    pub offset: i64,
    /// The id and the epoch of its ticket, or `None` if an inquiry found it.
    pub producer: Option<(i64, i16)>,
    /// While the batch is there, so are the partition's records from source offsets below this.
    pub to: i64,
}

/// Source offsets that were sent, and stay on the gateway until a person decides.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    pub from: i64,
    pub to: i64,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    /// They went to a cluster or a topic that is no longer there.
    Replaced,
    /// They are older than the upstream topic keeps.
    TooOld,
    /// They may be, since the clock that stamped them is unset.
    ClockUnset,
}

/// How to recognise a batch at the centre. Each batch has an epoch of its own and starts at sequence 0,
/// so no sequence numbers need to be remembered from one batch to the next.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub producer_id: i64,
    pub epoch: i16,
    /// An upstream offset below which the batch cannot be.
    pub floor: i64,
}

/// A stored entry that this release cannot read.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format {0}, from a newer release of Dormouse")]
    Newer(u8),
    #[error("it is damaged")]
    Damaged,
}

impl Position {
    /// The first source offset that the gateway must not delete.
    pub fn needed_from(&self) -> i64 {
        self.intents
            .iter()
            .map(|intent| intent.from)
            .chain(self.kept.map(|kept| kept.from))
            .fold(self.next, i64::min)
    }
}

pub fn key(route: &str, topic: Uuid, partition: i32) -> String {
    format!("{route}/{}/{partition}", topic.simple())
}

/// The route and the topic of a position's key.
pub fn parse_key(key: &[u8]) -> Option<(&str, Uuid)> {
    let mut parts = str::from_utf8(key).ok()?.split('/');
    Some((parts.next()?, parts.next()?.parse().ok()?))
}

pub fn usage_key(route: &str) -> String {
    format!("{route}/usage")
}

pub fn encode(entry: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(entry, vec![VERSION]).expect("an entry is plain data, and a Vec grows")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    match bytes {
        [VERSION, rest @ ..] => postcard::from_bytes(rest).map_err(|_| Unreadable::Damaged),
        [version, ..] if *version > VERSION => Err(Unreadable::Newer(*version)),
        _ => Err(Unreadable::Damaged),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_one_stays_readable() {
        let stored = [
            &[1, 1, 1, b'c', 1, b't', 16][..],
            &[7; 16],
            &[200, 1, 0, 1],
            &[0, 6, 4, 20, 40, 60, 2, 3, 1],
            &[1, 18, 10, 84],
            &[1, 1, b'g'],
            &[1, 4, 7, 2, 80, 1, 18, 8, 20],
            &[1, 2, 10, 1, 6],
        ]
        .concat();
        let position = Position {
            destination: Some(Destination {
                cluster_id: "c".into(),
                topic: "t".into(),
                topic_id: Uuid::from_bytes([7; 16]),
            }),
            next: 100,
            marked_below: 0,
            intents: vec![Intent {
                placement: Placement::ByKey { partitions: 3 },
                partition: 2,
                from: 10,
                to: 20,
                end: 30,
                oldest_timestamp_ms: 1,
                corrections: 3,
                marked: true,
                ticket: Some(Ticket { producer_id: 9, epoch: 5, floor: 42 }),
            }],
            sender: Some("g".into()),
            receipts: vec![Receipt {
                partition: 2,
                number: 7,
                reign: 1,
                offset: 40,
                producer: Some((9, 4)),
                to: 10,
            }],
            kept: Some(Kept { from: 1, to: 5, reason: Reason::TooOld }),
            marked_batches: 6,
        };
        assert_eq!(decode::<Position>(&stored).unwrap(), position);
        assert_eq!(encode(&position), stored);
    }

    #[test]
    fn other_formats_are_refused() {
        assert!(matches!(decode::<Position>(&[2, 0]), Err(Unreadable::Newer(2))));
        assert!(matches!(decode::<Position>(&[1, 1]), Err(Unreadable::Damaged)));
        assert!(matches!(decode::<Position>(&[]), Err(Unreadable::Damaged)));
    }
}
