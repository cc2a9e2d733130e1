//! Any bytes, as a frame and as a body whose check is right, through the parsers of both ends.

#![no_main]

use dormouse_client::Session;
use dormouse_client::wire::seal::{self, Key, Kind};
use dormouse_client::wire::{Frame, FrameWriter, Hello, Readings, Reply, Ticket, crc32};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(frame) = Frame::open(&mut input.to_vec()) {
        as_gateway(frame);
    }
    as_gateway(Frame { body: &mut input.to_vec(), crc: 0, salt: 0 });
    as_device(input);
});

fn as_gateway(frame: Frame) {
    if let Some(Ok(hello)) = Hello::parse(&frame) {
        let mut buffer = [0; 4096];
        let mut out = FrameWriter::new(&mut buffer);
        hello.write(&mut out);
        let mut wire = out.into_bytes().to_vec();
        let again = wire.split_mut(|&byte| byte == 0).find_map(Frame::open).unwrap();
        assert_eq!(Hello::parse(&again), Some(Ok(hello)));
    }
    if let Some(readings) = Readings::parse(&frame, 0, 0) {
        assert!(readings.map(|entry| entry.payload.len() + 2).sum::<usize>() <= frame.body.len());
    }
    seal::addressee(&frame);
    for kind in [Kind::Hello, Kind::Readings, Kind::Reply] {
        assert!(Key::new(&[1; 16]).open(Frame { body: frame.body, ..frame }, kind, &[]).is_none());
    }
}

/// Each run of the input is a step, and then a reply with a salt that the session might believe.
fn as_device(input: &[u8]) {
    let mut session = Session::<u8, 64, 96>::new("d", "t", 0);
    let (mut now_ms, mut queued, mut answer_salt, mut ticket_salt) = (0, 0, 0, 0);
    for run in input.split(|&byte| byte == 0xff).take(40) {
        let Some((step, body)) = run.split_first() else { continue };
        now_ms += u64::from(step >> 4) * 500;
        queued += u32::from(step & 4 != 0 && session.queue(step, now_ms).is_ok());
        if step & 8 != 0 {
            session.link_lost();
        }
        while let Some(bytes) = session.transmit(now_ms) {
            for frame in bytes.to_vec().split_mut(|&byte| byte == 0).filter_map(Frame::open) {
                answer_salt = if Hello::parse(&frame).is_some() { frame.crc } else { answer_salt };
            }
        }
        if let Some(Reply::<Ticket>::Welcome { ticket, .. }) = Reply::parse(body) {
            ticket_salt = ticket.salt();
        }
        let bytes = match [0, answer_salt, ticket_salt].get(usize::from(step & 3)) {
            Some(salt) => framed(body, *salt),
            None => body.to_vec(),
        };
        session.receive(&bytes, now_ms).ok();
        assert!(session.unacknowledged() <= queued);
    }
}

fn framed(body: &[u8], salt: u32) -> Vec<u8> {
    let checked = [body, &(crc32(body) ^ salt).to_le_bytes()].concat();
    let runs = checked.split(|&byte| byte == 0).flat_map(|run| [&[(run.len() + 1) as u8], run].concat());
    runs.chain([0]).collect()
}
