//! Checks that the centre still has what it acknowledged, after a restart on either side or an election.

use std::time::{Duration, Instant};

use dormouse_base::{LeaderEpoch, Offset};
use dormouse_net::client::{Error, OffsetQuery, ResponseError, Result};
use dormouse_records::Batch;

use super::{LegId, Route};
use crate::position::Receipt;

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
                Ok(end) if end.0 >= 0 && receipt.producer_id.is_none() => Ok(true),
                Err(error) if error.is_transient() => Err(error),
                _ => self.is_provably_lost(leg, receipt).await,
            };
            let reign = self.target(leg).leader_epoch();
            let lane = &mut self.lanes[leg.lane];
            match is_lost {
                Ok(true) => lane.resend_lost(leg.partition),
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

    /// The epoch in a receipt is only what the metadata said, and may have been out of date. So look.
    async fn is_provably_lost(&self, leg: LegId, receipt: Receipt) -> Result<bool> {
        let (client, target, offset) = (&self.centre.client, self.target(leg), Offset(receipt.offset));
        if client.offsets(&[target], OffsetQuery::LogEnd).await.remove(0)? <= offset {
            return Ok(true);
        }
        let Some(producer_id) = receipt.producer_id else { return Ok(false) };
        let batches = match client.fetch(&[(target, offset)], 1, Duration::ZERO).await.remove(0) {
            Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => return Ok(false),
            fetched => fetched?,
        };
        let found = Batch::first(&batches).map_err(|_| Error::Unanswered)?.header();
        // A gap or an empty batch is compaction's work.
        Ok(found.base_offset <= offset && found.record_count > 0 && found.producer_id.0 != producer_id)
    }
}
