//! Changes the metadata: each command is flushed to a log, and only then applied.

use std::rc::Rc;

use dormouse_base::{LogId, Offset, ProducerId};
use dormouse_cluster::{
    Command, Effect, Leadership, Metadata, Refusal, SettingChanges, TopicMetadata, TopicSettings,
};
use dormouse_records::{BatchBuilder, Codec};
use dormouse_storage::Span;
use uuid::Uuid;

use crate::partition::TopicState;
use crate::{Error, Node, Partition, Topic, identity};

/// After this many commands, a snapshot replaces them.
const COMMANDS_KEPT: i64 = 128;
/// One flush reserves this many. Those left at a restart are never used.
const PRODUCER_ID_BLOCK: i64 = 1_000;
/// Each start skips a random number of ids, or a folder that was restored from a backup would give out the same again.
const MAX_PRODUCER_ID_GAP: u32 = 1 << 24;

impl Node {
    /// The topic of this name, made with the default settings if need be.
    pub async fn topic_or_create(&self, name: &str) -> Result<Topic, Error> {
        if let Some(topic) = self.topic(name) {
            return Ok(topic);
        }
        match Box::pin(self.create_topic(name, self.default_partitions(), TopicSettings::default())).await {
            Err(Error::Refused(Refusal::Exists)) => self.topic(name).ok_or(Error::Deleted),
            created => created,
        }
    }

    /// Checks that a topic could be made.
    pub fn check_new_topic(&self, name: &str, partition_count: usize) -> Result<(), Error> {
        Ok(self.0.metadata.borrow().check_new_topic(name, partition_count)?)
    }

    /// Makes a topic.
    pub async fn create_topic(
        &self,
        name: &str,
        partition_count: usize,
        settings: TopicSettings,
    ) -> Result<Topic, Error> {
        let name = name.to_owned();
        self.change(async move |node| {
            node.check_new_topic(&name, partition_count)?;
            node.create(&name, partition_count, settings, false).await
        })
        .await
    }

    /// Changes some of a topic's settings. Records that it holds already follow the new ones too.
    pub async fn alter_topic(&self, topic: &Topic, changes: SettingChanges) -> Result<(), Error> {
        let id = topic.id();
        topic.settings().with(&changes)?;
        self.change(async move |node| {
            node.propose(Command::AlterTopic { id, changes }).await?;
            // Were the journal's one copy damaged, the old settings could delete what the new ones keep.
            node.store_mut().request_checkpoint();
            Ok(())
        })
        .await
    }

    /// Checks that a topic could grow to `partition_count`.
    pub fn check_growth(&self, topic: &Topic, partition_count: usize) -> Result<(), Error> {
        Ok(self.0.metadata.borrow().check_growth(topic.id(), partition_count).map(drop)?)
    }

    /// Adds empty partitions to a topic until it has `partition_count`.
    pub async fn add_partitions(&self, topic: &Topic, partition_count: usize) -> Result<(), Error> {
        let id = topic.id();
        self.change(async move |node| {
            let first_index = node.0.metadata.borrow().check_growth(id, partition_count)?;
            let (first_log, replicas) =
                (node.next_log(), vec![vec![node.id()]; partition_count - first_index]);
            node.propose(Command::AddPartitions { id, first_index, first_log, replicas }).await?;
            node.store_mut().request_checkpoint();
            Ok(())
        })
        .await
    }

    /// Deletes a topic and its records. Unless `force` is set, none of them may be owed upstream.
    pub async fn delete_topic(&self, topic: Topic, force: bool) -> Result<(), Error> {
        self.change(async move |node| {
            // It may have gained partitions since the caller looked it up.
            let topic = node.topic(topic.name()).filter(|now| now.id() == topic.id()).unwrap_or(topic);
            let owed = topic
                .partitions()
                .iter()
                .map(|partition| partition.owed_before(node.log_end(partition)))
                .sum();
            if owed > 0 && !force {
                return Err(Error::StillOwed(owed));
            }
            node.propose(Command::DeleteTopic(topic.id())).await
        })
        .await
    }

