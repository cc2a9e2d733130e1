//! Just enough of an MQTT 3.1.1 client to make load, and to see exactly what has been acknowledged.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use crate::PATIENCE;

const CONNECT: u8 = 0x10;
const PUBLISH: u8 = 0x30;
const PUBREC: u8 = 0x50;
const PUBREL: u8 = 0x62;
const PUBCOMP: u8 = 0x70;
const SUBSCRIBE: u8 = 0x82;
/// How many messages [`ExactlyOnce`] has on their way, and so how many packet ids it goes round.
const WINDOW: u16 = 8;

/// A connection that has been accepted.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Connects with no keep-alive. A session that is not clean is persistent.
    pub fn open(broker: SocketAddr, client_id: &str, is_clean: bool) -> io::Result<Self> {
        let stream = TcpStream::connect(broker)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut connection = Self(BufReader::new(stream));
        connection.send(CONNECT, &[&text("MQTT"), &[4, u8::from(is_clean) << 1, 0, 0], &text(client_id)])?;
        match connection.receive()? {
            (0x20, body) if body[1] == 0 => Ok(connection),
            refusal => Err(io::Error::other(format!("refused: {refusal:?}"))),
        }
    }

    /// Subscribes, and waits until that is granted.
    pub fn subscribe(&mut self, filter: &str, qos: u8) {
        self.send(SUBSCRIBE, &[&[0, 1], &text(filter), &[qos]]).unwrap();
        assert_eq!(self.receive().unwrap(), (0x90, vec![0, 1, qos]));
    }

    /// Sends a message of QoS 1 or 2, without waiting.
    pub fn publish(&mut self, topic: &str, qos: u8, id: u16, payload: &[u8]) -> io::Result<()> {
        self.send(PUBLISH | qos << 1, &[&text(topic), &id.to_be_bytes(), payload])
    }

    /// The first byte and the body of the next packet.
    pub fn receive(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let (first_byte, mut length) = (self.byte()?, 0);
        for shift in [0, 7, 14, 21] {
            let byte = self.byte()?;
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).map(|()| (first_byte, body))
    }

    /// For an epoll.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.0.read_exact(&mut byte).map(|()| byte[0])
    }

    fn send(&mut self, first_byte: u8, fields: &[&[u8]]) -> io::Result<()> {
        let (mut packet, mut length) =
            (vec![first_byte], fields.iter().map(|field| field.len()).sum::<usize>());
        while length >= 0x80 {
            packet.push(length as u8 | 0x80);
            length >>= 7;
        }
        packet.push(length as u8);
        fields.iter().for_each(|field| packet.extend_from_slice(field));
        self.0.get_mut().write_all(&packet)
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

/// A device that publishes 0, 1, 2 and so on at QoS 2, in a session that outlasts its connections.
pub struct ExactlyOnce {
    name: String,
    /// How many it has sent.
    pub count: u64,
    /// The packet id of each that is not complete, and whether it has been released.
    in_flight: BTreeMap<u64, (u16, bool)>,
}

impl ExactlyOnce {
    /// `name` is its client id and its topic.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), count: 0, in_flight: BTreeMap::new() }
    }

    /// Sends again what is in doubt, then more until `limit` are complete or the connection is lost.
    pub fn publish_until(&mut self, broker: SocketAddr, limit: u64) -> io::Result<()> {
        let mut connection = Connection::open(broker, &self.name, false)?;
        for (number, &(id, is_released)) in &self.in_flight {
            match is_released {
                true => connection.send(PUBREL, &[&id.to_be_bytes()])?,
                false => connection.publish(&self.name, 2, id, number.to_string().as_bytes())?,
            }
        }
        while self.count < limit || !self.in_flight.is_empty() {
            let free = (1..=WINDOW).find(|id| self.in_flight.values().all(|(used, _)| used != id));
            if let Some(id) = free.filter(|_| self.count < limit) {
                self.in_flight.insert(self.count, (id, false));
                self.count += 1;
                connection.publish(&self.name, 2, id, (self.count - 1).to_string().as_bytes())?;
                continue;
            }
            let (first_byte, body) = connection.receive()?;
            let is_it = |(_, (id, _)): &(&u64, &mut (u16, bool))| id.to_be_bytes() == *body;
            let (&number, (_, is_released)) =
                self.in_flight.iter_mut().find(is_it).expect("a packet id in use");
            if first_byte == PUBREC {
                *is_released = true;
                connection.send(PUBREL, &[&body])?;
            } else {
                assert_eq!(first_byte, PUBCOMP);
                self.in_flight.remove(&number);
            }
        }
        Ok(())
    }

    /// Asserts that its readings among `records` are those that it has sent, once each and in order.
    pub fn assert_arrived(&self, records: &[String]) {
        let readings = records.iter().map(|json| serde_json::from_str::<serde_json::Value>(json).unwrap());
        let own = readings.filter(|reading| reading["device"] == *self.name);
        let arrived: Vec<_> = own.map(|reading| reading["value"].as_u64().unwrap()).collect();
        assert_eq!(
            crate::once_in_order(&(0..self.count).collect::<Vec<_>>(), &arrived),
            Ok(()),
            "{}",
            self.name
        );
    }
}
