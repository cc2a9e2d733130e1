//! Puts the streams' questions to the centre.

use std::time::{Duration, Instant};

use dormouse_base::{Offset, wall_clock_ms};
use dormouse_net::client::{Error, OffsetQuery, ResponseError, Result};
use dormouse_records::Batches;

use super::{LegId, Route};
use crate::stream::{Answer, Header, Need, Question};

/// A scan reads this much at a time. Usually its batch is the first that it sees.
const SCAN_BYTES: i32 = 128 << 10;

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
            Need::Ask(Question::Batches(from)) => Some((leg, from)),
            _ => None,
        });
        for (leg, from) in scans.collect::<Vec<(LegId, Offset)>>() {
            let mut results =
                self.centre.client.fetch(&[(self.target(leg), from)], SCAN_BYTES, Duration::ZERO).await;
            let answer = match results.remove(0) {
                Ok(batches) => read_headers(&batches),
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

fn read_headers(batches: &[u8]) -> Result<Answer> {
    let headers = Batches::new(batches).map(|batch| batch.header()).map(|header| Header {
        base: header.base_offset,
        end: header.end_offset(),
        producer_id: header.producer_id.0,
        epoch: header.producer_epoch,
    });
    let headers: Vec<_> = headers.collect();
    // The offset is below the high watermark, so an empty answer proves nothing.
    if headers.is_empty() { Err(Error::Unanswered) } else { Ok(Answer::Batches(headers)) }
}
