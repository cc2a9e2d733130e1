//! How a command asks a running gateway something. Each part answers the questions on its own subject.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use dormouse_base::NodeId;
use smol::future::BoxedLocal;

use crate::Node;

/// What a command has sent.
#[derive(Debug)]
pub struct Question {
    /// Its meaning depends on the subject.
    pub body: Vec<u8>,
    /// Whether the asker [may change things](Node::may_administer).
    pub may_change: bool,
}

impl Question {
    /// The answer to one who may not.
    pub const NOT_AN_ADMINISTRATOR: &str = "that needs an administrator: use an open loopback listener on the gateway, or a user added with --admin";
}

/// The answer, or a sentence that says why there is none.
pub type Answer = Result<Vec<u8>, String>;

type Handler = Rc<dyn Fn(Question) -> BoxedLocal<Answer>>;

#[derive(Default)]
pub(crate) struct Handlers(RefCell<BTreeMap<&'static str, Handler>>);

/// Questions on a subject are answered for as long as this lives.
#[must_use = "the subject is no longer answered once this is dropped"]
pub struct Answering {
    node: Node,
    subject: &'static str,
}

impl Node {
    /// Has `handler` answer the questions on `subject`. It runs to its end even if the asker hangs up.
    pub fn answer(
        &self,
        subject: &'static str,
        handler: impl AsyncFn(Question) -> Answer + 'static,
    ) -> Answering {
        let handler = Rc::new(handler);
        let boxed = move |question| -> BoxedLocal<Answer> {
            let handler = handler.clone();
            Box::pin(async move { handler(question).await })
        };
        self.0.handlers.0.borrow_mut().insert(subject, Rc::new(boxed));
        Answering { node: self.clone(), subject }
    }

    /// Puts a question to the part that answers `subject`: here, or else on the coordinator.
    /// `None` if no such part is running.
    pub async fn ask(&self, subject: &str, question: Question) -> Option<Answer> {
        let is_here = self.0.handlers.0.borrow().contains_key(subject);
        match self.coordinator().filter(|&node| !is_here && node != self.id()) {
            Some(coordinator) => Box::pin(self.ask_peer(coordinator, subject, question)).await,
            None => self.ask_here(subject, question).await,
        }
    }

    pub(crate) async fn ask_here(&self, subject: &str, question: Question) -> Option<Answer> {
        let handler = self.0.handlers.0.borrow().get(subject).cloned()?;
        Some(handler(question).await)
    }

    /// Puts a question to another node of the cluster, or to this one.
    pub async fn ask_node(&self, node: NodeId, subject: &str, body: Vec<u8>) -> Answer {
        let question = Question { body, may_change: true };
        let answer = match node == self.id() {
            true => self.ask_here(subject, question).await,
            false => Box::pin(self.ask_peer(node, subject, question)).await,
        };
        answer.unwrap_or_else(|| Err(format!("node {node} does not answer for {subject} now")))
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        let _handler = self.node.0.handlers.0.borrow_mut().remove(self.subject);
    }
}
