//! `TcpDevice` and `UdpDevice` against the listener, on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

use dormouse_client::wire::MAX_FRAME_BYTES;
use dormouse_client::{Error, TcpDevice, UdpDevice};
use smol::future::FutureExt;

use super::*;
use crate::Network;
use crate::device::room_bytes;

fn listen(address: Option<SocketAddr>) -> (SocketAddr, Network) {
    let listener = Network::bind(address.unwrap_or(([127, 0, 0, 1], 0).into()), Admission::Anyone).unwrap();
    (listener.local_addr(), listener)
}

impl Gateway {
    /// Serves devices until `peer`, on a thread of its own, returns.
    fn serve<T: Send + 'static>(&self, listener: Network, peer: impl FnOnce() -> T + Send + 'static) -> T {
        self.serve_during(listener, smol::unblock(peer))
    }

    fn serve_during<T>(&self, listener: Network, work: impl Future<Output = T>) -> T {
        let serving = async {
            panic!("{}", crate::serve(self.node.clone(), Some(listener), Vec::new(), &self.executor).await)
        };
        self.run(work.or(serving))
    }
}

#[test]
fn a_device_rides_out_a_restart_and_keeps_what_timed_out() {
    let mut gateway = Gateway::new();
    let (address, listener) = listen(None);
    let mut device = gateway.serve(listener, move || {
        let mut device = TcpDevice::connect(address, "d", TOPIC);
        (0..5000).for_each(|count| device.queue(&whole(count)).unwrap());
        device.flush().unwrap();
        device
    });
    // Bound again at once, so that nothing else takes the port. Nobody answers on it yet.
    gateway.cut_power();
    let (_, listener) = listen(Some(address));

    device.set_patience_ms(200);
    assert!(matches!(device.send(&whole(5000)), Err(Error::TimedOut(_))));
    device.set_patience_ms(30_000);
    gateway.serve(listener, move || device.send(&whole(5001))).unwrap();
    assert!(gateway.counts(TOPIC).into_iter().eq(0..5002));
}

#[test]
fn a_device_is_told_of_a_refusal_and_of_readings_in_doubt() {
    let wiped = Gateway::new();
    let (address, listener) = listen(None);
    let mut device = Gateway::new().serve(listener, move || {
        let refused = TcpDevice::connect(address, "d", "no spaces").send(&1u8);
        assert!(matches!(refused, Err(Error::Refused(Refusal::Topic))));
        let mut device = TcpDevice::connect(address, "d", TOPIC);
        device.send(&whole(0)).unwrap();
        device
    });
    wiped.serve(listen(Some(address)).1, move || {
        assert!(matches!(device.send(&whole(1)), Err(Error::InDoubt(1))));
        device.send(&whole(2)).unwrap();
    });
    assert_eq!(wiped.counts(TOPIC), [2]);
}

#[test]
fn the_largest_frame_is_taken_and_a_longer_one_closes_only_its_connection() {
    let gateway = Gateway::new();
    let (address, listener) = listen(None);
    let text = "x".repeat(2009);
    let sent = text.clone();
    gateway.serve(listener, move || {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&[1; MAX_FRAME_BYTES]).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        TcpDevice::connect(address, "d", TOPIC).send(sent.as_str()).unwrap();
    });
    assert!(gateway.stored(TOPIC)[0].json.contains(&text));

    let memory = gateway.node.memory().clone();
    drop(gateway);
    assert_eq!(memory.sessions.free_bytes(), memory.sessions.capacity_bytes());
}

