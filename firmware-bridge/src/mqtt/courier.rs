//! Takes the pushes of all tunnels to another node together, one question at a time.
//!
//! A question for each would need a connection between the nodes for each client that is sending.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use dormouse_base::NodeId;
use event_listener::Event;
use serde::{Deserialize, Serialize};

use super::Mqtt;
use super::saved::encode;

/// The server lets only nodes ask about it. It names the format of the question.
pub(super) const SUBJECT: &str = "mqtt-relay-1";
/// A question takes no more pushes once it holds this much.
const QUESTION_BYTES: usize = 16 << 10;

/// What became of one push.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Outcome {
    Taken,
    /// The inbox is full.
    Wait,
    /// The other end has gone, or cannot be reached.
    Ended,
}

/// One for each node that there are pushes for.
#[derive(Default)]
pub(super) struct Couriers(RefCell<Vec<Rc<Courier>>>);

struct Courier {
    peer: NodeId,
    /// Each tunnel has paid for one push.
    queue: RefCell<VecDeque<Rc<Errand>>>,
    returned: Event,
}

struct Errand {
    push: Vec<u8>,
    outcome: Cell<Option<Outcome>>,
}

impl Mqtt {
    /// Pushes go in the order of these calls, whether or not anyone waits for the outcome.
    pub(super) fn dispatch(&self, peer: NodeId, push: Vec<u8>) -> impl Future<Output = Outcome> + use<> {
        let mut couriers = self.0.couriers.0.borrow_mut();
        let courier = couriers.iter().find(|courier| courier.peer == peer).cloned().unwrap_or_else(|| {
            let courier = Rc::new(Courier { peer, queue: RefCell::default(), returned: Event::new() });
            couriers.push(courier.clone());
            self.0.executor.spawn(self.clone().run_errands(courier.clone())).detach();
            courier
        });
        let errand = Rc::new(Errand { push, outcome: Cell::new(None) });
        courier.queue.borrow_mut().push_back(errand.clone());
        async move {
            loop {
                match errand.outcome.get() {
                    Some(outcome) => return outcome,
                    None => courier.returned.listen().await,
                }
            }
        }
    }

    async fn run_errands(self, courier: Rc<Courier>) {
        while !courier.queue.borrow().is_empty() {
            let (mut question, mut count) = (Vec::new(), 0);
            for errand in courier.queue.borrow().iter() {
                if question.len() >= QUESTION_BYTES {
                    break;
                }
                question.extend_from_slice(&errand.push);
                count += 1;
            }
            let answer = self.0.node.ask_node(courier.peer, SUBJECT, question).await;
            let outcomes = answer.ok().and_then(|answer| postcard::from_bytes::<Vec<Outcome>>(&answer).ok());
            let mut queue = courier.queue.borrow_mut();
            // The rest would each take as long to fail.
            let outcomes =
                outcomes.filter(|it| it.len() == count).unwrap_or_else(|| vec![Outcome::Ended; queue.len()]);
            queue
                .drain(..outcomes.len())
                .zip(outcomes)
                .for_each(|(errand, outcome)| errand.outcome.set(Some(outcome)));
            courier.returned.notify(usize::MAX);
        }
        self.0.couriers.0.borrow_mut().retain(|other| other.peer != courier.peer);
    }

    /// Acts on each push in a question.
    pub(super) async fn answer_courier(&self, mut question: &[u8]) -> Result<Vec<u8>, String> {
        let mut outcomes = Vec::new();
        while !question.is_empty() {
            let ((id, push), rest) =
                postcard::take_from_bytes(question).map_err(|_| "the nodes are of different releases")?;
            outcomes.push(self.take_push(id, push).await.unwrap_or(Outcome::Ended));
            question = rest;
        }
        Ok(encode(&outcomes))
    }
}
