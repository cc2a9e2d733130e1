//! The spool, on a NOR flash that loses power in the middle of writes, against a real gateway.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use dormouse_client::{Bookmark, Error, Outbox, QueueError, Spool, SpoolError};
use embedded_storage_async::nor_flash::{
    ErrorType, MultiwriteNorFlash, NorFlash, NorFlashErrorKind, ReadNorFlash,
};
use fastrand::Rng;
use smol::future::{block_on, poll_once, yield_now};

use super::*;

const PAGE_BYTES: usize = 256;
const FLASH_BYTES: usize = 8 * PAGE_BYTES;

struct Nor {
    bytes: RefCell<Vec<u8>>,
    /// How many more bytes change before the power goes.
    fuse: Cell<usize>,
}

impl Nor {
    fn new() -> Self {
        Self { bytes: vec![0xff; FLASH_BYTES].into(), fuse: usize::MAX.into() }
    }

    fn change(&self, at: usize, change: impl FnOnce(u8) -> u8) -> Result<(), NorFlashErrorKind> {
        self.fuse.set(self.fuse.get().checked_sub(1).ok_or(NorFlashErrorKind::Other)?);
        let byte = &mut self.bytes.borrow_mut()[at];
        *byte = change(*byte);
        Ok(())
    }
}

impl ErrorType for &Nor {
    type Error = NorFlashErrorKind;
}

impl ReadNorFlash for &Nor {
    const READ_SIZE: usize = 1;

    async fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        bytes.copy_from_slice(&self.bytes.borrow()[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn capacity(&self) -> usize {
        FLASH_BYTES
    }
}

impl NorFlash for &Nor {
    const WRITE_SIZE: usize = 4;
    const ERASE_SIZE: usize = PAGE_BYTES;

    async fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        (from..to).try_for_each(|at| self.change(at as usize, |_| 0xff))?;
        yield_now().await;
        Ok(())
    }

    async fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        (offset as usize..).zip(bytes).try_for_each(|(at, new)| self.change(at, |old| old & new))?;
        yield_now().await;
        Ok(())
    }
}

impl MultiwriteNorFlash for &Nor {}

type Small<'a, T = Reading> = Spool<'static, T, &'a Nor, 64, 96>;

fn open<T: Serialize + Schema>(nor: &Nor, boot: u32) -> Result<Small<'_, T>, SpoolError> {
    block_on(Spool::open(Session::new("d", TOPIC, boot), nor, 0..FLASH_BYTES as u32))
}

/// The output of `work`, unless it is cancelled part of the way, as one in eight are.
fn unless_cancelled<T>(random: &mut Rng, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, polls) = (Box::pin(work), if random.u8(..8) == 0 { random.u32(1..4) } else { u32::MAX });
    (0..polls).find_map(|_| block_on(poll_once(&mut work)))
}

/// Returns how many round trips it took.
fn drain(gateway: &Gateway, spool: &mut impl Outbox) -> u32 {
    let (mut link, mut round_trips) = (gateway.link(), 0);
    while let Some(frames) = block_on(spool.transmit(0)).unwrap() {
        gateway.receive(&mut link, frames);
        spool.receive(&gateway.reply(&mut link), 0).unwrap();
        round_trips += 1;
    }
    assert_eq!(spool.unacknowledged(), 0);
    round_trips
}

