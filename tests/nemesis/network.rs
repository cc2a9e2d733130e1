//! A namespace for each node, joined by a router that can drop packets. The clients and the centre are on the router.

use std::env;

use crate::sandbox::shell;

pub const KAFKA_PORT: u16 = 9092;
pub const DEVICE_PORT: u16 = 9192;
pub const NODES: [usize; 3] = [1, 2, 3];

pub fn host(node: usize) -> String {
    format!("10.0.{node}.2")
}

pub fn address(node: usize, port: u16) -> String {
    format!("{}:{port}", host(node))
}

/// The file that `nsenter` takes.
pub fn namespace(node: usize) -> String {
    format!("{}/net-{node}", env::temp_dir().display())
}

/// The centre listens on the router's 127.0.0.1, so the nodes give that address up and route it.
pub fn build() {
    let route_loopback = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet";
    shell(&format!("ip link set lo up; echo 1 > /proc/sys/net/ipv4/ip_forward; {route_loopback}"));
    for node in NODES {
        let (namespace, host) = (namespace(node), host(node));
        shell(&format!(
            "touch {namespace}
            unshare --net={namespace} true
            ip link add node{node} type veth peer name wire netns {namespace}
            ip address add 10.0.{node}.1/24 dev node{node}
            ip link set node{node} up
            nsenter --net={namespace} sh -ec '
                {route_loopback}
                ip link set lo up
                ip address delete 127.0.0.1/8 dev lo
                ip address add {host}/24 dev wire
                ip link set wire up
                ip route add default via 10.0.{node}.1'"
        ));
    }
    shell(
        "nft 'add table ip faults
        add chain ip faults arriving { type filter hook prerouting priority 0; }
        add chain ip faults leaving { type filter hook output priority 0; }'",
    );
}

/// Drops every packet that goes this way.
pub fn drop_packets(from: usize, to: usize) {
    drop_matching(&[format!("ip saddr {} ip daddr {}", host(from), host(to))]);
}

/// One node cannot call the other, though it can answer that one's calls.
pub fn drop_calls(from: usize, to: usize) {
    drop_matching(&[format!("ip saddr {} ip daddr {} tcp dport {KAFKA_PORT}", host(from), host(to))]);
}

/// Cuts a node off from its peers, its clients and the centre.
pub fn unplug(node: usize) {
    drop_matching(&["saddr", "daddr"].map(|end| format!("ip {end} {}", host(node))));
}

pub fn heal() {
    shell("nft flush table ip faults");
}

fn drop_matching(patterns: &[String]) {
    let rules = |it| format!("add rule ip faults arriving {it} drop; add rule ip faults leaving {it} drop;");
    shell(&format!("nft '{}'", patterns.iter().map(rules).collect::<String>()));
}
