//! The requests that are served, one module for each family.

mod acls;
mod alter_configs;
mod cluster;
mod configs;
mod fetch;
mod groups;
mod log_dirs;
mod offsets;
pub(crate) mod peer;
pub(crate) mod produce;
mod producers;
mod question;
mod replicas;
mod results;
pub(crate) mod sasl;
mod topics;

use std::ops::RangeInclusive;

use bytes::Bytes;
use dormouse_base::Grant;
use dormouse_net::{PEER_VERSION, QUESTION_KEY};
use dormouse_node::{Operation, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};

use crate::codes::Denial;
use crate::connection::Connection;
use crate::fault::Fault;
use crate::wire::{self, Input, Output};

/// Produce is advertised from version 0 but served from 3, as Kafka does: otherwise librdkafka stops compressing.
const VERSIONS: &[(ApiKey, RangeInclusive<i16>)] = &[
    (ApiKey::Produce, 0..=9),
    (ApiKey::Fetch, 4..=12),
    (ApiKey::ListOffsets, 1..=11),
    (ApiKey::Metadata, 0..=12),
    (ApiKey::OffsetCommit, 2..=9),
    (ApiKey::OffsetFetch, 1..=9),
    (ApiKey::FindCoordinator, 0..=4),
    (ApiKey::JoinGroup, 0..=9),
    (ApiKey::Heartbeat, 0..=4),
    (ApiKey::LeaveGroup, 0..=5),
    (ApiKey::SyncGroup, 0..=5),
    (ApiKey::DescribeGroups, 0..=6),
    (ApiKey::ListGroups, 0..=5),
    (ApiKey::DeleteGroups, 0..=2),
    (ApiKey::OffsetDelete, 0..=0),
    (ApiKey::ConsumerGroupHeartbeat, 0..=1),
    (ApiKey::ConsumerGroupDescribe, 0..=1),
    (ApiKey::ApiVersions, 0..=4),
    (ApiKey::CreateTopics, 2..=7),
    (ApiKey::DeleteTopics, 1..=6),
    (ApiKey::DeleteRecords, 0..=2),
    (ApiKey::CreatePartitions, 0..=3),
    (ApiKey::DescribeConfigs, 1..=4),
    (ApiKey::AlterConfigs, 0..=2),
    (ApiKey::IncrementalAlterConfigs, 0..=1),
    (ApiKey::DescribeCluster, 0..=2),
    (ApiKey::DescribeLogDirs, 1..=4),
    (ApiKey::ElectLeaders, 0..=2),
    (ApiKey::AlterPartitionReassignments, 0..=0),
    (ApiKey::ListPartitionReassignments, 0..=0),
    (ApiKey::InitProducerId, 0..=4),
    (ApiKey::OffsetForLeaderEpoch, 2..=4),
    (ApiKey::DescribeProducers, 0..=0),
    (ApiKey::SaslHandshake, 0..=1),
    (ApiKey::SaslAuthenticate, 0..=2),
    (ApiKey::DescribeAcls, 1..=3),
    (ApiKey::CreateAcls, 1..=3),
    (ApiKey::DeleteAcls, 1..=3),
];
/// A handler's future, with what it allocates in order to wait.
const HANDLER_BYTES: usize = 2 << 10;
const FIRST_PRODUCE_VERSION: i16 = 3;
/// How much of its client id a group's member is known by.
const MAX_CLIENT_ID_BYTES: usize = 200;

/// A request's header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    /// `None` is [`QUESTION_KEY`], which is not one of Kafka's.
    pub(crate) key: Option<ApiKey>,
    pub(crate) version: i16,
    pub(crate) correlation_id: i32,
    is_supported: bool,
}

impl Head {
    pub(crate) fn is_from_peer(&self) -> bool {
        (self.key, self.version) == (None, PEER_VERSION)
    }

    /// Whether it is answered even by a node that is out of touch with its cluster.
    pub(crate) fn is_always_served(&self) -> bool {
        matches!(
            self.key,
            None | Some(ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
        )
    }

    /// The memory that serving a request of `size` takes, beside its batches or its response.
    pub(crate) fn allowance_bytes(&self, size: usize) -> Result<usize, Fault> {
        Ok(HANDLER_BYTES
            + if self.key == Some(ApiKey::Produce) {
                produce::allowance_bytes(size)
            } else {
                wire::decoding_bytes(size)?
            })
    }

    pub(crate) async fn read(input: &mut Input<'_>) -> Result<Self, Fault> {
        input.want(10).await?;
        let (key, version, correlation_id) = (input.i16()?, input.i16()?, input.i32()?);
        if key == QUESTION_KEY && (0..=PEER_VERSION).contains(&version) {
            let client_id_bytes = input.string_length()?;
            input.skip(client_id_bytes).await?;
            return Ok(Self { key: None, version, correlation_id, is_supported: true });
        }
        let unsupported = Fault::Unsupported { key, version };
        let Some((key, versions)) = VERSIONS.iter().find(|&&(known, _)| known as i16 == key) else {
            return Err(unsupported);
        };
        let is_supported = match key {
            ApiKey::Produce if version < FIRST_PRODUCE_VERSION => false,
            ApiKey::Fetch if version == fetch::TELEGRAF_VERSION => true,
            _ => versions.contains(&version),
        };
        if is_supported {
            let mut client_id_bytes = input.string_length()?;
            if matches!(key, ApiKey::JoinGroup | ApiKey::ConsumerGroupHeartbeat) {
                let kept_bytes = client_id_bytes.min(MAX_CLIENT_ID_BYTES);
                input.want(kept_bytes).await?;
                input.client_id = input.take(kept_bytes)?.utf8_chunks().map(|it| it.valid()).collect();
                client_id_bytes -= kept_bytes;
            }
            input.skip(client_id_bytes).await?;
            input.is_flexible = key.request_header_version(version) > 1;
            input.skip_tagged_fields().await?;
        } else if *key != ApiKey::ApiVersions {
            return Err(unsupported);
        }
        Ok(Self { key: Some(*key), version, correlation_id, is_supported })
    }
}

/// A request that has been read whole.
pub(crate) struct Call<'a> {
    connection: &'a Connection,
    head: Head,
    client_id: String,
    body: Bytes,
    /// Pays for the decoded request, and for a response of the same order of size.
    grant: Grant,
}

