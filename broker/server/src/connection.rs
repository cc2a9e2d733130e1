//! One client: its requests are taken in order, and answered in order.
//!
//! Produce requests are read ahead while earlier ones wait for their flush. Any other waits until those are answered.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Instant;

use dormouse_base::throttled;
use dormouse_net::Socket;
use dormouse_node::{Node, Pace, Principal};
use kafka_protocol::messages::ApiKey;
use smol::future::{FutureExt, yield_now};

use crate::api::produce::{self, Produced};
use crate::api::{self, Head};
use crate::fault::Fault;
use crate::groups::Groups;
use crate::login::Step;
use crate::wire::Input;
use crate::{Authentication, Options};

const MAX_UNANSWERED: usize = 64;
/// A client that always has another request ready lets others run after this many.
const REQUESTS_PER_TURN: u32 = 16;

pub(crate) struct Connection {
    pub(crate) node: Node,
    pub(crate) groups: Rc<Groups>,
    pub(crate) socket: Socket,
    pub(crate) principal: RefCell<Principal>,
    /// While it logs in.
    pub(crate) login: Cell<Option<Box<Step>>>,
    pub(crate) options: Rc<Options>,
    pub(crate) pace: Pace,
    /// Which of a fetch's partitions is served first, so that none starves when responses are full.
    pub(crate) fetch_turn: Cell<usize>,
    waiting: RefCell<VecDeque<Produced>>,
    /// Those waiting, and the one being answered.
    unanswered: Cell<usize>,
    /// The reader, while it waits for answers.
    reader: Cell<Option<Waker>>,
}

pub(crate) async fn run(node: Node, groups: Rc<Groups>, socket: Socket, options: Rc<Options>) {
    let connection = Connection {
        node,
        groups,
        principal: RefCell::new(match options.authentication {
            Authentication::None => Principal::unchallenged(socket.peer_addr().ip()),
            _ => Principal::Stranger,
        }),
        login: Cell::new(None),
        socket,
        options,
        pace: Pace::new(Instant::now()),
        fetch_turn: Cell::new(0),
        waiting: RefCell::new(VecDeque::with_capacity(1)),
        unanswered: Cell::new(0),
        reader: Cell::new(None),
    };
    match connection.read_requests().or(connection.answer_produced()).or(connection.watch_user()).await {
        Ok(()) => {}
        // franz-go takes an orderly end before any answer for a missing login, and fails all its waiting records.
        Err(Fault::OutOfTouch) => connection.socket.reset(),
        Err(Fault::Io(error))
            if matches!(
                error.kind(),
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::TimedOut
            ) => {}
        Err(fault) => {
            throttled!(Warn, "closed the connection from {}: {fault}", connection.socket.peer_addr())
        }
    }
}

impl Connection {
    async fn read_requests(&self) -> Result<(), Fault> {
        let mut input = Input::new(&self.socket);
        if self.is_stranger() && !Box::pin(api::sasl::serve_stranger(self, &mut input)).await? {
            return Ok(());
        }
        let mut count = 0_u32;
        while input.next_request().await? {
            let head = Head::read(&mut input).await?;
            if head.is_from_peer() {
                self.wait_for_answers(0).await;
                Box::pin(api::peer::answer(self, head, &mut input)).await?;
                continue;
            } else if !self.node.is_serving() && !head.is_always_served() {
                return Err(Fault::OutOfTouch);
            }
            let allowance_bytes = head.allowance_bytes(input.left_bytes())?;
            self.wait_for_answers(if head.key == Some(ApiKey::Produce) { MAX_UNANSWERED - 1 } else { 0 })
                .await;
            // A peer that only announces a request gets no memory for it.
            input.want(input.left_bytes()).await?;
            input.grant = Some(self.node.memory().for_request(allowance_bytes).await);
            // Handlers are boxed, so that an idle connection does not have room for them.
            if head.key == Some(ApiKey::Produce) {
                if let Some(produced) = Box::pin(produce::read(self, head, &mut input)).await? {
                    self.waiting.borrow_mut().push_back(produced);
                    self.unanswered.set(self.unanswered.get() + 1);
                }
            } else {
                Box::pin(api::answer(self, head, &mut input)).await?;
            }
            count = count.wrapping_add(1);
            if count.is_multiple_of(REQUESTS_PER_TURN) {
                yield_now().await;
            }
        }
        self.wait_for_answers(0).await;
        Ok(())
    }

    async fn answer_produced(&self) -> Result<(), Fault> {
        loop {
            // It needs no waker: only the reader adds to the queue, and this is polled straight after it.
            let mut produced =
                poll_fn(|_| self.waiting.borrow_mut().pop_front().map_or(Poll::Pending, Poll::Ready)).await;
            produced.answer(&self.socket).await?;
            self.pace.answered(Instant::now());
            self.unanswered.set(self.unanswered.get() - 1);
            if self.unanswered.get() == 0 {
                self.waiting.borrow_mut().shrink_to(1);
            }
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    async fn watch_user(&self) -> Result<(), Fault> {
        // This needs no waker either.
        poll_fn(
            |_| if self.principal.borrow().user_name().is_some() { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
        Box::pin(self.end_when_removed()).await
    }

    /// Waits until no more than `unanswered` are left.
    fn wait_for_answers(&self, unanswered: usize) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            if self.unanswered.get() <= unanswered {
                return Poll::Ready(());
            }
            self.node.commit_by(Instant::now());
            self.reader.set(Some(context.waker().clone()));
            Poll::Pending
        })
    }
}
