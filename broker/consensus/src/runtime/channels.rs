//! smol's queue and lock, and a one-shot channel, under openraft's traits.

use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};

use futures_channel::oneshot;
use openraft::async_runtime::{
    Mpsc, MpscReceiver, MpscSender, MpscWeakSender, Mutex, Oneshot, OneshotSender, SendError, TryRecvError,
};
use smol::channel;
use smol::lock::MutexGuard;

pub(crate) struct Queue;
pub(crate) struct Sender<T>(Rc<channel::Sender<T>>);
/// smol's own cannot be upgraded once the receiver is gone, as openraft expects.
pub(crate) struct WeakSender<T>(Weak<channel::Sender<T>>);
pub(crate) struct Receiver<T>(channel::Receiver<T>);

impl Mpsc for Queue {
    type Sender<T> = Sender<T>;
    type Receiver<T> = Receiver<T>;
    type WeakSender<T> = WeakSender<T>;

    fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
        let (sender, receiver) = channel::bounded(capacity);
        (Sender(Rc::new(sender)), Receiver(receiver))
    }

    /// A queue takes all of its memory at once.
    fn buffer_size_range() -> RangeInclusive<usize> {
        1..=1 << 16
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> MpscSender<Queue, T> for Sender<T> {
    async fn send(&self, message: T) -> Result<(), SendError<T>> {
        self.0.send(message).await.map_err(|error| SendError(error.0))
    }

    fn downgrade(&self) -> WeakSender<T> {
        WeakSender(Rc::downgrade(&self.0))
    }
}

impl<T> Clone for WeakSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> MpscWeakSender<Queue, T> for WeakSender<T> {
    fn upgrade(&self) -> Option<Sender<T>> {
        self.0.upgrade().map(Sender)
    }
}

impl<T> MpscReceiver<T> for Receiver<T> {
    async fn recv(&mut self) -> Option<T> {
        self.0.recv().await.ok()
    }

    fn try_recv(&mut self) -> Result<T, TryRecvError> {
        let convert = |error: channel::TryRecvError| {
            if error.is_closed() { TryRecvError::Disconnected } else { TryRecvError::Empty }
        };
        self.0.try_recv().map_err(convert)
    }
}

/// Messages hold the channels for their answers, which must close when nobody will answer.
impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.0.close();
        while self.0.try_recv().is_ok() {}
    }
}

pub(crate) struct Once;
pub(crate) struct OnceSender<T>(oneshot::Sender<T>);

impl Oneshot for Once {
    type Sender<T> = OnceSender<T>;
    type Receiver<T> = oneshot::Receiver<T>;
    type ReceiverError = oneshot::Canceled;

    fn channel<T>() -> (OnceSender<T>, oneshot::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (OnceSender(sender), receiver)
    }
}

impl<T> OneshotSender<T> for OnceSender<T> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

pub(crate) struct Lock<T>(smol::lock::Mutex<T>);

impl<T: 'static> Mutex<T> for Lock<T> {
    type Guard<'a> = MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Self(smol::lock::Mutex::new(value))
    }

    fn lock(&self) -> impl Future<Output = MutexGuard<'_, T>> {
        self.0.lock()
    }
}
