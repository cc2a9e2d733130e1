//! Runs storage: one thread for the journal, one for the archive, and a task that feeds both from the store.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use dormouse_base::time::{self, Timer};
use dormouse_base::{LogId, Offset, ProducerId, throttled};
use dormouse_storage::{
    Archive, ColdProducer, ColdRead, Commit, Damage, Done, Found, Journal, Limits, ProducerPage, Rank,
    Retention, Room, Written,
};
use event_listener::Event;
use smol::LocalExecutor;
use smol::channel::{self, Receiver, Sender};
use smol::future::FutureExt;

use crate::gather::Gather;
use crate::{Error, Node, Partition};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While the disk is full, each refused producer would otherwise cause a sweep.
const VAIN_SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// After this long without a commit, the last one is sealed.
const QUIET: Duration = Duration::from_secs(10);
/// A commit of this size wastes little of its last page, so waiting for more would save nothing.
const AMPLE_BYTES: usize = 128 << 10;

/// Work for the archive's thread, which sends its own answer.
type ArchiveJob = Box<dyn FnOnce(&mut Archive) + Send>;

/// Has a node do its disk's work on its own thread, so that a test on [virtual time](time::VirtualTime) can replay it.
#[derive(Clone)]
pub struct Simulation {
    /// In place of those that the budgets give.
    pub limits: Limits,
    /// How long each piece of work takes.
    pub delay: Rc<dyn Fn() -> Duration>,
}

pub(crate) enum Outcome {
    Commit(Written),
    Task(Done),
    Rested,
}

pub(crate) struct Driver {
    /// `None` lets the journal rest.
    commits: Sender<Option<Commit>>,
    jobs: Sender<ArchiveJob>,
    outbox: Sender<Outcome>,
    wake: Event,
    started: Instant,
    last_commit: Cell<Instant>,
    last_sweep: Cell<Instant>,
    last_vain_sweep: Cell<Option<Instant>>,
    /// When the changes that are waiting must go to the journal.
    deadline: Cell<Option<Instant>>,
    gather: RefCell<Gather>,
    /// When records were last written, or read from disk.
    last_use: Cell<Instant>,
    is_idle: Cell<bool>,
    idle: Event,
}

impl Driver {
    /// Starts the threads. They end when the driver is dropped or closed.
    pub(crate) fn start(
        mut journal: Journal,
        mut archive: Archive,
        simulation: Option<&Simulation>,
        tasks: &LocalExecutor<'static>,
    ) -> io::Result<(Self, Receiver<Outcome>)> {
        // The store has one commit and one task out at a time, and each read is charged to a budget.
        let (outbox, outcomes) = channel::unbounded();
        let journal_outbox = outbox.clone();
        let commits = start_worker("journal", simulation, tasks, move |commit| match commit {
            Some(commit) => _ = journal_outbox.try_send(Outcome::Commit(journal.write(commit))),
            None => journal.rest(),
        })?;
        let jobs = start_worker("archive", simulation, tasks, move |job: ArchiveJob| job(&mut archive))?;
        let now = time::now();
        let (last_commit, last_sweep) = (Cell::new(now), Cell::new(now));
        Ok((
            Self {
                commits,
                jobs,
                outbox,
                wake: Event::new(),
                started: now,
                last_commit,
                last_sweep,
                last_vain_sweep: Cell::new(None),
                deadline: Cell::new(None),
                gather: RefCell::default(),
                last_use: Cell::new(now),
                is_idle: Cell::new(false),
                idle: Event::new(),
            },
            outcomes,
        ))
    }

    pub(crate) fn close(&self) {
        self.commits.close();
        self.jobs.close();
        self.wake.notify(1);
    }

    fn note_use(&self, now: Instant) {
        self.last_use.set(now);
        self.is_idle.set(false);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.commits.is_closed()
    }
}

fn start_worker<T: Send + 'static>(
    name: &str,
    simulation: Option<&Simulation>,
    tasks: &LocalExecutor<'static>,
    mut work: impl FnMut(T) + Send + 'static,
) -> io::Result<Sender<T>> {
    let (sender, inbox) = channel::unbounded();
    if let Some(Simulation { delay, .. }) = simulation.cloned() {
        let run = async move {
            while let Ok(job) = inbox.recv().await {
                Timer::after(delay()).await;
                work(job);
            }
        };
        tasks.spawn(run.boxed_local()).detach();
    } else {
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok(job) = inbox.recv_blocking() {
                work(job);
            }
        })?;
    }
    Ok(sender)
}

impl Node {
    /// Has what is waiting flushed no later than `deadline`, or as soon after as the journal is free.
    pub fn commit_by(&self, deadline: Instant) {
        self.hurry_leaders(deadline);
        self.flush_by(deadline);
    }

