//! One Dormouse mirrors to another.

use dormouse_harness::{Client, Gateway, Outages, Reading, Record, wait_until};
use dormouse_records::Codec;

use crate::DORMOUSE;

#[test]
fn each_reading_reaches_the_centre_once_through_outages() {
    let readings = ["attic", "cellar", "hall"].map(|device| Reading::generate(device, 200)).concat();
    let (centre, link) = Gateway::new(DORMOUSE).started_behind_a_link();
    let mut gateway = Gateway::new(DORMOUSE).with("--upstream", link.address()).started();

    Outages { gateway: &mut gateway, link: &link, centre: centre.address() }.play(&readings, 1, |_| ());
    Reading::assert_arrived(&readings, &Client::connect(centre.address()).values(Outages::TOPIC));
}

#[test]
fn records_wait_for_a_centre_that_is_down_and_arrive_unchanged() {
    let mut centre = Gateway::new(DORMOUSE);
    let gateway = Gateway::new(DORMOUSE).with("--upstream", centre.address()).started();
    let mut local = Client::connect(gateway.address());
    local.create_topic("mirrored", 1);
    let mut producer = local.new_producer();

    for (round, key) in [(1, Some("key")), (2, None)] {
        centre.kill();
        let values = [(1_400_000_000_000, "old"), (1_300_000_000_000, "older")];
        local.produce("mirrored", 0, &producer.dated_batch(Codec::Gzip, key, values.into_iter())).unwrap();
        centre.restart();
        let mut remote = Client::connect(centre.address());
        wait_until("the centre has caught up", || remote.end_offset("mirrored", 0).unwrap_or(0) >= round * 2);

        // The uplink chooses its own codec.
        let contents = |client: &mut Client| -> Vec<_> {
            client
                .read("mirrored", 0, 0)
                .into_iter()
                .map(|record| Record { codec: Codec::None, ..record })
                .collect()
        };
        assert_eq!(contents(&mut remote), contents(&mut local));
    }
}
