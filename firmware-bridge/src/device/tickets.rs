//! Tickets, sealed with a secret of the cluster's so that a device can resume only what it was granted.

use std::io;
use std::ops::Range;

use ascon_aead128::AsconAead128;
use ascon_aead128::aead::{AeadInOut, KeyInit};
use dormouse_base::ProducerId;
use dormouse_client::wire::Ticket;
use dormouse_node::{Error, Node, Topic};

use super::keys::{KeyBytes, random};

// The fields of a ticket. Devices keep tickets across upgrades of the gateway, so these are fixed.
const CLUSTER: Range<usize> = 0..8;
/// Ids count up from 0, and each start skips up to 2^24, so this lasts for over 16 million starts.
const PRODUCER: Range<usize> = 8..14;
const PARTITION: Range<usize> = 14..16;
/// The start of an Ascon tag. Its nonce is the other fields; it covers the version, the topic's id and the device's name.
const SEAL: Range<usize> = 16..24;
/// Also the first byte of the stored secret.
const VERSION: u8 = 1;

/// Keyed by the cluster's id, so that a copy of the card on another board makes a secret of its own.
const TABLE: &str = "device_tickets";

pub(super) struct Tickets {
    cluster: [u8; 8],
    cipher: AsconAead128,
}

impl Tickets {
    /// Reads the secret, or else makes it and waits for its flush.
    pub(super) async fn open(node: &Node) -> Result<Self, Error> {
        let (table, cluster_id) = (node.access_table(TABLE).await?, node.cluster_id());
        let fresh: KeyBytes = random()?;
        let stored = table.get_or_insert(cluster_id.as_bytes(), [&[VERSION][..], &fresh].concat()).await?;
        let secret: KeyBytes = (stored.strip_prefix(&[VERSION]).and_then(|secret| secret.try_into().ok()))
            .ok_or_else(|| io::Error::other("the tickets' secret was stored by a later release"))?;
        Ok(Self {
            cluster: cluster_id.as_u64_pair().0.to_be_bytes(),
            cipher: AsconAead128::new(&secret.into()),
        })
    }

    pub(super) fn grant(
        &self,
        topic: &Topic,
        device: &str,
        producer: ProducerId,
        partition: usize,
    ) -> Ticket {
        let mut ticket = Ticket([0; 24]);
        ticket.0[CLUSTER].copy_from_slice(&self.cluster);
        ticket.0[PRODUCER].copy_from_slice(&producer.0.to_le_bytes()[..PRODUCER.len()]);
        ticket.0[PARTITION].copy_from_slice(&partition.to_le_bytes()[..PARTITION.len()]);
        let seal = self.seal(&ticket, topic, device);
        ticket.0[SEAL].copy_from_slice(&seal.to_le_bytes());
        ticket
    }

    pub(super) fn names_this_cluster(&self, ticket: &Ticket) -> bool {
        ticket.0[CLUSTER] == self.cluster
    }

    pub(super) fn was_granted(&self, ticket: &Ticket, topic: &Topic, device: &str) -> bool {
        // As one number, so that the time taken does not tell how many bytes were right.
        self.seal(ticket, topic, device) == number(&ticket.0[SEAL])
    }

    fn seal(&self, ticket: &Ticket, topic: &Topic, device: &str) -> u64 {
        let nonce: [u8; 16] = std::array::from_fn(|at| ticket.0[at]);
        let data = [&[VERSION][..], topic.id().as_bytes(), device.as_bytes()].concat();
        let tag = self.cipher.encrypt_inout_detached(&nonce.into(), &data, (&mut [][..]).into());
        number(&tag.expect("an empty text is not too long")[..SEAL.len()])
    }
}

pub(super) fn producer(ticket: &Ticket) -> ProducerId {
    ProducerId(number(&ticket.0[PRODUCER]) as i64)
}

pub(super) fn partition(ticket: &Ticket) -> usize {
    number(&ticket.0[PARTITION]) as usize
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
