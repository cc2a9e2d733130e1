//! Gateways that replicate one another.

use std::ops::{Index, IndexMut};

use serde_json::Value;

use crate::{Gateway, run, wait_until};

/// The nodes of a cluster, indexed by their ids, which start at 1.
pub struct Gateways(Vec<Gateway>);

impl Gateways {
    /// Gives each of `nodes` its id and its peers. It starts none.
    pub fn new(nodes: impl IntoIterator<Item = Gateway>) -> Self {
        let nodes: Vec<_> = (1..).zip(nodes).collect();
        let peers: Vec<_> = nodes.iter().map(|(id, node)| format!("{id}@{}", node.address())).collect();
        let join = |(id, node): (i32, Gateway)| node.with("--node-id", id).with("--peers", peers.join(","));
        Self(nodes.into_iter().map(join).collect())
    }

    /// Starts them all, and waits until the cluster is whole.
    pub fn started(mut self) -> Self {
        self.0.iter_mut().for_each(Gateway::restart);
        self.settle();
        self
    }

    /// Waits until every node says that the cluster is whole, and returns the last one's report.
    pub fn settle(&self) -> Value {
        self.0.iter().map(Gateway::wait_until_whole).reduce(|_, last| last).unwrap()
    }

    /// The id of the `controller` or of the `coordinator`, once the cluster is whole.
    pub fn holder_of(&self, role: &str) -> i32 {
        self.settle()[role].as_i64().unwrap() as i32
    }
}

impl Gateway {
    /// Waits until `cluster status --json` passes `test`, which is also told whether it succeeded.
    #[track_caller]
    pub fn wait_for_cluster(&self, what: &str, test: impl Fn(&Value, bool) -> bool) -> Value {
        let mut report = Value::Null;
        wait_until(what, || {
            let status = run(&mut self.command("cluster status --json"), "");
            report = serde_json::from_str(&status.stdout).unwrap_or_default();
            report["controller"].is_i64() && test(&report, status.status.success())
        });
        report
    }

    /// Waits until it says that all nodes are up and in sync, and returns that report.
    pub fn wait_until_whole(&self) -> Value {
        self.wait_for_cluster("the cluster is whole", |_, is_whole| is_whole)
    }
}

impl Index<i32> for Gateways {
    type Output = Gateway;

    fn index(&self, id: i32) -> &Gateway {
        &self.0[id as usize - 1]
    }
}

impl IndexMut<i32> for Gateways {
    fn index_mut(&mut self, id: i32) -> &mut Gateway {
        &mut self.0[id as usize - 1]
    }
}
