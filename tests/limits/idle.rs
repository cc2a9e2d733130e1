//! What a gateway writes once its work is done.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use dormouse_harness::{Client, Gateway};
use dormouse_records::Codec;

/// Long enough for the last commit to be sealed.
const SETTLING: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Options {
    /// How long to watch
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    time: Duration,
}

pub fn run(options: &Options, binary: &Path, disk: &Path) {
    let gateway = Gateway::new_in(binary, disk).started();
    let mut client = Client::connect(gateway.address());
    client.create_topic("quiet", 32);
    let batch = client.new_producer().batch(Codec::None, None, ["21.5"]);
    client.produce("quiet", 0, &batch).unwrap();
    sleep(SETTLING);

    let written_bytes = || {
        let counts = fs::read_to_string(format!("/proc/{}/io", gateway.process().id())).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse::<u64>().unwrap()
    };
    let before_bytes = written_bytes();
    assert!(before_bytes > 0, "this filesystem's writes are not counted");
    sleep(options.time);
    let bytes = written_bytes() - before_bytes;
    println!("It wrote {bytes} bytes in {} of being idle.", humantime::format_duration(options.time));
    assert_eq!(bytes, 0);
}