#[test]
fn datagrams_carry_plain_and_sealed_readings_in_bursts() {
    let gateway = Gateway::new();
    gateway.set_key("sealed", Some(KEY));
    let (address, network) = listen(None);
    gateway.serve(network, move || {
        let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
        [&[][..], &[1; 9], &[1; 5000]].iter().for_each(|junk| _ = stranger.send_to(junk, address).unwrap());
        let mut plain = UdpDevice::connect(address, "plain", TOPIC);
        (0..3000).for_each(|count| plain.queue(&whole(count)).unwrap());
        plain.flush().unwrap();
        let mut sealed = UdpDevice::connect(address, "sealed", TOPIC).with_key(&KEY);
        (3000..6000).for_each(|count| sealed.queue(&whole(count)).unwrap());
        sealed.flush().unwrap();
    });
    assert!(gateway.counts(TOPIC).into_iter().eq(0..6000));
}

/// Forty devices that `join` makes send three readings each, with memory for only a few of them.
fn all_get_through_in_little_memory<D: FnMut(u32) + 'static>(join: fn(SocketAddr, &'static str) -> D) {
    let gateway = Gateway::new();
    let pool = &gateway.node.memory().sessions;
    let _taken = pool.try_take(room_bytes(pool) - 16_000).unwrap();
    let (address, network) = listen(None);
    gateway.serve(network, move || {
        let mut devices: Vec<_> = (0..40).map(|index| join(address, format!("d{index}").leak())).collect();
        (0..120).for_each(|count| devices[count as usize % 40](count));
    });
    assert!(gateway.counts(TOPIC).into_iter().eq(0..120));
}

#[test]
fn more_datagram_devices_than_memory_holds_all_get_through() {
    all_get_through_in_little_memory(|address, name| {
        let mut device = UdpDevice::connect(address, name, TOPIC);
        move |count| device.send(&whole(count)).unwrap()
    });
}

#[test]
fn more_connections_than_memory_holds_take_turns() {
    all_get_through_in_little_memory(|address, name| {
        let mut device = TcpDevice::connect(address, name, TOPIC);
        move |count| device.send(&whole(count)).unwrap()
    });
}

/// The part of their pool that 10,000 devices would take, judging by the hundred that `join` makes.
fn share_of_a_crowd<D: Send + 'static>(has_keys: bool, join: fn(SocketAddr, &'static str) -> D) -> f64 {
    let (gateway, (address, network)) = (Gateway::new(), listen(None));
    let names: &[_] = (0..100).map(|index| format!("sensor-{index:04}")).collect::<Vec<_>>().leak();
    names.iter().filter(|_| has_keys).for_each(|name| gateway.set_key(name, Some(KEY)));
    let pool = &gateway.node.memory().sessions;
    // The listener has its own copy of the keys.
    let free_bytes = pool.free_bytes();
    gateway.serve_during(network, async {
        let _devices: Vec<_> =
            smol::unblock(move || names.iter().map(|name| join(address, name)).collect()).await;
        100.0 * (free_bytes - pool.free_bytes()) as f64 / pool.capacity_bytes() as f64
    })
}

#[test]
fn ten_thousand_devices_fit_in_the_default_budget_without_taking_turns() {
    let tcp = share_of_a_crowd(false, |address, name| {
        let mut device = TcpDevice::connect(address, name, TOPIC);
        device.send(&whole(0)).map(|()| device).unwrap()
    });
    let sealed_udp = share_of_a_crowd(true, |address, name| {
        let mut device = UdpDevice::connect(address, name, TOPIC).with_key(&KEY);
        device.send(&whole(0)).map(|()| device).unwrap()
    });
    println!("10,000 devices take {tcp:.3} of their pool over TCP, and {sealed_udp:.3} with keys over UDP");
    assert!(tcp < 31.0 / 32.0 && sealed_udp < 7.0 / 8.0);
}

#[test]
fn a_datagram_is_answered_from_the_address_that_it_was_sent_to() {
    let gateway = Gateway::new();
    let (address, network) = listen(Some(([0; 4], 0).into()));
    // The route back to the device prefers 127.0.0.1.
    let second = SocketAddr::from(([127, 0, 0, 2], address.port()));
    gateway.serve(network, move || UdpDevice::connect(second, "d", TOPIC).send(&whole(0))).unwrap();
    assert_eq!(gateway.counts(TOPIC), [0]);
}
