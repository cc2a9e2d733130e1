//! Routes, their limits, and the commands that watch and steer them, with another Dormouse as the centre.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use dormouse_harness::{Client, Gateway, Outcome, Port, Record, run, wait_until};
use dormouse_records::{Codec, partition_for_key};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::storage::fill;
use crate::{DORMOUSE, dormouse, running_gateway};

/// A gateway with a configuration file.
struct Site {
    gateway: Gateway,
    config: NamedTempFile,
}

impl Site {
    fn stopped() -> Self {
        let config = NamedTempFile::new().unwrap();
        Self { gateway: Gateway::new(DORMOUSE).with("--config", config.path().display()), config }
    }

    fn new(config: &str) -> Self {
        let mut site = Self::stopped();
        site.restart(config);
        site
    }

    fn restart(&mut self, config: &str) {
        fs::write(self.config.path(), config).unwrap();
        self.gateway.restart();
    }

    fn write(&self, topic: &str, values: &[&str]) {
        self.command(&format!("produce {topic}"), &values.join("\n")).success();
    }

    fn command(&self, arguments: &str, input: &str) -> Outcome {
        run(&mut dormouse(&format!("{arguments} --broker {}", self.gateway.address())), input)
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.command("status --json", "").success()).unwrap()
    }

    fn route(&self, field: &str) -> Value {
        self.status()["routes"][0][field].clone()
    }

    fn wait_until_delivered(&self) {
        let is_done = |route: &Value| route["backlog_records"] == 0;
        wait_until("the backlog is gone", || self.status()["routes"].as_array().unwrap().iter().all(is_done));
    }

    fn wait_for_problem(&self, text: &str) {
        wait_until(text, || self.command("status", "").success().contains(text));
    }
}

fn route(upstream: SocketAddr, settings: &str) -> String {
    format!("[[route]]\nupstream = '{upstream}'\ndelay = '10ms'\nclock-wait = '0s'\n{settings}\n")
}

fn records(centre: &Gateway, topic: &str) -> Vec<Record> {
    Client::connect(centre.address()).read(topic, 0, 0)
}

/// Each value, with a `*` if it is marked with its origin.
fn seen(centre: &Gateway, topic: &str) -> Vec<String> {
    let show = |record: Record| record.value + if record.headers.is_empty() { "" } else { "*" };
    records(centre, topic).into_iter().map(show).collect()
}

fn topics(gateway: &Gateway) -> String {
    run(&mut dormouse(&format!("topics list --broker {}", gateway.address())), "").success()
}

