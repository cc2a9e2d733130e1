//! The parts of a gateway, each of which runs until it fails.

use std::convert::Infallible;

use anyhow::{Error, Result};
use smol::channel::{self, Receiver, Sender};
use smol::{LocalExecutor, Task};

/// Each part is a task of its own, so that waking one does not poll the others. Dropping this ends them.
pub struct Parts<'a> {
    executor: &'a LocalExecutor<'static>,
    tasks: Vec<Task<()>>,
    failures: (Sender<Error>, Receiver<Error>),
}

impl<'a> Parts<'a> {
    pub fn new(executor: &'a LocalExecutor<'static>) -> Self {
        Self { executor, tasks: Vec::new(), failures: channel::bounded(1) }
    }

    pub fn start<E: Into<Error>>(
        &mut self,
        on_failure: &'static str,
        part: impl Future<Output = Result<Infallible, E>> + 'static,
    ) {
        let failures = self.failures.0.clone();
        self.tasks.push(self.executor.spawn(async move {
            let Err(error) = part.await;
            failures.try_send(error.into().context(on_failure)).ok();
        }));
    }

    pub async fn first_failure(self) -> Result<()> {
        Err(self.failures.1.recv().await?)
    }
}
