//! ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use dormouse_base::NodeId;
use dormouse_node::{Node, Operation, Partition, Resource};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ElectLeadersRequest, ListPartitionReassignmentsRequest,
};

use super::Call;
use crate::codes::Denial;
use crate::fault::Fault;
use crate::wire::Output;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;
/// What one partition costs, here and in the response.
const PARTITION_BYTES: usize = 256;

/// Partitions by topic, each with what is to be said of it.
type Listing<T> = Vec<(String, Vec<(i32, T)>)>;

type Found = Result<Partition, Denial>;

pub(super) async fn elect_leaders(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, version, node) =
        (call.decode::<ElectLeadersRequest>()?, call.head.version, &call.connection.node);
    let allowed = call.require(Operation::Alter, Resource::Cluster).and(match request.election_type {
        PREFERRED | UNCLEAN => Ok(()),
        _ => Err(Denial::invalid("an election is either preferred or unclean")),
    });
    let is_unclean = request.election_type == UNCLEAN;
    let is_needed = |partition: &Partition| {
        let leadership = partition.leadership();
        if is_unclean {
            leadership.leader.is_none()
        } else {
            leadership.leader != leadership.target().first().copied()
        }
    };
    let mut listing = match request.topic_partitions {
        Some(topics) => topics.into_iter().map(|it| named(node, &it.topic, it.partitions)).collect(),
        None if allowed.is_ok() => every(node, is_needed),
        None => Listing::new(),
    };
    let mut wanted = Vec::new();
    for (_, found) in listing.iter_mut().flat_map(|(_, partitions)| partitions) {
        *found = allowed.clone().and(found.clone());
        match found {
            Ok(partition) if is_needed(partition) => wanted.push(partition.clone()),
            Ok(_) => *found = Err(Denial::new(Code::ElectionNotNeeded, "it has that leader already")),
            Err(_) => {}
        }
    }
    let elected = match is_unclean {
        _ if wanted.is_empty() => Ok(()),
        true => node.elect_unclean(&wanted).await.map_err(Denial::of_change),
        false => node.elect_preferred(&wanted).await.map_err(Denial::of_change),
    };

    let mut grant = call.reserve(size_bytes(&listing)).await;
    let mut output = Output::new(call.head.correlation_id, version >= 2);
    output.i32(0);
    if version >= 1 {
        output.i16(allowed.err().map_or(0, |denial| denial.code));
    }
    write(&mut output, listing, |output, found| {
        let code =
            if is_unclean { Code::EligibleLeadersNotAvailable } else { Code::PreferredLeaderNotAvailable };
        let outcome = found.and_then(|partition| match is_needed(&partition) {
            true => elected.clone().and(Err(Denial::new(code, "that replica is down or behind"))),
            false => Ok(()),
        });
        write_outcome(output, outcome);
    });
    output.send(&call.connection.socket, &mut grant).await
}

pub(super) async fn reassign(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<AlterPartitionReassignmentsRequest>()?, &call.connection.node);
    let allowed = call.require(Operation::Alter, Resource::Cluster);
    let (mut listing, mut moves) = (Listing::new(), Vec::new());
    for topic in request.topics.into_iter().filter(|_| allowed.is_ok()) {
        let (name, found) =
            named(node, &topic.name, topic.partitions.iter().map(|it| it.partition_index).collect());
        let plan = |((index, partition), replicas): ((i32, Found), Option<Vec<BrokerId>>)| {
            let planned = partition.and_then(|partition| {
                let to = destination(&partition, replicas)?;
                node.check_replicas(&to)?;
                Ok((partition, to))
            });
            (index, planned.map(|planned| moves.push(planned)))
        };
        listing.push((
            name,
            found.into_iter().zip(topic.partitions.into_iter().map(|it| it.replicas)).map(plan).collect(),
        ));
    }
    let started =
        if moves.is_empty() { Ok(()) } else { node.reassign(moves).await.map_err(Denial::of_change) };

    let mut grant = call.reserve(size_bytes(&listing)).await;
    let mut output = Output::new(call.head.correlation_id, true);
    write_outcome(output.i32(0), allowed);
    write(&mut output, listing, |output, planned| write_outcome(output, planned.and(started.clone())));
    output.send(&call.connection.socket, &mut grant).await
}

