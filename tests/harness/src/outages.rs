//! The main job on a bad day: devices keep sending while the gateway is killed and its link fails.

use std::net::SocketAddr;

use crate::sensors::Sensors;
use crate::{Client, Gateway, Link, Reading, wait_until};

/// How many times in a cycle the devices are given more readings to send.
const SHARES_PER_CYCLE: usize = 7;

/// A gateway that mirrors to a centre through a link.
pub struct Outages<'a> {
    /// The running gateway.
    pub gateway: &'a mut Gateway,
    /// The link that its `--upstream` names.
    pub link: &'a Link,
    /// The centre's own address, which no outage touches.
    pub centre: SocketAddr,
}

impl Outages<'_> {
    /// The topic that the devices send to. It has one partition.
    pub const TOPIC: &'static str = "office";

    /// Sends `readings` through `cycles` of three kills and three cuts, and tells `narrate` what happens.
    /// Returns when the centre holds as many records as there are readings; the caller checks which.
    pub fn play(self, readings: &[Reading], cycles: usize, narrate: impl Fn(&str)) {
        let Self { gateway, link, centre } = self;
        let mut sensors = Sensors::new(gateway.device_address(), Self::TOPIC, readings);
        let mut centre = Client::connect(centre);
        let share = readings.len() / (cycles * SHARES_PER_CYCLE + 1);
        assert!(share > 0, "{} readings are too few for {cycles} cycles", readings.len());
        let mut settle = |sensors: &mut Sensors| {
            let acknowledged = sensors.finish_sending();
            let mut held = 0;
            wait_until(&format!("the centre holds {acknowledged} readings"), || {
                held = centre.end_offset(Self::TOPIC, 0).unwrap_or(0) as usize;
                held >= acknowledged
            });
            narrate(&format!("  {acknowledged} readings are acknowledged, and the centre holds {held}."));
            acknowledged
        };

        let mut sent = 0;
        for _ in 0..cycles {
            narrate("The devices send, and the gateway mirrors to the centre.");
            sensors.start_sending(share);
            settle(&mut sensors);

            sensors.start_sending(share);
            narrate("The gateway is killed in mid-flow, and starts again.");
            gateway.restart();
            settle(&mut sensors);

            sensors.start_sending(share);
            narrate("The link drops, and the devices carry on.");
            link.cut();
            sensors.start_sending(share);
            narrate("The gateway is killed with its backlog. It returns, and then so does the link.");
            gateway.restart();
            sensors.start_sending(share);
            link.restore();
            settle(&mut sensors);

            for killed in [false, true] {
                narrate("The centre's answers go missing, so the gateway cannot tell what arrived.");
                link.lose_responses();
                sensors.start_sending(share);
                wait_until("a response is lost", || link.has_lost_a_response());
                link.cut();
                if killed {
                    narrate("The gateway is killed before it can find out.");
                    gateway.restart();
                }
                link.restore();
                sent = settle(&mut sensors);
            }
        }
        // Whatever the last outage repeated reaches the centre before these do.
        narrate("The devices send the rest in peace.");
        sensors.start_sending(readings.len() - sent);
        settle(&mut sensors);
    }
}