impl Call<'_> {
    /// Whether the client has this right. Use it to leave things out of a listing.
    fn allows(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.connection.allows(operation, resource)
    }

    /// The same for what the client has named: a refusal is logged, and has Kafka's code for the resource.
    fn require(&self, operation: Operation, resource: Resource<'_>) -> Result<(), Denial> {
        self.connection.require(operation, resource)
    }

    fn decode<M: Decodable>(&mut self) -> Result<M, Fault> {
        let (request, bytes) = wire::decode(std::mem::take(&mut self.body), self.head.version)?;
        self.grant.shrink_to(HANDLER_BYTES + bytes);
        Ok(request)
    }

    /// Waits for room for a response that is sized by what the gateway holds, not by the request.
    async fn reserve(&mut self, bytes: usize) -> Grant {
        self.connection.node.memory().for_payload(bytes).await
    }

    async fn respond<M: Encodable + HeaderVersion>(
        mut self,
        response: M,
        reserved: Option<Grant>,
    ) -> Result<(), Fault> {
        let mut output = Output::of(self.head.correlation_id, &response, self.head.version)?;
        drop(response);
        self.grant = reserved.unwrap_or(self.grant);
        output.send(&self.connection.socket, &mut self.grant).await
    }
}

/// Reads and answers any request but Produce.
pub(crate) async fn answer(connection: &Connection, head: Head, input: &mut Input<'_>) -> Result<(), Fault> {
    let call = Call {
        connection,
        head,
        client_id: std::mem::take(&mut input.client_id),
        body: input.bytes(input.left_bytes(), None).await?.into(),
        grant: input.finish(),
    };
    let Some(key) = head.key else { return Box::pin(question::answer(call)).await };
    match key {
        ApiKey::Fetch => fetch::fetch(call).await,
        ApiKey::ListOffsets => Box::pin(offsets::list_offsets(call)).await,
        ApiKey::OffsetForLeaderEpoch => Box::pin(offsets::offset_for_leader_epoch(call)).await,
        ApiKey::DeleteRecords => Box::pin(offsets::delete_records(call)).await,
        ApiKey::Metadata => Box::pin(cluster::metadata(call)).await,
        ApiKey::CreateTopics => Box::pin(topics::create_topics(call)).await,
        ApiKey::DeleteTopics => Box::pin(topics::delete_topics(call)).await,
        ApiKey::CreatePartitions => Box::pin(topics::create_partitions(call)).await,
        ApiKey::DescribeConfigs => Box::pin(configs::describe_configs(call)).await,
        ApiKey::AlterConfigs => Box::pin(alter_configs::replace(call)).await,
        ApiKey::IncrementalAlterConfigs => Box::pin(alter_configs::change(call)).await,
        ApiKey::DescribeCluster => Box::pin(cluster::describe_cluster(call)).await,
        ApiKey::DescribeLogDirs => Box::pin(log_dirs::describe_log_dirs(call)).await,
        ApiKey::ElectLeaders => Box::pin(replicas::elect_leaders(call)).await,
        ApiKey::AlterPartitionReassignments => Box::pin(replicas::reassign(call)).await,
        ApiKey::ListPartitionReassignments => Box::pin(replicas::list_reassignments(call)).await,
        ApiKey::InitProducerId => Box::pin(producers::init_producer_id(call)).await,
        ApiKey::DescribeProducers => Box::pin(producers::describe_producers(call)).await,
        ApiKey::SaslHandshake => Box::pin(sasl::handshake(call)).await,
        ApiKey::SaslAuthenticate => Box::pin(sasl::authenticate(call)).await,
        ApiKey::DescribeAcls => Box::pin(acls::describe(call)).await,
        ApiKey::CreateAcls => Box::pin(acls::create(call)).await,
        ApiKey::DeleteAcls => Box::pin(acls::delete(call)).await,
        ApiKey::ApiVersions => Box::pin(api_versions(call)).await,
        // All that is left in `VERSIONS`.
        key => groups::answer(key, call).await,
    }
}

async fn api_versions(mut call: Call<'_>) -> Result<(), Fault> {
    let describe = |(key, versions): &(ApiKey, RangeInclusive<i16>)| {
        ApiVersion::default()
            .with_api_key(*key as i16)
            .with_min_version(*versions.start())
            .with_max_version(*versions.end())
    };
    let mut response = ApiVersionsResponse::default().with_api_keys(VERSIONS.iter().map(describe).collect());
    response.api_keys.push(ApiVersion::default().with_api_key(QUESTION_KEY));
    if !call.head.is_supported {
        // A newer client reads this in version 0, and asks again in one that it lists.
        response.api_keys.retain(|api| api.api_key == ApiKey::ApiVersions as i16);
        (response.error_code, call.head.version) = (Code::UnsupportedVersion.code(), 0);
    }
    call.respond(response, None).await
}
