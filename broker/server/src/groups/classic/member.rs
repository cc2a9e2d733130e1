//! A member of a classic group.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse, SyncGroupResponse};
use serde::{Deserialize, Serialize};
use smol::channel::Sender;

use super::refusal;
use crate::groups::{Client, MEMBER_BYTES, Millis, millis, owned};

/// What a protocol costs beside its name and metadata.
const PROTOCOL_BYTES: usize = 64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) id: String,
    /// Set for a static member.
    pub(crate) instance: Option<String>,
    pub(crate) client: Client,
    pub(super) session_timeout_ms: Millis,
    pub(super) rebalance_timeout_ms: Millis,
    /// Names and metadata, the favourite first.
    protocols: Vec<(String, Vec<u8>)>,
    pub(crate) assignment: Vec<u8>,
    #[serde(skip)]
    pub(super) expires: Millis,
    /// It has yet to see the end of a join.
    #[serde(skip)]
    pub(super) is_new: bool,
    #[serde(skip)]
    pub(super) owes_sync: bool,
    /// Where the answers go, while it waits.
    #[serde(skip)]
    pub(super) join: Option<Sender<JoinGroupResponse>>,
    #[serde(skip)]
    pub(super) sync: Option<Sender<SyncGroupResponse>>,
}

impl Member {
    pub(super) fn new(request: &JoinGroupRequest, client: Client) -> Self {
        let protocols = request.protocols.iter();
        Self {
            id: request.member_id.to_string(),
            instance: owned(&request.group_instance_id),
            client,
            session_timeout_ms: millis(request.session_timeout_ms),
            rebalance_timeout_ms: millis(request.rebalance_timeout_ms),
            protocols: protocols.map(|it| (it.name.to_string(), it.metadata.to_vec())).collect(),
            ..Self::default()
        }
    }

    /// Takes on what it has said in a new JoinGroup.
    pub(super) fn update(&mut self, joiner: Self) {
        let (instance, assignment) = (self.instance.take(), std::mem::take(&mut self.assignment));
        let Self { expires, is_new, owes_sync, .. } = *self;
        *self = Self { instance, assignment, expires, is_new, owes_sync, ..joiner };
    }

    pub(super) fn protocols(&self) -> impl Iterator<Item = &str> {
        self.protocols.iter().map(|(name, _)| &**name)
    }

    pub(super) fn has_protocols_of(&self, other: &Self) -> bool {
        self.protocols == other.protocols
    }

    pub(crate) fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| &**metadata)
    }

    /// Every version of a consumer's metadata starts with the version, then its topics.
    pub(super) fn topics(&self) -> Option<Vec<&str>> {
        let (count, mut rest) = self.protocols.first()?.1.get(2..)?.split_first_chunk()?;
        let next = |_| {
            let (length, text) = rest.split_first_chunk()?;
            let name;
            (name, rest) = text.split_at_checked(u16::from_be_bytes(*length).into())?;
            str::from_utf8(name).ok()
        };
        (0..u32::from_be_bytes(*count)).map(next).collect()
    }

    pub(super) fn bytes(&self) -> usize {
        let protocols = self.protocols.iter().map(|(name, data)| PROTOCOL_BYTES + name.len() + data.len());
        MEMBER_BYTES + self.assignment.len() + protocols.sum::<usize>()
    }

    pub(in crate::groups) fn heard(&mut self, now: Millis) {
        self.expires = now + self.session_timeout_ms;
    }

    /// One that waits for an answer is not expected to send heartbeats.
    pub(super) fn deadline(&self) -> Option<Millis> {
        (self.is_new || self.join.is_none() && self.sync.is_none()).then_some(self.expires)
    }

    /// Answers the request that it has waiting, if any.
    pub(super) fn refuse_waiting(&mut self, now: Millis, code: Code) {
        if let Some(reply) = self.join.take() {
            _ = reply.try_send(refusal(code, if code == Code::UnknownMemberId { "" } else { &self.id }));
        }
        if let Some(reply) = self.sync.take() {
            _ = reply.try_send(SyncGroupResponse::default().with_error_code(code.code()));
            self.heard(now);
        }
    }
}
