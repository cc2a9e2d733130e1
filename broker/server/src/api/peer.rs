//! What other nodes of the cluster send: version 1 of the private request, whose body and answer are the node's.

use dormouse_node::MAX_PEER_MESSAGE_BYTES;

use super::Head;
use crate::connection::Connection;
use crate::fault::Fault;
use crate::wire::{Input, Output};

/// Peers have memory of their own, so that no crowd of clients can make a node seem dead.
pub(crate) async fn answer(connection: &Connection, head: Head, input: &mut Input<'_>) -> Result<(), Fault> {
    let (node, size) = (&connection.node, input.left_bytes());
    if !connection.is_peer() {
        return Err(Fault::NotAPeer);
    } else if size > MAX_PEER_MESSAGE_BYTES {
        return Err(Fault::Size { size: size as i64, limit: MAX_PEER_MESSAGE_BYTES });
    }
    input.want(size).await?;
    let mut grant = node.memory().for_peer(size).await;
    let request = input.bytes(size, Some(&grant)).await?;
    let mut output = Output::new(head.correlation_id, false);
    output.records(node.answer_peer(request.into()).await);
    output.send(&connection.socket, &mut grant).await
}