fn copy_folder(from: &Path, to: &Path) {
    fs::read_dir(to).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

/// Lines that no compressor shrinks by much, of 100 bytes each.
fn noise(lines: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    (1..=lines * 100).map(|at| if at % 100 == 0 { '\n' } else { random.alphanumeric() }).collect()
}

#[test]
fn each_route_takes_its_own_topics_and_a_dead_one_holds_up_nobody() {
    let (plant, mut cloud) = (running_gateway(), Gateway::new(DORMOUSE));
    let site = Site::new(&format!(
        "gateway-name = 'north shed'\n{}{}",
        route(plant.address(), "name = 'plant'\ntopics = ['line.*']\nexclude = ['*.raw']\nCodec = 'ZSTD'"),
        route(
            cloud.address(),
            "name = 'cloud'\nrename = '{gateway}.{topic}'\norigin_header = true\ntopics = ['line.a']"
        ),
    ));
    let value = "a".repeat(200);
    ["line.a", "line.raw", "other"].iter().for_each(|topic| site.write(topic, &[&value]));
    wait_until("the plant has it", || site.route("backlog_records") == 0);
    assert_eq!((&*topics(&plant), records(&plant, "line.a")[0].codec), ("line.a\n", Codec::Zstd));
    let text = site.command("status", "").success();
    assert!(text.contains("not connected: cannot reach") && text.contains("1 records, about"), "{text}");
    site.command("topics delete line.a", "").failure(&["not been mirrored"]);
    site.command("topics delete other", "").success();
    site.command("uplink release", "").failure(&["--route: plant, cloud"]);

    cloud.restart();
    site.wait_until_delivered();
    let (name, origin) = &records(&cloud, "north_shed.line.a")[0].headers[0];
    assert!(name == "dormouse.origin" && origin.starts_with("north shed/") && origin.ends_with("/0/0"));
}

#[test]
fn keys_are_placed_again_unless_the_route_keeps_partitions() {
    let centre = running_gateway();
    let mut remote = Client::connect(centre.address());
    let key = ["a", "b", "c"].into_iter().find(|key| partition_for_key(key.as_bytes(), 5) != 0).unwrap();
    for (name, keeps, partition) in
        [("kept", true, 0), ("placed", false, partition_for_key(key.as_bytes(), 5))]
    {
        remote.create_topic(name, 5);
        let site =
            Site::new(&route(centre.address(), &format!("rename = '{name}'\nkeep-partitions = {keeps}")));
        site.command("produce t --key-separator :", &format!("{key}:value")).success();
        site.wait_until_delivered();
        assert_eq!(remote.end_offset(name, partition as i32), Ok(1));
    }
}

#[test]
fn many_gateways_chain_through_one_into_one_topic() {
    let centre = running_gateway();
    let regional = Site::new(&route(centre.address(), ""));
    let edges = [(); 2].map(|()| Site::new(&route(regional.gateway.address(), "")));
    for round in ["1", "2"] {
        edges.iter().zip(["a", "b"]).for_each(|(edge, name)| edge.write("t", &[&format!("{name}{round}")]));
    }
    edges.iter().chain([&regional]).for_each(Site::wait_until_delivered);
    let mut arrived = seen(&centre, "t");
    arrived.sort_by_key(|value| value.starts_with('b'));
    assert_eq!(arrived, ["a1", "a2", "b1", "b2"]);
}

#[test]
fn a_topic_is_not_sent_round_a_loop() {
    let (mut a, mut b) = (Site::stopped(), Site::new(""));
    a.restart(&route(b.gateway.address(), "topics = ['both']"));
    a.write("both", &["once"]);
    a.wait_until_delivered();
    b.restart(&route(a.gateway.address(), ""));
    b.write("one-way", &["flows"]);
    b.wait_for_problem("the centre mirrors it back here");
    wait_until("the other topic flows", || b.route("backlog_records") == 1);
    assert_eq!(
        [seen(&a.gateway, "both"), seen(&b.gateway, "both"), seen(&a.gateway, "one-way")],
        [["once"], ["once"], ["flows"]]
    );
}

#[test]
fn a_quota_outlasts_a_kill_and_keeps_a_share_for_priority() {
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let config = route(link.address(), "quota = '100kB/day'\npriority = ['alarms']");
    let mut site = Site::new(&config);
    site.command("produce bulk", &noise(3_000)).success();
    site.wait_for_problem("the quota is spent, but for the share of priority topics");
    let delivered = records(&centre, "bulk").len();
    assert!((500..1_500).contains(&delivered), "{delivered}");

    site.restart(&config);
    site.write("alarms", &["fire"]);
    wait_until("the alarm gets through", || {
        Client::connect(centre.address()).end_offset("alarms", 0) == Ok(1)
    });
    assert_eq!(records(&centre, "bulk").len(), delivered);
    let (counted, real) = (site.route("used_bytes").as_u64().unwrap(), link.ip_bytes());
    assert!(real <= 100_000 && counted.abs_diff(real) < 10_000, "{counted} bytes counted, {real} sent");
}

#[test]
fn a_rate_slows_a_backlog_and_priority_goes_ahead_of_it() {
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let mut site = Site::new("");
    site.command("produce bulk", &noise(3_000)).success();
    site.write("urgent", &["fire"]);
    let began = Instant::now();
    site.restart(&route(link.address(), "rate = '2kB/s'\npriority = ['urgent']"));
    let mut remote = Client::connect(centre.address());
    wait_until("the backlog begins to arrive", || remote.end_offset("bulk", 0).unwrap_or(0) > 0);
    assert_eq!(seen(&centre, "urgent"), ["fire"]);
    std::thread::sleep(Duration::from_secs(1));
    // One round may hold twenty seconds' worth.
    assert!(link.ip_bytes() < 2_000 * (began.elapsed().as_secs() + 25), "{}", link.ip_bytes());
}

#[test]
fn a_full_disk_has_room_for_priority() {
    let dead_centre = Port::reserve();
    let site =
        Site::new(&format!("disk = '64MiB'\n{}", route(dead_centre.address(), "priority = ['alarms']")));
    let mut client = Client::connect(site.gateway.address());
    client.create_topic("bulk", 1);
    fill(&mut client, "bulk", 1_000).unwrap_err();
    client.create_topic("alarms", 1);
    fill(&mut client, "alarms", 30).unwrap();
}

#[test]
fn any_of_several_brokers_leads_to_the_centre() {
    let (dead, centre) = (Port::reserve(), running_gateway());
    let site = Site::new(&format!("upstream = '{}, {}'", dead.address(), centre.address()));
    site.write("t", &["found"]);
    site.wait_until_delivered();
    assert_eq!(seen(&centre, "t"), ["found"]);
}

#[test]
fn an_idle_link_carries_nothing_and_status_goes_only_with_news() {
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let site =
        Site::new(&format!("status-interval = '1s'\n{}", route(link.address(), "rename = 'x.{topic}'")));
    let mut remote = Client::connect(centre.address());
    wait_until("a status arrives", || remote.end_offset("dormouse-status", 0) == Ok(1));
    site.wait_until_delivered();
    let before = link.ip_bytes();
    std::thread::sleep(Duration::from_millis(2_500));
    assert!(link.ip_bytes() - before < 200, "no more than the last acknowledgements");

    site.write("t", &["news"]);
    wait_until("another arrives", || remote.end_offset("dormouse-status", 0) == Ok(2));
    let record = records(&centre, "dormouse-status").remove(1);
    let status: Value = serde_json::from_str(&record.value).unwrap();
    assert_eq!(
        (&status["gateway"], &status["version"]),
        (&record.key.into(), &env!("CARGO_PKG_VERSION").into())
    );
}

#[test]
fn a_replaced_centre_gets_new_records_and_old_ones_wait_for_a_person() {
    let mut centre = running_gateway();
    let config = route(centre.address(), "");
    let mut site = Site::new(&config);
    ["resent", "let-go"].iter().for_each(|topic| site.write(topic, &["0", "1"]));
    site.wait_until_delivered();
    centre.kill();
    run(dormouse("reset --force --data-dir").arg(centre.folder()), "").success();
    centre.restart();
    site.write("resent", &["2"]);
    site.wait_until_delivered();
    wait_until("both are kept", || site.route("kept_records") == 4);
    site.gateway.terminate();
    site.restart(&config);
    site.wait_for_problem("offsets 0 to 1 are kept, since the centre or its topic was replaced");
    site.command("topics delete let-go", "").failure(&["not been mirrored"]);

    assert_eq!(site.command("uplink release let-go", "").success(), "2 records are no longer kept.\n");
    site.command("topics delete let-go", "").success();
    site.command("uplink rewind missing --offset 0", "").failure(&["no such topic"]);
    site.command("uplink rewind resent --offset 1", "").success();
    site.wait_until_delivered();
    assert_eq!(site.route("kept_records"), 1);
    let output = site.command("uplink rewind --time 2001-01-01T00:00:00Z", "").success();
    assert_eq!(output, "3 records will be sent again.\n");
    site.wait_until_delivered();
    assert_eq!(site.route("problems"), Value::Array(Vec::new()));
    let arrived = seen(&centre, "resent");
    assert_eq!(arrived[arrived.len() - 5..], ["1*", "2*", "0*", "1*", "2*"]);
}

#[test]
fn a_topic_replaced_while_the_connection_was_dead_is_noticed() {
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let site = Site::new(&route(link.address(), ""));
    site.write("t", &["old"]);
    site.wait_until_delivered();
    run(&mut dormouse(&format!("topics delete t --broker {}", centre.address())), "").success();
    Client::connect(centre.address()).create_topic("t", 1);
    link.cut();
    link.restore();
    site.write("t", &["new"]);
    site.wait_until_delivered();
    assert_eq!(seen(&centre, "t"), ["new"]);
    assert_eq!(site.route("kept_records"), 1);
}

#[test]
fn what_a_restored_centre_has_lost_is_sent_again() {
    let (mut centre, backup) = (running_gateway(), tempfile::tempdir().unwrap());
    let site = Site::new(&route(centre.address(), ""));
    site.write("t", &["safe"]);
    site.wait_until_delivered();
    centre.kill();
    copy_folder(centre.folder(), backup.path());
    centre.restart();
    site.write("t", &["lost"]);
    site.wait_until_delivered();
    centre.kill();
    copy_folder(backup.path(), centre.folder());
    centre.restart();
    site.write("t", &["later"]);
    site.wait_until_delivered();
    assert_eq!(seen(&centre, "t"), ["safe", "lost*", "later"]);
}

#[test]
fn clones_resolve_the_batch_in_doubt_and_then_go_by_new_names() {
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let config = |board| format!("board-id = '{board}'\n{}", route(link.address(), "rename = '{gateway}'"));
    let name = |site: &Site| site.status()["gateway"].as_str().unwrap().to_owned();
    let mut original = Site::new(&config(0));
    let first_name = name(&original);
    original.write("t", &["delivered"]);
    original.wait_until_delivered();
    link.lose_responses();
    original.write("t", &["in doubt"]);
    wait_until("the centre has it", || records(&centre, &first_name).len() == 2);
    original.gateway.kill();
    link.cut();
    link.restore();

    for board in [1, 2, 0] {
        let mut copy = Site::stopped();
        copy_folder(original.gateway.folder(), copy.gateway.folder());
        copy.restart(&config(board));
        copy.write("t", &["new"]);
        copy.wait_until_delivered();
        let (copy_name, expected) =
            (name(&copy), if board == 0 { &["delivered", "in doubt", "new"][..] } else { &["new"] });
        assert_eq!(seen(&centre, &copy_name), expected);
        copy.restart(&config(board));
        assert_eq!((name(&copy), copy_name == first_name), (copy_name, board == 0));
    }
}

#[test]
fn a_restored_backup_and_a_new_card_deliver_what_they_are_given() {
    let (centre, backup) = (running_gateway(), tempfile::tempdir().unwrap());
    let mut site = Site::new(&route(centre.address(), ""));
    for value in ["before the backup", "after it", "restored", "new card"] {
        site.write("t", &[value]);
        site.wait_until_delivered();
        site.gateway.kill();
        match value {
            "before the backup" => copy_folder(site.gateway.folder(), backup.path()),
            "after it" => copy_folder(backup.path(), site.gateway.folder()),
            _ => copy_folder(tempfile::tempdir().unwrap().path(), site.gateway.folder()),
        }
        site.gateway.restart();
    }
    assert_eq!(seen(&centre, "t"), ["before the backup", "after it", "restored", "new card"]);
}

#[test]
fn reset_erases_only_a_stopped_gateway_whose_records_are_delivered() {
    let mut centre = Gateway::new(DORMOUSE);
    let mut site = Site::new(&route(centre.address(), ""));
    let (folder, name) = (site.gateway.folder().to_owned(), site.status()["gateway"].clone());
    let reset = || run(dormouse("reset --data-dir").arg(&folder), "");
    fs::write(folder.join("notes.txt"), "mine").unwrap();
    site.command("produce t", &noise(2_000)).success();
    reset().failure(&["cannot reset"]);
    site.gateway.terminate();
    reset().failure(&["2000 records that no centre has", "--force"]);

    centre.restart();
    site.gateway.restart();
    site.wait_until_delivered();
    // An order is saved at once, and the position with it.
    site.command("uplink release", "").success();
    site.gateway.terminate();
    reset().success();
    assert_eq!(
        fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name()).collect::<Vec<_>>(),
        ["notes.txt"]
    );
    site.gateway.restart();
    assert_ne!(site.status()["gateway"], name);
}

#[test]
fn a_bad_route_is_refused_with_its_cause() {
    let (config, folder) = (NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    let to = |settings| route("127.0.0.1:1".parse().unwrap(), settings);
    for (text, cause) in [
        ("[[route]]\nname = 'a'".to_owned(), "upstream"),
        ("[[routes]]\nname = 'a'".to_owned(), "[[routes]]"),
        (to("speed = 1"), "speed"),
        (to("quota = '5MB'"), "5MB/day"),
        (to("rate = '0B/s'"), "at least 100B/s"),
        (to("rename = '{site}'"), "{gateway}"),
        (to("topics = ['a.+']"), "not a pattern"),
        (to("") + &to(""), "two routes are called"),
        (to("name = 'a'") + &to("name = 'b'") + &to(""), "--memory 48MiB"),
    ] {
        fs::write(config.path(), text).unwrap();
        let mut check = dormouse("serve --check --volatile --config");
        run(check.arg(config.path()).arg("--data-dir").arg(folder.path()), "").failure(&[cause]);
    }
}
