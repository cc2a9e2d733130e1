//! Each common client, on its default settings, lives through one story against Dormouse.
//!
//! A small program for each takes an action, a broker and a topic:
//!
//! - `produce` sends each `KEY<tab>VALUE` line of standard input.
//! - `consume` joins the group that has the topic's name, prints each value as a line, and leaves at SIGTERM.
//! - `administer` prints what it finds of the cluster, the group and the topic, and deletes the last two. Then it makes
//!   the topic "made" with two partitions, raises that to three, changes its `retention.ms`, and prints that.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;
use std::thread;

use dormouse_harness::{Client, Gateway, Process, java_tool, peer_path, run, wait_until};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest, OffsetCommitRequest,
    OffsetFetchRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use crate::DORMOUSE;

const TOPIC: &str = "readings";
const NAME: StrBytes = StrBytes::from_static_str(TOPIC);
const PARTITIONS: i32 = 4;
const ROUND: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    /// Kafka's console tools. `tools.rs` has the others.
    Java,
    Kcat,
    ConfluentKafkaPython,
    KafkaPython,
    FranzGo,
    Sarama,
    KafkaJs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Classic,
    Consumer,
}

#[test]
fn every_client_produces_consumes_in_a_group_and_administers() {
    use Program::*;
    let classic = [Java, Kcat, ConfluentKafkaPython, KafkaPython, FranzGo, Sarama, KafkaJs]
        .map(|it| (it, Protocol::Classic));
    let new = [Java, ConfluentKafkaPython].map(|it| (it, Protocol::Consumer));
    // All at once, since each mostly waits for its client's timers.
    thread::scope(|scope| {
        for (program, protocol) in classic.into_iter().chain(new) {
            let story = thread::Builder::new().name(format!("{program:?}, {protocol:?}"));
            story.spawn_scoped(scope, move || Story::new(program, protocol).play()).unwrap();
        }
    });
}

impl Program {
    fn command(self, action: &str, broker: SocketAddr, protocol: Protocol) -> Command {
        let script = |interpreter, path| {
            let mut command = Command::new(interpreter);
            command.env("PYTHONPATH", peer_path("python")).env("NODE_PATH", peer_path("node_modules"));
            command.arg(format!("{}/tests/peers/{path}", env!("CARGO_MANIFEST_DIR")));
            command
        };
        let usual = format!(
            "{action} {broker} {TOPIC} {}",
            if protocol == Protocol::Consumer { "consumer" } else { "" }
        );
        let tool = format!("--bootstrap-server {broker} --topic {TOPIC}");
        let (mut command, arguments) = match (self, action) {
            (Self::Java, "produce") => (
                java_tool("org.apache.kafka.tools.ConsoleProducer"),
                format!("{tool} --reader-property parse.key=true"),
            ),
            (Self::Java, _) => (
                java_tool("org.apache.kafka.tools.consumer.ConsoleConsumer"),
                match protocol {
                    Protocol::Classic => format!("{tool} --group {TOPIC}"),
                    Protocol::Consumer => {
                        format!("{tool} --group {TOPIC} --command-property group.protocol=consumer")
                    }
                },
            ),
            (Self::Kcat, "produce") => (Command::new("kcat"), format!("-b {broker} -P -K \\t -t {TOPIC}")),
            (Self::Kcat, _) => (Command::new("kcat"), format!("-b {broker} -E -u -G {TOPIC} {TOPIC}")),
            (Self::FranzGo, _) => (
                Command::new(peer_path("franz")),
                format!("{} -broker {broker} -topic {TOPIC}", action.replace("consume", "group")),
            ),
            (Self::Sarama, _) => (Command::new(peer_path("sarama")), usual),
            (Self::ConfluentKafkaPython, _) => (script("python3", "python/confluent.py"), usual),
            (Self::KafkaPython, _) => (script("python3", "python/pure.py"), usual),
            (Self::KafkaJs, _) => (script("node", "node/client.js"), usual),
        };
        command.args(arguments.split_whitespace());
        command
    }
}

struct Story {
    program: Program,
    protocol: Protocol,
    gateway: Gateway,
    sent: usize,
}