    /// The same for this node's own journal.
    pub(crate) fn flush_by(&self, deadline: Instant) {
        let driver = &self.0.driver;
        if self.has_waiting_appends() {
            driver.wake.notify(1);
        }
        if driver.deadline.get().is_none_or(|earlier| deadline < earlier) {
            driver.deadline.set(Some(deadline));
            // The driver runs after the tasks that are ready now, so their records share this flush.
            driver.wake.notify(1);
        }
    }

    /// Completes when the node has had no work for a while, and has let go of its buffers.
    pub async fn fell_idle(&self) {
        self.0.driver.idle.listen().await;
    }

    /// Has an append flushed within the commit interval of the last flush.
    pub(crate) fn commit_in_time(&self) {
        let driver = &self.0.driver;
        // In a cluster, senders come back only after other nodes' flushes.
        let is_last_expected = self.cluster().is_none() && driver.gather.borrow_mut().appended();
        if is_last_expected || self.store().unsent_bytes() >= AMPLE_BYTES {
            driver.wake.notify(1);
        }
        self.flush_by(driver.last_commit.get() + self.0.config.commit_interval);
    }

    /// Whether a flush has been under way for this long.
    pub(crate) fn has_stalled_for(&self, duration: Duration) -> bool {
        self.store().is_committing() && time::now() >= self.0.driver.last_commit.get() + duration
    }

    pub(crate) async fn producer_page(&self, log: LogId, from: ProducerId) -> Result<ProducerPage, Error> {
        let mut loaded = None;
        loop {
            let page = self.store().producer_page(log, from, loaded);
            match page {
                Ok(page) => return Ok(page),
                Err(cold) => loaded = Some(self.ask_archive(move |archive| archive.load_shard(cold)).await?),
            }
        }
    }

    pub(crate) async fn read_cold(&self, read: ColdRead) -> Result<Found, Error> {
        let found = self.ask_archive(move |archive| archive.read(&read)).await?;
        found.damage.iter().for_each(|damage| self.store_mut().report(damage));
        self.log_damage();
        Ok(found)
    }

    pub(crate) async fn load_producer(&self, producer: ColdProducer) -> Result<(), Error> {
        let loaded = self.ask_archive(move |archive| archive.load_producer(producer)).await?;
        self.store_mut().producer_loaded(loaded);
        Ok(())
    }

