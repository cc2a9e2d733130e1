//! Checks that the centre still has what it acknowledged, after a restart on either side or an election.

use std::time::Instant;

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_net::client::{Error, OffsetQuery, ResponseError, Result};

use super::{LegId, Route};
use crate::position::Receipt;

/// The route does nothing else while it follows a trail.
const MAX_TRAIL_BYTES: u64 = 4 << 20;

impl Route {
    /// One small request to each leader clears nearly every receipt.
    pub(super) async fn audit(&mut self) {
        let now = Instant::now();
        let (legs, receipts): (Vec<_>, Vec<_>) = (self.open_lanes(now))
            .flat_map(|(lane, it)| {
                it.stream.audits(now).map(move |it| (LegId { lane, partition: it.partition }, *it))
            })
            .unzip();
        let asked: Vec<_> =
            legs.iter().zip(&receipts).map(|(leg, it)| (self.target(*leg), LeaderEpoch(it.reign))).collect();
        let ends = self.centre.client.epoch_ends(&asked).await;
        for ((leg, receipt), end) in legs.into_iter().zip(receipts).zip(ends) {
            let is_lost = match end {
                Ok(end) if end.0 > receipt.offset => Ok(false),
                Ok(end) if end.0 >= 0 && receipt.producer.is_none() => Ok(true),
                Err(error) if error.is_transient() => Err(error),
                _ => self.is_provably_lost(leg, receipt).await,
            };
            let reign = self.target(leg).leader_epoch();
            let survivor = if matches!(is_lost, Ok(true)) { self.find_survivor(leg).await } else { None };
            let lane = &mut self.lanes[leg.lane];
            match is_lost {
                Ok(true) => lane.resend_lost(leg.partition, survivor),
                Err(error) if error.is_transient() || matches!(error, Error::Unanswered) => {
                    self.centre.suspect(&error);
                    lane.stream.audit_failed(Instant::now());
                    lane.report_failure(&error);
                }
                // What the centre will not tell proves nothing.
                Ok(false) | Err(_) => lane.stream.confirm(leg.partition, reign),
            }
        }
    }

    /// Receipts are few, and this finds where between two of them the loss begins. A search that is cut short
    /// only makes the resend begin earlier.
    async fn find_survivor(&self, leg: LegId) -> Option<Receipt> {
        let mut trail = self.lanes[leg.lane].stream.trail(leg.partition)?;
        let (limit_bytes, mut searched_bytes) = (self.search_limit_bytes().min(MAX_TRAIL_BYTES), 0);
        while let Some(from) = trail.next.filter(|_| searched_bytes < limit_bytes)
            && let Ok(headers) = self.read_headers(leg, from, searched_bytes).await
        {
            for header in headers {
                searched_bytes += header.size_bytes as u64;
                trail.follow(header);
            }
        }
        trail.survivor
    }

    /// The epoch in a receipt is only what the metadata said, and may have been out of date. So look.
    async fn is_provably_lost(&self, leg: LegId, receipt: Receipt) -> Result<bool> {
        let (client, target, offset) = (&self.centre.client, self.target(leg), Offset(receipt.offset));
        if client.offsets(&[target], OffsetQuery::LogEnd).await.remove(0)? <= offset {
            return Ok(true);
        }
        if receipt.producer.is_none() {
            return Ok(false);
        }
        match self.read_headers(leg, offset, 0).await {
            Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => Ok(false),
            // A gap is compaction's work.
            found => found.map(|found| found[0].base <= offset && !receipt.is_for(&found[0])),
        }
    }
}
