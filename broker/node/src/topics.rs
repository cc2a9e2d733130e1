//! Making, changing and deleting topics, and keeping their handles in line with the metadata.

use std::rc::Rc;

use dormouse_base::{LogId, ProducerId, time};
use dormouse_cluster::{
    Command, Leadership, Metadata, Refusal, Replicas, SettingChanges, TopicMetadata, TopicSettings,
};

use crate::identity::random_id;
use crate::partition::TopicState;
use crate::read::push_empty_batch;
use crate::{Error, Node, Partition, Topic};

/// One flush reserves this many. Those left at a restart are never used.
pub(crate) const PRODUCER_ID_BLOCK: i64 = 1_000;
/// Each start skips a random number of ids, or a folder that was restored from a backup would give out the same again.
const MAX_PRODUCER_ID_GAP: u32 = 1 << 24;
/// How often a command is made anew when another node's has got in first.
const ATTEMPTS: usize = 16;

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

    /// How many replicas a topic gets unless its creator says.
    pub fn default_factor(&self) -> usize {
        self.0.metadata.borrow().default_factor()
    }

    /// Checks that new partitions could be replicated so, and says how many replicas each would have.
    pub fn check_placement(&self, partition_count: usize, replicas: &Replicas) -> Result<usize, Error> {
        Ok(self.0.metadata.borrow().place(partition_count, replicas)?.first().map_or(0, Vec::len))
    }

    /// Makes a topic with the default number of replicas.
    pub async fn create_topic(
        &self,
        name: &str,
        partition_count: usize,
        settings: TopicSettings,
    ) -> Result<Topic, Error> {
        self.create_topic_on(name, partition_count, Replicas::Default, settings).await
    }

    /// Makes a topic.
    pub async fn create_topic_on(
        &self,
        name: &str,
        partition_count: usize,
        wanted: Replicas,
        settings: TopicSettings,
    ) -> Result<Topic, Error> {
        let (own_name, id) = (name.to_owned(), random_id());
        let created = self.propose_afresh(move |metadata, first_log| {
            metadata.check_new_topic(&own_name, partition_count)?;
            let (name, replicas) = (own_name.clone(), metadata.place(partition_count, &wanted)?);
            let (has_default_factor, settings) = (wanted == Replicas::Default, settings.clone());
            Ok(Command::CreateTopic { name, id, first_log, replicas, has_default_factor, settings })
        });
        // If the command was sent twice, the second is refused.
        let created = created.await;
        self.topic(name)
            .filter(|topic| topic.id() == id)
            .ok_or_else(|| created.err().unwrap_or(Error::Deleted))
    }

    /// Checks that a topic's settings could be changed so.
    pub fn check_changes(&self, topic: &Topic, changes: &SettingChanges) -> Result<(), Error> {
        let metadata = self.0.metadata.borrow();
        Ok(metadata.topics.get(topic.name()).ok_or(Error::Deleted)?.settings_with(changes).map(drop)?)
    }

    /// Changes some of a topic's settings. Records that it holds already follow the new ones too.
    pub async fn alter_topic(&self, topic: &Topic, changes: SettingChanges) -> Result<(), Error> {
        self.check_changes(topic, &changes)?;
        let id = topic.id();
        self.propose_afresh(move |_, _| Ok(Command::AlterTopic { id, changes: changes.clone() })).await
    }

    /// Checks that a topic could grow to `partition_count`.
    pub fn check_growth(&self, topic: &Topic, partition_count: usize) -> Result<(), Error> {
        Ok(self.0.metadata.borrow().check_growth(topic.id(), partition_count).map(drop)?)
    }

    /// Adds empty partitions to a topic until it has `partition_count`.
    pub async fn add_partitions(&self, topic: &Topic, partition_count: usize) -> Result<(), Error> {
        self.add_partitions_on(topic, partition_count, Replicas::Factor(topic.replication_factor())).await
    }

    /// The same, with the new partitions replicated as `wanted`.
    pub async fn add_partitions_on(
        &self,
        topic: &Topic,
        partition_count: usize,
        wanted: Replicas,
    ) -> Result<(), Error> {
        let id = topic.id();
        self.propose_afresh(move |metadata, first_log| {
            let first_index = metadata.check_growth(id, partition_count)?;
            let replicas = metadata.place(partition_count - first_index, &wanted)?;
            Ok(Command::AddPartitions { id, first_index, first_log, replicas })
        })
        .await
    }

    /// Deletes a topic and its records. Unless `force` is set, none of them may be owed upstream.
    pub async fn delete_topic(&self, topic: Topic, force: bool) -> Result<(), Error> {
        self.change(async move |node| {
            // It may have gained partitions since the caller looked it up.
            let topic = node.topic(topic.name()).filter(|now| now.id() == topic.id()).unwrap_or(topic);
            let owed = |it: &Partition| it.owed_before(node.log_end(it).max(it.high_watermark()));
            let owed = topic.partitions().iter().map(owed).sum();
            if owed > 0 && !force {
                return Err(Error::StillOwed(owed));
            }
            node.propose(Command::DeleteTopic(topic.id())).await
        })
        .await
    }

    /// A producer id that this cluster has never given out, and never will again.
    pub async fn new_producer_id(&self) -> Result<ProducerId, Error> {
        for _ in 0..ATTEMPTS {
            if let Some(id) = self.0.producer_ids.borrow_mut().next() {
                return Ok(ProducerId(id));
            }
            let reserve = self.change(async |node| {
                if node.0.producer_ids.borrow().is_empty() {
                    let is_first_block = node.0.producer_ids.borrow().end == 0;
                    let gap = if is_first_block { fastrand::u32(..MAX_PRODUCER_ID_GAP) } else { 0 };
                    let start = node.0.metadata.borrow().next_producer_id.0 + i64::from(gap);
                    node.propose(Command::ReserveProducerIds(start..start + PRODUCER_ID_BLOCK)).await?;
                    node.0.producer_ids.replace(start..start + PRODUCER_ID_BLOCK);
                }
                Ok(())
            });
            match Box::pin(reserve).await {
                Err(Error::Refused(Refusal::Stale)) => {}
                reserved => reserved?,
            }
        }
        Err(Refusal::Stale.into())
    }

    /// The partition of the internal topic with this suffix, made if need be.
    pub(crate) async fn internal_partition(&self, suffix: &str) -> Result<Partition, Error> {
        let name = format!("{}_{suffix}", Metadata::INTERNAL_PREFIX);
        let known = || self.0.topics.borrow().get(&*name).map(|topic| topic.partitions()[0].clone());
        if let Some(partition) = known() {
            return Ok(partition);
        }
        let (name, id) = (name.clone(), random_id());
        let created =
            self.propose_afresh(move |_, log| Ok(Command::CreateTable { name: name.clone(), id, log })).await;
        known().ok_or_else(|| created.err().unwrap_or(Error::Deleted))
    }

    /// Commits a command on which a topic's records depend. It is made from the metadata and the next free log.
    async fn propose_afresh(
        &self,
        make: impl Fn(&Metadata, LogId) -> Result<Command, Refusal> + 'static,
    ) -> Result<(), Error> {
        let make: Box<dyn Fn(&Metadata, LogId) -> _> = Box::new(make);
        self.change(async move |node| {
            for _ in 0..ATTEMPTS {
                // Storage can know of logs that the metadata has lost, and their records must not show in a new partition.
                let last_log = node.store().logs().fold(node.0.metadata.borrow().last_log, LogId::max);
                let command = make(&node.0.metadata.borrow(), LogId(last_log.0 + 1))?;
                match node.propose(command).await {
                    Err(Error::Refused(Refusal::Stale)) => continue,
                    outcome => outcome?,
                }
                // The journal has one copy of the command, and a checkpoint two. A cluster has other nodes'.
                if node.cluster().is_none() {
                    node.store_mut().request_checkpoint();
                }
                return Ok(());
            }
            Err(Refusal::Stale.into())
        })
        .await
    }

    /// Brings the topics, partitions and peers into line with the metadata.
    pub(crate) fn follow_metadata(&self) {
        let metadata = self.0.metadata.borrow();
        let is_gone = |topic: &Topic| metadata.topics.get(topic.name()).is_none_or(|it| it.id != topic.id());
        let gone: Vec<_> = self.0.topics.borrow().values().filter(|topic| is_gone(topic)).cloned().collect();
        for topic in gone {
            self.0.topics.borrow_mut().remove(topic.name());
            for partition in topic.partitions() {
                self.0.partitions.borrow_mut().remove(&partition.log());
                partition.mark_deleted();
                self.store_mut().remove(partition.log());
            }
            self.flush_by(time::now());
        }
        self.follow_members(&metadata);
        metadata.topics.iter().for_each(|(name, topic)| self.update_topic(name, topic));
        self.0.topics_changed.notify(usize::MAX);
        self.0.cluster_changed.notify(usize::MAX);
    }

    /// A topic's handle is replaced when its settings or its number of partitions change. Those of its partitions stay.
    fn update_topic(&self, name: &str, metadata: &TopicMetadata) {
        let TopicMetadata { id, is_internal, settings, partitions, .. } = metadata;
        let known = self.0.topics.borrow().get(name).cloned();
        let known = known.filter(|it| it.settings() == settings && it.partitions().len() == partitions.len());
        let topic = known.unwrap_or_else(|| {
            let (name, own_settings) = (Rc::<str>::from(name), (!is_internal).then_some(settings));
            let find_or_make = |(index, leadership): (i32, &Leadership)| {
                let new = || {
                    let is_mirrored = self.0.config.mirrored;
                    let new = Partition::new(
                        name.clone(),
                        index,
                        self.id(),
                        leadership.clone(),
                        own_settings,
                        is_mirrored,
                    );
                    let span = self.store().span(leadership.log);
                    new.set_marks(span.start, span.settled);
                    new
                };
                let partition =
                    self.0.partitions.borrow_mut().entry(leadership.log).or_insert_with(new).clone();
                partition.set_settings(settings);
                partition
            };
            let partitions = (0..).zip(partitions).map(find_or_make).collect();
            let (id, is_internal, settings) = (*id, *is_internal, settings.clone());
            let topic =
                Topic(Rc::new(TopicState { name: name.clone(), id, is_internal, settings, partitions }));
            self.0.topics.borrow_mut().insert(name, topic.clone());
            topic
        });
        for (partition, leadership) in topic.partitions().iter().zip(partitions) {
            partition.set_leadership(leadership);
            if self.cluster().is_some() {
                self.take_role(partition);
            }
            self.advance(partition);
        }
    }

    /// Takes in how far a partition's local log reaches.
    pub(crate) fn advance(&self, partition: &Partition) {
        let (log, is_alone) =
            (partition.log(), self.cluster().is_none() || partition.log() == LogId::METADATA);
        let Leadership { leader, epoch, floor, .. } = *partition.leadership();
        let leads = if is_alone { leader == Some(partition.node()) } else { partition.reign().is_some() };
        let mut span = self.store().span(log);
        if leads && span.end < floor && !self.store().has_unflushed(log) {
            if is_alone || self.store().epochs(log).last().is_some_and(|&(last, _)| last == epoch) {
                self.store_mut().skip_to(log, floor);
            } else {
                // This shows where the last epoch ended, so that a replica which has more of it drops that.
                let mut mark = Vec::new();
                push_empty_batch(&mut mark, span.end..span.end + 1, epoch);
                self.store_mut().append_placed(log, mark);
                self.flush_by(time::now());
            }
            span = self.store().span(log);
        }
        if !is_alone {
            return self.advance_reign(partition);
        }
        partition.set_leading(leads.then_some(epoch));
        if leads {
            partition.set_marks(span.start, span.flushed);
        }
    }
}
