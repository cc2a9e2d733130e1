//! Devices' keys, in a state table. They are secrets: nothing here logs one, or puts one in an error.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use dormouse_client::wire::seal::Nonce;
use dormouse_node::{Error, Node, StateTable};
use event_listener::{Event, EventListener};
use serde::{Deserialize, Serialize};
use smol::Timer;
use smol::lock::OnceCell;

/// A key, as Ascon-AEAD128 takes it.
pub type KeyBytes = [u8; 16];

const TABLE: &str = "device_keys";
/// The first byte of a value in the table. An [`Entry`] follows, in postcard.
const VERSION: u8 = 1;
const RETRY: Duration = Duration::from_millis(200);

/// A device's key, and what it is good for.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) key: KeyBytes,
    /// Names, or beginnings of names followed by `*`.
    pub(super) topics: Vec<String>,
}

impl Entry {
    pub(super) fn covers(&self, topic: &str) -> bool {
        self.topics
            .iter()
            .any(|own| own.strip_suffix('*').map_or(own == topic, |start| topic.starts_with(start)))
    }
}

pub(super) struct Keys {
    node: Node,
    /// Made with the first key, so that a gateway with none pays nothing.
    table: OnceCell<StateTable>,
    changes: Cell<u32>,
    changed: Event,
    next_nonce: Cell<Nonce>,
}

impl Keys {
    pub(super) fn new(node: Node) -> io::Result<Self> {
        // The count starts at random too, so that two starts of a gateway have 120 bits to differ in.
        let next_nonce = Cell::new(Nonce(random()?));
        Ok(Self { node, table: OnceCell::new(), changes: Cell::new(0), changed: Event::new(), next_nonce })
    }

    /// Differs once any key has changed.
    pub(super) fn changes(&self) -> u32 {
        self.changes.get()
    }

    /// A nonce for a reply.
    pub(super) fn take_nonce(&self) -> Nonce {
        let mut next = self.next_nonce.get();
        let nonce = next.take();
        self.next_nonce.set(next);
        nonce
    }

    pub(super) async fn get(&self, device: &str) -> Result<Option<Entry>, Error> {
        let parse = |value: Vec<u8>| {
            let entry = value.strip_prefix(&[VERSION]).and_then(|entry| postcard::from_bytes(entry).ok());
            entry.ok_or_else(|| io::Error::other("a device's key was stored by a later release").into())
        };
        self.table_if_any().await?.and_then(|table| table.get(device.as_bytes())).map(parse).transpose()
    }

    /// The devices that have keys.
    pub(super) async fn devices(&self) -> Result<impl Iterator<Item = String>, Error> {
        let names = self.table_if_any().await?.map(|table| table.keys(|_| true)).unwrap_or_default();
        Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()))
    }

    pub(super) async fn set(&self, device: &str, entry: Option<Entry>) -> Result<(), Error> {
        let value = entry.map(|entry| super::admin::encode(&(VERSION, entry)));
        let written = self.table().await?.write([(device.into(), value)]).await;
        self.count_change();
        written
    }

    /// Completes once [`changes`](Self::changes) differs.
    pub(super) fn changed(&self) -> EventListener {
        self.changed.listen()
    }

    /// Counts the changes that any node makes. It returns only if the table cannot be read.
    pub(super) async fn watch(&self) -> io::Error {
        loop {
            match self.table_if_any().await {
                Ok(Some(table)) => {
                    self.count_change();
                    table.changed().await;
                }
                Ok(None) => self.node.topics_changed().await,
                Err(error) if error.is_retriable() => _ = Timer::after(RETRY).await,
                Err(error) => return io::Error::other(format!("cannot read the devices' keys: {error}")),
            }
        }
    }

    fn count_change(&self) {
        self.changes.set(self.changes.get().wrapping_add(1));
        self.changed.notify(usize::MAX);
    }

    async fn table_if_any(&self) -> Result<Option<&StateTable>, Error> {
        self.node.check_serving()?;
        if self.node.has_table(TABLE) { self.table().await.map(Some) } else { Ok(None) }
    }

    async fn table(&self) -> Result<&StateTable, Error> {
        self.table.get_or_try_init(|| Box::pin(self.node.access_table(TABLE))).await
    }
}

/// Bytes from the system's random source.
pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
