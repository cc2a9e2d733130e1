//! Writes and reads of partitions that another node leads.
//!
//! A forwarded append is answered as soon as it has its offsets. The forwarder then waits for the high watermark,
//! which every node is told, just as the leader does.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dormouse_base::time::{self, Timer, within};
use dormouse_base::{LeaderEpoch, LogId, Offset, ProducerId};
use dormouse_records::{MAX_BATCH_BYTES, ValidBatch};
use dormouse_storage::Query;
use event_listener::Event;
use serde::{Deserialize, Serialize};
use smol::channel::{self, Sender};

use super::messages::{Failure, Request, Written};
use super::watch::TICK;
use super::{PATIENCE, Peer};
use crate::sequence::Order;
use crate::{Error, Node, Partition, Pending};

/// A request takes no more errands once it holds this much.
const REQUEST_BYTES: usize = 32 << 10;
/// A leader that has just been elected serves after one round trip.
const ESTABLISHING: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub(super) struct Errand {
    log: LogId,
    epoch: LeaderEpoch,
    work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
enum Work {
    Append(Order, Bytes),
    LastWritten(ProducerId),
}

type Outcome = Result<Written, Failure>;
type Marks = (Offset, Offset);

/// What waits to go to one leader. Those who wait hold the memory for it.
#[derive(Default)]
pub(super) struct Errands {
    queue: RefCell<VecDeque<(Errand, Sender<Outcome>)>>,
    /// The earliest flush that was asked for since the last append. `None` while nothing forwarded needs one.
    asked: Cell<Option<Instant>>,
    /// A flush that the leader has yet to be told of.
    untold: Cell<Option<Instant>>,
    woken: Event,
}

impl Node {
    /// Has the leader append a batch, in the given epoch or whichever comes.
    pub(crate) async fn forward_append(
        &self,
        partition: &Partition,
        batch: ValidBatch,
        order: Order,
        only_in: Option<LeaderEpoch>,
    ) -> Result<Pending, Error> {
        let (epoch, (written, _)) =
            self.errand(partition, Work::Append(order, batch.into_bytes().into()), only_in).await?;
        Ok(self.pending(partition, epoch, written.ok_or(Error::OutOfTouch)?.1))
    }

    pub(crate) async fn forward_last_written(
        &self,
        partition: &Partition,
        producer: ProducerId,
    ) -> Result<Option<(i32, Pending)>, Error> {
        let (epoch, (written, forgotten)) = self.errand(partition, Work::LastWritten(producer), None).await?;
        self.peers().forgotten_up_to.update(|known| known.max(forgotten.map(|id| id.0)));
        Ok(written.map(|(sequence, offsets)| (sequence, self.pending(partition, epoch, offsets))))
    }

    pub(crate) fn may_leaders_have_forgotten(&self, id: ProducerId) -> bool {
        self.cluster().is_some_and(|cluster| Some(id.0) <= cluster.forgotten_up_to.get())
    }

    /// Has the leaders flush by `deadline` what has been forwarded to them.
    pub(crate) fn hurry_leaders(&self, deadline: Instant) {
        let Some(cluster) = self.cluster() else { return };
        for (peer, _) in cluster.peers.borrow().values() {
            let Errands { asked, untold, woken, .. } = &peer.errands;
            if asked.get().is_some_and(|asked| deadline < asked) {
                asked.set(Some(deadline));
                untold.set(Some(deadline));
                woken.notify(1);
            }
        }
    }

    /// Reads from the leader, and learns its marks.
    pub(crate) async fn forward_read(&self, partition: &Partition, query: Query) -> Result<Vec<u8>, Error> {
        let (log, Query { from, max_bytes, since_ms, .. }) = (partition.log(), query);
        let read = async |leader: Option<Rc<Peer>>, epoch| {
            let (marks, batches) = match leader {
                None => self.read_for_peer(log, epoch, from, max_bytes, since_ms).await,
                Some(peer) => {
                    let request = Request::Read { log, epoch, from, max_bytes, since_ms };
                    self.call_peer(&peer, request).await.unwrap_or((None, Err(Failure::NotLeader)))
                }
            };
            if let Some((start, high_watermark)) = marks.filter(|_| partition.leadership().epoch == epoch) {
                partition.set_marks(start, high_watermark);
            }
            batches
        };
        Ok(self.with_leader(partition, None, read).await?.1.into())
    }

    pub(super) async fn read_for_peer(
        &self,
        log: LogId,
        epoch: LeaderEpoch,
        from: Offset,
        max_bytes: usize,
        since_ms: i64,
    ) -> (Option<Marks>, Result<Bytes, Failure>) {
        let Some(partition) =
            self.partition(log).filter(|it| it.leader_epoch().is_ok_and(|own| own == epoch))
        else {
            return (None, Err(Failure::NotLeader));
        };
        let marks = (partition.start(), partition.high_watermark());
        let query = Query { from, until: marks.1, max_bytes: max_bytes.min(MAX_BATCH_BYTES), since_ms };
        (Some(marks), self.read_here(&partition, query).await.map(Bytes::from).map_err(Failure::from))
    }

    async fn errand(
        &self,
        partition: &Partition,
        work: Work,
        only_in: Option<LeaderEpoch>,
    ) -> Result<(LeaderEpoch, Written), Error> {
        let send = async |leader: Option<Rc<Peer>>, epoch| {
            let errand = Errand { log: partition.log(), epoch, work: work.clone() };
            let Some(peer) = leader else { return self.do_errand(errand).await.map_err(Failure::from) };
            let (reply, outcome) = channel::bounded(1);
            peer.errands.queue.borrow_mut().push_back((errand, reply));
            peer.errands.woken.notify(1);
            drop(peer);
            outcome.recv().await.unwrap_or(Err(Failure::Other))
        };
        self.with_leader(partition, only_in, send).await
    }

    /// Runs `work` with the leader, which is `None` if it is this node, until one does not say that it is not.
    async fn with_leader<T>(
        &self,
        partition: &Partition,
        only_in: Option<LeaderEpoch>,
        work: impl AsyncFn(Option<Rc<Peer>>, LeaderEpoch) -> Result<T, Failure>,
    ) -> Result<(LeaderEpoch, T), Error> {
        let deadline = time::now() + PATIENCE;
        while time::now() < deadline {
            self.check_running()?;
            self.check_serving()?;
            partition.check_exists()?;
            let (leader, epoch) = (partition.leadership().leader, partition.leadership().epoch);
            if only_in.is_some_and(|wanted| wanted != epoch) {
                break;
            }
            let peer = leader
                .and_then(|leader| self.peers().peer(leader))
                .filter(|peer| peer.trouble.borrow().is_none());
            if peer.is_none() && leader != Some(self.id()) {
                within(TICK, partition.changed()).await;
                continue;
            }
            match work(peer, epoch).await {
                Err(Failure::NotLeader) => Timer::after(ESTABLISHING).await,
                outcome => return Ok((epoch, outcome?)),
            }
        }
        Err(Error::NotLeader)
    }

    pub(super) async fn run_errands(self, peer: Rc<Peer>) {
        let Errands { queue, asked, untold, woken } = &peer.errands;
        loop {
            while queue.borrow().is_empty() && untold.get().is_none() {
                woken.listen().await;
            }
            let mut bytes = 0;
            let has_room = |(errand, _): &&(Errand, _)| {
                let had_room = bytes < REQUEST_BYTES;
                bytes += size_of::<Errand>()
                    + if let Work::Append(_, batch) = &errand.work { batch.len() } else { 0 };
                had_room
            };
            let count = queue.borrow().iter().take_while(has_room).count();
            let (errands, replies): (Vec<_>, Vec<_>) = queue.borrow_mut().drain(..count).unzip();
            queue.borrow_mut().shrink_to(64);
            let flush_ms = untold.take().map(|by| (by - time::now()).as_millis() as u32);
            let outcomes: Vec<Outcome> =
                self.call_peer(&peer, Request::Forward(errands, flush_ms)).await.unwrap_or_default();
            if !replies.is_empty() {
                asked.set(Some(time::now() + self.0.config.commit_interval));
            }
            replies.into_iter().zip(outcomes).for_each(|(reply, outcome)| _ = reply.try_send(outcome));
            // Those just answered may now ask for a flush, or send more.
            smol::future::yield_now().await;
        }
    }

    pub(super) async fn do_errands(&self, errands: Vec<Errand>, flush_ms: Option<u32>) -> Vec<Outcome> {
        let mut outcomes = Vec::with_capacity(errands.len());
        if let Some(ms) = flush_ms {
            self.flush_by(time::now() + Duration::from_millis(ms.into()));
        }
        for errand in errands {
            outcomes.push(self.do_errand(errand).await.map_err(Failure::from));
        }
        outcomes
    }

    async fn do_errand(&self, Errand { log, epoch, work }: Errand) -> Result<Written, Error> {
        let partition = self.partition(log).ok_or(Error::NotLeader)?;
        let offsets = |pending: Pending| -> Result<Range<Offset>, Error> { pending.offsets_in(epoch) };
        Ok(match work {
            Work::Append(order, batch) => {
                let pending =
                    self.append_here(&partition, ValidBatch::new(batch.into())?, order, Some(epoch)).await?;
                (Some((0, offsets(pending)?)), None)
            }
            Work::LastWritten(producer) => match self.last_written_here(&partition, producer).await? {
                Some((sequence, pending)) => (Some((sequence, offsets(pending)?)), None),
                None => (None, self.store().may_have_forgotten(producer).then_some(producer)),
            },
        })
    }
}
