//! A well-formed request for each API, with the rights that Kafka demands for it.

use bytes::Bytes;
use dormouse_records::Codec;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use crate::{Client, Producer};

/// The topic that the samples use.
pub const TOPIC: &str = "topic";
const NEW_TOPIC: &str = "new-topic";
const GROUP: &str = "group";
const NEW_GROUP: &str = "new-group";

/// An operation on a resource, in Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Right {
    /// The operation.
    pub operation: i8,
    /// The kind of resource.
    pub kind: i8,
    /// The resource's name.
    pub name: &'static str,
}

const READ: i8 = 3;
const WRITE: i8 = 4;
const CREATE: i8 = 5;
const DELETE: i8 = 6;
const ALTER: i8 = 7;
const DESCRIBE: i8 = 8;
const DESCRIBE_CONFIGS: i8 = 10;
const ALTER_CONFIGS: i8 = 11;

type Call = Box<dyn Fn(&mut Client, i16) -> String>;

/// One API.
pub struct Sample {
    /// Its key.
    pub key: i16,
    /// It needs each of these, and no other.
    pub rights: Vec<Right>,
    /// The request at a version, with its length and header.
    pub frame: Box<dyn Fn(i16) -> Vec<u8>>,
    /// Sends it at a version, and returns the response as `Debug` shows it.
    pub call: Call,
}

fn sample<R: Request<Response: std::fmt::Debug> + Default + 'static>(
    rights: &[Right],
    build: fn(i16, &mut R),
) -> Sample {
    let request = move |version| {
        let mut request = R::default();
        build(version, &mut request);
        request
    };
    Sample {
        key: R::KEY,
        rights: rights.to_vec(),
        frame: Box::new(move |version| Client::frame(&request(version), version, 0)),
        call: Box::new(move |client, version| format!("{:?}", client.call(&request(version), version))),
    }
}

/// Adds a default item to a list, and returns it to be filled in.
fn add<T: Default>(list: &mut Vec<T>) -> &mut T {
    list.push(T::default());
    list.last_mut().unwrap()
}

fn text<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}

fn topic(operation: i8) -> Right {
    Right { operation, kind: 2, name: TOPIC }
}

fn group(operation: i8) -> Right {
    Right { operation, kind: 3, name: GROUP }
}

fn cluster(operation: i8) -> Right {
    Right { operation, kind: 4, name: "kafka-cluster" }
}

/// All of them.
pub fn all() -> Vec<Sample> {
    [records(), administration(), groups(), access()].into_iter().flatten().collect()
}

fn records() -> Vec<Sample> {
    vec![
        sample(&[topic(WRITE)], |_, it: &mut ProduceRequest| {
            *it = Client::produce_request(
                TOPIC,
                [(0, Producer::new(1).batch(Codec::None, Some("key"), ["21.5"]))],
            );
        }),
        sample(&[topic(READ)], |_, it: &mut FetchRequest| {
            let wanted = add(&mut it.topics);
            (wanted.topic, add(&mut wanted.partitions).partition_max_bytes) = (text(TOPIC), 1000);
        }),
        sample(&[topic(DESCRIBE)], |_, it: &mut ListOffsetsRequest| {
            it.replica_id = BrokerId(-1);
            let wanted = add(&mut it.topics);
            (wanted.name, add(&mut wanted.partitions).timestamp) = (text(TOPIC), -1);
        }),
        sample(&[topic(DESCRIBE)], |_, it: &mut OffsetForLeaderEpochRequest| {
            let wanted = add(&mut it.topics);
            (wanted.topic, _) = (text(TOPIC), add(&mut wanted.partitions));
        }),
        sample(&[topic(DELETE)], |_, it: &mut DeleteRecordsRequest| {
            let wanted = add(&mut it.topics);
            (wanted.name, _) = (text(TOPIC), add(&mut wanted.partitions));
        }),
        sample(&[topic(WRITE)], |_, it: &mut InitProducerIdRequest| it.transactional_id = None),
        sample(&[topic(READ)], |_, it: &mut DescribeProducersRequest| {
            let wanted = add(&mut it.topics);
            (wanted.name, wanted.partition_indexes) = (text(TOPIC), vec![0]);
        }),
    ]
}