    /// A producer id that this cluster has never given out, and never will again.
    pub async fn new_producer_id(&self) -> Result<ProducerId, Error> {
        loop {
            if let Some(id) = self.0.producer_ids.borrow_mut().next() {
                return Ok(ProducerId(id));
            }
            let reserve = self.change(async |node| {
                if node.0.producer_ids.borrow().is_empty() {
                    let is_first_block = node.0.producer_ids.borrow().end == 0;
                    let gap =
                        if is_first_block { Uuid::new_v4().as_fields().0 % MAX_PRODUCER_ID_GAP } else { 0 };
                    let start = node.0.metadata.borrow().next_producer_id.0 + i64::from(gap);
                    node.propose(Command::ReserveProducerIds(ProducerId(start + PRODUCER_ID_BLOCK))).await?;
                    node.0.producer_ids.replace(start..start + PRODUCER_ID_BLOCK);
                }
                Ok(())
            });
            Box::pin(reserve).await?;
        }
    }

    /// The partition of the internal topic with this suffix, made if need be.
    pub(crate) async fn internal_partition(&self, suffix: &str) -> Result<Partition, Error> {
        let name = format!("{}_{suffix}", Metadata::INTERNAL_PREFIX);
        self.change(async move |node| {
            let known = node.0.topics.borrow().get(&*name).cloned();
            let topic = match known {
                Some(topic) => topic,
                None => node.create(&name, 1, TopicSettings::default(), true).await?,
            };
            Ok(topic.partitions()[0].clone())
        })
        .await
    }

    /// Applies the stored commands, founding the cluster if there are none, and starts a new epoch.
    pub(crate) async fn load_metadata(&self, lost_offsets: i64) -> Result<(), Error> {
        // Lost commands may have reserved producer ids. Each offset without one could have been such a command.
        let (mut next, mut lost_commands) = (self.0.commands.start(), 0);
        self.scan(&self.0.commands, |record| {
            lost_commands += record.offset - std::mem::replace(&mut next, record.offset + 1);
            // A command that was refused then is refused again now.
            self.apply(Command::decode(record.value.unwrap_or_default())?).ok();
            Ok(())
        })
        .await?;
        lost_commands += self.0.commands.high_watermark() - next;

        for (&log, partition) in self.0.partitions.borrow().iter() {
            if self.store().span(log).end == Offset(0) {
                self.store_mut().skip_to(log, Offset(lost_offsets));
                partition.advance(self.store().span(log));
            }
        }
        self.orphans().iter().for_each(|orphan| log::error!("{orphan}"));
        let mut metadata = self.0.metadata.borrow().clone();
        let (board, name) = (self.0.config.board.as_deref(), self.0.config.gateway_name.as_deref());
        if identity::claim(&mut metadata, board, name) || lost_commands > 0 {
            metadata.next_producer_id.0 += lost_commands * PRODUCER_ID_BLOCK;
            self.restore(metadata).await?;
        }
        self.propose(Command::NodeStarted(self.id())).await
    }

    /// A line for each log whose topic was lost with damaged commands.
    pub(crate) fn orphans(&self) -> Vec<String> {
        let (store, partitions) = (self.store(), self.0.partitions.borrow());
        let describe = |log| {
            let Span { start, end, .. } = store.span(log);
            format!(
                "damage on disk: log {log} has lost its topic, so offsets {start} to {} cannot be read",
                end + -1
            )
        };
        store.logs().filter(|log| !partitions.contains_key(log)).map(describe).collect()
    }

