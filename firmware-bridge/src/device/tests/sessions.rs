use dormouse_base::{Memory, ProducerId};
use dormouse_client::wire::{
    Frame, FrameWriter, Hello, Reply, Resume, SESSION_READINGS, Ticket, crc32, schema,
};
use dormouse_records::{BatchBuilder, Codec, Producer, partition_for_key};

use super::*;

/// A device that has had reading 0 acknowledged, and the frame of its reading 1, not yet delivered.
fn with_one_in_flight(gateway: &Gateway) -> (Session<'static, Reading>, Link, Vec<u8>) {
    let (mut device, mut link) = (Session::new("d", TOPIC, 0), gateway.link());
    device.queue(&whole(0), 0).unwrap();
    gateway.converse(&mut link, &mut device).unwrap();
    device.queue(&whole(1), 0).unwrap();
    let frame = device.transmit(0).unwrap().to_vec();
    (device, link, frame)
}

/// Queues reading 2, reconnects, and returns how many readings were left in doubt.
fn carry_on(gateway: &Gateway, device: &mut Session<Reading>) -> u32 {
    device.queue(&whole(2), 0).unwrap();
    device.link_lost();
    gateway.converse(&mut gateway.link(), device).unwrap();
    assert_eq!(device.unacknowledged(), 0);
    device.take_in_doubt()
}

pub(super) fn reply_to(gateway: &Gateway, link: &mut Link, frames: &[u8]) -> Reply {
    gateway.receive(link, frames);
    let mut reply = gateway.reply(link);
    reply.pop();
    Reply::parse(Frame::open(&mut reply).unwrap().body).unwrap()
}

/// A short frame that the client would never send.
pub(super) fn framed(body: &[u8], salt: u32) -> Vec<u8> {
    let checked = [body, &(crc32(body) ^ salt).to_le_bytes()].concat();
    checked.split(|&byte| byte == 0).flat_map(|run| [&[run.len() as u8 + 1], run].concat()).collect()
}

const HELLO: Hello =
    Hello { boot: 0, attempt: 0, resume: None, device: "d", topic: TOPIC, schema: schema::of::<u8>() };

fn greet(gateway: &Gateway, hello: Hello) -> Reply {
    let mut buffer = [0; 512];
    let mut out = FrameWriter::new(&mut buffer);
    hello.write(&mut out);
    reply_to(gateway, &mut gateway.link(), out.into_bytes())
}

