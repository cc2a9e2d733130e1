//! How long a partition is without a leader, and a stock client without acknowledgements.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use clap::ValueEnum;
use dormouse_base::wall_clock_ms;
use dormouse_harness::Client;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};

use crate::brokers::{Broker, Contender, NODES};
use crate::network::Network;
use crate::writer::Writer;
use crate::{Site, name_of};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// The clusters to run it against
    #[arg(long, value_delimiter = ',', default_value = "dormouse,kafka")]
    brokers: Vec<Contender>,
    /// What happens to the leader
    #[arg(long, value_delimiter = ',', default_value = "kill,cut,pause")]
    faults: Vec<Fault>,
    /// What else the leader is
    #[arg(long, value_delimiter = ',', default_value = "plain,controller")]
    victims: Vec<Victim>,
    /// How often each case is run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// How long to wait for a recovery
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = humantime::parse_duration)]
    patience: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fault {
    /// SIGKILL
    Kill,
    /// It reaches its clients, and not its peers
    Cut,
    /// SIGSTOP, so that it is silent to all
    Pause,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Victim {
    /// Another node is the controller
    Plain,
    /// It is the controller too
    Controller,
}

/// Milliseconds from the fault, if it happened within the patience.
#[derive(Default)]
struct Recovery {
    new_leader_ms: Option<i64>,
    resumed_ms: Option<i64>,
}

pub fn run(options: &Options, site: &Site) {
    let network = Network::enter();
    println!("| Broker | Fault | Victim | New leader, s | Writes resume, s |\n|---|---|---|--:|--:|");
    for &contender in &options.brokers {
        let mut broker = Broker::new(contender, site);
        NODES.into_iter().for_each(|id| network.spawn(&mut broker, id));
        for (&fault, &victim) in
            options.faults.iter().flat_map(|it| options.victims.iter().map(move |by| (it, by)))
        {
            let trial = |_| trial(&mut broker, &network, fault, victim, options.patience);
            let recoveries: Vec<_> = (0..options.repeats).map(trial).collect();
            let cell = |time_ms: fn(&Recovery) -> Option<i64>| {
                let late = || format!("over {}", options.patience.as_secs());
                let text = |it| time_ms(it).map_or_else(late, |ms| format!("{:.2}", ms as f64 / 1e3));
                recoveries.iter().map(text).collect::<Vec<_>>().join(", ")
            };
            let resumed = if fault == Fault::Pause { String::new() } else { cell(|it| it.resumed_ms) };
            let case = [name_of(contender), name_of(fault), name_of(victim)].join(" | ");
            println!("| {case} | {} | {resumed} |", cell(|it| it.new_leader_ms));
        }
    }
}

/// Each has a new topic and a new client, and leaves the cluster healed.
fn trial(
    broker: &mut Broker,
    network: &Network,
    fault: Fault,
    victim: Victim,
    patience: Duration,
) -> Recovery {
    broker.wait_until_serving();
    let (controller, topic) = (broker.controller(), format!("trial-{}", wall_clock_ms()));
    let id = if victim == Victim::Controller { controller } else { controller % 3 + 1 };
    broker.create_topic(&topic, 1, id);
    let writer = Writer::start(broker, &topic);
    // So that faults fall anywhere between two heartbeats.
    sleep(Duration::from_millis(fastrand::u64(..1_000)));
    let others = NODES.into_iter().filter(|&other| other != id);
    let others: Vec<_> = others.map(|other| broker.addresses(other)[0]).collect();
    let leader = Client::connect(others[0]).partition(&topic, 0).unwrap().leader_id.0;
    assert_eq!((leader, broker.controller()), (id, controller), "the cluster has changed by itself");

    let began_ms = wall_clock_ms();
    match fault {
        Fault::Kill => broker.kill(id),
        Fault::Cut => network.cut_off(broker, id),
        Fault::Pause => broker.process(id).pause(),
    }
    let (struck_ms, mut recovery) = (wall_clock_ms(), Recovery::default());
    // A client whose broker is silent waits for its own timeout, which says nothing of the cluster.
    let is_over =
        |it: &Recovery| it.new_leader_ms.is_some() && (it.resumed_ms.is_some() || fault == Fault::Pause);
    while !is_over(&recovery) && wall_clock_ms() - began_ms < patience.as_millis() as i64 {
        sleep(POLL_INTERVAL);
        if recovery.new_leader_ms.is_none() && others.iter().any(|&other| leads(other, &topic)) {
            recovery.new_leader_ms = Some(wall_clock_ms() - began_ms);
        }
        let first = writer.deliveries().into_iter().find(|it| it.sent_ms > struck_ms);
        recovery.resumed_ms = first.map(|it| it.acknowledged_ms - began_ms);
    }

    drop(writer);
    match fault {
        Fault::Kill => network.spawn(broker, id),
        Fault::Cut => network.heal(),
        Fault::Pause => broker.process(id).resume(),
    }
    broker.wait_until_serving();
    broker.wait_until_in_sync(&topic, 0);
    recovery
}

/// A node that is out of touch for a moment hangs up.
fn leads(node: SocketAddr, topic: &str) -> bool {
    let topic = ListOffsetsTopic::default().with_name(TopicName(topic.to_owned().into()));
    let topic = topic.with_partitions(vec![ListOffsetsPartition::default().with_timestamp(-1)]);
    let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
    Client::connect(node).try_call(&request, 6).is_ok_and(|it| it.topics[0].partitions[0].error_code == 0)
}
