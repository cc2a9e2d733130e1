//! Stock Kafka clients behind one interface. Each runs on its default settings, apart from what a test names.

use std::net::SocketAddr;
use std::process::Command;

use dormouse_harness::{java_tool, peer_path, run};

/// The header that every client puts on every record.
pub const HEADER: (&str, &str) = ("site", "lab");

pub trait Peer {
    /// Sends `KEY<tab>VALUE` lines, with [`HEADER`].
    fn produce(&self, topic: &str, codec: Option<&str>, lines: &str);

    /// Reads partition 0 from its start or from a time, as lines of offset, timestamp, `name=value` headers,
    /// key and value, with tabs between them.
    fn consume(&self, topic: &str, from_time_ms: Option<i64>, count: usize) -> String;
}

pub trait Admin {
    fn create_topic(&self, topic: &str, partitions: usize);
    fn delete_topic(&self, topic: &str);
}

/// Kafka's Java client, through Kafka's own command-line tools.
pub struct Java(pub SocketAddr);

impl Java {
    fn run(&self, tool: &str, topic: &str, arguments: &str, input: &str) -> String {
        let mut command = java_tool(&format!("org.apache.kafka.tools.{tool}"));
        command.args(["--bootstrap-server", &self.0.to_string(), "--topic", topic]);
        run(command.args(arguments.split_whitespace()), input).success()
    }

    /// Runs the console consumer on partition 0, with `arguments`, until it has shown `count` records.
    pub fn console_consumer(&self, topic: &str, count: usize, arguments: &str) -> String {
        self.run(
            "consumer.ConsoleConsumer",
            topic,
            &format!("--partition 0 --max-messages {count} {arguments}"),
            "",
        )
    }
}

impl Peer for Java {
    fn produce(&self, topic: &str, codec: Option<&str>, lines: &str) {
        let codec = codec.map(|codec| format!("--compression-codec {codec}")).unwrap_or_default();
        let arguments =
            format!("--reader-property parse.key=true --reader-property parse.headers=true {codec}");
        let input: String =
            lines.lines().map(|line| format!("{}:{}\t{line}\n", HEADER.0, HEADER.1)).collect();
        self.run("ConsoleProducer", topic, &arguments, &input);
    }

    fn consume(&self, topic: &str, from_time_ms: Option<i64>, count: usize) -> String {
        let offset = from_time_ms.map_or("earliest".to_owned(), |time_ms| {
            let answer = self.run("GetOffsetShell", topic, &format!("--time {time_ms}"), "");
            answer.trim().rsplit(':').next().unwrap().to_owned()
        });
        let shown = ["timestamp", "offset", "headers", "key"]
            .map(|part| format!("--formatter-property print.{part}=true"));
        let output = self.console_consumer(topic, count, &format!("--offset {offset} {}", shown.join(" ")));
        let reformat = |line: &str| {
            let [timestamp, offset, headers, rest] = line.splitn(4, '\t').collect::<Vec<_>>()[..] else {
                panic!("the console consumer printed {line:?}");
            };
            let (offset, timestamp) = (offset.replace("Offset:", ""), timestamp.replace("CreateTime:", ""));
            format!(
                "{offset}\t{timestamp}\t{}\t{rest}\n",
                headers.replace("NO_HEADERS", "").replace(':', "=")
            )
        };
        output.lines().map(reformat).collect()
    }
}

impl Admin for Java {
    fn create_topic(&self, topic: &str, partitions: usize) {
        self.run("TopicCommand", topic, &format!("--create --partitions {partitions}"), "");
    }

    fn delete_topic(&self, topic: &str) {
        self.run("TopicCommand", topic, "--delete", "");
    }
}

/// librdkafka, through kcat.
pub struct Kcat(pub SocketAddr);

impl Kcat {
    fn command(&self, mode: &str, topic: &str) -> Command {
        let mut command = Command::new("kcat");
        command.args([mode, "-b", &self.0.to_string(), "-t", topic]);
        command
    }
}

impl Peer for Kcat {
    fn produce(&self, topic: &str, codec: Option<&str>, lines: &str) {
        let mut command = self.command("-P", topic);
        command.args(["-K", "\t", "-H", &format!("{}={}", HEADER.0, HEADER.1)]);
        run(command.args(codec.map(|codec| format!("-z{codec}"))), lines).success();
    }

    fn consume(&self, topic: &str, from_time_ms: Option<i64>, count: usize) -> String {
        let mut command = self.command("-C", topic);
        command.args(["-c", &count.to_string(), "-f", "%o\t%T\t%h\t%k\t%s\n"]);
        run(command.args(from_time_ms.map(|time_ms| format!("-os@{time_ms}"))), "").success()
    }
}

/// franz-go, through the program in `tests/peers/franz`.
pub struct Franz(pub SocketAddr);

impl Franz {
    fn run(&self, action: &str, topic: &str, flags: &[String], input: &str) -> String {
        let mut command = Command::new(peer_path("franz"));
        run(command.args([action, "-broker", &self.0.to_string(), "-topic", topic]).args(flags), input)
            .success()
    }
}

impl Peer for Franz {
    fn produce(&self, topic: &str, codec: Option<&str>, lines: &str) {
        let flags = [format!("-codec={}", codec.unwrap_or("")), format!("-header={}={}", HEADER.0, HEADER.1)];
        self.run("produce", topic, &flags, lines);
    }

    fn consume(&self, topic: &str, from_time_ms: Option<i64>, count: usize) -> String {
        let flags = [format!("-count={count}"), format!("-from-time={}", from_time_ms.unwrap_or(-1))];
        self.run("consume", topic, &flags, "")
    }
}

impl Admin for Franz {
    fn create_topic(&self, topic: &str, partitions: usize) {
        self.run("create", topic, &[format!("-partitions={partitions}")], "");
    }

    fn delete_topic(&self, topic: &str) {
        self.run("delete", topic, &[], "");
    }
}
