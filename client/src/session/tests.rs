use super::*;
use crate::wire::{Resume, Stamp};

const TICKET: Ticket = Ticket([7; 24]);

#[derive(Serialize, Schema)]
struct Office {
    temperature: f32,
    humidity: f32,
    light: f32,
    co2: f32,
    occupied: bool,
}

/// A frame from the device, as a gateway understands it.
#[derive(Debug, PartialEq)]
enum Sent {
    Hello(Option<Resume>),
    Readings(u32, Vec<(Stamp, u8)>),
}

/// Everything that the session has to send. Payloads are cut to their last byte.
fn sent<T: Serialize + Schema + ?Sized>(session: &mut Session<T>, now_ms: u64) -> Vec<Sent> {
    let mut wire = Vec::new();
    while let Some(bytes) = session.transmit(now_ms) {
        wire.extend_from_slice(bytes);
    }
    let understand = |frame: Frame| match Hello::parse(&frame) {
        Some(hello) => Sent::Hello(hello.unwrap().resume),
        None => {
            let readings = Readings::parse(&frame, TICKET.salt(), session.first).unwrap();
            let number = readings.number;
            Sent::Readings(
                number,
                readings.map(|entry| (entry.stamp, *entry.payload.last().unwrap())).collect(),
            )
        }
    };
    wire.split_mut(|&byte| byte == 0).filter_map(Frame::open).map(understand).collect()
}

fn tell<T: Serialize + Schema + ?Sized>(
    session: &mut Session<T>,
    reply: Reply,
    salt: u32,
) -> Result<(), Refusal> {
    let mut buffer = [0; MAX_REPLY_BYTES];
    let mut out = FrameWriter::new(&mut buffer);
    reply.write(&mut out, salt);
    out.into_bytes().chunks(3).try_for_each(|piece| session.receive(piece, 0))
}

fn answer<T: Serialize + Schema + ?Sized>(session: &mut Session<T>, reply: Reply) -> Result<(), Refusal> {
    tell(session, reply, session.answer_salt)
}

fn ack<T: Serialize + Schema + ?Sized>(session: &mut Session<T>, stored: u32) {
    tell(session, Reply::Ack { stored }, TICKET.salt()).unwrap();
}

/// A session whose next reading has the number `first`.
fn open<T: Serialize + Schema + ?Sized>(first: u32) -> Session<'static, T> {
    Session { ticket: Some(TICKET), phase: Phase::Open, first, ..Session::new("office-1", "readings", 1) }
}

fn dated(number: u32, values: &[u8]) -> Sent {
    Sent::Readings(number, values.iter().map(|&value| (Stamp::UnixMs(5), value)).collect())
}

fn resume(first: u32, in_doubt: bool) -> Sent {
    Sent::Hello(Some(Resume { ticket: TICKET, first, in_doubt }))
}

#[test]
fn a_new_device_greets_then_sends_ages_in_one_frame() {
    let mut session = Session::<u8>::new("office-1", "readings", 1);
    assert_eq!(sent(&mut session, 0), []);
    session.queue(&1, 100).unwrap();
    session.queue(&2, 130).unwrap();
    assert_eq!(sent(&mut session, 130), [Sent::Hello(None)]);
    answer(&mut session, Reply::Welcome { ticket: TICKET, stored: 0 }).unwrap();
    let aged = vec![(Stamp::AgeMs(50), 1), (Stamp::AgeMs(20), 2)];
    assert_eq!(sent(&mut session, 150), [Sent::Readings(0, aged)]);
    ack(&mut session, 2);
    assert_eq!((session.unacknowledged(), session.deadline_ms()), (0, None));
}

#[test]
fn an_office_reading_takes_at_most_32_bytes_however_old_the_session() {
    let reading = Office { temperature: 23.7, humidity: 26.27, light: 585.2, co2: 749.2, occupied: true };
    let mut session = open::<Office>(SESSION_READINGS - 2);
    session.queue_at(&reading, 4_102_444_800_000).unwrap();
    assert_eq!(session.transmit(0).unwrap().len(), 32);
    session.queue(&reading, 0).unwrap();
    assert_eq!(session.transmit(0).unwrap().len(), 27);
}

#[test]
fn silence_brings_a_resend_then_greetings_ever_further_apart() {
    let mut session = open::<u8>(10);
    (1..=2).for_each(|value| session.queue_at(&value, 5).unwrap());
    assert_eq!(sent(&mut session, 0), [dated(10, &[1, 2])]);
    ack(&mut session, 11);
    assert_eq!(sent(&mut session, 0), []);
    assert_eq!(sent(&mut session, 1999), []);
    assert_eq!(sent(&mut session, 2000), [dated(11, &[2])]);
    for now_ms in [6000, 14_000, 30_000, 62_000, 94_000] {
        assert_eq!(session.deadline_ms(), Some(now_ms));
        assert_eq!(sent(&mut session, now_ms), [resume(11, true)]);
    }
}

