//! Kafka's error codes for the node's errors.

use std::borrow::Cow;

use dormouse_base::{LeaderEpoch, throttled};
use dormouse_node::{Error, Partition, Refusal, Topic};
use dormouse_records::Error as BatchError;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;

/// Why one part of a request was refused.
#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub(crate) code: i16,
    pub(crate) reason: Cow<'static, str>,
}

impl Denial {
    pub(crate) fn new(code: Code, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { code: code.code(), reason: reason.into() }
    }

    pub(crate) fn unknown_topic() -> Self {
        Self::new(Code::UnknownTopicOrPartition, "there is no such topic or partition")
    }

    pub(crate) fn invalid(reason: &'static str) -> Self {
        Self::new(Code::InvalidRequest, reason)
    }

    /// For a change of the metadata, which may yet be made if the controller has not answered.
    pub(crate) fn of_change(error: Error) -> Self {
        if error.is_retriable() { Self::new(Code::RequestTimedOut, error.to_string()) } else { error.into() }
    }

    pub(crate) fn message(&self) -> Option<StrBytes> {
        Some(StrBytes::from_string(self.reason.clone().into_owned()))
    }
}

impl From<Refusal> for Denial {
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Deleted | Error::Refused(Refusal::Unknown) => Code::UnknownTopicOrPartition,
            Error::NotLeader
            | Error::OutOfTouch
            | Error::Stopped
            | Error::Consensus(_)
            | Error::Refused(Refusal::Stale) => Code::NotLeaderOrFollower,
            Error::TooFewReplicas { is_stored: false } => Code::NotEnoughReplicas,
            Error::TooFewReplicas { is_stored: true } => Code::NotEnoughReplicasAfterAppend,
            Error::Refused(Refusal::Factor { .. }) => Code::InvalidReplicationFactor,
            Error::Refused(Refusal::Assignment(_)) => Code::InvalidReplicaAssignment,
            Error::Refused(Refusal::Node(_)) => Code::InvalidRequest,
            Error::OffsetOutOfRange => Code::OffsetOutOfRange,
            Error::OutOfOrder => Code::OutOfOrderSequenceNumber,
            Error::StaleProducerEpoch => Code::InvalidProducerEpoch,
            Error::StillOwed(_) | Error::Refused(Refusal::Limit) => Code::PolicyViolation,
            Error::Refused(Refusal::Name) => Code::InvalidTopicException,
            Error::Refused(Refusal::Exists) => Code::TopicAlreadyExists,
            Error::Refused(Refusal::NoPartitions | Refusal::NotMorePartitions(_)) => Code::InvalidPartitions,
            Error::Refused(Refusal::Setting(_)) => Code::InvalidConfig,
            Error::Batch(BatchError::Checksum) => Code::CorruptMessage,
            Error::Batch(BatchError::TooLarge(_)) => Code::MessageTooLarge,
            Error::Batch(_) => Code::InvalidRecord,
            Error::DiskFull | Error::TableFull => Code::KafkaStorageError,
            Error::Storage(_) | Error::Open(_) | Error::Newer(_) => {
                throttled!(Error, "{error}");
                Code::KafkaStorageError
            }
        };
        Self::new(code, error.to_string())
    }
}

/// The partition that a request names, if this node leads it in the epoch that the client knows (or -1).
pub(crate) fn led_partition(
    topic: Option<&Topic>,
    index: i32,
    known_epoch: i32,
) -> Result<Partition, Denial> {
    let partition = topic.and_then(|topic| topic.partition(index)).ok_or_else(Denial::unknown_topic)?;
    match partition.leader_epoch()? {
        epoch if known_epoch < 0 || epoch == LeaderEpoch(known_epoch) => Ok(partition.clone()),
        epoch if epoch > LeaderEpoch(known_epoch) => {
            Err(Denial::new(Code::FencedLeaderEpoch, "the leader epoch is out of date"))
        }
        _ => Err(Denial::new(Code::UnknownLeaderEpoch, "the leader epoch has not begun")),
    }
}
