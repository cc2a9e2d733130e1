//! Reads what clients send, in either version of the protocol, as version 5.
//!
//! `mqtt-proto` decodes packets and properties. A PUBLISH is taken apart here, so that its topic and payload are
//! not copied, and so that its properties are measured first: decoded, they can take twenty times their size.

use mqtt_proto::v5::{self, PacketType, PublishProperties, RetainHandling, SubscriptionOptions};
use mqtt_proto::{Encodable, Protocol, TopicFilter, v3};

use super::filter::is_topic;
use super::message::Message;
use super::saved::encode;

/// In hexadecimal, as a dead letter, it still fits in a batch.
pub(super) const MAX_PACKET_BYTES: usize = 500_000;
/// A peer that has not logged in can send no more.
pub(super) const MAX_CONNECT_BYTES: usize = 4 << 10;
const MAX_CONTROL_BYTES: usize = 64 << 10;
const MAX_PROPERTY_BYTES: usize = 8 << 10;
const MAX_FILTERS: usize = 1024;

/// MQTT 5's reasons for refusing a packet or closing a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Reason {
    #[error("it sent a malformed packet")]
    Malformed = 0x81,
    #[error("it broke the rules of the protocol")]
    Protocol = 0x82,
    #[error("it does not start with a CONNECT; perhaps it speaks TLS or WebSocket")]
    NotMqtt = 0x83,
    #[error("it speaks neither MQTT 3.1.1 nor MQTT 5")]
    Version = 0x84,
    #[error("its client id is too long, holds a zero, or is empty though the session should last")]
    ClientId = 0x85,
    #[error("its user name or password is wrong or missing")]
    Password = 0x86,
    #[error("it lacks the right, or its user was removed")]
    NotAuthorized = 0x87,
    #[error("the gateway cannot serve it just now")]
    Busy = 0x89,
    #[error("it asked for extended authentication")]
    AuthenticationMethod = 0x8c,
    #[error("it was silent, or stalled, for too long")]
    Timeout = 0x8d,
    #[error("another connection has its client id")]
    TakenOver = 0x8e,
    #[error("it sent a topic filter that is not valid, or is longer than 1024 bytes")]
    Filter = 0x8f,
    #[error("it sent a topic that is empty, holds a wildcard, or is longer than 1024 bytes")]
    Topic = 0x90,
    #[error("it has too many messages of QoS 2 that it has not released")]
    ReceiveMaximum = 0x93,
    #[error("it used a topic alias")]
    TopicAlias = 0x94,
    #[error("it sent a packet that is too large")]
    TooLarge = 0x95,
    #[error("the memory or disk budget has no room for it")]
    Quota = 0x97,
    #[error("it asked for a shared subscription")]
    SharedSubscription = 0x9e,
}

impl From<mqtt_proto::Error> for Reason {
    fn from(_: mqtt_proto::Error) -> Self {
        Self::Malformed
    }
}

impl From<v5::ErrorV5> for Reason {
    fn from(_: v5::ErrorV5) -> Self {
        Self::Malformed
    }
}

/// A whole packet that has not been decoded.
pub(super) struct Frame<'a> {
    first_byte: u8,
    body: &'a [u8],
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Connect {
    /// 3 for MQTT 3.1, 4 for 3.1.1, or 5.
    pub(super) level: u8,
    pub(super) client_id: Box<str>,
    pub(super) clean_start: bool,
    pub(super) keep_alive_s: u16,
    /// How long the session outlasts the connection.
    pub(super) expiry_s: u32,
    pub(super) receive_max: u16,
    pub(super) max_packet_bytes: u32,
    /// An encoded message, with its delay in seconds.
    pub(super) will: Option<(Vec<u8>, u32)>,
}

impl Connect {
    pub(super) fn is_v5(&self) -> bool {
        self.level == Protocol::V500 as u8
    }
}

/// A user's name and password, if both are given.
pub(super) type Credentials = Option<(Box<str>, Vec<u8>)>;

pub(super) enum Packet<'a> {
    /// Its id is zero at QoS 0.
    Publish(u16, Message<'a>),
    /// PUBACK, PUBCOMP, or a PUBREC that refuses the message.
    Done(u16),
    Received(u16),
    Release(u16),
    Subscribe {
        id: u16,
        identifier: Option<u32>,
        filters: Vec<(TopicFilter, SubscriptionOptions)>,
    },
    Unsubscribe(u16, Vec<TopicFilter>),
    Ping,
    Disconnect {
        keeps_will: bool,
        expiry_s: Option<u32>,
    },
}

/// The size of the packet that `bytes` start with, once its header is there.
pub(super) fn size_of_next(bytes: &[u8]) -> Result<Option<usize>, Reason> {
    let Some((&first_byte, mut rest)) = bytes.split_first() else { return Ok(None) };
    let Some(body_bytes) = take_length(&mut rest)? else { return Ok(None) };
    let limit_bytes = if first_byte >> 4 == 3 { MAX_PACKET_BYTES } else { MAX_CONTROL_BYTES };
    let size = bytes.len() - rest.len() + body_bytes;
    if size > limit_bytes { Err(Reason::TooLarge) } else { Ok(Some(size)) }
}

