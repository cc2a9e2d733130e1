//! Devices' keys, in a state table. They are secrets: nothing here logs one, or puts one in an error.

use std::cell::Cell;
use std::io;

use dormouse_client::wire::seal::Nonce;
use dormouse_node::{Error, Node, StateTable};
use smol::lock::OnceCell;

/// A key, as Ascon-AEAD128 takes it.
pub type KeyBytes = [u8; 16];

const TABLE: &str = "device_keys";
/// The first byte of a value in the table. The key follows.
const VERSION: u8 = 1;

pub(super) struct Keys {
    node: Node,
    /// Opened when it is first needed, so that a gateway with no devices pays nothing.
    table: OnceCell<StateTable>,
    changes: Cell<u32>,
    next_nonce: Cell<Nonce>,
}

impl Keys {
    pub(super) fn new(node: Node) -> io::Result<Self> {
        // The count starts at random too, so that two starts of a gateway have 120 bits to differ in.
        let next_nonce = Cell::new(Nonce(random()?));
        Ok(Self { node, table: OnceCell::new(), changes: Cell::new(0), next_nonce })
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

    pub(super) async fn get(&self, device: &str) -> Result<Option<KeyBytes>, Error> {
        let parse = |value: Vec<u8>| {
            let key = value.strip_prefix(&[VERSION]).and_then(|key| key.try_into().ok());
            key.ok_or_else(|| io::Error::other("a device's key was stored by a later release").into())
        };
        self.table().await?.get(device.as_bytes()).map(parse).transpose()
    }

    /// The devices that have keys.
    pub(super) async fn devices(&self) -> Result<impl Iterator<Item = String>, Error> {
        Ok(self.table().await?.keys(|_| true).into_iter().filter_map(|name| String::from_utf8(name).ok()))
    }

    pub(super) async fn set(&self, device: &str, key: Option<KeyBytes>) -> Result<(), Error> {
        /// The table changes before its flush, so this counts also if the write is cancelled.
        struct CountOnDrop<'a>(&'a Cell<u32>);
        impl Drop for CountOnDrop<'_> {
            fn drop(&mut self) {
                self.0.set(self.0.get().wrapping_add(1));
            }
        }
        let _counted = CountOnDrop(&self.changes);
        let value = key.map(|key| [&[VERSION][..], &key].concat());
        self.table().await?.write([(device.into(), value)]).await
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
