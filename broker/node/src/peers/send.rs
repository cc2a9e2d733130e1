//! A leader pushes its records to each other node, all partitions together, one request at a time.
//!
//! A request leaves when the leader's own flush starts, so the flushes overlap. Followers that are catching up have
//! a lane of their own, so that they do not hold up acknowledgements.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use dormouse_base::{LeaderEpoch, LogId, Offset, ProducerId, throttled};
use dormouse_storage::{ProducerPage, Query};
use event_listener::Event;
use serde::{Deserialize, Serialize};

use super::Peer;
use super::messages::Request;
use super::position::{Correction, Position};
use crate::{Error, Node, Partition};

/// A request takes no more batches once it holds this much.
const REQUEST_BYTES: usize = 256 << 10;

/// What a leader says of one partition.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) log: LogId,
    pub(super) epoch: LeaderEpoch,
    pub(super) start: Offset,
    /// The high watermark. Until the leader is established, more than this may have been committed.
    pub(super) settled: Offset,
    pub(super) is_established: bool,
    /// What to do, if the follower is still at this position. So a request that comes late or twice does no harm.
    pub(super) step: Option<(Position, Step)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Correct(Correction),
    Append(Bytes),
    Adopt(ProducerPage),
}

/// What the leader remembers of a part until it is answered.
struct Sent {
    partition: Partition,
    epoch: LeaderEpoch,
    log_end: Offset,
    is_correct: bool,
    /// If it was a page of producers, where the next one starts.
    next_page: Option<Option<ProducerId>>,
}

/// The partitions that a peer has yet to hear of.
#[derive(Default)]
pub(super) struct Lane {
    due: RefCell<BTreeSet<LogId>>,
    /// Those that failed, and wait for the next tick.
    postponed: RefCell<BTreeSet<LogId>>,
    /// Where the last request was cut short, so that every partition gets its turn.
    turn: Cell<LogId>,
    woken: Event,
}

impl Lane {
    fn mark(&self, log: LogId) {
        self.due.borrow_mut().insert(log);
        self.woken.notify(1);
    }

    pub(super) fn retry(&self) {
        self.postponed.take().into_iter().for_each(|log| self.mark(log));
    }
}

impl Peer {
    fn lane_for(&self, partition: &Partition) -> &Lane {
        let is_behind = partition.leadership().replicas.contains(&self.id) && !partition.waits_for(self.id);
        if is_behind { &self.catching_up } else { &self.in_step }
    }
}

impl Node {
    /// Has every other node told of a partition's records and marks, if this one leads it.
    pub(crate) fn tell_peers(&self, partition: &Partition) {
        if partition.reign().is_some() {
            self.peers()
                .peers
                .borrow()
                .values()
                .for_each(|(peer, _)| peer.lane_for(partition).mark(partition.log()));
        }
    }

    /// A peer that has started again has forgotten what it was told.
    pub(super) fn greet_anew(&self, peer: &Peer) {
        for partition in self.all_partitions() {
            lose_track(&partition, peer);
            peer.lane_for(&partition).mark(partition.log());
        }
    }

    pub(super) async fn send(self, peer: Rc<Peer>, is_in_step: bool) {
        let (cluster, lane) = (self.peers(), if is_in_step { &peer.in_step } else { &peer.catching_up });
        loop {
            while lane.due.borrow().is_empty() {
                lane.woken.listen().await;
            }
            if !peer.is_heard() {
                lane.postponed.borrow_mut().append(&mut lane.due.borrow_mut());
                continue;
            }
            let _turn = if is_in_step { None } else { Some(cluster.catch_up_turn.take().await) };
            let (parts, sent) = self.gather(&peer, lane).await;
            if parts.is_empty() {
                continue;
            }
            let request = Request::Replicate(cluster.applied.get(), parts);
            let answers: Vec<Option<Position>> = self.call_peer(&peer, request).await.unwrap_or_default();
            for (index, sent) in sent.into_iter().enumerate() {
                match answers.get(index).copied().flatten() {
                    Some(position) => self.take_position(&peer, sent, position),
                    None => {
                        lose_track(&sent.partition, &peer);
                        lane.postponed.borrow_mut().insert(sent.partition.log());
                    }
                }
            }
        }
    }

