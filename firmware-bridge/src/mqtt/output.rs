//! Writes what the gateway sends, in the client's version of the protocol.

use mqtt_proto::v5::PropertyId;

use super::memory::Charge;
use super::message::Message;
use super::packet::{MAX_PACKET_BYTES, Reason};
use super::receipts::RECEIVE_MAX;

/// The first byte of each packet that answers a PUBLISH, or carries its exchange on.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Ack = 0x40,
    Received = 0x50,
    Release = 0x62,
    Complete = 0x70,
}

/// Packets that have yet to be sent.
pub(super) struct Output {
    pub(super) bytes: Vec<u8>,
    /// Covers a large message among them.
    pub(super) memory: Option<Charge>,
    pub(super) is_v5: bool,
}

impl Output {
    pub(super) fn new(is_v5: bool) -> Self {
        Self { bytes: Vec::new(), memory: None, is_v5 }
    }

    /// `expiry_s` is given if it is not what the client asked for.
    pub(super) fn welcome(&mut self, is_resumed: bool, assigned_id: Option<&str>, expiry_s: Option<u32>) {
        let mut properties = vec![PropertyId::SharedSubscriptionAvailable as u8, 0];
        let mut add = |id: PropertyId, value: &[u8]| properties.extend([id as u8].iter().chain(value));
        add(PropertyId::ReceiveMaximum, &RECEIVE_MAX.to_be_bytes());
        add(PropertyId::MaximumPacketSize, &(MAX_PACKET_BYTES as u32).to_be_bytes());
        if let Some(id) = assigned_id {
            add(PropertyId::AssignedClientIdentifier, &[&length_of(id), id.as_bytes()].concat());
        }
        if let Some(expiry_s) = expiry_s {
            add(PropertyId::SessionExpiryInterval, &expiry_s.to_be_bytes());
        }
        self.packet(0x20, &[&[is_resumed.into(), 0], &self.properties(&properties)]);
    }

    /// Answers a CONNECT. Version 3 has no code for a packet that is wrong, which then gets no answer.
    pub(super) fn refuse(&mut self, reason: Reason) {
        let code = match reason {
            _ if self.is_v5 => reason as u8,
            Reason::Version => 1,
            Reason::ClientId => 2,
            Reason::Busy | Reason::Quota => 3,
            Reason::Password => 4,
            Reason::NotAuthorized => 5,
            _ => return,
        };
        self.packet(0x20, &[&[0, code], &self.properties(&[])]);
    }

    pub(super) fn publish(&mut self, message: &Message, id: u16, is_repeat: bool, identifiers: &[u32]) {
        let mut properties = Vec::new();
        if let Some(expiry_s) = message.expiry_s {
            properties.push(PropertyId::MessageExpiryInterval as u8);
            properties.extend(expiry_s.to_be_bytes());
        }
        for &identifier in identifiers {
            properties.push(PropertyId::SubscriptionIdentifier as u8);
            push_length(&mut properties, identifier as usize);
        }
        properties.extend_from_slice(&message.properties);
        let first_byte = 0x30 | u8::from(is_repeat) << 3 | message.qos << 1 | u8::from(message.retain);
        let (topic, id) = (message.topic, if message.qos > 0 { &id.to_be_bytes()[..] } else { &[] });
        let properties = self.properties(&properties);
        self.packet(first_byte, &[&length_of(topic), topic.as_bytes(), id, &properties, message.payload]);
    }

    /// `code` is zero for success, and only version 5 is told any other.
    pub(super) fn step(&mut self, step: Step, id: u16, code: u8) {
        let [high, low] = id.to_be_bytes();
        match code {
            1.. if self.is_v5 => self.bytes.extend([step as u8, 3, high, low, code]),
            _ => self.bytes.extend([step as u8, 2, high, low]),
        }
    }

    /// Each outcome is the QoS that is granted.
    pub(super) fn subscribed(&mut self, id: u16, outcomes: &[Result<u8, Reason>]) {
        let refusal = |reason| if self.is_v5 { reason as u8 } else { 0x80 };
        let codes: Vec<_> = outcomes.iter().map(|outcome| outcome.unwrap_or_else(refusal)).collect();
        self.packet(0x90, &[&id.to_be_bytes(), &self.properties(&[]), &codes]);
    }

    pub(super) fn unsubscribed(&mut self, id: u16, existed: &[bool]) {
        let codes = existed.iter().filter(|_| self.is_v5).map(|&existed| if existed { 0 } else { 0x11 });
        self.packet(0xb0, &[&id.to_be_bytes(), &self.properties(&[]), &codes.collect::<Vec<u8>>()]);
    }

    pub(super) fn pong(&mut self) {
        self.packet(0xd0, &[]);
    }

    /// In version 3 the gateway can only close the connection.
    pub(super) fn disconnect(&mut self, reason: Reason) {
        if self.is_v5 {
            self.packet(0xe0, &[&[reason as u8, 0]]);
        }
    }

    fn properties(&self, encoded: &[u8]) -> Vec<u8> {
        let mut field = Vec::new();
        if self.is_v5 {
            push_length(&mut field, encoded.len());
            field.extend_from_slice(encoded);
        }
        field
    }

    #[inline(never)]
    fn packet(&mut self, first_byte: u8, fields: &[&[u8]]) {
        self.bytes.push(first_byte);
        push_length(&mut self.bytes, fields.iter().map(|field| field.len()).sum());
        fields.iter().for_each(|field| self.bytes.extend_from_slice(field));
    }
}

fn length_of(text: &str) -> [u8; 2] {
    (text.len() as u16).to_be_bytes()
}

fn push_length(out: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}
