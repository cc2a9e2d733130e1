//! A channel that keeps only its latest value. smol has none.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

use event_listener::Event;
use openraft::async_runtime::watch::{RecvError, SendError, Watch, WatchReceiver, WatchSender};

pub(crate) struct Latest;

/// What does not depend on the value's type.
#[derive(Default)]
struct News {
    version: Cell<u64>,
    is_closed: Cell<bool>,
    changed: Event,
    /// Each receiver holds a clone.
    receivers: Rc<()>,
}

/// Closes the channel when the last sender goes.
struct Open(Rc<News>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.is_closed.set(true);
        self.0.changed.notify(usize::MAX);
    }
}

pub(crate) struct Sender<T> {
    value: Rc<RefCell<T>>,
    open: Rc<Open>,
}

pub(crate) struct Receiver<T> {
    value: Rc<RefCell<T>>,
    place: Place,
}

#[derive(Clone)]
struct Place {
    news: Rc<News>,
    seen: u64,
    _counted: Rc<()>,
}

impl Place {
    async fn changed(&mut self) -> Result<(), RecvError> {
        while self.seen == self.news.version.get() {
            if self.news.is_closed.get() {
                return Err(RecvError(()));
            }
            self.news.changed.listen().await;
        }
        self.seen = self.news.version.get();
        Ok(())
    }
}

impl Watch for Latest {
    type Sender<T> = Sender<T>;
    type Receiver<T> = Receiver<T>;
    type Ref<'a, T: 'a> = Ref<'a, T>;

    fn channel<T>(first: T) -> (Sender<T>, Receiver<T>) {
        let sender = Sender { value: Rc::new(RefCell::new(first)), open: Rc::new(Open(Rc::default())) };
        let receiver = sender.subscribe();
        (sender, receiver)
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), open: self.open.clone() }
    }
}

impl<T> WatchSender<Latest, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), SendError<T>> {
        if Rc::strong_count(&self.open.0.receivers) == 1 {
            return Err(SendError(value));
        }
        self.send_if_modified(|old| {
            *old = value;
            true
        });
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let is_modified = modify(&mut self.value.borrow_mut());
        if is_modified {
            self.open.0.version.update(|version| version + 1);
            self.open.0.changed.notify(usize::MAX);
        }
        is_modified
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.value.borrow()
    }

    fn subscribe(&self) -> Receiver<T> {
        let news = self.open.0.clone();
        let place = Place { seen: news.version.get(), _counted: news.receivers.clone(), news };
        Receiver { value: self.value.clone(), place }
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), place: self.place.clone() }
    }
}

impl<T> WatchReceiver<Latest, T> for Receiver<T> {
    fn changed(&mut self) -> impl Future<Output = Result<(), RecvError>> {
        self.place.changed()
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.value.borrow()
    }

    fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.place.seen = self.place.news.version.get();
        self.value.borrow()
    }
}
