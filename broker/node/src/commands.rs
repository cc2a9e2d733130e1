//! The log that the metadata is kept in. A lone gateway flushes each command to it, and then applies it.
//! A node of a cluster keeps there who it is, and what Raft gives it to store.

use std::collections::BTreeMap;

use dormouse_base::{LogId, NodeId, Offset};
use dormouse_cluster::{Command, Incarnation, Metadata, Refusal, Start, Unreadable, decode, encode};
use dormouse_consensus::Stored;
use dormouse_records::{BatchBuilder, Codec};
use dormouse_storage::Span;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::read::Scanned;
use crate::topics::PRODUCER_ID_BLOCK;
use crate::{Error, Node, identity};

/// After this many commands, a snapshot replaces them.
const COMMANDS_KEPT: i64 = 128;
const BATCH_BYTES: usize = 128 << 10;
/// The keys of the records. A lone gateway's commands have none.
const MEMBERSHIP: &[u8] = b"node";
const RAFT_V1: &[u8] = b"raft1";

/// Who a node is in its cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub(crate) node: NodeId,
    pub(crate) incarnation: Incarnation,
    /// The rest is what a damaged node keeps of its earlier incarnation.
    pub(crate) has_data: bool,
    pub(crate) cluster_id: Uuid,
    addresses: BTreeMap<NodeId, String>,
}

impl Membership {
    pub(crate) fn new(node: NodeId) -> Self {
        let incarnation = fastrand::u32(1..);
        Self { node, incarnation, has_data: false, cluster_id: Uuid::nil(), addresses: BTreeMap::new() }
    }
}

/// All that the log holds.
#[derive(Default)]
struct Loaded {
    /// With every command applied, committed or not.
    metadata: Metadata,
    membership: Option<Membership>,
    raft: Option<Stored>,
    lost_records: i64,
}

impl Node {
    /// Reads the log, and starts as a lone gateway or as a node of the cluster that it names.
    pub(crate) async fn load_metadata(&self, lost_offsets: i64) -> Result<(), Error> {
        let (config, mut loaded) = (&self.0.config, self.read_commands().await?);
        let recorded =
            loaded.membership.as_ref().map(|it| it.node).or(loaded.metadata.nodes.keys().next().copied());
        let id = config.node_id.or(recorded).unwrap_or(NodeId(1));
        self.0.id.set(id);
        let was = recorded.unwrap_or(id);
        let others = || loaded.metadata.nodes.iter().filter(|&(&node, _)| node != was);
        let mut invited = BTreeMap::new();
        let is_whole = self.has_whole_metadata(&loaded);
        if loaded.raft.is_some() || !is_whole && self.store().is_replicated() {
            // What was lost may be that others joined, and they would carry on without this node.
            // And a founder that has joined anew is sent the cluster's history from its lonely beginning.
            let incarnation = loaded.metadata.nodes.get(&was).and_then(|it| it.incarnation);
            let is_founder = loaded.membership.as_ref().is_some_and(|it| Some(it.incarnation) == incarnation);
            let is_alone = is_whole && is_founder && others().all(|(_, it)| it.incarnation.is_none());
            if !config.salvage && !is_alone {
                return self.resume_in_cluster(loaded, id).await;
            }
            invited.extend(others().filter(|_| is_alone).map(|(&node, it)| (node, it.address.clone())));
            identity::adopt(&mut loaded.metadata, config.board.as_deref());
        }
        invited.extend(config.peers.clone());
        let own_address =
            invited.remove(&id).or_else(|| loaded.metadata.nodes.get(&was).map(|it| it.address.clone()));
        if config.salvage || invited.is_empty() {
            return self.start_alone(loaded, was, lost_offsets).await;
        }
        if loaded.metadata.topics.is_empty() && loaded.lost_records == 0 && !config.peers.is_empty() {
            let membership = Membership::new(id);
            self.store_membership(Some(&membership), Vec::new()).await?;
            return self.enter_cluster(membership, Stored::default(), BTreeMap::new());
        }
        self.start_alone(loaded, was, lost_offsets).await?;
        self.grow(own_address.unwrap_or_default(), invited).await
    }