fn administration() -> Vec<Sample> {
    let new_topic = |operation| Right { name: NEW_TOPIC, ..topic(operation) };
    vec![
        sample(&[topic(DESCRIBE)], |_, it: &mut MetadataRequest| {
            add(it.topics.insert(vec![])).name = Some(text(TOPIC))
        }),
        sample(&[new_topic(CREATE)], |_, it: &mut CreateTopicsRequest| {
            let wanted = add(&mut it.topics);
            (wanted.name, wanted.num_partitions, wanted.replication_factor) = (text(NEW_TOPIC), 1, 1);
            let setting = add(&mut wanted.configs);
            (setting.name, setting.value) = (text("cleanup.policy"), Some(text("compact")));
        }),
        sample(&[new_topic(DELETE)], |version, it: &mut DeleteTopicsRequest| match version {
            ..6 => it.topic_names.push(text(NEW_TOPIC)),
            _ => add(&mut it.topics).name = Some(text(NEW_TOPIC)),
        }),
        sample(&[topic(ALTER)], |_, it: &mut CreatePartitionsRequest| {
            let wanted = add(&mut it.topics);
            (wanted.name, wanted.count, wanted.assignments) = (text(TOPIC), 2, None);
        }),
        sample(&[topic(DESCRIBE_CONFIGS)], |_, it: &mut DescribeConfigsRequest| {
            let wanted = add(&mut it.resources);
            (wanted.resource_type, wanted.resource_name) = (2, text(TOPIC));
        }),
        sample(&[topic(ALTER_CONFIGS)], |_, it: &mut AlterConfigsRequest| {
            let wanted = add(&mut it.resources);
            (wanted.resource_type, wanted.resource_name) = (2, text(TOPIC));
        }),
        sample(&[topic(ALTER_CONFIGS)], |_, it: &mut IncrementalAlterConfigsRequest| {
            let wanted = add(&mut it.resources);
            (wanted.resource_type, wanted.resource_name) = (2, text(TOPIC));
            let setting = add(&mut wanted.configs);
            (setting.name, setting.value) = (text("retention.ms"), Some(text("86400000")));
        }),
        sample(&[cluster(DESCRIBE)], |_, it: &mut DescribeLogDirsRequest| it.topics = None),
        // Like Metadata without topics, these tell any user where the brokers are and what they speak.
        sample(&[], |_, _: &mut DescribeClusterRequest| {}),
        sample(&[cluster(ALTER)], |_, it: &mut ElectLeadersRequest| {
            let topic = add(it.topic_partitions.insert(Vec::new()));
            (topic.topic, topic.partitions) = (text(TOPIC), vec![0]);
        }),
        sample(&[cluster(ALTER)], |_, it: &mut AlterPartitionReassignmentsRequest| {
            let topic = add(&mut it.topics);
            topic.name = text(TOPIC);
            add(&mut topic.partitions).replicas = Some(vec![BrokerId(1)]);
        }),
        sample(&[cluster(DESCRIBE)], |_, it: &mut ListPartitionReassignmentsRequest| it.topics = None),
        sample(&[], |_, _: &mut ApiVersionsRequest| {}),
    ]
}