#[test]
fn a_full_spool_says_so_and_its_readings_outlast_a_reset() {
    let (gateway, nor) = (Gateway::new(), Nor::new());
    let mut spool = open(&nor, 0).unwrap();
    block_on(spool.queue_at(&whole(0), 5)).unwrap();
    let taken = (1..).find(|&count| block_on(spool.queue(&whole(count), 0)).is_err()).unwrap();
    assert_eq!(block_on(spool.queue(&whole(taken), 0)), Err(SpoolError::NotQueued(QueueError::Full)));
    assert!(matches!(open::<f32>(&nor, 1), Err(SpoolError::OtherFirmware)));

    let mut spool = open(&nor, 1).unwrap();
    assert!(spool.unacknowledged() == taken && taken > 50);
    drain(&gateway, &mut spool);
    block_on(spool.queue(&whole(taken), 0)).unwrap();
    drain(&gateway, &mut spool);
    assert!(gateway.counts(TOPIC).into_iter().eq(0..=taken));
    let stored = gateway.stored(TOPIC);
    let is_marked = stored.iter().map(|record| record.json.contains(r#""age_unknown":true"#));
    assert!(is_marked.eq((0..=taken).map(|count| (1..taken).contains(&count))));
    assert_eq!((stored[0].timestamp_ms, stored[1].timestamp_ms), (5, NOW_MS));
    assert!(open::<f32>(&nor, 2).is_ok(), "an empty spool takes any type");
}

#[test]
fn a_reading_that_rots_in_flash_is_a_dead_letter_and_the_rest_arrive_once() {
    let (gateway, nor) = (Gateway::new(), Nor::new());
    let mut spool = open(&nor, 0).unwrap();
    (0..20).for_each(|count| block_on(spool.queue_at(&whole(count), 0x5500 + u64::from(count))).unwrap());
    let at = nor.bytes.borrow().windows(3).position(|bytes| bytes == [1, 7, 0x55]).unwrap();
    nor.change(at + 2, |byte| byte & 0xf0).unwrap();
    drain(&gateway, &mut open::<Reading>(&nor, 1).unwrap());
    assert!(gateway.counts(TOPIC).into_iter().eq((0..20).filter(|&count| count != 7)));
    assert_eq!(gateway.stored(DEAD_LETTERS).len(), 1);
}

#[test]
fn a_spool_that_sleeps_with_a_bookmark_needs_one_round_trip() {
    let (gateway, nor, mut bookmark) = (Gateway::new(), Nor::new(), Bookmark::EMPTY);
    let round_trips = [0, 1, 2].map(|boot| {
        let mut session = Session::<Reading, 64, 128>::new("d", TOPIC, boot);
        session.resume(&mut bookmark);
        let mut spool = block_on(Spool::open(session, &nor, 0..FLASH_BYTES as u32)).unwrap();
        block_on(spool.queue(&whole(boot), 0)).unwrap();
        let round_trips = drain(&gateway, &mut spool);
        spool.suspend(&mut bookmark);
        round_trips
    });
    assert_eq!((round_trips, gateway.counts(TOPIC)), ([2, 1, 1], vec![0, 1, 2]));
}

/// Lives until its flash fails, or it has taken its steps.
fn live(spool: &mut Small, gateway: &Gateway, random: &mut Rng, next: &mut u32, taken: &mut BTreeSet<u32>) {
    let mut link = gateway.link();
    for now_ms in (0..random.u64(..60)).map(|step| step * 3000) {
        if random.bool() {
            *next += 1;
            match unless_cancelled(random, spool.queue(&whole(*next), now_ms)) {
                Some(Ok(())) => _ = taken.insert(*next),
                None | Some(Err(SpoolError::NotQueued(QueueError::Full))) => {}
                Some(Err(error)) => return assert_eq!(error, SpoolError::Flash),
            }
        }
        match unless_cancelled(random, spool.transmit(now_ms)).unwrap_or(Ok(None)) {
            Ok(Some(frames)) if random.u8(..6) > 0 => gateway.receive(&mut link, frames),
            Ok(_) => {}
            Err(error) => return assert_eq!(error, Error::Flash),
        }
        let reply = gateway.reply(&mut link);
        if random.u8(..6) > 0 {
            spool.receive(&reply, now_ms).unwrap();
        }
        assert_eq!(spool.take_in_doubt(), 0);
    }
}

#[test]
fn a_spooled_reading_arrives_once_through_torn_writes_cancellations_resets_and_power_cuts() {
    for seed in seeds(20) {
        let mut random = Rng::with_seed(seed);
        let (mut gateway, nor) = (Gateway::start(SimDisk::new(seed), Gateway::config()), Nor::new());
        let (mut next, mut taken, mut bookmark) = (0, BTreeSet::new(), Bookmark::EMPTY);
        for boot in 1..20 {
            nor.fuse.set(random.usize(..1200));
            let mut session = Session::new("d", TOPIC, boot);
            session.resume(&mut bookmark);
            match block_on(Small::open(session, &nor, 0..FLASH_BYTES as u32)) {
                Ok(mut spool) => {
                    live(&mut spool, &gateway, &mut random, &mut next, &mut taken);
                    spool.suspend(&mut bookmark);
                }
                Err(error) => assert_eq!((error, nor.fuse.get()), (SpoolError::Flash, 0), "seed {seed}"),
            }
            if random.u8(..10) == 0 {
                gateway.cut_power();
            }
        }
        nor.fuse.set(usize::MAX);
        drain(&gateway, &mut open::<Reading>(&nor, 0).unwrap());
        let counts = gateway.counts(TOPIC);
        assert!(counts.is_sorted_by(|a, b| a < b), "seed {seed}: doubled or out of order: {counts:?}");
        assert!(taken.is_subset(&counts.into_iter().collect()), "seed {seed}: a reading is lost");
        assert!(taken.len() > 20 && gateway.stored(DEAD_LETTERS).is_empty(), "seed {seed}");
    }
}
