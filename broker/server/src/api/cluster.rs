//! Where things are: Metadata and DescribeCluster.

use std::collections::BTreeSet;

use dormouse_base::NodeId;
use dormouse_net::client::Address;
use dormouse_node::{Error, Node, Operation, Partition, Resource, Topic};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, MetadataRequest, MetadataResponse, TopicName,
};

use super::Call;
use crate::codes::Denial;
use crate::connection::Connection;
use crate::fault::Fault;

pub(super) async fn metadata(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version, node) =
        (call.decode::<MetadataRequest>()?, call.head.version, &call.connection.node);
    node.leaders_settled().await;
    node.check_serving().or(Err(Fault::OutOfTouch))?;
    let mut topics = Vec::new();
    match request.topics.filter(|topics| version > 0 || !topics.is_empty()) {
        None => {
            let is_visible = |topic: &Topic| call.allows(Operation::Describe, Resource::Topic(topic.name()));
            topics.extend(node.topics().into_iter().filter(is_visible).map(Ok));
        }
        Some(requested) => {
            let mut seen = BTreeSet::new();
            for wanted in
                requested.into_iter().filter(|wanted| seen.insert((wanted.name.clone(), wanted.topic_id)))
            {
                let found = find(call.connection, &wanted, request.allow_auto_topic_creation).await;
                topics.push(found.map_err(|code| (wanted, code)));
            }
        }
    }
    let encoded_bytes = |topic: &Topic| {
        topic.name().len() + (32 + 12 * topic.replication_factor()) * (topic.partitions().len() + 1)
    };
    let known_bytes: usize = topics.iter().flatten().map(encoded_bytes).sum();
    let reserved = call.reserve(known_bytes + call.grant.bytes() / 4 + 512).await;

    let describe = |topic: Result<Topic, (MetadataRequestTopic, i16)>| match topic {
        Ok(topic) => MetadataResponseTopic::default()
            .with_name(Some(TopicName(topic.name().to_owned().into())))
            .with_topic_id(topic.id())
            .with_partitions(topic.partitions().iter().map(|it| describe_partition(node, it)).collect())
            .with_topic_authorized_operations(call.connection.authorized_operations(
                request.include_topic_authorized_operations,
                Resource::Topic(topic.name()),
            )),
        Err((wanted, code)) => MetadataResponseTopic::default()
            .with_topic_authorized_operations(call.connection.authorized_operations(
                request.include_topic_authorized_operations
                    && wanted.topic_id.is_nil()
                    && code != Code::TopicAuthorizationFailed.code(),
                Resource::Topic(wanted.name.as_ref().map_or("", |name| name)),
            ))
            .with_name(wanted.name.or_else(|| (version < 12).then(TopicName::default)))
            .with_topic_id(wanted.topic_id)
            .with_error_code(code),
    };
    let response = MetadataResponse::default()
        .with_brokers(brokers(call.connection)?)
        .with_cluster_id(Some(node.cluster_id().to_string().into()))
        .with_controller_id(BrokerId(node.id().0))
        .with_topics(topics.into_iter().map(describe).collect())
        .with_cluster_authorized_operations(
            call.connection
                .authorized_operations(request.include_cluster_authorized_operations, Resource::Cluster),
        );
    call.respond(response, Some(reserved)).await
}

pub(super) async fn describe_cluster(mut call: Call<'_>) -> Result<(), Fault> {
    const BROKERS: i8 = 1;
    const CONTROLLERS: i8 = 2;
    let (request, node) = (call.decode::<DescribeClusterRequest>()?, &call.connection.node);
    let mut response = DescribeClusterResponse::default();
    if request.endpoint_type == BROKERS {
        let describe = |MetadataResponseBroker { node_id, host, port, .. }| {
            DescribeClusterBroker::default().with_broker_id(node_id).with_host(host).with_port(port)
        };
        response.brokers = brokers(call.connection)?.into_iter().map(describe).collect();
        (response.cluster_id, response.controller_id) =
            (node.cluster_id().to_string().into(), BrokerId(node.id().0));
        response.cluster_authorized_operations = call
            .connection
            .authorized_operations(request.include_cluster_authorized_operations, Resource::Cluster);
    } else {
        let is_known = request.endpoint_type == CONTROLLERS;
        let code = if is_known { Code::MismatchedEndpointType } else { Code::UnsupportedEndpointType };
        (response.error_code, response.error_message) =
            (code.code(), Some("a gateway has only a broker's endpoint".into()));
    }
    call.respond(response, None).await
}

async fn find(
    connection: &Connection,
    wanted: &MetadataRequestTopic,
    may_create: bool,
) -> Result<Topic, i16> {
    let node = &connection.node;
    let may_see =
        |name: &str| connection.require(Operation::Describe, Resource::Topic(name)).map_err(|it| it.code);
    let Some(name) = wanted.name.as_ref().filter(|_| wanted.topic_id.is_nil()) else {
        let topic = node.topics().into_iter().find(|topic| topic.id() == wanted.topic_id);
        let topic = topic.ok_or(Code::UnknownTopicId.code())?;
        return may_see(topic.name()).map(|()| topic);
    };
    may_see(name)?;
    Topic::check_name(name).map_err(|_| Code::InvalidTopicException.code())?;
    if may_create && node.topic(name).is_none() {
        connection.require_creation(name).map_err(|denial| denial.code)?;
    }
    let found =
        if may_create { node.topic_or_create(name).await } else { node.topic(name).ok_or(Error::Deleted) };
    found.map_err(|error| {
        if error.is_retriable() { Code::LeaderNotAvailable.code() } else { Denial::from(error).code }
    })
}

fn describe_partition(node: &Node, partition: &Partition) -> MetadataResponsePartition {
    let leadership = partition.leadership();
    let brokers = |nodes: &[NodeId]| nodes.iter().map(|node| BrokerId(node.0)).collect();
    MetadataResponsePartition::default()
        .with_error_code(leadership.leader.map_or(Code::LeaderNotAvailable.code(), |_| 0))
        .with_partition_index(partition.index())
        .with_leader_id(BrokerId(leadership.leader.map_or(-1, |node| node.0)))
        .with_leader_epoch(leadership.epoch.0)
        .with_replica_nodes(brokers(&leadership.replicas))
        .with_isr_nodes(brokers(&leadership.in_sync))
        .with_offline_replicas(
            leadership.replicas.iter().filter(|&&it| !node.is_up(it)).map(|it| BrokerId(it.0)).collect(),
        )
}

/// The brokers that this client can use.
pub(super) fn brokers(connection: &Connection) -> Result<Vec<MetadataResponseBroker>, Fault> {
    let dialled =
        Address { host: connection.socket.dialled_host()?, port: connection.socket.local_addr()?.port() };
    let nodes = connection.node.brokers();
    // A lone gateway's certificate may hold only the name that was dialled.
    let keeps_dialled = nodes.len() == 1 && connection.socket.is_encrypted();
    let describe = |(id, address): (NodeId, Option<String>)| {
        let mut address = address.and_then(|address| address.parse::<Address>().ok());
        if id == connection.node.id() {
            // All nodes should name this one alike, unless the client came by another listener.
            let shared = address.filter(|address| address.port == dialled.port && !keeps_dialled);
            address = connection.options.advertised.clone().or(shared).or(Some(dialled.clone()));
        }
        let Address { host, port } = address?;
        Some(
            MetadataResponseBroker::default()
                .with_node_id(BrokerId(id.0))
                .with_host(host.into())
                .with_port(port.into()),
        )
    };
    Ok(nodes.into_iter().filter_map(describe).collect())
}
