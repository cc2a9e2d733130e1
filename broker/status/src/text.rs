//! A snapshot, for a person.

use std::fmt::{Display, Formatter, Result};
use std::time::Duration;

use bytesize::ByteSize;
use dormouse_server::GroupLag;
use dormouse_uplink::RouteReport;

use crate::Snapshot;

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        writeln!(f, "Gateway {:?}, Dormouse {}", self.gateway, self.version.escape_debug())?;
        row(f, "clock", if self.clock_set { "set" } else { "not set since the machine booted" })?;
        if !self.cluster_problems.is_empty() {
            row(f, "cluster", self.cluster_problems.join("; "))?;
        } else if self.nodes > 1 {
            row(f, "cluster", format_args!("{} nodes, all in sync", self.nodes))?;
        }
        row(f, "disk", format_args!("{} of {}", size(self.disk_used_bytes), size(self.disk_budget_bytes)))?;
        if self.dropped_records > 0 {
            row(f, "dropped", format_args!("{} records, for a full disk", self.dropped_records))?;
        }
        let full = if self.dead_letters_full { ", which fill their share of the disk" } else { "" };
        row(f, "dead letters", format_args!("{}{full}", self.dead_letters))?;
        for GroupLag { group, members, lag } in &self.groups {
            let plural = if *members == 1 { "" } else { "s" };
            row(f, "group", format_args!("{group:?}: {members} member{plural}, {lag} records behind"))?;
        }
        if self.routes.is_empty() {
            row(
                f,
                "uplink",
                if self.has_uplink { "not running until there is a coordinator" } else { "none" },
            )?;
        }
        self.routes.iter().try_for_each(|report| route(f, report))
    }
}

fn route(f: &mut Formatter<'_>, route: &RouteReport) -> Result {
    writeln!(f, "\nRoute {:?} to {}", route.name, route.upstream.escape_debug())?;
    match &route.why_not {
        None => row(f, "link", "connected")?,
        Some(reason) => row(f, "link", format_args!("not connected: {reason}"))?,
    }
    let (records, bytes) = (route.backlog_records, size(route.backlog_bytes));
    match route.backlog_age_s {
        Some(age_s) => row(
            f,
            "backlog",
            format_args!("{records} records, about {bytes}, the oldest from {} ago", time(age_s)),
        )?,
        None => row(f, "backlog", format_args!("{records} records"))?,
    }
    let used = size(route.used_bytes);
    match route.quota_bytes.zip(route.quota_refill_s) {
        Some((quota, refill_s)) => {
            row(f, "quota", format_args!("{used} of {}, refilled in {}", size(quota), time(refill_s)))?
        }
        None => row(f, "traffic", format_args!("{used} since the gateway started"))?,
    }
    row(f, "dead letters", route.dead_letters)?;
    if route.marked_batches > 0 {
        row(f, "resent", format_args!("{} batches, marked with their origin", route.marked_batches))?;
    }
    route.problems.iter().try_for_each(|problem| row(f, "problem", problem))
}

fn row(f: &mut Formatter<'_>, label: &str, value: impl Display) -> Result {
    writeln!(f, "  {label:<13} {value}")
}

fn size(bytes: u64) -> impl Display {
    ByteSize(bytes).display().si()
}

/// The two largest units.
fn time(seconds: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
