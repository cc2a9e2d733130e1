//! Three devices, a gateway and a centre, on a day when everything fails. Each reading still arrives once.
//!
//! Run it with `cargo run --release --example outage`. It needs nothing installed: the gateway and the centre are
//! copies of this program, so that they are real processes that can really be killed.

use std::env;
use std::process::ExitCode;

use dormouse_harness::{Client, Gateway, Outages, Reading};
use rustix::process::{Signal, set_parent_process_death_signal};

const DEVICES: [&str; 3] = ["attic", "cellar", "hall"];
const READINGS_PER_DEVICE: usize = 1000;

fn main() -> ExitCode {
    if env::args().nth(1).as_deref() == Some("serve") {
        set_parent_process_death_signal(Some(Signal::KILL)).expect("a copy can ask to end with the original");
        return dormouse::main();
    }
    let this_program = env::current_exe().expect("the program can find itself");
    let (centre, link) = Gateway::new(&this_program).started_behind_a_link();
    let mut gateway = Gateway::new(&this_program)
        .with("--gateway-name", "farm")
        .with("--upstream", link.address())
        .started();
    println!("{} devices -> gateway -> link -> centre\n", DEVICES.len());

    let readings = DEVICES.map(|device| Reading::generate(device, READINGS_PER_DEVICE)).concat();
    let outages = Outages { gateway: &mut gateway, link: &link, centre: centre.address() };
    outages.play(&readings, 1, |news| println!("{news}"));

    let arrived = Client::connect(centre.address()).values(Outages::TOPIC);
    println!("\nThe first record at the centre:\n  {}\n", arrived[0]);
    Reading::assert_arrived(&readings, &arrived);
    println!("Checked: each of the {} readings arrived once, and in its device's order.", readings.len());
    ExitCode::SUCCESS
}
