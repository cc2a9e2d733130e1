//! Carries out a person's orders, between rounds.

use dormouse_base::Offset;

use super::Route;
use crate::orders::{Action, Done, Order};

impl Route {
    pub(super) async fn obey(&mut self, order: Order) -> Result<Done, String> {
        let chosen = self.lanes.iter_mut().filter(|lane| {
            order.topic.as_ref().is_none_or(|topic| topic == lane.topic.name())
                && order.partition.is_none_or(|index| index == lane.partition.index())
        });
        // Every offset is found before any lane moves, so that a failure changes nothing.
        let mut moves = Vec::new();
        for lane in chosen {
            let offset = match order.action {
                Action::Release => None,
                Action::RewindToOffset(offset) => Some(Offset(offset)),
                Action::RewindToTime(time_ms) => {
                    let found = self.shared.node.find_by_time(&lane.partition, time_ms).await;
                    let found = found.map_err(|error| format!("{lane}: {error}"))?;
                    Some(found.map_or(lane.partition.high_watermark(), |(offset, ..)| offset))
                }
            };
            moves.push((lane, offset));
        }
        if moves.is_empty() {
            return Err(format!("route {:?} mirrors no such topic or partition", self.settings.name));
        }
        let records = moves.into_iter().map(|(lane, offset)| match offset {
            Some(offset) => lane.rewind(offset),
            None => lane.release(),
        });
        let done = Done { records: records.sum() };
        // The order may follow a change of retention there.
        self.centre.forget_settings();
        if self.save(0).await { Ok(done) } else { Err("the gateway cannot write to its disk".to_owned()) }
    }
}
