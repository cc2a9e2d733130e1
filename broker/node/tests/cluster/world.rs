//! Real nodes on simulated disks, a simulated network and virtual time.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dormouse_base::NodeId;
use dormouse_base::time::{self, Timer, VirtualTime, within};
use dormouse_node::{ClusterReport, Config, Error, Network, Node, Simulation};
use dormouse_storage::{Disk, Limits, SimDisk};
use smol::future::{BoxedLocal, FutureExt};
use smol::{LocalExecutor, channel};

/// As long as a real connection waits for a reply.
const NETWORK_PATIENCE: Duration = Duration::from_secs(15);
const CLIENT_PATIENCE: Duration = Duration::from_secs(6);
const MAX_STEPS_AT_ONE_INSTANT: u32 = 1_000_000;

thread_local! {
    /// An executor swallows the panics of tasks that nobody waits for.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
    static START: Cell<Instant> = Cell::new(Instant::now());
}

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub async fn sleep(milliseconds: u64) {
    Timer::after(ms(milliseconds)).await;
}

pub struct World {
    machines: Vec<Machine>,
    /// The directions in which nothing gets through.
    pub blocked: RefCell<BTreeSet<(i32, i32)>>,
    /// What each node is given as `--peers`.
    pub peers: RefCell<BTreeSet<i32>>,
    clients: LocalExecutor<'static>,
}

pub struct Machine {
    pub disk: RefCell<SimDisk>,
    /// The longest that its card takes over one write.
    pub slowness: Rc<Cell<Duration>>,
    pub is_paused: Cell<bool>,
    process: RefCell<Option<Process>>,
}

struct Process {
    executor: Rc<LocalExecutor<'static>>,
    mount: Arc<dyn Disk>,
    node: Rc<RefCell<Option<Node>>>,
}

/// Runs `story` on five machines, which are all off. Everything random follows from `seed`.
pub fn run<T: 'static>(seed: u64, story: impl AsyncFnOnce(Rc<World>) -> T + 'static) -> T {
    static SET_UP: Once = Once::new();
    SET_UP.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
        env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("off"))
            .format(|out, line| {
                std::io::Write::write_fmt(
                    out,
                    format_args!("{:9.3?} {}\n", time::now() - START.get(), line.args()),
                )
            })
            .init();
    });
    let time = VirtualTime::start();
    START.set(time::now());
    HAS_PANICKED.set(false);
    fastrand::seed(seed);
    let machine = |_| Machine {
        disk: RefCell::new(SimDisk::new(fastrand::u64(..))),
        slowness: Rc::new(Cell::new(ms(6))),
        is_paused: Cell::new(false),
        process: RefCell::new(None),
    };
    let world = Rc::new(World {
        machines: (0..5).map(machine).collect(),
        blocked: RefCell::default(),
        peers: RefCell::default(),
        clients: LocalExecutor::new(),
    });
    let (own, mut steps) = (world.clone(), 0);
    let story = world.clients.spawn(async move { story(own).await });
    while !story.is_finished() {
        let running = world.machines.iter().filter(|machine| !machine.is_paused.get());
        let executors =
            running.filter_map(|machine| Some(machine.process.borrow().as_ref()?.executor.clone()));
        let has_run =
            executors.fold(world.clients.try_tick(), |has_run, executor| has_run | executor.try_tick());
        steps = if has_run { steps + 1 } else { 0 };
        assert!(has_run || time.advance(), "seed {seed}: everything waits for nothing");
        assert!(steps < MAX_STEPS_AT_ONE_INSTANT, "seed {seed}: something spins");
        assert!(!HAS_PANICKED.get(), "seed {seed}: a task has panicked");
    }
    (1..=5).for_each(|id| world.kill(id));
    // Messages in flight hold the world, which holds them.
    while world.clients.try_tick()
        || time::now() < START.get() + Duration::from_secs(86_400) && time.advance()
    {}
    smol::block_on(story)
}

impl World {
    pub fn machine(&self, id: i32) -> &Machine {
        &self.machines[id as usize - 1]
    }

