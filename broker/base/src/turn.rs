//! A lock for the tasks of one thread.

use std::cell::Cell;

use event_listener::Event;

/// Tasks get it strictly in the order in which they ask. smol's lock reads the real clock to decide that, which
/// would keep a simulation from replaying.
#[derive(Debug, Default)]
pub struct Turn {
    is_taken: Cell<bool>,
    freed: Event,
}

/// Passes the [`Turn`] on when it is dropped.
#[must_use = "the turn ends as soon as this is dropped"]
pub struct HeldTurn<'a>(&'a Turn);

impl Turn {
    /// Waits for those who asked earlier.
    pub async fn take(&self) -> HeldTurn<'_> {
        let mut must_wait = self.is_taken.get() || self.freed.total_listeners() > 0;
        while must_wait {
            self.freed.listen().await;
            must_wait = self.is_taken.get();
        }
        self.is_taken.set(true);
        HeldTurn(self)
    }
}

impl Drop for HeldTurn<'_> {
    fn drop(&mut self) {
        self.0.is_taken.set(false);
        self.0.freed.notify(1);
    }
}

#[test]
fn nobody_gets_in_ahead_of_one_who_waits_unless_that_one_gives_up() {
    use smol::future::{block_on, poll_once};
    let turn = Turn::default();
    let first = block_on(turn.take());
    let (mut second, mut third) = (Box::pin(turn.take()), Box::pin(turn.take()));
    assert!(block_on(poll_once(&mut second)).is_none());
    drop(first);
    assert!(block_on(poll_once(&mut third)).is_none());
    drop(second);
    assert!(block_on(poll_once(&mut third)).is_some());
}
