//! The clients of one round: franz-go's producer and group, and four devices.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use dormouse_client::{Tcp, Udp};
use dormouse_harness::peer_path;
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::Cluster;
use crate::devices;
use crate::ledger::{KAFKA, Ledger, SharedLedger};
use crate::log::{self, note};
use crate::network::{KAFKA_PORT, NODES, address};

pub struct Load {
    ledger: SharedLedger,
    franz: Child,
    devices: Vec<JoinHandle<()>>,
    is_stopping: Arc<AtomicBool>,
}

impl Load {
    /// Writers are numbered from ten times the round.
    pub fn start(round: u32, ledger: &SharedLedger) -> Self {
        ledger.lock().unwrap().latest.clear();
        ledger.lock().unwrap().is_flushed = false;
        let mut franz = Command::new(peer_path("franz"))
            .args(["history", "-broker", &NODES.map(|node| address(node, KAFKA_PORT)).join(",")])
            .args(["-topic", KAFKA.0, "-partitions", &KAFKA.1.to_string()])
            .args(["-writer", &(round * 10).to_string()])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        log::follow("franz".into(), franz.stderr.take().unwrap());
        let (lines, listener) = (BufReader::new(franz.stdout.take().unwrap()).lines(), ledger.clone());
        thread::spawn(move || lines.for_each(|line| listener.lock().unwrap().hear(&line.unwrap())));

        let is_stopping = Arc::<AtomicBool>::default();
        let device = |number| {
            let (writer, ledger, is_stopping) = (round * 10 + number, ledger.clone(), is_stopping.clone());
            thread::spawn(move || match number % 2 {
                0 => devices::send::<Tcp>("tcp", writer, ledger, is_stopping),
                _ => devices::send::<Udp>("udp", writer, ledger, is_stopping),
            })
        };
        Self { ledger: ledger.clone(), franz, devices: (1..=4).map(device).collect(), is_stopping }
    }

    /// Waits until each writer has had something acknowledged that it has yet to send,
    /// and the group has committed more in each partition.
    pub fn wait_for_progress(&self, cluster: &mut Cluster) {
        let began = Instant::now();
        let (latest, committed) = self.read(|it| (it.latest.clone(), it.committed.clone()));
        let stuck = |now: &Ledger| -> Vec<_> {
            let writers = now.latest.iter().filter(|(key, it)| it.1 <= latest.get(key).map(|then| then.0));
            let group = (0..KAFKA.1).filter(|it| now.committed.get(it) <= committed.get(it).or(Some(&0)));
            let writers = writers.map(|((place, writer), _)| format!("writer {writer} in {place:?}"));
            writers.chain(group.map(|partition| format!("the group in partition {partition}"))).collect()
        };
        let has_moved = cluster.comes_true(|_| self.read(stuck).is_empty());
        assert!(has_moved, "no progress after healing: {:?}", self.read(stuck));
        note("nemesis", "every client has made progress");
        let mut ledger = self.ledger.lock().unwrap();
        ledger.longest_recovery = ledger.longest_recovery.max(began.elapsed());
    }

    /// Ends the writing. Returns the program whose group still reads.
    pub fn finish(self, cluster: &mut Cluster) -> Child {
        self.is_stopping.store(true, Ordering::Relaxed);
        kill_process(Pid::from_child(&self.franz), Signal::TERM).unwrap();
        let is_answered =
            || self.read(|it| it.is_flushed) && self.devices.iter().all(JoinHandle::is_finished);
        assert!(cluster.comes_true(|_| is_answered()), "the last writes are not answered");
        self.devices.into_iter().for_each(|device| device.join().unwrap());
        self.franz
    }

    fn read<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        let ledger = self.ledger.lock().unwrap();
        ledger.assert_no_complaint();
        look(&ledger)
    }
}
