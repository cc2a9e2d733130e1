//! openraft's messages, as bytes that the host carries.

use std::rc::Rc;

use bytes::Bytes;
use openraft::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2, Snapshot};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Host, Raft, Types, Voter};

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Bytes),
    HandOver(TransferLeaderRequest<Types>),
}

type Appended = Result<Option<LogIdOf<Types>>, StreamAppendError<Types>>;

/// The answer to a message, unless it is not one or Raft has stopped.
pub(crate) async fn answer(raft: &Raft, message: &[u8]) -> Option<Bytes> {
    let answer = match postcard::from_bytes(message).ok()? {
        Message::Append(request) => {
            let appended: Appended = raft.append_entries(request).await.ok()?.map_err(Into::into);
            postcard::to_stdvec(&appended)
        }
        Message::PreVote(request) => postcard::to_stdvec(&raft.pre_vote(request).await.ok()?),
        Message::Vote(request) => postcard::to_stdvec(&raft.vote(request).await.ok()?),
        Message::Snapshot(vote, meta, snapshot) => {
            postcard::to_stdvec(&raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.ok()?)
        }
        Message::HandOver(request) => postcard::to_stdvec(&raft.handle_transfer_leader(request).await.ok()?),
    };
    answer.ok().map(Bytes::from)
}

pub(crate) struct Network(pub(crate) Rc<dyn Host>);

pub(crate) struct Link(Rc<dyn Host>, Voter);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: Voter, _: &EmptyNode) -> Link {
        Link(self.0.clone(), target)
    }
}

impl Link {
    async fn call<T: DeserializeOwned>(&self, message: Message) -> Result<T, Unreachable<Types>> {
        let message = postcard::to_stdvec(&message).expect("a message is plain data");
        let answer = self.0.call(self.1, message.into()).await;
        let answer = answer.and_then(|answer| postcard::from_bytes(&answer).ok());
        answer.ok_or_else(|| Unreachable::from_string("no answer"))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.call::<Appended>(Message::Append(request)).await?.map_err(Into::into))
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::PreVote(request)).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::Vote(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        Snapshot { meta, snapshot }: SnapshotOf<Types, Bytes>,
        _cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        Ok(self.call(Message::Snapshot(vote, meta, snapshot)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::HandOver(request)).await?)
    }
}