    /// Runs one change at a time, as a task of its own: a caller that gives up must not leave a command
    /// stored but not applied.
    async fn change<T: 'static>(
        &self,
        change: impl AsyncFnOnce(&Node) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let (node, (reply, answer)) = (self.clone(), smol::channel::bounded(1));
        let run = async move { _ = reply.try_send(change(&node).await) };
        self.0.changes.send(Box::pin(run)).await.map_err(|_| Error::Stopped)?;
        answer.recv().await.map_err(|_| Error::Stopped)?
    }

    async fn create(
        &self,
        name: &str,
        partition_count: usize,
        settings: TopicSettings,
        is_internal: bool,
    ) -> Result<Topic, Error> {
        let (first_log, replicas) = (self.next_log(), vec![vec![self.id()]; partition_count]);
        self.propose(Command::CreateTopic {
            name: name.to_owned(),
            id: Uuid::new_v4(),
            first_log,
            replicas,
            settings,
            is_internal,
        })
        .await?;
        // All of the topic's records depend on that command. The journal has one copy of it, and a checkpoint two.
        self.store_mut().request_checkpoint();
        self.0.topics.borrow().get(name).cloned().ok_or(Error::Deleted)
    }

    fn next_log(&self) -> LogId {
        // Storage can know of logs that the metadata has lost, and their records must not show in a new partition.
        LogId(self.store().logs().fold(self.0.metadata.borrow().last_log, LogId::max).0 + 1)
    }

    async fn propose(&self, command: Command) -> Result<(), Error> {
        if self.0.commands.high_watermark() - self.0.commands.start() >= COMMANDS_KEPT {
            let metadata = self.0.metadata.borrow().clone();
            self.restore(metadata).await?;
        }
        self.commit_command(command).await.map(drop)
    }

    async fn restore(&self, metadata: Metadata) -> Result<(), Error> {
        let offset = self.commit_command(Command::Restore(metadata)).await?;
        self.trim(&self.0.commands, offset);
        Ok(())
    }

    async fn commit_command(&self, command: Command) -> Result<Offset, Error> {
        let mut batch = BatchBuilder::new();
        batch.push(0, None, Some(&command.encode()), &[]);
        let offset =
            self.append(&self.0.commands, batch.finish(Codec::None, None)).await?.committed().await?;
        self.apply(command)?;
        Ok(offset)
    }

    /// Applies a committed command to the metadata, and brings the partitions into line.
    pub(crate) fn apply(&self, command: Command) -> Result<(), Refusal> {
        let mut metadata = self.0.metadata.borrow_mut();
        match metadata.apply(command)? {
            Effect::None => return Ok(()),
            Effect::AllTopics => {
                metadata.topics.iter().for_each(|(name, topic)| self.update_topic(name, topic))
            }
            Effect::Topic(name) => self.update_topic(&name, &metadata.topics[&name]),
            Effect::Deleted(name, topic) => {
                self.0.topics.borrow_mut().remove(&*name);
                for log in topic.partitions.iter().map(|leadership| leadership.log) {
                    self.0.partitions.borrow_mut().remove(&log).inspect(Partition::mark_deleted);
                    self.store_mut().remove(log);
                }
                self.commit_by(std::time::Instant::now());
            }
        }
        self.0.topics_changed.notify(usize::MAX);
        Ok(())
    }

    /// Replaces a topic's handle. The handles of its partitions stay.
    fn update_topic(&self, name: &str, metadata: &TopicMetadata) {
        let TopicMetadata { id, is_internal, settings, partitions } = metadata;
        let (name, own_settings) = (Rc::<str>::from(name), (!is_internal).then_some(settings));
        let update = |(index, leadership): (i32, &Leadership)| {
            let new = || {
                let is_mirrored = self.0.config.mirrored;
                Partition::new(name.clone(), index, self.id(), leadership.clone(), own_settings, is_mirrored)
            };
            let partition = self.0.partitions.borrow_mut().entry(leadership.log).or_insert_with(new).clone();
            partition.set_settings(settings);
            partition.set_leadership(leadership);
            partition.advance(self.store().span(leadership.log));
            partition
        };
        let partitions = (0..).zip(partitions).map(update).collect();
        let (id, is_internal, settings) = (*id, *is_internal, settings.clone());
        let topic = TopicState { name: name.clone(), id, is_internal, settings, partitions };
        self.0.topics.borrow_mut().insert(name, Topic(Rc::new(topic)));
    }
}
