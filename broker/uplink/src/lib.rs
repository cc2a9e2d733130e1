//! Mirrors topics to central Kafka clusters, exactly once.
//!
//! Before a batch is sent, an intent from which it can be rebuilt is made durable. When no clear answer
//! comes, the centre is asked what it holds. `stream` makes these decisions for one source partition, with
//! no I/O; `route` carries them out for all partitions together. `docs/uplink.md` has the reasoning.

mod allowance;
mod backoff;
mod centre;
mod corrections;
mod lane;
mod letters;
mod orders;
mod pack;
mod position;
mod progress;
mod rebatch;
mod report;
mod route;
mod settings;
mod stream;
mod trouble;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Instant;

use dormouse_base::Memory;
use dormouse_node::{Answer, Answering, Node, Question, StateTable, Topic};
use futures_util::FutureExt;
use futures_util::future::select_all;
use smol::channel::{self, Sender};

use crate::allowance::{Allowance, RESERVE_DIVISOR, Usage};
use crate::centre::{LOOP_SUBJECT, LoopQuestion, News};
use crate::corrections::Timekeeper;
use crate::letters::Letters;
pub use crate::orders::{Action, Done, ORDER_SUBJECT, Order};
use crate::progress::{Board, Claims};
pub use crate::report::RouteReport;
use crate::route::{Errand, Route};
pub use crate::settings::{RouteSettings, STATUS_TOPIC};

const TABLE: &str = "uplink";
/// An encoder, a read and a round's batches.
const MIN_ROUTE_BYTES: usize = 2 << 20;

/// Why the uplink cannot run. Trouble with the link or the centre is logged and waited out instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The table of positions cannot be opened.
    #[error("cannot open the uplink's positions: {0}")]
    Table(#[from] dormouse_node::Error),
    /// A guess in its place would lose or repeat records.
    #[error("cannot read the uplink's {what}: {cause}")]
    Unreadable {
        /// Which entry.
        what: String,
        /// What is wrong with it.
        cause: position::Unreadable,
    },
    /// Two routes would share their positions.
    #[error("two routes are called {0:?}; give each a name of its own (--upstream makes \"default\")")]
    SameName(String),
    /// The memory budget is too small.
    #[error("{0} routes need --memory {need}MiB or more", need = .0 * 16)]
    TooManyRoutes(usize),
}

/// Checks that `routes` can run together within `memory`.
pub fn check(routes: &[RouteSettings], memory: &Memory) -> Result<(), Error> {
    let mut names = BTreeSet::new();
    if let Some(route) = routes.iter().find(|route| !names.insert(&route.name)) {
        return Err(Error::SameName(route.name.clone()));
    }
    let fits = routes.len() * MIN_ROUTE_BYTES <= memory.uplink.capacity_bytes();
    if fits { Ok(()) } else { Err(Error::TooManyRoutes(routes.len())) }
}

/// How many of the records on `node` no route has delivered. The uplink must not be open.
pub async fn undelivered_records(node: &Node) -> Result<i64, Error> {
    let entries = node.table(TABLE).await?.entries();
    let mut records = 0;
    for topic in node.topics().iter().filter(|topic| topic.name() != STATUS_TOPIC) {
        for partition in topic.partitions() {
            let suffix = position::key("", topic.id(), partition.index());
            let stored = entries.iter().filter(|(key, _)| key.ends_with(suffix.as_bytes()));
            let needed = stored.map(|(_, value)| {
                position::decode(value).map_or(0, |it: position::Position| it.needed_from())
            });
            records +=
                (partition.high_watermark().0 - needed.min().unwrap_or(0).max(partition.start().0)).max(0);
        }
    }
    Ok(records)
}

/// Readies a node for the routes, whether or not it is the one that runs them. Keep the result.
pub fn prepare(node: &Node, routes: &[RouteSettings]) -> Answering {
    let routes = routes.to_vec();
    let is_wanted = routes.iter().any(|route| !route.priority.is_empty());
    let bytes = if is_wanted { node.disk_health().budget_bytes / RESERVE_DIVISOR } else { 0 };
    node.reserve_disk(bytes, move |topic| {
        routes.iter().any(|route| route.has_priority(topic) && route.carries(topic))
    });
    corrections::answer(node)
}

/// What the routes share.
struct Shared {
    node: Node,
    table: StateTable,
    timekeeper: Timekeeper,
    board: Board,
    letters: Letters,
    routes: Vec<Front>,
}

/// The side of a route that others can see while it is busy.
struct Front {
    settings: Rc<RouteSettings>,
    allowance: Cell<Allowance>,
    news: Rc<News>,
    save_failure: RefCell<Option<String>>,
    errands: Sender<Errand>,
}

/// Reports on the routes of an [`Uplink`].
#[derive(Clone)]
pub struct Monitor(Rc<Shared>);