impl<'a> Frame<'a> {
    /// Takes the next packet off `input`, if all of it is there.
    pub(super) fn take(input: &mut &'a [u8]) -> Result<Option<Self>, Reason> {
        let Some(packet) = size_of_next(input)?.and_then(|size| input.split_off(..size)) else {
            return Ok(None);
        };
        let mut body = &packet[1..];
        take_length(&mut body)?;
        Ok(Some(Self { first_byte: packet[0], body }))
    }

    /// The version that a CONNECT asks for.
    pub(super) fn protocol(&self) -> Result<Protocol, Reason> {
        match Protocol::decode(self.body, &mut 0) {
            _ if self.first_byte != 0x10 => Err(Reason::NotMqtt),
            Err(mqtt_proto::Error::InvalidProtocol(name, _)) if &*name == "MQTT" => Err(Reason::Version),
            protocol => Ok(protocol?),
        }
    }

    pub(super) fn connect(&self, is_v5: bool) -> Result<(Connect, Credentials), Reason> {
        let at = &mut 0;
        let connect = match is_v5 {
            true => v5::Connect::decode(self.body, at, self.header()?)?,
            false => upgrade(v3::Connect::decode(self.body, at)?),
        };
        let v5::Connect { properties, client_id, .. } = connect;
        ensure(*at == self.body.len(), Reason::Malformed)?;
        ensure(properties.receive_max != Some(0) && properties.max_packet_size != Some(0), Reason::Protocol)?;
        ensure(properties.auth_method.is_none(), Reason::AuthenticationMethod)?;
        let credentials = connect.username.zip(connect.password);
        let connect = Connect {
            level: connect.protocol as u8,
            client_id: (*client_id).into(),
            clean_start: connect.clean_start,
            keep_alive_s: connect.keep_alive,
            expiry_s: properties.session_expiry_interval.unwrap_or(0),
            receive_max: properties.receive_max.unwrap_or(u16::MAX),
            max_packet_bytes: properties.max_packet_size.unwrap_or(u32::MAX),
            will: connect.last_will.map(encode_will).transpose()?,
        };
        Ok((connect, credentials.map(|(user, password)| ((*user).into(), password.to_vec()))))
    }

    /// Any packet that may follow CONNECT.
    pub(super) fn decode(&self, is_v5: bool) -> Result<Packet<'a>, Reason> {
        let header = self.header()?;
        if header.typ == PacketType::Publish {
            return self.publish(header, is_v5);
        }
        let (mut body, at) = (self.body, &mut 0);
        let old_header = || v3::Header::new_with(self.first_byte, header.remaining_len, header.total_len);
        let packet = match header.typ {
            PacketType::Puback | PacketType::Pubrec | PacketType::Pubrel | PacketType::Pubcomp => {
                let id = take_id(&mut body)?;
                ensure(is_v5 || body.is_empty(), Reason::Malformed)?;
                return Ok(match header.typ {
                    PacketType::Pubrel => Packet::Release(id),
                    PacketType::Pubrec if body.first().is_none_or(|&code| code < 0x80) => {
                        Packet::Received(id)
                    }
                    _ => Packet::Done(id),
                });
            }
            PacketType::Subscribe if is_v5 => {
                let v5::Subscribe { pid, properties, topics } = v5::Subscribe::decode(body, at, header)?;
                let identifier = properties.subscription_id.map(v5::VarByteInt::value);
                ensure(identifier != Some(0), Reason::Protocol)?;
                Packet::Subscribe { id: pid.value(), identifier, filters: topics }
            }
            PacketType::Subscribe => {
                let v3::Subscribe { pid, topics } = v3::Subscribe::decode(body, at, old_header()?)?;
                let options = |max_qos| SubscriptionOptions {
                    max_qos,
                    no_local: false,
                    retain_as_published: false,
                    retain_handling: RetainHandling::SendAtSubscribe,
                };
                let filters = topics.into_iter().map(|(filter, qos)| (filter, options(qos))).collect();
                Packet::Subscribe { id: pid.value(), identifier: None, filters }
            }
            PacketType::Unsubscribe if is_v5 => {
                let v5::Unsubscribe { pid, topics, .. } = v5::Unsubscribe::decode(body, at, header)?;
                Packet::Unsubscribe(pid.value(), topics)
            }
            PacketType::Unsubscribe => {
                let v3::Unsubscribe { pid, topics } = v3::Unsubscribe::decode(body, at, old_header()?)?;
                Packet::Unsubscribe(pid.value(), topics)
            }
            PacketType::Disconnect if is_v5 => {
                let v5::Disconnect { reason_code, properties } = v5::Disconnect::decode(body, at, header)?;
                let keeps_will = reason_code != v5::DisconnectReasonCode::NormalDisconnect;
                Packet::Disconnect { keeps_will, expiry_s: properties.session_expiry_interval }
            }
            PacketType::Disconnect => Packet::Disconnect { keeps_will: false, expiry_s: None },
            PacketType::Pingreq => Packet::Ping,
            _ => return Err(Reason::Protocol),
        };
        ensure(*at == body.len(), Reason::Malformed)?;
        ensure(
            !matches!(&packet, Packet::Subscribe { filters, .. } if filters.len() > MAX_FILTERS),
            Reason::TooLarge,
        )?;
        Ok(packet)
    }

    fn publish(&self, header: v5::Header, is_v5: bool) -> Result<Packet<'a>, Reason> {
        let (mut rest, qos) = (self.body, header.qos as u8);
        let topic_bytes = take_u16(&mut rest)?;
        let topic = rest.split_off(..topic_bytes.into()).and_then(|topic| str::from_utf8(topic).ok());
        let topic = topic.ok_or(Reason::Malformed)?;
        let id = if qos > 0 { take_id(&mut rest)? } else { 0 };
        let mut message = Message { qos, retain: header.retain, topic, ..Message::default() };
        if is_v5 {
            let with_length = rest;
            let bytes = take_length(&mut rest)?.ok_or(Reason::Malformed)?;
            ensure(bytes <= MAX_PROPERTY_BYTES, Reason::TooLarge)?;
            rest.split_off(..bytes).ok_or(Reason::Malformed)?;
            if bytes > 0 {
                let encoded = &with_length[..with_length.len() - rest.len()];
                message.set_properties(PublishProperties::decode(encoded, &mut 0, header.typ)?)?;
            }
        }
        ensure(is_topic(topic), Reason::Topic)?;
        Ok(Packet::Publish(id, Message { payload: rest, ..message }))
    }

    fn header(&self) -> Result<v5::Header, Reason> {
        Ok(v5::Header::new_with(self.first_byte, self.body.len() as u32, 0)?)
    }
}