/// No replicas means that a move is to be undone.
fn destination(partition: &Partition, replicas: Option<Vec<BrokerId>>) -> Result<Vec<NodeId>, Denial> {
    let original = || partition.leadership().moving.as_ref().map(|moving| moving.from.clone());
    let not_moving = Denial::new(Code::NoReassignmentInProgress, "the partition is not being moved");
    replicas.map(|replicas| node_ids(&replicas)).or_else(original).ok_or(not_moving)
}

pub(super) async fn list_reassignments(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, node) = (call.decode::<ListPartitionReassignmentsRequest>()?, &call.connection.node);
    let allowed = call.require(Operation::Describe, Resource::Cluster);
    let is_asked_for = |partition: &Partition| {
        let mut topics = request.topics.iter().flatten().filter(|it| *it.name == *partition.topic_name());
        request.topics.is_none() || topics.any(|it| it.partition_indexes.contains(&partition.index()))
    };
    let mut listing =
        every(node, |it| allowed.is_ok() && it.leadership().moving.is_some() && is_asked_for(it));
    listing.retain(|(_, partitions)| !partitions.is_empty());

    let mut grant = call.reserve(size_bytes(&listing)).await;
    let mut output = Output::new(call.head.correlation_id, true);
    write_outcome(output.i32(0), allowed);
    write(&mut output, listing, |output, partition| {
        let leadership = partition.map(|it| it.leadership().clone()).unwrap_or_default();
        let from = leadership.moving.as_ref().map_or(&leadership.replicas, |moving| &moving.from);
        // All of them, then those being added, then those being removed.
        for left_out in [&[], &from[..], leadership.target()] {
            let nodes = || leadership.replicas.iter().filter(|node| !left_out.contains(node));
            output.length(Some(nodes().count()));
            nodes().for_each(|node| _ = output.i32(node.0));
        }
    });
    output.send(&call.connection.socket, &mut grant).await
}

pub(super) fn node_ids(brokers: &[BrokerId]) -> Vec<NodeId> {
    brokers.iter().map(|broker| NodeId(broker.0)).collect()
}

fn named(node: &Node, name: &str, indexes: Vec<i32>) -> (String, Vec<(i32, Found)>) {
    let topic = node.topic(name);
    let find =
        |index| topic.as_ref().and_then(|it| it.partition(index).cloned()).ok_or_else(Denial::unknown_topic);
    (name.to_owned(), indexes.into_iter().map(|index| (index, find(index))).collect())
}

fn every(node: &Node, is_wanted: impl Fn(&Partition) -> bool) -> Listing<Found> {
    let list = |topic: dormouse_node::Topic| {
        let wanted = topic.partitions().iter().filter(|it| is_wanted(it));
        (topic.name().to_owned(), wanted.map(|it| (it.index(), Ok(it.clone()))).collect::<Vec<_>>())
    };
    node.topics().into_iter().map(list).collect()
}

fn size_bytes<T>(listing: &Listing<T>) -> usize {
    listing.iter().map(|(name, partitions)| name.len() + PARTITION_BYTES * (partitions.len() + 1)).sum()
}

fn write<T>(output: &mut Output, listing: Listing<T>, mut write_one: impl FnMut(&mut Output, T)) {
    output.length(Some(listing.len()));
    for (name, partitions) in listing {
        output.string(Some(&name)).length(Some(partitions.len()));
        for (index, item) in partitions {
            write_one(output.i32(index), item);
            output.end_item();
        }
        output.no_tagged_fields();
    }
    output.no_tagged_fields();
}

fn write_outcome(output: &mut Output, outcome: Result<(), Denial>) {
    let denial = outcome.err();
    output.i16(denial.as_ref().map_or(0, |it| it.code)).string(denial.as_ref().map(|it| &*it.reason));
}
