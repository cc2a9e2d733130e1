//! An MQTT broker, of versions 3.1.1 and 5, that stores every message as a record.
//!
//! Any node takes connections and checks who they are. The coordinator holds sessions, subscriptions and retained
//! messages, and the other nodes relay their clients' bytes to it.

mod broker;
mod connection;
mod courier;
mod filter;
mod greeting;
mod link;
mod memory;
mod message;
mod output;
mod packet;
mod presence;
mod queue;
mod receipts;
mod relay;
mod restore;
mod retained;
mod rules;
mod saved;
mod session;
mod subscriptions;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dormouse_base::throttled;
use dormouse_net::Listener;
use dormouse_node::{Error, Node};
use smol::future::FutureExt;
use smol::{LocalExecutor, Timer};

use self::broker::Broker;
use self::courier::Couriers;
use self::relay::Tunnels;
pub use self::rules::{RuleSettings, Rules};

const RESTORE_RETRY: Duration = Duration::from_secs(1);
/// A cluster that has lost its majority cannot save anything, and must still be able to stop.
const LAST_SAVE: Duration = Duration::from_secs(2);

/// One node's part in the broker. Clones are handles to the same one.
#[derive(Clone)]
pub struct Mqtt(Rc<Shared>);

struct Shared {
    node: Node,
    rules: Rc<Rules>,
    executor: Rc<LocalExecutor<'static>>,
    /// Present while this node is the coordinator.
    broker: RefCell<Option<Rc<Broker>>>,
    tunnels: Tunnels,
    couriers: Couriers,
}

/// Dropping it closes the broker.
struct Term<'a>(&'a Shared);

impl Mqtt {
    /// Nothing is served until [`run`](Self::run) is.
    pub fn new(node: Node, rules: Rules, executor: Rc<LocalExecutor<'static>>) -> Self {
        let (rules, broker) = (rules.into(), RefCell::default());
        Self(Rc::new(Shared {
            node,
            rules,
            executor,
            broker,
            tunnels: Tunnels::default(),
            couriers: Couriers::default(),
        }))
    }

    /// Is the broker whenever this node is the coordinator.
    pub async fn run(self) -> Infallible {
        let _answering = self.answer_relays();
        let coordinate = async || {
            loop {
                let error = Box::pin(self.coordinate()).await;
                throttled!(Error, "MQTT clients are turned away: {error}");
                Timer::after(RESTORE_RETRY).await;
            }
        };
        self.0.node.while_coordinator(coordinate).await
    }

    /// Serves the connections to `listener`, which must log in if `needs_login`. It returns only if the system fails.
    pub async fn serve(self, listener: Listener, needs_login: bool) -> io::Error {
        // Even where anyone is let in, a connection is a stranger's until it has sent its CONNECT.
        let listener = listener.with_login(true);
        let handle = |socket| self.clone().serve_socket(socket, needs_login);
        listener.serve(&self.0.executor, &self.0.node.memory().sessions, handle).await
    }

    /// Writes the changes that no acknowledgement has waited for, such as retained messages of QoS 0. Call it before
    /// a clean stop.
    pub async fn save(&self) {
        if let Some(broker) = self.broker() {
            let saved = async { _ = broker.saved.durable(Instant::now()).await };
            saved.or(async { _ = Timer::after(LAST_SAVE).await }).await;
        }
    }

    fn broker(&self) -> Option<Rc<Broker>> {
        self.0.broker.borrow().clone()
    }

    async fn coordinate(&self) -> Error {
        let broker = match Broker::restore(self.0.node.clone(), self.0.rules.clone()).await {
            Ok(broker) => Rc::new(broker),
            Err(error) => return error,
        };
        self.0.broker.replace(Some(broker.clone()));
        let _term = Term(&self.0);
        broker.saved.run().or(async { match broker.keep_time().or(broker.store_wills()).await {} }).await
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.broker.take().inspect(|broker| broker.close());
    }
}