fn groups() -> Vec<Sample> {
    vec![
        sample(&[group(DESCRIBE)], |version, it: &mut FindCoordinatorRequest| match version {
            ..4 => it.key = text(GROUP),
            _ => it.coordinator_keys.push(text(GROUP)),
        }),
        sample(&[group(READ), topic(READ)], |_, it: &mut OffsetCommitRequest| {
            it.group_id = text(GROUP);
            let wanted = add(&mut it.topics);
            (wanted.name, _) = (text(TOPIC), add(&mut wanted.partitions));
        }),
        sample(&[group(DESCRIBE), topic(DESCRIBE)], |version, it: &mut OffsetFetchRequest| {
            if version < 8 {
                let wanted = add(it.topics.insert(vec![]));
                (wanted.name, wanted.partition_indexes, it.group_id) = (text(TOPIC), vec![0], text(GROUP));
            } else {
                let group = add(&mut it.groups);
                let wanted = add(group.topics.insert(vec![]));
                (wanted.name, wanted.partition_indexes, group.group_id) = (text(TOPIC), vec![0], text(GROUP));
            }
        }),
        sample(&[group(DELETE), topic(READ)], |_, it: &mut OffsetDeleteRequest| {
            it.group_id = text(GROUP);
            let wanted = add(&mut it.topics);
            (wanted.name, _) = (text(TOPIC), add(&mut wanted.partitions));
        }),
        // A second member would wait for the first, so this names one that the group does not have.
        sample(&[group(READ)], |_, it: &mut JoinGroupRequest| {
            (it.group_id, it.member_id, it.protocol_type) = (text(GROUP), text("m"), text("consumer"));
            it.session_timeout_ms = 10_000;
            let protocol = add(&mut it.protocols);
            (protocol.name, protocol.metadata) =
                (text("range"), Bytes::from_static(b"\0\0\0\0\0\x01\0\x05topic\0\0\0\0"));
        }),
        sample(&[group(READ)], |version, it: &mut SyncGroupRequest| {
            it.group_id = text(GROUP);
            if version >= 5 {
                (it.protocol_type, it.protocol_name) = (Some(text("consumer")), Some(text("range")));
            }
        }),
        sample(&[group(READ)], |_, it: &mut HeartbeatRequest| it.group_id = text(GROUP)),
        sample(&[group(READ)], |_, it: &mut LeaveGroupRequest| it.group_id = text(GROUP)),
        sample(&[group(DESCRIBE)], |_, it: &mut DescribeGroupsRequest| it.groups.push(text(GROUP))),
        sample(&[group(DELETE)], |_, it: &mut DeleteGroupsRequest| it.groups_names.push(text(GROUP))),
        sample(
            &[Right { name: NEW_GROUP, ..group(READ) }, topic(DESCRIBE)],
            |_, it: &mut ConsumerGroupHeartbeatRequest| {
                (it.group_id, it.member_id, it.rebalance_timeout_ms) = (text(NEW_GROUP), text("m"), 10_000);
                (it.subscribed_topic_names, it.topic_partitions) = (Some(vec![text(TOPIC)]), Some(vec![]));
            },
        ),
        sample(&[group(DESCRIBE)], |_, it: &mut ConsumerGroupDescribeRequest| it.group_ids.push(text(GROUP))),
        // It leaves out what the user may not see.
        sample(&[], |_, _: &mut ListGroupsRequest| {}),
    ]
}

fn access() -> Vec<Sample> {
    vec![
        sample(&[cluster(ALTER)], |_, it: &mut CreateAclsRequest| {
            *add(&mut it.creations) = topic(READ).granted_to("User:somebody");
        }),
        sample(&[cluster(DESCRIBE)], |_, it: &mut DescribeAclsRequest| {
            (it.resource_type_filter, it.pattern_type_filter, it.operation, it.permission_type) =
                (1, 1, 1, 1);
        }),
        sample(&[cluster(ALTER)], |_, it: &mut DeleteAclsRequest| *it = revoke_all("User:somebody")),
        sample(&[], |_, it: &mut SaslHandshakeRequest| it.mechanism = text("SCRAM-SHA-256")),
        sample(&[], |_, it: &mut SaslAuthenticateRequest| {
            it.auth_bytes = Bytes::from_static(b"n,,n=ann,r=nonce")
        }),
    ]
}

impl Right {
    /// The rule that allows it.
    pub fn granted_to(self, principal: &'static str) -> create_acls_request::AclCreation {
        let (literal, allow) = (3, 3);
        create_acls_request::AclCreation::default()
            .with_resource_type(self.kind)
            .with_resource_name(text(self.name))
            .with_resource_pattern_type(literal)
            .with_principal(text(principal))
            .with_host(text("*"))
            .with_operation(self.operation)
            .with_permission_type(allow)
    }
}

/// The request that removes every rule of `principal`.
pub fn revoke_all(principal: &'static str) -> DeleteAclsRequest {
    let mut request = DeleteAclsRequest::default();
    let filter = add(&mut request.filters);
    (filter.resource_type_filter, filter.pattern_type_filter, filter.operation, filter.permission_type) =
        (1, 1, 1, 1);
    (filter.resource_name_filter, filter.host_filter, filter.principal_filter) =
        (None, None, Some(text(principal)));
    request
}

/// Each API's key and versions, as `client`'s broker advertises them.
pub fn advertised(client: &mut Client) -> Vec<(i16, std::ops::RangeInclusive<i16>)> {
    let apis = client.call(&ApiVersionsRequest::default(), 0).api_keys;
    // Produce is advertised from 0 but served from 3.
    apis.iter()
        .map(|api| (api.api_key, if api.api_key == 0 { 3 } else { api.min_version }..=api.max_version))
        .collect()
}
