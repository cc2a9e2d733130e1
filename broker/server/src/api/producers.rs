//! Idempotent producers: InitProducerId and DescribeProducers.

use std::collections::BTreeSet;

use dormouse_node::{Operation, Resource, Topic};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, InitProducerIdRequest, InitProducerIdResponse,
    ProducerId,
};

use super::Call;
use crate::codes::{Denial, led_partition};
use crate::fault::Fault;

/// One producer in an encoded response.
const PRODUCER_BYTES: usize = 40;

pub(super) async fn init_producer_id(mut call: Call<'_>) -> Result<(), Fault> {
    let request: InitProducerIdRequest = call.decode()?;
    let may_produce = call.allows(Operation::IdempotentWrite, Resource::Cluster)
        || call.connection.allows_on_some_topic(Operation::Write);
    let id = match request.transactional_id {
        None if !may_produce => Err(Code::ClusterAuthorizationFailed),
        Some(_) => Err(Code::InvalidRequest),
        None if (request.producer_id.0 == -1) != (request.producer_epoch == -1) => Err(Code::InvalidRequest),
        // Clients try again after this one.
        None => call.connection.node.new_producer_id().await.map_err(|_| Code::CoordinatorLoadInProgress),
    };
    let response = match id {
        Ok(id) => InitProducerIdResponse::default().with_producer_id(ProducerId(id.0)),
        Err(code) => InitProducerIdResponse::default().with_error_code(code.code()).with_producer_epoch(-1),
    };
    call.respond(response, None).await
}

pub(super) async fn describe_producers(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<DescribeProducersRequest>()?, &call.connection.node);
    let reserved = call.reserve(node.producers_in_memory() * PRODUCER_BYTES + call.grant.bytes()).await;
    let (mut response, mut seen) = (DescribeProducersResponse::default(), BTreeSet::new());
    for requested in request.topics {
        let topic = node.topic(&requested.name);
        let allowed = call
            .require(Operation::Read, Resource::Topic(&requested.name))
            .and(Topic::check_name(&requested.name).map_err(Denial::from));
        let indexes =
            requested.partition_indexes.iter().filter(|&&index| seen.insert((requested.name.clone(), index)));
        let partitions = indexes.map(|&index| {
            let answer = PartitionResponse::default().with_partition_index(index).with_error_message(None);
            match allowed.clone().and(led_partition(topic.as_ref(), index, -1)) {
                Ok(partition) => answer
                    .with_active_producers(node.producers(&partition).into_iter().map(describe).collect()),
                Err(Denial { code, .. }) => answer.with_error_code(code),
            }
        });
        response
            .topics
            .push(TopicResponse::default().with_partitions(partitions.collect()).with_name(requested.name));
    }
    call.respond(response, Some(reserved)).await
}

fn describe((id, state): (dormouse_base::ProducerId, dormouse_node::ProducerState)) -> ProducerState {
    ProducerState::default()
        .with_producer_id(ProducerId(id.0))
        .with_producer_epoch(state.epoch.into())
        .with_last_sequence(state.latest().last_sequence())
        .with_last_timestamp(state.last_timestamp_ms)
        .with_coordinator_epoch(-1)
        .with_current_txn_start_offset(-1)
}
