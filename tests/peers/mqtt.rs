//! Mosquitto's clients and Paho's, against the MQTT broker.

use std::fs;
use std::process::Command;

use dormouse_harness::{Client, Gateway, Outcome, Port, Process, dormouse_command, run, wait_until};
use serde_json::Value;
use tempfile::TempDir;

use crate::DORMOUSE;

fn gateway_on(port: &Port) -> Gateway {
    Gateway::new(DORMOUSE).with("--mqtt-listen", port.address())
}

/// `mosquitto_pub` or `mosquitto_sub`. The arguments are split at spaces.
fn mosquitto(tool: &str, port: &Port, arguments: &str) -> Command {
    let mut command = Command::new(format!("mosquitto_{tool}"));
    command
        .args(["-h", "127.0.0.1", "-p", &port.address().port().to_string()])
        .args(arguments.split_whitespace());
    command
}

fn publish(port: &Port, arguments: &str) -> Outcome {
    run(&mut mosquitto("pub", port, arguments), "")
}

/// The field `name` of each record in the topic `mqtt`, once there are `count`.
fn fields(gateway: &Gateway, name: &str, count: usize) -> Vec<String> {
    let mut client = Client::connect(gateway.address());
    wait_until("the records are stored", || {
        client.end_offset("mqtt", 0).is_ok_and(|end| end >= count as i64)
    });
    client
        .values("mqtt")
        .iter()
        .map(|json| serde_json::from_str::<Value>(json).unwrap()[name].to_string())
        .collect()
}

#[test]
fn mosquittos_clients_work_in_each_version_and_qos() {
    let port = Port::reserve();
    let gateway = gateway_on(&port).started();
    let (lines, mut stored): (String, _) = ((0..300).map(|number| format!("{number}\n")).collect(), 0);
    for version in ["31", "311", "5"] {
        for qos in 0..3 {
            let options = format!("-V {version} -q {qos} -t v{version}/q{qos}");
            // The retained message shows that the subscription stands.
            publish(&port, &format!("{options} -r -m ready")).success();
            let subscriber = Process::spawn(&mut mosquitto("sub", &port, &format!("{options}/# -C 301")), "");
            wait_until("it has subscribed", || !subscriber.stdout().is_empty());
            run(&mut mosquitto("pub", &port, &format!("{options} -l")), &lines).success();
            assert_eq!(subscriber.wait().success(), format!("ready\n{lines}"), "{options}");
            let values = fields(&gateway, "value", stored + 301).split_off(stored + 1);
            assert_eq!(values, Vec::from_iter(lines.lines()), "{options}");
            stored += 301;
        }
    }
}

#[test]
fn a_large_message_is_retained_through_a_restart_and_a_larger_one_is_refused() {
    let port = Port::reserve();
    let mut gateway = gateway_on(&port).started();
    let large = "0123456789".repeat(49_000);
    run(&mut mosquitto("pub", &port, "-t large -q 1 -r -s"), &large).success();
    assert!(!run(&mut mosquitto("pub", &port, "-t larger -q 1 -s"), large.repeat(2)).status.success());
    publish(&port, "-t small -q 0 -r -m 1").success();
    fields(&gateway, "value", 1);
    assert!(gateway.terminate().stderr.contains("too large"));

    gateway.restart();
    assert!(run(&mut mosquitto("sub", &port, "-t # -C 2"), "").success() == format!("{large}\n1\n"));
}

#[test]
fn pahos_client_keeps_its_session_and_gets_commands_retained_messages_and_wills() {
    for version in ["4", "5"] {
        let port = Port::reserve();
        let gateway = gateway_on(&port).started();
        // Debian's Python, since that is the one with Debian's Paho.
        let mut python = Command::new("/usr/bin/python3");
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/paho/clients.py"));
        let shown = run(python.args([&port.address().port().to_string(), version]), "").success();
        let expected = "lamp is new\ncontroller is new\ncontroller got stat/lamp OFF 1 1\nlamp resumed\n\
                        lamp got cmnd/lamp/POWER ON 2 0\ncontroller got stat/lamp {\"POWER\":\"ON\"} 2 0\n\
                        controller got stat/lamp Offline 1 0\n";
        assert_eq!(shown, expected, "version {version}");
        assert_eq!(fields(&gateway, "value", 4), ["\"OFF\"", "\"ON\"", "null", "\"Offline\""]);
    }
}

#[test]
fn users_log_in_only_the_way_that_they_were_given_and_go_when_removed() {
    let (folder, plain, secure) = (TempDir::new().unwrap(), Port::reserve(), Port::reserve());
    let file = |name: &str| folder.path().join(name).display().to_string();
    let dormouse =
        |arguments: String| run(dormouse_command(DORMOUSE).args(arguments.split_whitespace()), "").success();
    dormouse(format!("certificate {} --host 127.0.0.1", file("")));
    dormouse(format!("certificate {} --user meter", file("")));
    let config = format!(
        "mqtt-login = true\nmqtt-tls-listen = '{}'\ntls-cert = {:?}\ntls-key = {:?}\ntls-client-ca = {:?}\n",
        secure.address(),
        file("127.0.0.1.pem"),
        file("127.0.0.1.key"),
        file("ca.pem")
    );
    fs::write(file("dormouse.toml"), config).unwrap();
    let gateway = gateway_on(&plain).with("--config", file("dormouse.toml")).started();
    let users = |arguments: &str| dormouse(format!("users {arguments} --broker {}", gateway.address()));
    let plug = format!("-u plug -P {}", users("add plug --plain-mqtt --producer mqtt"));
    let panel = format!("-u panel -P {}", users("add panel --consumer mqtt"));
    users("add meter --certificate --producer mqtt");
    let tls = format!("--cafile {}", file("ca.pem"));
    let meter = format!("{tls} --cert {} --key {}", file("user-meter.pem"), file("user-meter.key"));

    let attempt = |port, login: &str| publish(port, &format!("{login} -t a -q 1 -m 0"));
    for (port, login) in [
        (&plain, ""),
        (&plain, "-u plug -P wrong"),
        (&plain, &panel),
        (&secure, &tls),
        (&secure, &format!("{tls} {plug}")),
    ] {
        assert!(attempt(port, login).stderr.contains("bad user name or password"), "{login}");
    }
    assert!(!attempt(&secure, &format!("{tls} {panel}")).status.success());
    assert!(run(&mut mosquitto("sub", &plain, &format!("{plug} -t #")), "").stderr.contains("denied"));

    publish(&plain, &format!("{plug} -t a -q 1 -r -m 1")).success();
    let subscriber = Process::spawn(&mut mosquitto("sub", &secure, &format!("{tls} {panel} -t #")), "");
    wait_until("it has subscribed", || subscriber.stdout() == "1\n");
    publish(&secure, &format!("{meter} -t a -q 2 -m 2")).success();
    wait_until("it has the second message", || subscriber.stdout() == "1\n2\n");
    assert_eq!(fields(&gateway, "value", 2), ["1", "2"]);
    users("remove panel");
    assert!(subscriber.wait().stderr.contains("bad user name or password"));
}
