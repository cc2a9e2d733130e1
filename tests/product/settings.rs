//! Flags, environment and file, and the guards on what they may say.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use dormouse_harness::{Client, Gateway, Port, Process, READY, run};
use kafka_protocol::messages::MetadataRequest;
use tempfile::TempDir;

use crate::{DORMOUSE, dormouse};

/// `dormouse serve` at home in `home`, with no device listener.
fn serve(home: &TempDir, flags: &str) -> Command {
    let mut command = dormouse(&format!("serve --volatile --device-listen off {flags}"));
    command
        .current_dir(home)
        .env("HOME", home.path())
        .env_remove("XDG_DATA_HOME")
        .env_remove("XDG_STATE_HOME");
    command
}

fn home_with_config(text: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("site.toml"), text).unwrap();
    home
}

fn start(command: &mut Command) -> (Process, SocketAddr) {
    let mut server = Process::spawn(command, "");
    server.wait_for_log(READY);
    let log = server.log();
    let address = log.lines().find_map(|line| line.split_once(READY)).unwrap().1.trim().parse().unwrap();
    (server, address)
}

fn advertised(broker: SocketAddr) -> String {
    let brokers = Client::connect(broker).call(&MetadataRequest::default(), 9).brokers;
    format!("{}:{}", brokers[0].host, brokers[0].port)
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let [in_file, in_environment, in_flag] = &[(); 3].map(|()| Port::reserve());
    let home = home_with_config(&format!("listen = \"{}\"\ndata-dir = \"data\"", in_file.address()));
    let mut command = serve(&home, "--config site.toml");
    assert_eq!(start(&mut command).1, in_file.address());
    command.env("DORMOUSE_LISTEN", in_environment.address().to_string());
    assert_eq!(start(&mut command).1, in_environment.address());
    command.args(["--listen", &in_flag.address().to_string()]);
    assert_eq!(start(&mut command).1, in_flag.address());
    assert!(home.path().join("data").is_dir());
}

#[test]
fn a_file_saved_on_windows_is_understood() {
    let home =
        home_with_config("\u{feff}# The site\r\n\r\nlisten = \"127.0.0.1:0\"\r\ndefault-partitions = 3\r\n");
    let (_server, broker) = start(&mut serve(&home, "--config site.toml --data-dir data"));
    run(&mut dormouse(&format!("produce new --broker {broker}")), "one\n").success();
    assert_eq!(Client::connect(broker).partition_count("new"), Some(3));
}

#[test]
fn a_mistake_in_the_file_is_named() {
    for (text, cause) in [
        ("upstraem = \"127.0.0.1:1\"", "upstraem"),
        ("listen = \"nowhere\"", "listen"),
        ("default-partitions = 0", "default-partitions"),
        ("default-partitions = \"many\"", "default-partitions"),
        ("listen = ", "site.toml"),
    ] {
        run(&mut serve(&home_with_config(text), "--check --config site.toml"), "").failure(&[cause]);
    }
    run(&mut serve(&home_with_config(""), "--check --config absent.toml"), "").failure(&["absent.toml"]);
}

#[test]
fn a_faulty_line_is_numbered_but_not_quoted() {
    for line in ["password = hunter2", r#"upstream-token-command = "login "id:hunter2" now""#] {
        let home = home_with_config(&format!("# The site\r\n\r\n{line}\r\n"));
        let outcome = run(&mut serve(&home, "--check --config site.toml"), "");
        outcome.failure(&["site.toml", "line 3: "]);
        assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
    }
}

#[test]
fn a_mistake_in_a_flag_or_the_environment_is_named() {
    let home = TempDir::new().unwrap();
    for (flags, cause) in [
        ("--listen off", "--listen"),
        ("--upstream no-port", "--upstream"),
        ("--advertise no-port", "--advertise"),
        ("--upstraem 127.0.0.1:1", "--upstraem"),
    ] {
        run(&mut serve(&home, &format!("--check {flags}")), "").failure(&[cause]);
    }
    run(serve(&home, "--check").env("DORMOUSE_DEFAULT_PARTITIONS", "many"), "").failure(&["many"]);
}

#[test]
fn check_neither_listens_nor_writes() {
    let running = Gateway::new(DORMOUSE).started();
    let home = TempDir::new().unwrap();
    run(&mut serve(&home, &format!("--check --data-dir data --listen {}", running.address())), "").success();
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn the_default_data_folder_is_in_the_users_home() {
    let home = TempDir::new().unwrap();
    let (server, _) = start(&mut serve(&home, "--listen 127.0.0.1:0"));
    assert_ne!(fs::read_dir(&home).unwrap().count(), 0);
    assert!(!server.log().contains("listening for devices"));
}

#[test]
fn listening_beyond_loopback_takes_consent() {
    let home = TempDir::new().unwrap();
    for flags in ["", "--check"] {
        let refused = run(&mut serve(&home, &format!("--data-dir data --listen 0.0.0.0:0 {flags}")), "");
        refused.failure(&["0.0.0.0", "--allow-anonymous"]);
    }
}

#[test]
fn opening_one_listener_leaves_the_others_closed() {
    let lines = "[[lines]]\nlisten = '0.0.0.0:0'\nformat = 'json'\ntopic = 't'";
    for (settings, open) in [
        ("allow-anonymous = true\nlisten = '0.0.0.0:0'".into(), "Kafka clients"),
        (format!("allow-anonymous = 'lines'\nlisten = '127.0.0.1:0'\n{lines}"), "senders of lines"),
        ("allow-anonymous = 'Devices, mqtt-tls'\nlisten = '127.0.0.1:0'".into(), "devices"),
        ("allow-anonymous = 'mqtt'\nlisten = '127.0.0.1:0'".into(), "MQTT clients"),
    ] {
        let home = home_with_config(&settings);
        let flags = "--config site.toml --data-dir data --mqtt-listen 0.0.0.0:0 --device-listen 0.0.0.0:0";
        let (server, _) = start(dormouse(&format!("serve --volatile {flags}")).current_dir(&home));
        let log = server.log();
        assert!(log.contains(&format!("{open} need no login")), "{log}");
        assert_eq!(log.matches("need no login").count(), 1, "{log}");
        assert_eq!(log.contains("devices need a key"), open != "devices", "{log}");

        let port = log.split_once("MQTT clients on 0.0.0.0:").unwrap().1.split([',', '\n']).next().unwrap();
        let (mut client, mut connack) = (TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), [0; 4]);
        client.write_all(b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01a").unwrap();
        client.read_exact(&mut connack).unwrap();
        assert_eq!(connack[3] == 0, open == "MQTT clients", "{settings}: {connack:?}");
    }
}

#[test]
fn the_dialled_address_is_advertised() {
    let home = TempDir::new().unwrap();
    let (_server, bound) = start(&mut serve(&home, "--data-dir data --listen 0.0.0.0:0 --allow-anonymous"));
    for host in ["127.0.0.1", "127.0.0.2"] {
        let dialled = format!("{host}:{}", bound.port());
        assert_eq!(advertised(dialled.parse().unwrap()), dialled);
    }
}

#[test]
fn another_address_is_advertised_when_given() {
    let gateway = Gateway::new(DORMOUSE).with("--advertise", "gateway.example:19092").started();
    assert_eq!(advertised(gateway.address()), "gateway.example:19092");
}
