//! What the uplink keeps on disk: one entry of the `uplink` table for each route and source partition.
//!
//! The key is the text `ROUTE/TOPIC-ID/PARTITION`. The value is a version byte, then a [`Position`] in
//! postcard's encoding, in which the order and types of the fields below are the format.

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
}

/// One life of one topic in one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    pub cluster_id: String,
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

/// A stored position that this release cannot read.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format {0}, from a newer release of Dormouse")]
    Newer(u8),
    #[error("it is damaged")]
    Damaged,
}

impl Position {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).expect("a position is plain data, and a Vec grows")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        match bytes {
            [VERSION, rest @ ..] => postcard::from_bytes(rest).map_err(|_| Unreadable::Damaged),
            [version, ..] if *version > VERSION => Err(Unreadable::Newer(*version)),
            _ => Err(Unreadable::Damaged),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_one_stays_readable() {
        let stored = [
            &[1, 1, 1, b'c', 16][..],
            &[7; 16],
            &[200, 1, 0, 1],
            &[0, 6, 4, 20, 40, 60, 2, 1],
            &[1, 18, 10, 84],
        ]
        .concat();
        let position = Position {
            destination: Some(Destination { cluster_id: "c".into(), topic_id: Uuid::from_bytes([7; 16]) }),
            next: 100,
            marked_below: 0,
            intents: vec![Intent {
                placement: Placement::ByKey { partitions: 3 },
                partition: 2,
                from: 10,
                to: 20,
                end: 30,
                oldest_timestamp_ms: 1,
                marked: true,
                ticket: Some(Ticket { producer_id: 9, epoch: 5, floor: 42 }),
            }],
        };
        assert_eq!(Position::decode(&stored).unwrap(), position);
        assert_eq!(position.encode(), stored);
    }

    #[test]
    fn other_formats_are_refused() {
        assert!(matches!(Position::decode(&[2, 0]), Err(Unreadable::Newer(2))));
        assert!(matches!(Position::decode(&[1, 1]), Err(Unreadable::Damaged)));
        assert!(matches!(Position::decode(&[]), Err(Unreadable::Damaged)));
    }
}