#[test]
fn a_reading_becomes_a_keyed_dated_record_in_its_devices_partition() {
    let gateway = Gateway::start(SimDisk::new(1), Config { default_partitions: 32, ..Gateway::config() });
    let (mut device, mut link) = (Session::<f32>::new("office-1", TOPIC, 0), gateway.link());
    device.queue_at(&23.7, 1_422_886_740_000).unwrap();
    gateway.converse(&mut link, &mut device).unwrap();
    device.queue(&23.72, 100).unwrap();
    assert_eq!(reply_to(&gateway, &mut link, device.transmit(350).unwrap()), Reply::Ack { stored: 2 });

    let record = |timestamp_ms, value| Stored {
        partition: partition_for_key(b"office-1", 32) as i32,
        key: "office-1".into(),
        timestamp_ms,
        json: format!(r#"{{"device":"office-1","gateway":"pi","ts":{timestamp_ms},"value":{value}}}"#),
    };
    assert_eq!(gateway.stored(TOPIC), [record(1_422_886_740_000, "23.7"), record(NOW_MS - 250, "23.72")]);
}

#[test]
fn a_resend_is_not_stored_again_when_the_topic_has_gained_partitions() {
    let gateway = Gateway::new();
    let (mut device, mut link, frame) = with_one_in_flight(&gateway);
    assert_eq!(reply_to(&gateway, &mut link, &frame), Reply::Ack { stored: 2 });
    let count = (2..).find(|&count| partition_for_key(b"d", count) != 0).unwrap();
    gateway.run(gateway.node.add_partitions(&gateway.node.topic(TOPIC).unwrap(), count)).unwrap();
    assert_eq!((carry_on(&gateway, &mut device), gateway.counts(TOPIC)), (0, vec![0, 1, 2]));
}

#[test]
fn what_cannot_be_decoded_is_kept_whole_with_the_reason() {
    let gateway = Gateway::new();
    let mut device = Session::<Reading>::new("d", TOPIC, 0);
    device.queue_at(&whole(0), 5).unwrap();
    device.queue_at(&Reading { count: 1, whole: false }, 6).unwrap();
    device.queue_at(&whole(2), u64::MAX).unwrap();
    device.queue_at(&whole(3), 8).unwrap();
    gateway.converse(&mut gateway.link(), &mut device).unwrap();

    assert_eq!((device.unacknowledged(), gateway.counts(TOPIC)), (0, vec![0, 3]));
    assert_eq!(gateway.node.topic(DEAD_LETTERS).unwrap().settings().max_age(), None);
    let letters: Vec<_> = gateway.stored(DEAD_LETTERS).into_iter().map(|letter| letter.json).collect();
    assert_eq!(
        letters,
        [
            r#"{"device":"d","gateway":"pi","ts":6,"topic":"readings","reason":"it ends before its type does","payload":"01","schema":"150205636f756e74040577686f6c6501"}"#,
            r#"{"device":"d","gateway":"pi","ts":1800000000000,"topic":"readings","reason":"its time is after the year 9999","payload":"0201","schema":"150205636f756e74040577686f6c6501","reading_ts":18446744073709551615}"#,
        ]
    );
}

#[test]
fn a_frame_that_swells_into_many_batches_is_stored_whole() {
    let gateway = Gateway::new();
    let mut device = Session::<[[(); 30]; 20], 2048>::new("d", TOPIC, 0);
    (0..100).for_each(|ms| device.queue_at(&Default::default(), ms).unwrap());
    gateway.converse(&mut gateway.link(), &mut device).unwrap();
    assert!(gateway.stored(TOPIC).iter().map(|record| record.timestamp_ms).eq(0..100));
}

#[test]
fn a_second_link_acknowledges_a_duplicate_only_once_the_original_is_flushed() {
    let mut gateway = Gateway::new();
    let (mut device, mut old_link, frame) = with_one_in_flight(&gateway);
    gateway.receive(&mut old_link, &frame);
    device.link_lost();
    gateway.converse(&mut gateway.link(), &mut device).unwrap();
    assert_eq!(device.unacknowledged(), 0);
    gateway.cut_power();
    assert_eq!(gateway.counts(TOPIC), [0, 1]);
}

#[test]
fn a_frame_that_limps_in_on_an_old_link_is_not_stored_again() {
    let gateway = Gateway::new();
    let (mut device, mut old_link, frame) = with_one_in_flight(&gateway);
    assert_eq!(carry_on(&gateway, &mut device), 0);
    assert_eq!(reply_to(&gateway, &mut old_link, &frame), Reply::Ack { stored: 3 });
    assert_eq!(gateway.counts(TOPIC), [0, 1, 2]);
}

#[test]
fn two_links_that_race_with_overlapping_frames_store_each_reading_once() {
    let gateway = Gateway::new();
    let (mut device, mut link) = (Session::<Reading>::new("d", TOPIC, 0), gateway.link());
    let mut other = gateway.link();
    for (count, link) in [(0, &mut link), (1, &mut other)] {
        device.link_lost();
        device.queue(&whole(count), 0).unwrap();
        gateway.converse(link, &mut device).unwrap();
    }
    // Both will wait for the topic of dead letters to be made, each with its batch in hand.
    let [mut short, mut long] = [(2, 0), (3, 2000)].map(|(count, now_ms)| {
        device.queue(&Reading { count, whole: false }, 0).unwrap();
        device.transmit(now_ms).unwrap().to_vec()
    });
    gateway.run(smol::future::zip(
        link.receive(&mut short, Instant::now()),
        other.receive(&mut long, Instant::now()),
    ));
    device.receive(&gateway.reply(&mut other), 0).unwrap();
    assert_eq!((device.unacknowledged(), gateway.counts(DEAD_LETTERS)), (0, vec![2, 3]));
}

#[test]
fn a_session_from_another_cluster_is_not_carried_on() {
    let (mut device, ..) = with_one_in_flight(&Gateway::new());
    let wiped = Gateway::new();
    // It has the same topic and, in a session with the same number, readings of its own.
    with_one_in_flight(&wiped);
    assert_eq!(carry_on(&wiped, &mut device), 1);
    assert_eq!(wiped.counts(TOPIC), [0, 2]);
}

#[test]
fn a_session_ends_with_its_topic() {
    let gateway = Gateway::new();
    let (mut device, mut link, frame) = with_one_in_flight(&gateway);
    gateway.run(gateway.node.delete_topic(gateway.node.topic(TOPIC).unwrap(), false)).unwrap();
    gateway.run(gateway.node.topic_or_create(TOPIC)).unwrap();
    assert_eq!(reply_to(&gateway, &mut link, &frame), Reply::Greet);
    assert_eq!(carry_on(&gateway, &mut device), 1);
    assert_eq!(gateway.counts(TOPIC), [2]);
}

#[test]
fn a_forgotten_session_costs_only_the_readings_in_doubt() {
    let gateway =
        Gateway::start(SimDisk::new(1), Config { memory: Memory::new(11 << 20), ..Gateway::config() });
    let (mut unsure, mut link, frame) = with_one_in_flight(&gateway);
    assert_eq!(reply_to(&gateway, &mut link, &frame), Reply::Ack { stored: 2 });
    let (mut sure, mut link, frame) = with_one_in_flight(&gateway);
    gateway.receive(&mut link, &frame);
    sure.receive(&gateway.reply(&mut link), 0).unwrap();

    let crowd = gateway.run(gateway.node.topic_or_create("crowd")).unwrap();
    for id in (1 << 40..).take(5_000) {
        let mut batch = BatchBuilder::new();
        batch.push(0, None, None, &[]);
        let batch =
            batch.finish(Codec::None, Some(Producer { id: ProducerId(id), epoch: 0, base_sequence: 0 }));
        let _ = gateway.run(gateway.node.append(&crowd.partitions()[0], batch)).unwrap();
    }
    assert!(gateway.node.producers(&gateway.node.topic(TOPIC).unwrap().partitions()[0]).is_empty());
    // Both have moved to disk, which now loses them.
    let disk = &gateway.files;
    for (name, _) in disk.list().unwrap().iter().filter(|(name, _)| name.ends_with(".producers")) {
        disk.remove(name).ok();
    }

    assert_eq!((carry_on(&gateway, &mut unsure), carry_on(&gateway, &mut sure)), (1, 0));
    assert_eq!(gateway.counts(TOPIC), [0, 1, 0, 1, 2, 2]);
}

#[test]
fn a_gateway_that_cannot_flush_says_wait() {
    let mut gateway = Gateway::new();
    let (mut device, mut link, frame) = with_one_in_flight(&gateway);
    gateway.disk.fail_next_flush_of("journal");
    assert_eq!(reply_to(&gateway, &mut link, &frame), Reply::Wait { ms: 5000 });
    gateway.cut_power();
    assert_eq!(carry_on(&gateway, &mut device), 0);
    assert_eq!(gateway.counts(TOPIC), [0, 1, 2]);
}

#[test]
fn a_full_gateway_says_wait_and_takes_the_reading_once_there_is_room() {
    let gateway = Gateway::start(SimDisk::new(1), Config { mirrored: true, ..Gateway::config() });
    let (mut device, mut link, frame) = with_one_in_flight(&gateway);
    let ballast = gateway.run(gateway.node.topic_or_create("ballast")).unwrap();
    let mut noise = vec![0; 1 << 19];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let append = |size| {
        let mut batch = BatchBuilder::new();
        batch.push(0, None, Some(&noise[..size]), &[]);
        let pending = gateway.node.append(&ballast.partitions()[0], batch.finish(Codec::None, None));
        gateway.run(async { pending.await?.committed().await })
    };
    for size in [1 << 19, 1 << 14, 1 << 9, 1] {
        while append(size).is_ok() {}
    }
    assert_eq!(reply_to(&gateway, &mut link, &frame), Reply::Wait { ms: 5000 });

    gateway.run(gateway.node.delete_topic(ballast, true)).unwrap();
    assert_eq!(carry_on(&gateway, &mut device), 0);
    assert_eq!(gateway.counts(TOPIC), [0, 1, 2]);
}

#[test]
fn tickets_are_never_granted_twice_and_hold_only_as_granted() {
    let mut gateway = Gateway::new();
    let Reply::Welcome { ticket, .. } = greet(&gateway, HELLO) else { panic!("no welcome") };
    gateway.cut_power();
    assert!(matches!(greet(&gateway, HELLO), Reply::Welcome { ticket: other, .. } if other != ticket));

    let resuming = |ticket, first| Hello { resume: Some(Resume { ticket, first, in_doubt: true }), ..HELLO };
    assert_eq!(greet(&gateway, resuming(ticket, 0)), Reply::Welcome { ticket, stored: 0 });
    let altered = (0..24)
        .map(|at| resuming(Ticket(std::array::from_fn(|index| ticket.0[index] ^ u8::from(index == at))), 0));
    let misused = [
        Hello { device: "other", ..resuming(ticket, 0) },
        Hello { topic: "other", ..resuming(ticket, 0) },
        resuming(ticket, SESSION_READINGS + 1),
    ];
    for hello in altered.chain(misused) {
        assert_eq!(greet(&gateway, hello), Reply::Refused(Refusal::UnknownSession), "{hello:?}");
    }
}

#[test]
fn a_device_cannot_work_out_a_seal_from_its_own_tickets() {
    let gateway = Gateway::new();
    let granted = |device| match greet(&gateway, Hello { device, ..HELLO }) {
        Reply::Welcome { ticket, .. } => ticket.0,
        other => panic!("{other:?}"),
    };
    // Four ids in a row from a multiple of four cancel out, and so would any checksums of them.
    while granted("d")[8] % 4 != 3 {}
    let [a, b, c, victim] = ["d", "d", "d", "victim"].map(granted);
    let ticket = Ticket(std::array::from_fn(|at| a[at] ^ b[at] ^ c[at]));
    assert_eq!(ticket.0[..14], victim[..14], "it names the victim's session");
    let resume = Some(Resume { ticket, first: 0, in_doubt: true });
    assert_eq!(greet(&gateway, Hello { resume, ..HELLO }), Reply::Refused(Refusal::UnknownSession));
}

#[test]
fn the_last_number_of_a_session_is_stored_and_none_after_it() {
    let gateway = Gateway::new();
    let Reply::Welcome { ticket, .. } = greet(&gateway, HELLO) else { panic!("no welcome") };
    let first = SESSION_READINGS - 1;
    let hello = Hello { resume: Some(Resume { ticket, first, in_doubt: false }), ..HELLO };
    let mut buffer = [0; 128];
    let mut out = FrameWriter::new(&mut buffer);
    hello.write(&mut out);
    let mut link = gateway.link();
    assert_eq!(reply_to(&gateway, &mut link, out.into_bytes()), Reply::Welcome { ticket, stored: first });

    let frame = |number: u32| {
        let [high, low] = (number as u16 | 0x8000).to_be_bytes();
        framed(&[high, low, 1 << 2, 0, 7], ticket.salt().wrapping_add(number))
    };
    assert_eq!(reply_to(&gateway, &mut link, &frame(first)), Reply::Ack { stored: SESSION_READINGS });
    assert_eq!(reply_to(&gateway, &mut link, &frame(SESSION_READINGS)), Reply::Greet);
    assert_eq!(gateway.stored(TOPIC).len(), 1);
}

#[test]
fn a_bad_greeting_is_refused_with_its_reason_and_creates_nothing() {
    let gateway = Gateway::new();
    for (hello, refusal) in [
        (Hello { device: "", ..HELLO }, Refusal::DeviceName),
        (Hello { device: "a\nb", ..HELLO }, Refusal::DeviceName),
        (Hello { device: &"d".repeat(65), ..HELLO }, Refusal::DeviceName),
        (Hello { topic: "no spaces", ..HELLO }, Refusal::Topic),
        (Hello { topic: "__consumer_offsets", ..HELLO }, Refusal::Topic),
        (Hello { topic: DEAD_LETTERS, ..HELLO }, Refusal::Topic),
        (Hello { schema: &[99], ..HELLO }, Refusal::Schema),
    ] {
        assert_eq!(greet(&gateway, hello), Reply::Refused(refusal), "{hello:?}");
    }
    for (body, refusal) in [([1, 2], Refusal::Version), ([1, 1], Refusal::Malformed)] {
        assert_eq!(reply_to(&gateway, &mut gateway.link(), &framed(&body, 0)), Reply::Refused(refusal));
    }
    assert!(gateway.node.topics().is_empty());
}

#[test]
fn raw_bytes_are_stored_as_they_are() {
    let gateway = Gateway::new();
    let mut device = Session::<[u8]>::new("d", TOPIC, 0).raw();
    [&b"T=21.5\0\n"[..], b""].into_iter().for_each(|bytes| device.queue_at(bytes, 5).unwrap());
    gateway.converse(&mut gateway.link(), &mut device).unwrap();
    let values: Vec<_> = gateway.stored(TOPIC).into_iter().map(|record| record.json).collect();
    assert_eq!(values, ["T=21.5\0\n", ""]);
}

#[test]
fn new_firmware_with_another_type_works_beside_the_old() {
    #[derive(Serialize, Schema)]
    struct Newer {
        battery: f32,
        count: u32,
    }
    let gateway = Gateway::new();
    let (mut old, mut old_link) = (Session::<Reading>::new("old", TOPIC, 0), gateway.link());
    let (mut new, mut new_link) = (Session::<Newer>::new("new", TOPIC, 0), gateway.link());
    for count in [0, 2] {
        old.queue(&whole(count), 0).unwrap();
        gateway.converse(&mut old_link, &mut old).unwrap();
        new.queue(&Newer { battery: 3.5, count: count + 1 }, 0).unwrap();
        gateway.converse(&mut new_link, &mut new).unwrap();
    }
    assert_eq!(gateway.counts(TOPIC), [0, 1, 2, 3]);
    assert!(gateway.stored(TOPIC)[3].json.ends_with(r#""battery":3.5,"count":3}"#));
}

#[test]
fn only_readings_that_an_unset_clock_dated_are_marked() {
    let gateway = Gateway::start(
        SimDisk::new(1),
        Config { clock: Clock::new(Rc::new(SimTime::default())), ..Gateway::config() },
    );
    let mut device = Session::<u8>::new("d", TOPIC, 0);
    device.queue(&1, 0).and(device.queue_at(&2, 5)).unwrap();
    gateway.converse(&mut gateway.link(), &mut device).unwrap();
    let topic = gateway.node.topic(TOPIC).unwrap();
    let bytes = gateway.run(gateway.node.read(&topic.partitions()[0], Offset(0), 1 << 20)).unwrap();
    let batch = Batches::new(&bytes).next().unwrap();
    let mut records = batch.records().unwrap();
    let mut headers = || records.next_record().unwrap().unwrap().headers.count();
    assert_eq!([headers(), headers()], [1, 0]);
}

#[test]
fn a_quiet_device_is_served_in_the_middle_of_a_flood() {
    let gateway = Gateway::new();
    let (mut quiet, mut quiet_link, mut frame) = with_one_in_flight(&gateway);
    // Each reading is 2 bytes on the wire and 9 KiB of JSON.
    let (mut noisy, mut noisy_link) =
        (Session::<[[(); 30]; 20], 2048, 2048>::new("n", "noise", 0), gateway.link());
    noisy.queue(&Default::default(), 0).unwrap();
    gateway.converse(&mut noisy_link, &mut noisy).unwrap();
    while noisy.queue(&Default::default(), 0).is_ok() {}
    let mut flood = noisy.transmit(0).unwrap().to_vec();

    let flooding = async {
        noisy_link.receive(&mut flood, Instant::now()).await;
        true
    };
    let serving = async {
        quiet_link.receive(&mut frame, Instant::now()).await;
        false
    };
    assert!(!gateway.run(smol::future::or(flooding, serving)), "the whole flood went first");
    quiet.receive(&gateway.reply(&mut quiet_link), 0).unwrap();
    assert_eq!((quiet.unacknowledged(), gateway.stored("noise").len() < 5), (0, true));
}

#[test]
fn a_greeting_fits_in_what_is_charged_for_it() {
    let bytes = Gateway::new().link().greeting_bytes();
    assert!(
        bytes <= crate::device::link::RECEIVE_BYTES * 3 / 4,
        "{bytes} leave little for what the node boxes"
    );
}

#[test]
fn a_device_that_sleeps_with_a_bookmark_needs_one_round_trip_and_cannot_use_it_twice() {
    let (gateway, mut bookmark) = (Gateway::new(), dormouse_client::Bookmark([0xa5; 32]));
    let mut round_trips = Vec::new();
    for boot in 0..5 {
        let (mut device, mut link) = (Session::<Reading>::new("d", TOPIC, boot), gateway.link());
        device.resume(&mut bookmark);
        device.queue(&whole(boot), 0).unwrap();
        device.suspend(&mut bookmark);
        let exchange = || {
            gateway.receive(&mut link, device.transmit(0)?);
            device.receive(&gateway.reply(&mut link), 0).ok()
        };
        round_trips.push(std::iter::from_fn(exchange).count());
        // This boot ends in a crash.
        if boot != 2 {
            device.suspend(&mut bookmark);
        }
    }
    assert_eq!((round_trips, gateway.counts(TOPIC)), (vec![2, 1, 1, 2, 1], vec![0, 1, 2, 3, 4]));
}