impl Message<'_> {
    fn set_properties(&mut self, mut properties: PublishProperties) -> Result<(), Reason> {
        ensure(properties.topic_alias.is_none(), Reason::TopicAlias)?;
        ensure(properties.subscription_id.is_none(), Reason::Protocol)?;
        self.expiry_s = properties.message_expiry_interval.take();
        let mut encoded = Vec::new();
        properties.encode(&mut encoded)?;
        let mut without_length = &encoded[..];
        take_length(&mut without_length)?;
        self.properties = without_length.to_vec().into();
        Ok(())
    }
}

fn upgrade(old: v3::Connect) -> v5::Connect {
    let session_expiry_interval = (!old.clean_session).then_some(u32::MAX);
    v5::Connect {
        protocol: old.protocol,
        clean_start: old.clean_session,
        keep_alive: old.keep_alive,
        properties: v5::ConnectProperties { session_expiry_interval, ..Default::default() },
        client_id: old.client_id,
        last_will: old.last_will.map(|v3::LastWill { qos, retain, topic_name, message }| v5::LastWill {
            qos,
            retain,
            topic_name,
            payload: message,
            properties: Default::default(),
        }),
        username: old.username,
        password: old.password,
    }
}

fn encode_will(will: v5::LastWill) -> Result<(Vec<u8>, u32), Reason> {
    let v5::LastWill { qos, retain, topic_name: topic, payload, properties } = will;
    ensure(is_topic(&topic), Reason::Topic)?;
    let mut message =
        Message { qos: qos as u8, retain, topic: &topic, payload: &payload, ..Message::default() };
    message.set_properties(PublishProperties {
        payload_is_utf8: properties.payload_is_utf8,
        message_expiry_interval: properties.message_expiry_interval,
        response_topic: properties.response_topic,
        correlation_data: properties.correlation_data,
        user_properties: properties.user_properties,
        content_type: properties.content_type,
        ..Default::default()
    })?;
    Ok((encode(&message), properties.delay_interval.unwrap_or(0)))
}

pub(super) fn ensure(condition: bool, otherwise: Reason) -> Result<(), Reason> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// A variable byte integer, unless `bytes` end first.
fn take_length(bytes: &mut &[u8]) -> Result<Option<usize>, Reason> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let Some(&byte) = bytes.split_off_first() else { return Ok(None) };
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(length));
        }
    }
    Err(Reason::Malformed)
}

fn take_u16(bytes: &mut &[u8]) -> Result<u16, Reason> {
    let pair = bytes.split_off(..2).ok_or(Reason::Malformed)?;
    Ok(u16::from_be_bytes([pair[0], pair[1]]))
}

fn take_id(bytes: &mut &[u8]) -> Result<u16, Reason> {
    Some(take_u16(bytes)?).filter(|&id| id != 0).ok_or(Reason::Protocol)
}
