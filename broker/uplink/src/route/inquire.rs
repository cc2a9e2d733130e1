//! Puts the streams' questions to the centre.

use std::time::{Duration, Instant};

use dormouse_base::{Offset, wall_clock_ms};
use dormouse_net::client::{Error, OffsetQuery, ResponseError, Result};
use dormouse_records::Batches;

use super::{LegId, Route};
use crate::stream::{Answer, Header, Need, Question};

/// A search reads little at first, since its batch is usually the first that it sees, and then ever more.
const MIN_READ_BYTES: u64 = 4 << 10;
const MAX_READ_BYTES: u64 = 512 << 10;
/// To prove a batch absent can take days of other gateways' traffic. A search gives up after this much, or
/// this part of the quota, and the batch goes marked.
const MAX_SEARCH_BYTES: u64 = 64 << 20;
const QUOTA_DIVISOR: u64 = 10;

impl Route {
    /// Takes every inquiry as far as one pass allows. A long scan goes on over many rounds, so that the
    /// other lanes keep moving.
    pub(super) async fn inquire(&mut self) {
        self.ask_offsets(Question::HighWatermark, OffsetQuery::HighWatermark).await;
        self.ask_producers().await;
        self.ask_offsets(Question::LogEnd, OffsetQuery::LogEnd).await;
        self.ask_offsets(Question::HighWatermark, OffsetQuery::HighWatermark).await;
        self.ask_offsets(Question::Start, OffsetQuery::Start).await;
        self.scan().await;
    }

    fn asking(&self, question: Question) -> Vec<LegId> {
        self.legs().filter(|(.., need)| *need == Need::Ask(question)).map(|(leg, ..)| leg).collect()
    }

    async fn ask_offsets(&mut self, question: Question, query: OffsetQuery) {
        let legs = self.asking(question);
        let results = self.centre.client.offsets(&self.targets(&legs), query).await;
        for (leg, result) in legs.into_iter().zip(results) {
            self.answer(leg, result.map(Answer::Offset));
        }
    }

    async fn ask_producers(&mut self) {
        // Each answer lists every gateway that shares the partition, so few are held at once.
        const PARTITIONS_AT_ONCE: usize = 16;
        for legs in self.asking(Question::Producers).chunks(PARTITIONS_AT_ONCE) {
            let results = self.centre.client.producers(&self.targets(legs)).await;
            for (leg, result) in legs.iter().zip(results) {
                let known =
                    result.or_else(|error| if is_withheld(&error) { Ok(Vec::new()) } else { Err(error) });
                self.answer(
                    *leg,
                    known.map(|known| Answer::Producers { known, wall_clock_ms: wall_clock_ms() }),
                );
            }
        }
    }

    async fn scan(&mut self) {
        let scans = self.legs().filter_map(|(leg, _, need)| match need {
            Need::Ask(Question::Batches { from, searched_bytes }) => Some((leg, from, searched_bytes)),
            _ => None,
        });
        for (leg, from, searched_bytes) in scans.collect::<Vec<_>>() {
            if searched_bytes >= self.search_limit_bytes() {
                self.answer(leg, Ok(Answer::Unreadable));
                continue;
            }
            let answer = match self.read_headers(leg, from, searched_bytes).await {
                Ok(headers) => Ok(Answer::Batches(headers)),
                Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => Ok(Answer::Deleted),
                Err(error) if is_withheld(&error) => Ok(Answer::Unreadable),
                Err(error) => Err(error),
            };
            // The next scans would only wait out the same dead link, one after another.
            let link_failed = answer.as_ref().is_err_and(|error| error.code().is_none());
            self.answer(leg, answer);
            if link_failed {
                return;
            }
        }
    }

    pub(super) fn search_limit_bytes(&self) -> u64 {
        self.settings.quota.map_or(u64::MAX, |quota| quota.bytes / QUOTA_DIVISOR).min(MAX_SEARCH_BYTES)
    }

    /// The next batches for a search that has read `searched_bytes`. There is at least one.
    pub(super) async fn read_headers(
        &self,
        leg: LegId,
        from: Offset,
        searched_bytes: u64,
    ) -> Result<Vec<Header>> {
        let left_bytes = self.search_limit_bytes().saturating_sub(searched_bytes);
        let read_bytes = searched_bytes.min(left_bytes).clamp(MIN_READ_BYTES, MAX_READ_BYTES) as i32;
        let batches = self
            .centre
            .client
            .fetch(&[(self.target(leg), from)], read_bytes, Duration::ZERO)
            .await
            .remove(0)?;
        let headers = Batches::new(&batches).map(|batch| Header {
            // A Dormouse spans a gap with an empty batch, which must show as the gap that it is.
            base: if batch.header().record_count > 0 || batch.header().producer().is_some() {
                batch.base_offset()
            } else {
                batch.end_offset()
            },
            end: batch.end_offset(),
            producer_id: batch.header().producer_id.0,
            epoch: batch.header().producer_epoch,
            size_bytes: batch.bytes().len(),
        });
        let headers: Vec<_> = headers.collect();
        // An empty answer proves nothing.
        if headers.is_empty() { Err(Error::Unanswered) } else { Ok(headers) }
    }

    fn answer(&mut self, leg: LegId, answer: Result<Answer>) {
        match answer {
            Ok(answer) => self.lanes[leg.lane].stream.answered(leg.partition, answer, Instant::now()),
            Err(error) => self.fail(leg, &error),
        }
    }
}

/// Whether asking again would not get us the evidence either.
fn is_withheld(error: &Error) -> bool {
    matches!(error, Error::Unsupported { .. } | Error::TooLarge { .. })
        || error.code() == Some(ResponseError::TopicAuthorizationFailed)
}