impl Story {
    fn new(program: Program, protocol: Protocol) -> Self {
        let story = Self { program, protocol, gateway: Gateway::new(DORMOUSE).started(), sent: 0 };
        story.client().create_topic(TOPIC, PARTITIONS);
        // Without offsets, most clients would start from wherever the end is when they first look.
        let start = |index| OffsetCommitRequestPartition::default().with_partition_index(index);
        let topic = OffsetCommitRequestTopic::default().with_name(TopicName(NAME));
        let request = OffsetCommitRequest::default().with_group_id(GroupId(NAME));
        story
            .client()
            .call(&request.with_topics(vec![topic.with_partitions((0..PARTITIONS).map(start).collect())]), 8);
        story
    }

    fn play(mut self) {
        let first = Process::spawn(&mut self.command("consume"), "");
        self.round(&[&first]);
        let second = Process::spawn(&mut self.command("consume"), "");
        self.round(&[&first, &second]);
        self.gateway.restart();
        self.round(&[&first, &second]);
        let mut read = first.terminate().stdout;
        self.round(&[&second]);
        read += &second.terminate().stdout;

        let mut read: Vec<usize> = read.lines().map(|line| line.parse().expect(line)).collect();
        read.sort_unstable();
        assert!(read.iter().copied().eq(0..self.sent), "each record must be read once: {read:?}");
        if !matches!(self.program, Program::Java | Program::Kcat) {
            self.administer();
        }
    }

    /// Sends records once the group has settled. Each member must get some, and all must be committed.
    fn round(&mut self, members: &[&Process]) {
        let count = members.len();
        wait_until(&format!("the group is stable, with {count} members"), || {
            self.stable_members() == Some(count)
        });
        let numbers = self.sent..self.sent + ROUND;
        let lines: String = numbers.clone().map(|number| format!("{number}\t{number}\n")).collect();
        run(&mut self.command("produce"), lines).success();
        self.sent = numbers.end;
        wait_until("the group has committed every record", || self.committed() == self.sent as i64);
        let share = |member: &&Process| -> BTreeSet<usize> {
            member
                .stdout()
                .lines()
                .filter_map(|line| line.parse().ok())
                .filter(|it| numbers.contains(it))
                .collect()
        };
        wait_until("the members have printed them", || members.iter().flat_map(share).count() >= ROUND);
        assert!(
            members.iter().all(|member| !share(member).is_empty()),
            "a member got nothing of {numbers:?}"
        );
    }

    fn administer(&self) {
        wait_until("the last member has left", || self.stable_members() == Some(0));
        let (shown, sent) = (run(&mut self.command("administer"), "").success(), self.sent);
        assert_eq!(
            shown,
            format!(
                "brokers 1\ngroups {TOPIC}\nmembers 0\ncommitted {sent}\nrecords {sent}\nretention.ms 2000000\n"
            )
        );
        let mut client = self.client();
        assert_eq!([TOPIC, "made"].map(|topic| client.partition_count(topic)), [None, Some(3)]);
        assert_eq!(client.call(&ListGroupsRequest::default(), 4).groups, []);
    }

    /// How many members the group has in this story's protocol, unless it is rebalancing.
    fn stable_members(&self) -> Option<usize> {
        let (state, count) = match self.protocol {
            Protocol::Classic => {
                let request = DescribeGroupsRequest::default().with_groups(vec![GroupId(NAME)]);
                let group = self.client().call(&request, 5).groups.remove(0);
                (group.group_state, group.members.len())
            }
            Protocol::Consumer => {
                let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![GroupId(NAME)]);
                let group = self.client().call(&request, 0).groups.remove(0);
                (group.group_state, group.members.len())
            }
        };
        ["Stable", "Empty"].contains(&&*state).then_some(count)
    }

    fn committed(&self) -> i64 {
        let request = OffsetFetchRequest::default().with_group_id(GroupId(NAME)).with_topics(None);
        let topics = self.client().call(&request, 7).topics;
        topics.iter().flat_map(|topic| &topic.partitions).map(|partition| partition.committed_offset).sum()
    }

    fn command(&self, action: &str) -> Command {
        self.program.command(action, self.gateway.address(), self.protocol)
    }

    /// A new one each time, since the gateway restarts.
    fn client(&self) -> Client {
        // It is polled, and thousands of connections a second would use up the machine's ports.
        thread::sleep(std::time::Duration::from_millis(50));
        Client::connect(self.gateway.address())
    }
}