/// A gateway's routes.
pub struct Uplink {
    shared: Rc<Shared>,
    routes: Vec<Route>,
    _answering: [Answering; 2],
}

impl Uplink {
    /// Reads the routes' positions, and starts to answer questions about them. It sends nothing yet.
    pub async fn open(node: Node, settings: Vec<RouteSettings>) -> Result<Self, Error> {
        check(&settings, node.memory())?;
        let table = node.table_within(TABLE, &node.memory().uplink).await?;
        let unreadable = |what: &'static str| move |cause| Error::Unreadable { what: what.to_owned(), cause };
        let timekeeper =
            Timekeeper::open(node.clock().clone(), &table).map_err(unreadable("corrections of time"))?;
        let (mut fronts, mut inboxes) = (Vec::new(), Vec::new());
        for settings in settings {
            let stored = table.get(position::usage_key(&settings.name).as_bytes());
            let usage = stored
                .map_or(Ok(Usage::default()), |bytes| position::decode(&bytes))
                .map_err(unreadable("quota"))?;
            let allowance = Allowance::restore(
                settings.rate,
                settings.quota,
                !settings.priority.is_empty(),
                usage,
                Instant::now(),
            );
            let (errands, inbox) = channel::bounded(1);
            fronts.push(Front {
                settings: Rc::new(settings),
                allowance: Cell::new(allowance),
                news: Rc::default(),
                save_failure: RefCell::default(),
                errands,
            });
            inboxes.push(inbox);
        }
        let shared = Rc::new(Shared {
            node: node.clone(),
            table,
            timekeeper,
            board: Board::default(),
            letters: Letters::default(),
            routes: fronts,
        });
        let routes =
            inboxes.into_iter().enumerate().map(|(index, inbox)| Route::open(shared.clone(), index, inbox));
        let (for_orders, for_loops) = (shared.clone(), shared.clone());
        Ok(Self {
            routes: routes.collect::<Result<_, _>>()?,
            _answering: [
                node.answer(ORDER_SUBJECT, async move |question| for_orders.take_order(question).await),
                node.answer(LOOP_SUBJECT, async move |question| for_loops.topics_sent_back(question)),
            ],
            shared,
        })
    }

    /// A handle that reports on the routes.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.shared.clone())
    }

    /// Mirrors for as long as it is polled. It is safe to drop at any moment.
    pub async fn run(self) -> Result<Infallible, Error> {
        let Self { shared, routes, _answering } = self;
        let clock = shared.timekeeper.watch(&shared.node, &shared.table).map(Ok).boxed_local();
        select_all(routes.into_iter().map(|route| route.run().boxed_local()).chain([clock])).await.0
    }
}

impl Monitor {
    /// The state of each route.
    pub async fn routes(&self) -> Vec<RouteReport> {
        let mut reports = Vec::new();
        for index in 0..self.0.routes.len() {
            reports.push(RouteReport::of(&self.0, index).await);
        }
        reports
    }

    /// Whether any route takes [`STATUS_TOPIC`] to its centre.
    pub fn carries_status(&self) -> bool {
        self.0.routes.iter().any(|route| route.settings.carries(STATUS_TOPIC))
    }
}

impl Shared {
    fn claims(&self, topic: &Topic, index: i32) -> Claims {
        self.board.claims(self.routes.iter().map(|route| &*route.settings), topic, index)
    }

    async fn take_order(&self, question: Question) -> Answer {
        if !question.may_change {
            return Err(Question::NOT_AN_ADMINISTRATOR.to_owned());
        }
        let order: Order = serde_json::from_slice(&question.body).map_err(|error| error.to_string())?;
        let is_named = |route: &&Front| order.route.as_ref().is_none_or(|name| *name == route.settings.name);
        let [route] = self.routes.iter().filter(is_named).collect::<Vec<_>>()[..] else {
            let names: Vec<_> = self.routes.iter().map(|route| &*route.settings.name).collect();
            return Err(format!("name one of the routes with --route: {}", names.join(", ")));
        };
        let (reply, outcome) = channel::bounded(1);
        let stopping = || "the gateway is stopping".to_owned();
        route.errands.send((order, reply)).await.map_err(|_| stopping())?;
        serde_json::to_vec(&outcome.recv().await.map_err(|_| stopping())??).map_err(|error| error.to_string())
    }

    /// Which of the topics that another gateway would send here go back to it.
    fn topics_sent_back(&self, question: Question) -> Answer {
        let LoopQuestion { cluster_id, mut topics } =
            serde_json::from_slice(&question.body).map_err(|error| error.to_string())?;
        let leads_there = |route: &&Front| *route.news.cluster_id.borrow() == cluster_id;
        topics.retain(|topic| {
            self.routes.iter().filter(leads_there).any(|route| route.settings.carries(topic))
        });
        serde_json::to_vec(&topics).map_err(|error| error.to_string())
    }
}