    async fn read_commands(&self) -> Result<Loaded, Error> {
        let mut loaded = Loaded::default();
        let mut visit = |scanned: Scanned<'_>| {
            let record = match scanned {
                Scanned::Record(record) => record,
                Scanned::Gap(records) => {
                    loaded.lost_records += records;
                    return Ok(());
                }
            };
            let value = record.value.unwrap_or_default();
            match record.key {
                None => {
                    (loaded.membership, loaded.raft) = (None, None);
                    // A command that was refused then is refused again now.
                    loaded.metadata.apply(decode(value)?).ok();
                }
                Some(MEMBERSHIP) => {
                    let membership: Membership = decode(value)?;
                    if loaded.membership.as_ref().is_none_or(|it| it.incarnation != membership.incarnation) {
                        (loaded.metadata, loaded.raft) = (Metadata::default(), Some(Stored::default()));
                    }
                    loaded.membership = Some(membership);
                }
                Some(RAFT_V1) if loaded.raft.get_or_insert_default().replay(value) => {}
                Some(_) => return Err(Unreadable.into()),
            }
            Ok(())
        };
        self.scan(&self.0.commands, &mut self.0.commands.start(), &mut visit).await?;
        if let Some(stored) = &loaded.raft {
            loaded.metadata = stored.state().map(decode).transpose()?.unwrap_or_default();
            for command in stored.commands() {
                loaded.metadata.apply(decode(command)?).ok();
            }
        }
        Ok(loaded)
    }

    fn has_whole_metadata(&self, loaded: &Loaded) -> bool {
        loaded.lost_records == 0 && self.store().doubted_from(LogId::METADATA).is_none()
    }

    async fn start_alone(&self, loaded: Loaded, was: NodeId, lost_offsets: i64) -> Result<(), Error> {
        let (Loaded { mut metadata, raft, lost_records, .. }, config) = (loaded, &self.0.config);
        let is_reshaped = raft.is_some() || !metadata.nodes.keys().eq([&self.id()]);
        if is_reshaped {
            metadata.keep_only(was, self.id(), config.is_trial);
        }
        // Lost commands may have reserved producer ids. Each offset without one could have been such a command.
        metadata.next_producer_id.0 += lost_records * PRODUCER_ID_BLOCK;
        let is_claimed =
            identity::claim(&mut metadata, config.board.as_deref(), config.gateway_name.as_deref());
        let logs: Vec<_> = self.store().logs().collect();
        for log in logs {
            let mut store = self.store_mut();
            store.settle(log, None);
            store.end_doubt(log);
        }
        for log in metadata.topics.values().flat_map(|topic| &topic.partitions).map(|it| it.log) {
            if lost_offsets > 0 && self.store().span(log).end == Offset(0) {
                self.store_mut().skip_to(log, Offset(lost_offsets));
            }
        }
        self.0.metadata.replace(metadata.clone());
        self.follow_metadata();
        self.orphans().iter().for_each(|orphan| log::error!("{orphan}"));
        if is_reshaped || is_claimed || lost_records > 0 {
            self.restore(metadata).await?;
        }
        self.propose(Command::NodeStarted(Start { node: self.id(), ..Start::default() })).await
    }

    async fn resume_in_cluster(&self, loaded: Loaded, id: NodeId) -> Result<(), Error> {
        let is_whole = self.has_whole_metadata(&loaded);
        let Loaded { metadata, membership, raft, .. } = loaded;
        if let Some(own) = membership.as_ref().map(|it| it.node).filter(|&own| own != id) {
            return Err(Refusal::Node(format!("it belongs to node {own}, not to node {id}")).into());
        }
        let mut addresses = membership.as_ref().map(|it| it.addresses.clone()).unwrap_or_default();
        addresses.extend(metadata.nodes.iter().map(|(&node, member)| (node, member.address.clone())));
        if addresses.is_empty() && self.0.config.peers.is_empty() {
            return Err(
                Refusal::Node("it belongs to a cluster, which needs --node-id and --peers".into()).into()
            );
        }
        let (membership, stored) = match membership.zip(raft) {
            Some(whole) if is_whole => whole,
            damaged => {
                log::error!(
                    "node {id} may have lost votes and records, so it joins anew and copies what it lacks"
                );
                let earlier_id = damaged.map_or(Uuid::nil(), |(membership, _)| membership.cluster_id);
                let cluster_id = if metadata.cluster_id.is_nil() { earlier_id } else { metadata.cluster_id };
                let addresses = addresses.clone();
                let membership = Membership { has_data: true, cluster_id, addresses, ..Membership::new(id) };
                self.store_membership(Some(&membership), Vec::new()).await?;
                self.store_mut().end_doubt(LogId::METADATA);
                (membership, Stored::default())
            }
        };
        self.0.metadata.replace(stored.state().map(decode).transpose()?.unwrap_or_default());
        self.enter_cluster(membership, stored, addresses)
    }

    /// A line for each log whose topic was lost with damaged commands.
    pub(crate) fn orphans(&self) -> Vec<String> {
        let store = self.store();
        let describe = |log| {
            let Span { start, end, .. } = store.span(log);
            format!(
                "damage on disk: log {log} has lost its topic, so offsets {start} to {} cannot be read",
                end + -1
            )
        };
        store
            .logs()
            .filter(|&log| log != LogId::METADATA && self.partition(log).is_none())
            .map(describe)
            .collect()
    }

    /// Runs one change at a time, as a task of its own: a caller that gives up must not leave a command
    /// stored but not applied.
    pub(crate) async fn change<T: 'static>(
        &self,
        change: impl AsyncFnOnce(&Node) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let (node, (reply, answer)) = (self.clone(), smol::channel::bounded(1));
        let run = async move { _ = reply.try_send(change(&node).await) };
        self.0.changes.send(Box::pin(run)).await.map_err(|_| Error::Stopped)?;
        answer.recv().await.map_err(|_| Error::Stopped)?
    }

    /// A change that is just one command.
    pub(crate) async fn command(&self, command: Command) -> Result<(), Error> {
        self.change(async move |node| node.propose(command).await).await
    }

    /// Commits a command and applies it. Call it within a [`change`](Self::change).
    pub(crate) async fn propose(&self, command: Command) -> Result<(), Error> {
        if self.cluster().is_some() {
            self.check_serving()?;
            return Box::pin(self.propose_to_cluster(&command)).await;
        }
        if self.0.commands.high_watermark() - self.0.commands.start() >= COMMANDS_KEPT {
            let metadata = self.0.metadata.borrow().clone();
            self.restore(metadata).await?;
        }
        self.store_commands(vec![(None, encode(&command))]).await?;
        Ok(self.apply(command)?)
    }

    pub(crate) fn apply(&self, command: Command) -> Result<(), Refusal> {
        self.0.metadata.borrow_mut().apply(command)?;
        self.follow_metadata();
        Ok(())
    }

    /// Replaces the commands so far with what they have made.
    async fn restore(&self, metadata: Metadata) -> Result<(), Error> {
        let start = self.store_commands(vec![(None, encode(&Command::Restore(Box::new(metadata))))]).await?;
        self.trim(&self.0.commands, start);
        Ok(())
    }

    /// Stores Raft's records. With a `membership`, they replace all that came before.
    pub(crate) async fn store_membership(
        &self,
        membership: Option<&Membership>,
        raft: Vec<Vec<u8>>,
    ) -> Result<(), Error> {
        let first = membership.map(|membership| (Some(MEMBERSHIP), encode(membership)));
        let records = first.into_iter().chain(raft.into_iter().map(|record| (Some(RAFT_V1), record)));
        let start = self.store_commands(records.collect()).await?;
        if membership.is_some() {
            self.trim(&self.0.commands, start);
        }
        Ok(())
    }

    /// Flushes records, of which the first two last together or not at all. Returns the offset of the first.
    async fn store_commands(&self, records: Vec<(Option<&[u8]>, Vec<u8>)>) -> Result<Offset, Error> {
        let (start, mut records, mut last) =
            (self.log_end(&self.0.commands), records.into_iter().peekable(), None);
        while records.peek().is_some() {
            let mut batch = BatchBuilder::new();
            while let Some((key, value)) = records.next_if(|_| batch.size_bytes() < BATCH_BYTES) {
                batch.push(0, key, Some(&value), &[]);
            }
            last = Some(self.append_as_leader(&self.0.commands, batch.finish(Codec::None, None)).await?);
        }
        if let Some(last) = last {
            self.flush_by(dormouse_base::time::now());
            last.committed_in_time().await?;
        }
        Ok(start)
    }
}
