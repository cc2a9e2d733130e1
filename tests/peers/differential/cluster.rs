//! Requests that describe the cluster.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, DescribeClusterRequest, DescribeLogDirsRequest, FindCoordinatorRequest,
    MetadataRequest,
};

use super::side::Side;

pub fn api_versions(side: &mut Side, version: i16) {
    let request = ApiVersionsRequest::default().with_client_software_name("test".into());
    side.ask_and_mask(&request.with_client_software_version("1.0".into()), version, |response| {
        // What each supports differs, but neither may leave out the versions that old librdkafka looks for.
        response.api_keys.retain(|api| api.api_key == ApiKey::Produce as i16);
        response.api_keys[0].max_version = 0;
        (response.supported_features, response.finalized_features, response.finalized_features_epoch) =
            Default::default();
    });
}

pub fn metadata(side: &mut Side, version: i16) {
    let may_create = version < 4 || side.random.bool();
    let by_name = |side: &mut Side| {
        let name = if may_create { side.passing_topic() } else { side.topic() };
        MetadataRequestTopic::default().with_name(Some(name))
    };
    let topics =
        match side.random.u8(..6) {
            0 if version > 0 => None,
            1 if version >= 12 => {
                let mut ids: Vec<_> = side.topics().iter().map(|topic| topic.topic_id).collect();
                ids.push("00000000-0000-0000-0000-000000000007".parse().unwrap());
                Some(side.some(|side| {
                    MetadataRequestTopic::default().with_name(None).with_topic_id(side.pick(&ids))
                }))
            }
            _ => Some(side.some(by_name)),
        };
    let request = MetadataRequest::default()
        .with_topics(topics)
        .with_allow_auto_topic_creation(may_create)
        .with_include_topic_authorized_operations(version >= 8 && side.random.bool())
        .with_include_cluster_authorized_operations((8..=10).contains(&version) && side.random.bool());
    let (prefix, existing) = (side.prefix(), side.topics());
    let is_new = |name: &_| may_create && existing.iter().all(|topic| topic.name != *name);
    side.ask_and_mask(&request, version, |response| {
        response.topics.retain(|topic| topic.name.as_ref().is_none_or(|name| name.starts_with(&prefix)));
        // Kafka asks the client to come back for a topic that it has just made.
        response.topics.retain(|topic| {
            !is_new(&topic.name) || topic.error_code == ResponseError::InvalidTopicException.code()
        });
    });
    // Kafka does not even wait for its controller.
    for wanted in request.topics.iter().flatten().filter(|wanted| is_new(&wanted.name)) {
        if wanted.name.as_ref().is_some_and(|name| !name.contains(' ')) {
            dormouse_harness::wait_until("the topic is made", || {
                side.topics().iter().any(|topic| topic.name == wanted.name)
            });
            side.settle();
        }
    }
}

pub fn find_coordinator(side: &mut Side, version: i16) {
    let key = |side: &mut Side| side.pick(&["group", "other", ""]).into();
    let request = match version {
        0 => FindCoordinatorRequest::default().with_key(key(side)),
        1..4 => FindCoordinatorRequest::default().with_key(key(side)).with_key_type(side.mostly(0, &[9])),
        _ => FindCoordinatorRequest::default()
            .with_coordinator_keys(side.some(key))
            .with_key_type(side.mostly(0, &[9])),
    };
    side.ask(&request, version);
}

pub fn describe_cluster(side: &mut Side, version: i16) {
    let request = DescribeClusterRequest::default()
        .with_include_cluster_authorized_operations(side.random.bool())
        .with_endpoint_type(if version >= 1 { side.mostly(1, &[2, 3]) } else { 1 })
        .with_include_fenced_brokers(version >= 2 && side.random.bool());
    side.ask(&request, version);
}

pub fn describe_log_dirs(side: &mut Side, version: i16) {
    let topics = side.partitions(
        |_, _, index| index,
        |name, indexes| DescribableLogDirTopic::default().with_topic(name).with_partitions(indexes),
    );
    let (request, prefix) =
        (DescribeLogDirsRequest::default().with_topics(side.mostly(Some(topics), &[None])), side.prefix());
    side.ask_and_mask(&request, version, |response| {
        for folder in &mut response.results {
            (folder.log_dir, folder.total_bytes, folder.usable_bytes) =
                (Default::default(), folder.total_bytes.signum(), folder.usable_bytes.signum());
            folder.topics.retain(|topic| topic.name.starts_with(&prefix));
            folder
                .topics
                .iter_mut()
                .flat_map(|topic| &mut topic.partitions)
                .for_each(|it| it.partition_size = 0);
        }
    });
}
