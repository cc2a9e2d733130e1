//! FindCoordinator. One node coordinates every group.

use dormouse_node::Operation;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::{Call, cluster};
use crate::fault::Fault;

const GROUP: i8 = 0;
/// The first version that asks about several keys.
const BATCHED_VERSION: i16 = 4;

pub(super) async fn find_coordinator(mut call: Call<'_>) -> Result<(), Fault> {
    let request: FindCoordinatorRequest = call.decode()?;
    call.connection.node.leaders_settled().await;
    let wanted = call.connection.node.coordinator().map(|node| BrokerId(node.0));
    let broker = cluster::brokers(call.connection)?.into_iter().find(|it| Some(it.node_id) == wanted);
    let find = |key: StrBytes| {
        let found = match request.key_type {
            GROUP => call.check_group(Operation::Describe, &key),
            _ => Err(Code::InvalidRequest),
        };
        let answer = Coordinator::default().with_key(key);
        match found.and(broker.clone().ok_or(Code::CoordinatorNotAvailable)) {
            Ok(MetadataResponseBroker { node_id, host, port, .. }) => {
                answer.with_node_id(node_id).with_host(host).with_port(port).with_error_message(None)
            }
            Err(code) => {
                let why = (code == Code::InvalidRequest)
                    .then_some("transactions and share groups are not supported");
                let answer = answer.with_node_id(BrokerId(-1)).with_port(-1);
                answer.with_error_code(code.code()).with_error_message(why.map(Into::into))
            }
        }
    };
    let response = FindCoordinatorResponse::default();
    let response = if call.head.version >= BATCHED_VERSION {
        response.with_coordinators(request.coordinator_keys.into_iter().map(find).collect())
    } else {
        let Coordinator { node_id, host, port, error_code, error_message, .. } = find(request.key);
        let response = response.with_node_id(node_id).with_host(host).with_port(port);
        response.with_error_code(error_code).with_error_message(error_message)
    };
    call.respond(response, None).await
}
