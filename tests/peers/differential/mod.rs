//! The same seeded requests, valid and invalid, go to Dormouse and to Apache Kafka, and the answers must agree.
//!
//! Wherever a generator masks part of an answer or avoids a case, `docs/kafka.md` gives the difference.

mod answer;
mod cluster;
mod configs;
mod groups;
mod members;
mod records;
mod replicas;
mod side;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::{env, thread};

use dormouse_base::wall_clock_ms;
use dormouse_harness::{Client, Gateway, Kafka};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use self::side::{Exchange, Side};
use crate::DORMOUSE;

const USUAL_SEEDS: u64 = 8;
/// How often a sequence draws each version of each API.
const ROUNDS: usize = 2;

/// Sends one or more random requests, at least one of them in the given version of its API.
type Generator = fn(&mut Side, i16);

const GENERATORS: &[(ApiKey, Generator)] = &[
    (ApiKey::Produce, records::produce),
    (ApiKey::Fetch, records::fetch),
    (ApiKey::ListOffsets, records::list_offsets),
    (ApiKey::OffsetForLeaderEpoch, records::offset_for_leader_epoch),
    (ApiKey::DeleteRecords, records::delete_records),
    (ApiKey::InitProducerId, records::init_producer_id),
    (ApiKey::DescribeProducers, records::describe_producers),
    (ApiKey::ApiVersions, cluster::api_versions),
    (ApiKey::Metadata, cluster::metadata),
    (ApiKey::FindCoordinator, cluster::find_coordinator),
    (ApiKey::DescribeCluster, cluster::describe_cluster),
    (ApiKey::DescribeLogDirs, cluster::describe_log_dirs),
    (ApiKey::CreateTopics, topics::create_topics),
    (ApiKey::CreatePartitions, topics::create_partitions),
    (ApiKey::DeleteTopics, topics::delete_topics),
    (ApiKey::ElectLeaders, replicas::elect_leaders),
    (ApiKey::AlterPartitionReassignments, replicas::alter_partition_reassignments),
    (ApiKey::ListPartitionReassignments, replicas::list_partition_reassignments),
    (ApiKey::DescribeConfigs, configs::describe_configs),
    (ApiKey::AlterConfigs, configs::alter_configs),
    (ApiKey::IncrementalAlterConfigs, configs::incremental_alter_configs),
    (ApiKey::JoinGroup, members::join_group),
    (ApiKey::SyncGroup, members::sync_group),
    (ApiKey::Heartbeat, members::heartbeat),
    (ApiKey::LeaveGroup, members::leave_group),
    (ApiKey::ConsumerGroupHeartbeat, members::consumer_group_heartbeat),
    (ApiKey::OffsetCommit, groups::offset_commit),
    (ApiKey::OffsetFetch, groups::offset_fetch),
    (ApiKey::OffsetDelete, groups::offset_delete),
    (ApiKey::DescribeGroups, groups::describe_groups),
    (ApiKey::ConsumerGroupDescribe, groups::consumer_group_describe),
    (ApiKey::ListGroups, groups::list_groups),
    (ApiKey::DeleteGroups, groups::delete_groups),
];

/// APIs that are advertised and not compared, and why.
const NOT_COMPARED: &[(ApiKey, &str)] = &[
    (ApiKey::SaslHandshake, NEEDS_USERS),
    (ApiKey::SaslAuthenticate, NEEDS_USERS),
    (ApiKey::DescribeAcls, NEEDS_USERS),
    (ApiKey::CreateAcls, NEEDS_USERS),
    (ApiKey::DeleteAcls, NEEDS_USERS),
];
const NEEDS_USERS: &str = "both brokers run without users or rules here";

/// Set `DORMOUSE_TEST_SEEDS` to run more sequences.
#[test]
fn dormouse_answers_as_kafka_does() {
    let gateway = Gateway::new(DORMOUSE).started();
    let steps = steps(gateway.address());
    let settings = [
        "group.initial.rebalance.delay.ms=0",
        "offsets.topic.num.partitions=1",
        "group.coordinator.append.linger.ms=0",
        "group.consumer.assignment.interval.ms=0",
        "group.consumer.assignor.offload.enable=false",
        "controller.quorum.append.linger.ms=0",
    ];
    let kafka = Kafka::start_in(&env::temp_dir(), &settings);
    let seeds = env::var("DORMOUSE_TEST_SEEDS").map_or(USUAL_SEEDS, |seeds| seeds.parse().unwrap());

    let (mut differences, mut accepted, mut count) = (BTreeMap::new(), BTreeSet::new(), 0);
    for seed in 0..seeds {
        let (steps, now_ms) = (&steps, wall_clock_ms());
        let [ours, theirs] = thread::scope(|scope| {
            [gateway.address(), kafka.address()]
                .map(|broker| scope.spawn(move || play(Side::new(broker, seed, now_ms), steps)))
                .map(|playing| playing.join().unwrap())
        });
        count += ours.len();
        accepted
            .extend(ours.iter().filter(|it| it.answer.has_success()).map(|it| (it.key as i16, it.version)));
        // After a few, the two may hold different things, and further differences mean little.
        for (step, (ours, theirs)) in
            ours.iter().zip(&theirs).enumerate().filter(|(_, (a, b))| a.answer != b.answer).take(6)
        {
            let Exchange { key, version, request, answer } = ours;
            let report = format!(
                "seed {seed}, step {step}: {key:?} {version}\n{request}\n{}",
                answer.against(&theirs.answer)
            );
            let field = report.rsplit('.').next().unwrap().split(':').next().unwrap().to_owned();
            differences.entry((*key as i16, field)).or_insert(report);
        }
    }
    assert!(differences.is_empty(), "{}", differences.into_values().collect::<Vec<_>>().join("\n\n"));
    for (key, version, _) in &steps {
        assert!(accepted.contains(&(*key as i16, *version)), "no {key:?} {version} was valid");
    }
    println!("{count} answers agree, over {} versions of {} APIs.", steps.len(), GENERATORS.len());
}

/// Each version of each API that the gateway advertises, with its generator.
fn steps(gateway: SocketAddr) -> Vec<(ApiKey, i16, Generator)> {
    let mut steps = Vec::new();
    for api in Client::connect(gateway).call(&ApiVersionsRequest::default(), 0).api_keys {
        // Dormouse's private keys are unknown to the protocol's library too.
        let Ok(key) = ApiKey::try_from(api.api_key) else { continue };
        match GENERATORS.iter().find(|(known, _)| *known == key) {
            Some(&(_, generator)) => {
                steps.extend((api.min_version..=api.max_version).map(|version| (key, version, generator)))
            }
            None => assert!(
                NOT_COMPARED.iter().any(|(known, _)| *known == key),
                "{key:?} is advertised, but has no generator"
            ),
        }
    }
    // Both list three versions that neither serves, and that the protocol's library cannot write.
    steps.retain(|&(key, version, _)| key != ApiKey::Produce || version >= 3);
    steps
}

fn play(mut side: Side, steps: &[(ApiKey, i16, Generator)]) -> Vec<Exchange> {
    let mut steps = steps.repeat(ROUNDS);
    side.random.clone().shuffle(&mut steps);
    for (_, version, generator) in steps {
        generator(&mut side, version);
    }
    side.finish()
}