    async fn ask_archive<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Archive) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.0.driver.note_use(time::now());
        let (reply, answer) = channel::bounded(1);
        let job = move |archive: &mut Archive| {
            if !reply.is_closed() {
                reply.try_send(ask(archive)).ok();
            }
        };
        self.0.driver.jobs.try_send(Box::new(job)).map_err(|_| Error::Stopped)?;
        Ok(answer.recv().await.map_err(|_| Error::Stopped)??)
    }

    /// Sweeps now, and says whether that will make room.
    pub(crate) fn sweep_for_room(&self, bytes: usize, rank: Rank) -> bool {
        let (now, last_failure) = (time::now(), &self.0.driver.last_vain_sweep);
        if last_failure.get().is_some_and(|last| now < last + VAIN_SWEEP_INTERVAL) {
            return false;
        }
        self.sweep(now);
        self.flush_by(now);
        let has_helped = self.store().room(bytes, rank) != Room::Full;
        last_failure.set((!has_helped).then_some(now));
        has_helped
    }

    pub(crate) fn log_damage(&self) {
        let damage = self.store_mut().take_new_damage();
        damage.iter().for_each(|damage| log::error!("{}", self.describe(damage)));
    }

    pub(crate) fn describe(&self, Damage { log, offsets }: &Damage) -> String {
        let place = self.name_of(*log);
        format!("damage on disk: offsets {} to {} of {place} cannot be read", offsets.start, offsets.end + -1)
    }

    pub(crate) fn name_of(&self, log: LogId) -> String {
        let name = |partition: &Partition| {
            format!("topic {:?}, partition {}", partition.topic_name(), partition.index())
        };
        self.0.partitions.borrow().get(&log).map_or_else(|| format!("log {log}"), name)
    }

    pub(crate) async fn drive(self, outcomes: Receiver<Outcome>) {
        let driver = &self.0.driver;
        // Setting a timer costs a system call, so it is moved only to make it earlier.
        let (mut timer, mut timer_at) = (Timer::after(SWEEP_INTERVAL), None);
        while !driver.is_closed() {
            let now = time::now();
            let next = self.dispatch(now);
            if timer_at.is_none_or(|at| at <= now || next < at) {
                timer = Timer::at(next);
                timer_at = Some(next);
            }
            let woken = driver.wake.listen();
            let idle = woken.or(&mut timer);
            let outcome = async { outcomes.recv().await.ok() }
                .or(async {
                    idle.await;
                    None
                })
                .await;
            outcome.into_iter().for_each(|outcome| self.take(outcome));
        }
    }

    /// Hands out the work that is due, and says when to look again.
    fn dispatch(&self, now: Instant) -> Instant {
        let driver = &self.0.driver;
        self.store_mut().set_uptime(now - driver.started);
        if now >= driver.last_sweep.get() + SWEEP_INTERVAL {
            self.sweep(now);
        }
        let mut store = self.store_mut();
        if now >= driver.last_commit.get() + QUIET {
            store.seal();
        }
        if now >= driver.last_use.get() + QUIET && !driver.is_idle.get() && store.shed_memory() {
            self.fall_idle();
        }
        let due = driver
            .deadline
            .get()
            .map(|deadline| driver.gather.borrow().held_until().map_or(deadline, |held| held.max(deadline)));
        // When there is no room, waiting for more appends would be in vain.
        let is_worth_waiting =
            (1..AMPLE_BYTES).contains(&store.unsent_bytes()) && !self.has_waiting_appends();
        let later = due.filter(|&due| due > now && is_worth_waiting);
        if store.unsent_bytes() > 0 {
            driver.note_use(now);
        }
        if later.is_none() {
            if let Some(commit) = store.take_commit() {
                driver.commits.try_send(Some(commit)).ok();
                driver.last_commit.set(now);
                driver.gather.borrow_mut().commit_started();
                if self.cluster().is_some() {
                    store
                        .logs_in_commit()
                        .filter_map(|log| self.partition(log))
                        .for_each(|it| self.tell_peers(&it));
                }
            }
            driver.deadline.set(driver.deadline.get().filter(|_| store.has_changes()));
        }
        if let Some(task) = store.take_task() {
            driver.is_idle.set(false);
            let outbox = driver.outbox.clone();
            driver
                .jobs
                .try_send(Box::new(move |archive| _ = outbox.try_send(Outcome::Task(archive.run(task)))))
                .ok();
        }
        later.into_iter().fold(driver.last_sweep.get() + SWEEP_INTERVAL, Instant::min)
    }

    fn fall_idle(&self) {
        let driver = &self.0.driver;
        let outbox = driver.outbox.clone();
        driver.is_idle.set(true);
        driver.commits.try_send(None).ok();
        let rest = move |archive: &mut Archive| {
            archive.rest();
            outbox.try_send(Outcome::Rested).ok();
        };
        driver.jobs.try_send(Box::new(rest)).ok();
    }

    fn take(&self, outcome: Outcome) {
        match outcome {
            Outcome::Commit(written) => {
                let (driver, now) = (&self.0.driver, time::now());
                driver.gather.borrow_mut().commit_ended(now, now - driver.last_commit.get());
                let logs = self.store_mut().commit_done(written);
                logs.into_iter().filter_map(|log| self.partition(log)).for_each(|it| self.advance(&it));
            }
            Outcome::Task(done) => self.store_mut().task_done(done),
            Outcome::Rested => _ = self.0.driver.idle.notify(usize::MAX),
        }
        if self.store().failure().is_some() {
            self.0.partitions.borrow().values().for_each(Partition::notify);
            self.0.failed.notify(usize::MAX);
        }
        self.0.storage_progress.notify(usize::MAX);
    }

    fn sweep(&self, now: Instant) {
        self.0.driver.last_sweep.set(now);
        self.log_damage();
        // If the filesystem cannot say, a write that does not fit will.
        let available_bytes = self.0.disk.available_bytes().unwrap_or(u64::MAX);
        let (mut store, partitions) = (self.store_mut(), self.0.partitions.borrow());
        let retention =
            |it: &Partition| Retention { has_priority: self.rank(it) == Rank::Priority, ..it.retention() };
        // Nobody can read a log that has lost its topic, so it must not keep the disk full.
        let orphan = Retention { expendable_before: Offset(i64::MAX), ..Retention::KEEP };
        // Metadata that is out of date may lack a topic, or have its earlier settings.
        let is_current = self.is_registered();
        let dropped = store.sweep(available_bytes, |log| {
            if is_current { partitions.get(&log).map_or(orphan, retention) } else { Retention::KEEP }
        });
        for (log, records) in dropped {
            let (place, total) = (self.name_of(log), store.dropped_records(log));
            throttled!(Warn, "the disk is full: dropped {records} records of {place}, and {total} in all");
        }
        let has_changes = store.has_changes();
        drop(store);
        partitions.values().filter(|_| has_changes).for_each(|partition| self.advance(partition));
        self.0.storage_progress.notify(usize::MAX);
    }
}
