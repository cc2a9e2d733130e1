//! The rules that make a resent batch harmless.

use std::collections::VecDeque;
use std::ops::Range;

use dormouse_base::{LogId, Offset};
use dormouse_records::{Header, Producer, sequence_after};
use dormouse_storage::ProducerState;
use serde::{Deserialize, Serialize};

use crate::Error;

const REFUSALS_KEPT: usize = 1024;

/// What a batch must follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Its producer's last sequence number, as in Kafka.
    Consecutive,
    /// Any lower sequence number.
    Ascending,
    /// The record before this offset.
    At(Offset),
}

/// The offsets of the original, if the batch has been stored already.
pub(crate) fn check(
    state: &ProducerState,
    header: &Header,
    order: Order,
) -> Result<Option<Range<Offset>>, Error> {
    if header.producer_epoch != state.epoch {
        return match header.base_sequence {
            _ if header.producer_epoch < state.epoch => Err(Error::StaleProducerEpoch),
            0 => Ok(None),
            _ => Err(Error::OutOfOrder),
        };
    }
    let sequences = (header.base_sequence, header.record_count);
    if let Some(original) =
        state.batches().find(|batch| (batch.base_sequence, batch.record_count) == sequences)
    {
        return Ok(Some(original.base_offset..original.end_offset()));
    }
    let last = state.latest().last_sequence();
    let follows = match order {
        Order::Consecutive | Order::At(_) => header.base_sequence == sequence_after(last, 1),
        Order::Ascending => header.base_sequence > last,
    };
    if follows { Ok(None) } else { Err(Error::OutOfOrder) }
}

/// First batches that were turned away by a full disk or a change of leader.
///
/// Like Kafka, we take any sequence from an unknown producer. So without this, the batch behind a refused one
/// could be stored first, and the retry would then be out of order for ever.
#[derive(Debug, Default)]
pub(crate) struct RefusedFirsts(VecDeque<(LogId, Producer)>);

impl RefusedFirsts {
    pub(crate) fn remember(&mut self, log: LogId, producer: Producer) {
        if self.find(log, producer).is_none() {
            self.0.push_front((log, producer));
            self.0.truncate(REFUSALS_KEPT);
        }
    }

    pub(crate) fn check(&self, log: LogId, producer: Producer) -> Result<(), Error> {
        if self.find(log, producer).is_some_and(|first| producer.base_sequence > first) {
            Err(Error::OutOfOrder)
        } else {
            Ok(())
        }
    }

    fn find(&self, log: LogId, producer: Producer) -> Option<i32> {
        let same = |(known_log, known): &&(LogId, Producer)| {
            (*known_log, known.id, known.epoch) == (log, producer.id, producer.epoch)
        };
        self.0.iter().find(same).map(|(_, first)| first.base_sequence)
    }
}
