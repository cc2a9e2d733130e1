//! Lines of text from serial ports, TCP and files.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use dormouse_harness::{Client, Gateway, Port, run, wait_until};
use rustix::pty::{self, OpenptFlags};
use serde_json::Value;
use tempfile::TempDir;

use crate::{DORMOUSE, dormouse, running_gateway};

fn gateway_with(folder: &Path, config: &str) -> Gateway {
    fs::write(folder.join("dormouse.toml"), config).unwrap();
    let gateway = Gateway::new(DORMOUSE).with("--config", folder.join("dormouse.toml").display());
    gateway.with("--gateway-name", "pi").started()
}

/// The topic's values once there are `count`, without their times.
fn records(gateway: &Gateway, topic: &str, count: usize) -> Vec<String> {
    let mut client = Client::connect(gateway.address());
    wait_until("the records are stored", || client.end_offset(topic, 0).is_ok_and(|end| end >= count as i64));
    let untimed = |json: &String| {
        let ts = &serde_json::from_str::<Value>(json).unwrap()["ts"];
        json.replace(&format!(",\"ts\":{ts}"), "").replace('"', "'")
    };
    client.values(topic).iter().map(untimed).collect()
}

/// A port that has been sent `early` before it appears at `path`. Dropping it pulls the plug.
fn plug_in(path: &Path, early: &str) -> File {
    let device_end = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&device_end).unwrap();
    let (port, mut cable) = (pty::ptsname(&device_end, []).unwrap(), File::from(device_end));
    cable.write_all(early.as_bytes()).unwrap();
    std::os::unix::fs::symlink(port.to_str().unwrap(), path).unwrap();
    cable
}

#[test]
fn noise_and_half_lines_on_a_serial_port_make_no_readings() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("arduino");
    let config =
        format!("[[lines]]\npath = {path:?}\nformat = 'CSV'\ncolumns = ['t', 'rh']\ntopic = 'shed'\n");
    let gateway = gateway_with(folder.path(), &config);

    let mut cable = plug_in(&path, "1.5,40\n21.50,41\n");
    records(&gateway, "shed", 1);
    cable.write_all(b"\xff\x03 ets Jan 8,rst cause:2\r\n\r\nT,RH\r\n22.0,42\r\n22.5,4").unwrap();
    records(&gateway, "shed", 2);
    fs::remove_file(&path).unwrap();
    drop(cable);
    let _cable = plug_in(&path, "t,rh\n23.0,nan\n");

    let fields = ["'t':21.50,'rh':41", "'t':22.0,'rh':42", "'t':23.0,'rh':null"];
    assert_eq!(
        records(&gateway, "shed", 3),
        fields.map(|it| format!("{{'device':'shed','gateway':'pi',{it}}}"))
    );
    let letters = records(&gateway, "dead-letters", 3);
    let endings =
        ["port was opened','text':'1.5,40'}", "'payload':'ff0320657473", "cut short','text':'22.5,4'}"];
    assert!(letters.iter().zip(endings).all(|(letter, ending)| letter.contains(ending)), "{letters:?}");
}

#[test]
fn a_line_past_the_limit_is_refused_and_the_next_is_read() {
    let (folder, port) = (TempDir::new().unwrap(), Port::reserve());
    let config = format!("[[lines]]\nlisten = '{}'\nformat = 'json'\ntopic = 't'\n", port.address());
    let gateway = gateway_with(folder.path(), &config);
    let text = format!("\u{feff}{{\"a\":{{\"b\":1.10}}}}\r\n{}\n{{\"a\":2}}", "x".repeat(100_000));
    TcpStream::connect(port.address()).unwrap().write_all(text.as_bytes()).unwrap();

    let start = "{'device':'127.0.0.1','gateway':'pi'";
    assert_eq!(records(&gateway, "t", 2), [format!("{start},'a_b':1.10}}"), format!("{start},'a':2}}")]);
    let letters = records(&gateway, "dead-letters", 1);
    assert!(letters.len() == 1 && letters[0].contains("longer than 4096 bytes"));
}

#[test]
fn a_file_of_csv_takes_the_shape_of_readings() {
    let gateway = running_gateway();
    let produce =
        || dormouse(&format!("produce log --format csv --gateway-name pi --broker {}", gateway.address()));
    let file = "\u{feff}room;t\r\nhall;21,50\r\n\r\nshort\r\n\u{feff}room;t\r\n\"a;b\";";
    run(&mut produce(), file).failure(&["line 4", "one value for each column", "one line was refused"]);
    run(&mut produce(), "1,2\nx,y\n3,4\n").failure(&["line 1", "name the columns"]);
    run(&mut produce(), b"\xff\xfea\0\n\0").failure(&["UTF-16"]);
    let start = "{'device':'log','gateway':'pi'";
    let expected = [format!("{start},'room':'hall','t':21.50}}"), format!("{start},'room':'a;b','t':null}}")];
    assert_eq!(records(&gateway, "log", 2), expected);
}

#[test]
fn wrong_tables_for_lines_and_mqtt_are_named() {
    let folder = TempDir::new().unwrap();
    let (config, rule) =
        (folder.path().join("dormouse.toml"), "mqtt-listen = '127.0.0.1:0'\n[[mqtt-rule]]\n");
    for (text, cause) in [
        ("[[lines]]\nlisten = '0.0.0.0:0'\nformat = 'json'\ntopic = 't'".into(), "--allow-anonymous lines"),
        ("[[lines]]\npath = 'p'\nformat = 'csv'\ntopic = 't'".into(), "needs `columns`"),
        ("[[lines]]\npath = 'p'\nformat = 'xml'\ntopic = 't'".into(), "json, csv and value"),
        ("[[lines]]\npath = 'p'\nformat = 'json'\ntopic = 'a/b'".into(), "\"a/b\" cannot be used"),
        ("[[mqtt-rule]]\nfilter = '#'\ntopic = 't'".into(), "without --mqtt-listen"),
        (format!("{rule}filter = 'a#'\ntopic = 't'"), "not a topic filter"),
        (format!("{rule}filter = 'a/+'\ntopic = 't'\ndevice-level = 3"), "counting from 1"),
        (format!("{rule}filter = '#'\ntopic = 'dead-letters'"), "reserved"),
        (format!("{rule}filter = '#'\ntopic = 't'\n[[mqtt-rule]]\nfilter = 'a'\ntopic = 'u'"), "never apply"),
    ] {
        fs::write(&config, text).unwrap();
        run(dormouse("serve --check --volatile --config").arg(&config), "").failure(&[cause]);
    }
}