#[test]
fn a_waking_device_sends_its_greeting_and_reading_together() {
    let mut session = open::<u8>(10);
    session.link_lost();
    session.queue_at(&1, 5).unwrap();
    assert_eq!(sent(&mut session, 0), [resume(10, false), dated(10, &[1])]);
    answer(&mut session, Reply::Welcome { ticket: TICKET, stored: 10 }).unwrap();
    assert_eq!(sent(&mut session, 0), []);
    ack(&mut session, 11);
    assert_eq!(session.unacknowledged(), 0);
}

#[test]
fn answers_to_other_boots_and_sessions_are_ignored() {
    let [mut before, mut after] = [1, 2].map(|boot| Session::<u8>::new("office-1", "readings", boot));
    for session in [&mut before, &mut after] {
        session.queue_at(&1, 5).unwrap();
        sent(session, 0);
    }
    tell(&mut after, Reply::Welcome { ticket: TICKET, stored: 0 }, before.answer_salt).unwrap();
    assert_eq!(sent(&mut after, 0), []);
    answer(&mut after, Reply::Welcome { ticket: TICKET, stored: 0 }).unwrap();
    assert_eq!(sent(&mut after, 0), [dated(0, &[1])]);
    tell(&mut after, Reply::Ack { stored: 1 }, Ticket([8; 24]).salt()).unwrap();
    assert_eq!(after.unacknowledged(), 1);
}

#[test]
fn an_unknown_session_costs_only_the_readings_in_doubt() {
    let mut session = open::<u8>(10);
    session.queue_at(&1, 5).unwrap();
    sent(&mut session, 0);
    session.queue_at(&2, 5).unwrap();
    session.link_lost();
    assert_eq!(sent(&mut session, 0), [resume(10, true)]);
    answer(&mut session, Reply::Refused(Refusal::UnknownSession)).unwrap();
    assert_eq!((session.take_in_doubt(), session.take_in_doubt()), (1, 0));
    assert_eq!(sent(&mut session, 0), [Sent::Hello(None)]);
    answer(&mut session, Reply::Welcome { ticket: TICKET, stored: 0 }).unwrap();
    assert_eq!(sent(&mut session, 0), [dated(0, &[2])]);
}

#[test]
fn an_acknowledgement_of_more_than_was_sent_is_not_believed() {
    let mut session = open::<u8>(0);
    session.queue_at(&1, 5).unwrap();
    sent(&mut session, 0);
    ack(&mut session, 500);
    assert_eq!((session.take_in_doubt(), session.ticket), (1, None));
}

#[test]
fn a_session_ends_before_its_numbers_wrap() {
    let mut session = open::<u8>(SESSION_READINGS - 1);
    (1..=2).for_each(|value| session.queue_at(&value, 5).unwrap());
    assert_eq!(sent(&mut session, 0), [dated(SESSION_READINGS - 1, &[1])]);
    ack(&mut session, SESSION_READINGS);
    assert_eq!(sent(&mut session, 0), [Sent::Hello(None)]);
    answer(&mut session, Reply::Welcome { ticket: TICKET, stored: 0 }).unwrap();
    assert_eq!(sent(&mut session, 0), [dated(0, &[2])]);
    assert_eq!(session.take_in_doubt(), 0);
}

#[test]
fn a_device_that_is_told_to_wait_or_refused_rests_and_keeps_its_readings() {
    let mut session = open::<u8>(0);
    session.queue_at(&1, 5).unwrap();
    sent(&mut session, 0);
    tell(&mut session, Reply::Wait { ms: 9000 }, 0).unwrap();
    session.link_lost();
    assert_eq!(sent(&mut session, 8999), []);
    assert_eq!(sent(&mut session, 9000), [resume(0, true)]);
    assert_eq!(answer(&mut session, Reply::Refused(Refusal::Topic)), Err(Refusal::Topic));
    assert_eq!(sent(&mut session, 9001), []);
    assert_eq!(sent(&mut session, 13_000), [resume(0, true)]);
}

#[test]
fn every_reading_that_is_taken_can_be_sent_and_a_rejected_one_leaves_no_trace() {
    let mut session = open::<[u8]>(0);
    let mut taken = 0;
    for length in 1..300 {
        match session.queue_at(&vec![9; length], 5) {
            Ok(()) => {
                assert_eq!(sent(&mut session, 0), [dated(taken, &[9])]);
                taken += 1;
                ack(&mut session, taken);
            }
            Err(error) => assert_eq!(error, QueueError::TooLarge),
        }
    }
    assert_eq!(taken, 231);
    session.queue_at(&[1; 200], 5).unwrap();
    assert_eq!(session.queue_at(&[2; 200], 5), Err(QueueError::Full));
    session.queue_at(&[3], 5).unwrap();
    assert_eq!(sent(&mut session, 0), [dated(taken, &[1, 3])]);
}

#[test]
fn every_name_that_is_taken_fits_in_a_greeting() {
    for length in 1..300 {
        let topic = "t".repeat(length);
        let mut session = Session::<u8> { ticket: Some(TICKET), ..Session::new("d", &topic, 1) };
        match session.queue_at(&1, 5) {
            Ok(()) => assert_eq!(sent(&mut session, 0), [resume(0, false), dated(0, &[1])]),
            Err(error) => assert!(error == QueueError::GreetingTooLarge && length > 200),
        }
    }
}