    async fn gather(&self, peer: &Peer, lane: &Lane) -> (Vec<Part>, Vec<Sent>) {
        let mut earlier = lane.due.take();
        let mut logs = earlier.split_off(&lane.turn.take()).into_iter().chain(earlier);
        let (mut parts, mut sent, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(log) = logs.next() {
            if bytes >= REQUEST_BYTES {
                lane.turn.set(log);
                [log].into_iter().chain(logs).for_each(|log| lane.mark(log));
                break;
            }
            let Some(partition) = self.partition(log) else { continue };
            if !std::ptr::eq(peer.lane_for(&partition), lane) {
                peer.lane_for(&partition).mark(log);
                continue;
            }
            match self.next_part(peer, partition, REQUEST_BYTES - bytes).await {
                Ok(None) => {}
                Ok(Some((part, note))) => {
                    bytes += match &part.step {
                        Some((_, Step::Append(batches))) => batches.len(),
                        Some((_, Step::Adopt(_))) => REQUEST_BYTES / 4,
                        _ => 0,
                    };
                    parts.push(part);
                    sent.push(note);
                }
                Err(error) => {
                    throttled!(Warn, "cannot copy {} to node {}: {error}", self.name_of(log), peer.id);
                    lane.postponed.borrow_mut().insert(log);
                }
            }
        }
        (parts, sent)
    }

    async fn next_part(
        &self,
        peer: &Peer,
        partition: Partition,
        max_bytes: usize,
    ) -> Result<Option<(Part, Sent)>, Error> {
        let (log, log_end) = (partition.log(), self.log_end(&partition));
        let (epoch, position, producers_from) = match partition.reign().as_ref() {
            Some(reign) => match reign.followers.get(&peer.id) {
                Some(follower) => (reign.epoch, follower.position, follower.producers_from),
                None => (reign.epoch, None, None),
            },
            None => return Ok(None),
        };
        let correction = position.and_then(|position| self.correction(log, position));
        let step = match (position, correction, producers_from) {
            (None, ..) => None,
            (_, Some(correction), _) => Some(Step::Correct(correction)),
            (_, None, Some(from)) => Some(Step::Adopt(self.producer_page(log, from).await?)),
            (Some(position), None, None) => Some(Step::Append(
                self.copy(&partition, Query::new(position.end, log_end, max_bytes)).await?.into(),
            )),
        };
        // The log may have been truncated while it was read, if this node has stopped leading.
        let Some(is_established) =
            partition.reign().as_ref().filter(|it| it.epoch == epoch).map(|it| it.is_established)
        else {
            return Ok(None);
        };
        let (start, settled) = (self.store().span(log).start, partition.high_watermark());
        let next_page = if let Some(Step::Adopt(page)) = &step { Some(page.next) } else { None };
        let is_correct = matches!(step, Some(Step::Append(_)));
        Ok(Some((
            Part { log, epoch, start, settled, is_established, step: position.zip(step) },
            Sent { partition, epoch, log_end, is_correct, next_page },
        )))
    }

    fn take_position(
        &self,
        peer: &Peer,
        Sent { partition, epoch, log_end, is_correct, next_page }: Sent,
        position: Position,
    ) {
        let (log, is_in_sync) = (partition.log(), partition.leadership().in_sync.contains(&peer.id));
        let agrees = self.correction(log, position).is_none();
        let mut slot = partition.reign();
        let Some(reign) = slot.as_mut().filter(|reign| reign.epoch == epoch) else { return };
        let Some(follower) = reign.followers.get_mut(&peer.id) else { return };
        if !agrees
            && is_in_sync
            && !partition.is_proven()
            && position.is_past(Position::of(&self.store(), log))
        {
            reign.successor = Some(peer.id);
            peer.in_step.postponed.borrow_mut().insert(log);
            return;
        }
        let has_caught_up = agrees && position.end >= log_end;
        (follower.position, follower.flushed) = (Some(position), agrees.then_some(position.end));
        follower.producers_from =
            next_page.unwrap_or(has_caught_up.then_some(ProducerId(0))).filter(|_| position.lacks_producers);
        follower.is_joining |=
            has_caught_up && !position.lacks_producers && !is_in_sync && self.is_up(peer.id);
        drop(slot);
        if !has_caught_up || !is_correct || position.lacks_producers {
            peer.lane_for(&partition).mark(log);
        }
        self.advance_reign(&partition);
    }

    fn correction(&self, log: LogId, position: Position) -> Option<Correction> {
        let store = self.store();
        position.correction(store.epochs(log), store.span(log))
    }
}

fn lose_track(partition: &Partition, peer: &Peer) {
    if let Some(follower) = partition.reign().as_mut().and_then(|reign| reign.followers.get_mut(&peer.id)) {
        (follower.position, follower.producers_from) = (None, None);
    }
}