    pub fn spawn<T: 'static>(&self, client: impl Future<Output = T> + 'static) -> smol::Task<T> {
        self.clients.spawn(client)
    }

    /// Starts a node, unless it runs.
    pub fn start(self: &Rc<Self>, id: i32) {
        self.start_with(id, |config| config);
    }

    pub fn start_with(self: &Rc<Self>, id: i32, change: impl FnOnce(Config) -> Config) {
        let machine = self.machine(id);
        if machine.process.borrow().is_some() {
            return;
        }
        let slowness = machine.slowness.clone();
        let delay = Rc::new(move || slowness.get().mul_f32(fastrand::f32()));
        let config = change(Config {
            node_id: Some(NodeId(id)),
            peers: self.peers.borrow().iter().map(|&id| (NodeId(id), id.to_string())).collect(),
            address: Some(id.to_string()),
            network: Some(Rc::new(Wire { world: self.clone(), from: id })),
            simulation: Some(Simulation { limits: Limits::SMALL, delay }),
            ..Config::default()
        });
        let process =
            Process { executor: Rc::default(), mount: machine.disk.borrow().mount(), node: Rc::default() };
        let (mount, slot) = (process.mount.clone(), process.node.clone());
        let open = async move {
            let inner = LocalExecutor::new();
            inner
                .run(async {
                    match Node::open(mount, config, &inner).await {
                        Ok(node) => {
                            slot.replace(Some(node.clone()));
                            let error = node.failed().await;
                            assert!(matches!(error, Error::Storage(_)), "node {id}: {error}");
                        }
                        Err(error) => log::error!("node {id} does not start: {error}"),
                    }
                })
                .await;
        };
        process.executor.spawn(open).detach();
        machine.process.replace(Some(process));
    }

    /// What it had written stays in the cache.
    pub fn kill(&self, id: i32) {
        let _process = self.machine(id).process.take();
        self.machine(id).is_paused.set(false);
        self.machine(id).disk.borrow().repair();
    }

    pub fn cut_power(&self, id: i32) {
        self.kill(id);
        self.machine(id).disk.borrow().cut_power();
    }

    pub async fn stop(&self, id: i32) {
        self.on(id, async |node| node.stop().await).await.ok();
        self.kill(id);
    }

    pub fn wipe(&self, id: i32) {
        self.kill(id);
        self.machine(id).disk.replace(SimDisk::new(fastrand::u64(..)));
    }

    /// Overwrites a few bytes of one of the files whose names hold `part`.
    pub fn damage(&self, id: i32, part: &str) {
        let running = self.machine(id).process.borrow().as_ref().map(|process| process.mount.clone());
        let disk = running.unwrap_or_else(|| self.machine(id).disk.borrow().mount());
        let mut files = disk.list().unwrap();
        files.retain(|(name, bytes)| name.contains(part) && *bytes > 8);
        if let Some((name, bytes)) = fastrand::choice(files) {
            // A page is seldom full.
            let at = (fastrand::u64(..bytes) & !4095 | fastrand::u64(..200)).min(bytes - 8);
            log::info!("-- damaging {name} of node {id} at {at}");
            let file = disk.open(&name).unwrap();
            file.write_at(&fastrand::u64(..).to_le_bytes(), at).and_then(|()| file.flush()).unwrap();
        }
    }

    pub fn isolate(&self, id: i32) {
        self.blocked.borrow_mut().extend((1..=5).flat_map(|other| [(id, other), (other, id)]));
    }

    pub fn node(&self, id: i32) -> Option<Node> {
        self.machine(id).process.borrow().as_ref()?.node.borrow().clone()
    }

    /// Runs `work` on a node, as its listeners would. It carries on there when the client has given up.
    pub async fn on<T: 'static>(
        &self,
        id: i32,
        work: impl AsyncFnOnce(Node) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        within(CLIENT_PATIENCE, self.run_on(id, work)).await.flatten().unwrap_or(Err(Error::OutOfTouch))
    }

    async fn run_on<T: 'static>(&self, id: i32, work: impl AsyncFnOnce(Node) -> T + 'static) -> Option<T> {
        let (reply, outcome) = channel::bounded(1);
        self.detach_on(id, async move |node| _ = reply.try_send(work(node).await));
        outcome.recv().await.ok()
    }

    /// Runs `work` on a node until that dies. False if it is not running.
    pub fn detach_on(&self, id: i32, work: impl AsyncFnOnce(Node) + 'static) -> bool {
        let Some(node) = self.node(id) else { return false };
        let process = self.machine(id).process.borrow();
        process
            .as_ref()
            .map(|it| it.executor.spawn(async move { work(node).await }.boxed_local()).detach())
            .is_some()
    }

    pub fn reports(&self) -> BTreeMap<i32, Option<ClusterReport>> {
        self.peers.borrow().iter().map(|&id| (id, self.node(id).map(|node| node.cluster_report()))).collect()
    }

    /// Whether all nodes say that all are up and in sync.
    pub fn is_whole(&self) -> bool {
        let count = self.peers.borrow().len();
        self.reports()
            .values()
            .all(|it| it.as_ref().is_some_and(|it| it.problems().is_empty() && it.nodes.len() == count))
    }

    /// Waits for a condition, and says how long that took.
    pub async fn until(&self, what: &str, condition: impl Fn() -> bool) -> Duration {
        let start = time::now();
        while !condition() {
            assert!(time::now() < start + ms(90_000), "it never happened that {what}: {:#?}", self.reports());
            sleep(20).await;
        }
        time::now() - start
    }

    /// Starts these nodes as a new cluster, and waits until it is whole.
    pub async fn found(self: &Rc<Self>, size: i32) {
        self.peers.replace((1..=size).collect());
        (1..=size).for_each(|id| self.start(id));
        self.until("the cluster formed", || self.is_whole()).await;
    }

    /// Like TCP, it holds a message back while its way is blocked, and may deliver it long after.
    async fn travel(&self, from: i32, to: i32) -> Option<()> {
        let start = time::now();
        Timer::after(Duration::from_micros(fastrand::u64(
            100..if fastrand::u8(..) == 0 { 80_000 } else { 1_500 },
        )))
        .await;
        while self.blocked.borrow().contains(&(from, to)) {
            (time::now() < start + NETWORK_PATIENCE).then_some(())?;
            sleep(fastrand::u64(200..1_500)).await;
        }
        Some(())
    }
}

struct Wire {
    world: Rc<World>,
    from: i32,
}

impl Network for Wire {
    fn call(&self, address: &str, request: Vec<u8>) -> BoxedLocal<Result<Bytes, String>> {
        let (world, from, to) = (self.world.clone(), self.from, address.parse().unwrap());
        let (reply, outcome) = channel::bounded(1);
        let deliver = async move {
            world.travel(from, to).await?;
            let answer = world.run_on(to, async move |node| node.answer_peer(request.into()).await).await;
            world.travel(to, from).await?;
            reply.try_send(answer?).ok()
        };
        self.world.spawn(deliver).detach();
        Box::pin(async move {
            let answer = within(NETWORK_PATIENCE, outcome.recv()).await.and_then(Result::ok);
            answer.map(Bytes::from).ok_or_else(|| "no answer".into())
        })
    }
}
