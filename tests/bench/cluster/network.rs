//! A private network in which a node can be cut off from its peers, and not from its clients.
//!
//! All share the loopback address, so the firewall knows a node's calls by the group that it runs in.

use std::env;
use std::process::Command;

use dormouse_harness::run;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, getgid, setgid};

use crate::brokers::{Broker, NODES};

const FIRST_GROUP: u32 = 61_000;

/// Only this thread, and the threads and processes that it starts, are in it.
pub struct Network(());

impl Network {
    pub fn enter() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
        let network = Self(());
        network.configure("ip", "link set lo up");
        // Dropped on arrival, since a sender would be told of a packet that is dropped as it leaves.
        network.configure(
            "nft",
            "add table ip cut ; add chain ip cut leaving { type filter hook output priority 0 ; } ; \
             add chain ip cut arriving { type filter hook input priority 0 ; }",
        );
        network
    }

    /// Starts a node in its own group.
    pub fn spawn(&self, broker: &mut Broker, id: i32) {
        let own = getgid();
        setgid(Gid::from_raw(group_of(id))).unwrap();
        broker.spawn(id);
        setgid(own).unwrap();
    }

    /// Drops every packet of the calls from `victim` to the other nodes, and of theirs to it.
    pub fn cut_off(&self, broker: &Broker, victim: i32) {
        let mut rules = String::from("add rule ip cut arriving meta mark 1 drop");
        let others = NODES.into_iter().filter(|&id| id != victim);
        for (from, to) in others.flat_map(|other| [(victim, other), (other, victim)]) {
            for address in broker.addresses(to) {
                let (group, port) = (group_of(from), address.port());
                rules += &format!(
                    " ; add rule ip cut leaving meta skgid {group} tcp dport {port} meta mark set 1"
                );
            }
        }
        self.configure("nft", &rules);
    }

    pub fn heal(&self) {
        self.configure("nft", "flush table ip cut");
    }

    fn configure(&self, program: &str, arguments: &str) {
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin";
        run(Command::new(program).args(arguments.split_whitespace()).env("PATH", path), "").success();
    }
}

fn group_of(id: i32) -> u32 {
    FIRST_GROUP + id as u32
}
