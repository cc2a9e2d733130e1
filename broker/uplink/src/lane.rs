//! One source partition on its way to the centre: its stream, its records, and what is said about it.

mod source;

use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use dormouse_base::Offset;
use dormouse_net::client::Error;
use dormouse_node::{Partition, Topic};
use log::{info, warn};
pub use source::SourceError;

use crate::Shared;
use crate::centre::Upstream;
use crate::position::{Kept, Position, Reason, Receipt};
use crate::progress::{Claims, Progress};
use crate::settings::RouteSettings;
use crate::stream::{Need, Span, Stream};
use crate::trouble::Trouble;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Flowing,
    Stalled,
    Held(Offset),
}

pub struct Lane {
    pub topic: Topic,
    pub partition: Partition,
    pub stream: Stream,
    pub has_priority: bool,
    /// The topic's name at the centre.
    pub remote: String,
    /// The name that the settings now give it. Batches in doubt are first resolved under the old one.
    renamed: Option<String>,
    settings: Rc<RouteSettings>,
    route: usize,
    claims: Claims,
    /// When to try again after the source could not be read.
    unreadable_until: Option<Instant>,
    trouble: Trouble,
    condition: Condition,
}

impl Lane {
    pub fn new(
        shared: &Shared,
        route: usize,
        topic: Topic,
        partition: Partition,
        position: Position,
    ) -> Self {
        let settings = shared.routes[route].settings.clone();
        let wanted = settings.name_at_centre(&shared.node.gateway_name(), topic.name());
        let old = position.destination.as_ref().map(|old| old.topic.clone()).filter(|old| *old != wanted);
        let mut lane = Self {
            claims: shared.claims(&topic, partition.index()),
            stream: Stream::restore(position, partition.high_watermark(), fastrand::Rng::new()),
            has_priority: settings.has_priority(topic.name()),
            renamed: old.is_some().then(|| wanted.clone()),
            remote: old.unwrap_or(wanted),
            unreadable_until: None,
            trouble: Trouble::default(),
            condition: Condition::Flowing,
            topic,
            partition,
            settings,
            route,
        };
        lane.take_new_name();
        lane.publish();
        lane
    }

    /// Moves to the topic's new name at the centre, if it has one and the time has come.
    pub fn take_new_name(&mut self) -> bool {
        let Some(name) = self.renamed.take_if(|_| self.stream.is_between_spans()) else { return false };
        self.remote = name;
        self.stream.leave();
        true
    }

    pub fn aim(&mut self, upstream: &Upstream) {
        if self.stream.aim(&upstream.destination, &upstream.reigns) {
            let from = self.stream.owed_from();
            warn!("{self}: the centre or its topic was replaced; going on from offset {from}");
            self.keep(Kept { from: 0, to: from.0, reason: Reason::Replaced });
        }
    }

    /// Keeps records that were sent until a person decides.
    pub fn keep(&mut self, kept: Kept) {
        let from = kept.from.max(self.partition.start().0);
        if from < kept.to && self.stream.keep(Kept { from, ..kept }) {
            warn!("{self}: records from offset {from} {}", kept.reason.explain());
        }
    }

    /// Returns how many records were being kept.
    pub fn release(&mut self) -> i64 {
        let released = self.stream.release();
        self.publish();
        released.map_or(0, |kept| (kept.to - kept.from.max(self.partition.start().0)).max(0))
    }

    /// Returns how many records will be sent again.
    pub fn rewind(&mut self, offset: Offset) -> i64 {
        let (offset, before) = (offset.max(self.partition.start()), self.stream.owed_from());
        if offset < before {
            info!("{self}: sending again from offset {offset}, as ordered");
            self.stream.rewind(offset);
            self.publish();
        }
        (before - offset).max(0)
    }

    /// See [`Stream::revoke`].
    pub fn resend_lost(&mut self, partition: i32, survivor: Option<Receipt>) {
        self.stream.revoke(partition, survivor, self.partition.start());
        warn!(
            "{self}: the centre has lost records that it had acknowledged; sending again from offset {}",
            self.stream.owed_from()
        );
        self.publish();
    }

    /// When the lane next has work, given that no span may begin before `next_span_at`.
    pub fn due(&self, now: Instant, next_span_at: Instant) -> Option<Instant> {
        let legs =
            self.stream.needs(now).map(|(_, need)| if let Need::Pause(until) = need { until } else { now });
        let due = legs.chain(self.stream.audit_due(now)).chain(self.span().map(|_| next_span_at)).min()?;
        Some(self.unreadable_until.map_or(due, |until| due.max(until)))
    }

    pub fn is_owed(&self) -> bool {
        self.stream.owed_from() < self.partition.high_watermark()
    }

    pub fn span(&self) -> Option<Span> {
        self.stream.span(self.partition.high_watermark()).filter(|_| self.renamed.is_none())
    }

    /// Rests the lane because its records cannot be read.
    pub fn report_unreadable(&mut self, error: &SourceError, until: Instant) {
        self.unreadable_until = Some(until);
        self.complain(Condition::Stalled, format_args!("cannot read the records to mirror: {error}"));
    }

    /// Logs `error` if it has changed how the lane is doing.
    pub fn report_failure(&mut self, error: &Error) {
        if let Some(offset) = self.stream.held_at() {
            let text =
                format_args!("held at offset {offset}, since dead letters have no room for it: {error}");
            self.complain(Condition::Held(offset), text);
        } else if self.is_resting() && self.trouble.is_serious(error) {
            self.complain(Condition::Stalled, format_args!("mirroring is stalled: {error}"));
        }
    }

    /// Lets go of the records that the centre has, and logs the end of trouble once its span is through.
    pub fn report_progress(&mut self) {
        self.publish();
        if self.stream.is_between_spans() && self.unreadable_until.is_none() && !self.is_resting() {
            self.trouble = Trouble::default();
            if std::mem::replace(&mut self.condition, Condition::Flowing) != Condition::Flowing {
                self.progress().trouble.take();
                info!("{self}: mirroring has resumed");
            }
        }
    }

    fn publish(&mut self) {
        if self.stream.kept().is_some_and(|kept| kept.to <= self.partition.start().0) {
            self.stream.release();
        }
        let progress = self.progress();
        progress.owed_from.set(self.stream.owed_from());
        progress.kept.set(self.stream.kept());
        progress.marked_batches.set(self.stream.marked_batches());
        self.claims.pin(&self.partition);
    }

    fn progress(&self) -> &Progress {
        self.claims.of(self.route).expect("a route has lanes only for what it carries")
    }

    /// A batch that was rejected and split is tried again at once, and is no trouble.
    fn is_resting(&self) -> bool {
        let now = Instant::now();
        self.stream.needs(now).any(|(_, need)| matches!(need, Need::Pause(_)))
            || self.stream.audit_due(now).is_some_and(|due| due > now)
    }

    fn complain(&mut self, condition: Condition, text: fmt::Arguments<'_>) {
        if std::mem::replace(&mut self.condition, condition) != condition {
            warn!("{self}: {text}");
            self.progress().trouble.replace(Some(text.to_string()));
        }
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "route {:?}, topic {:?} partition {}",
            self.settings.name,
            self.topic.name(),
            self.partition.index()
        )
    }
}
