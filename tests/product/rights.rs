//! Every advertised API, at every version, against each right that it needs.

use std::io::{Read, Write};
use std::net::SocketAddr;

use dormouse_harness::samples::{self, Right, Sample, TOPIC};
use dormouse_harness::{Client, Secured};
use dormouse_net::QUESTION_KEY;
use kafka_protocol::messages::{ApiKey, CreateAclsRequest, MetadataRequest};

use crate::DORMOUSE;

const USER: &str = "User:ann";
/// Kafka's numbers.
const ALL: i8 = 2;
const DENY: i8 = 2;
const DESCRIBE: i8 = 8;
/// `security::only_the_clusters_secret_makes_a_peer_and_it_works_on_every_listener` covers these.
const PRIVATE_KEYS: [i16; 1] = [QUESTION_KEY];

/// Kafka's errors for a topic, a group, the cluster and a transactional id.
fn is_refusal(response: &str) -> bool {
    // Before version 3 it has no error code, and Kafka too answers with nothing.
    response.starts_with("DescribeLogDirs") && response.contains("results: []")
        || [29, 30, 31, 53]
            .iter()
            .any(|code| response.replace(" }", ",").contains(&format!("error_code: {code},")))
}

fn set_rules(operator: &mut Client, allowed: &[Right], denied: Option<Right>) {
    assert_eq!(operator.call(&samples::revoke_all(USER), 3).filter_results[0].error_code, 0);
    let allowed = allowed.iter().map(|right| right.granted_to(USER));
    let rules = allowed.chain(denied.map(|right| right.granted_to(USER).with_permission_type(DENY)));
    let results = operator.call(&CreateAclsRequest::default().with_creations(rules.collect()), 3).results;
    assert!(results.iter().all(|result| result.error_code == 0), "{results:?}");
}

fn site() -> (Secured, Client) {
    let site = Secured::start(DORMOUSE, "commit-interval = '0s'");
    site.add_user("ann", "");
    let mut operator = Client::connect(site.gateway.address());
    operator.create_topic(TOPIC, 1);
    (site, operator)
}

/// Each advertised API with its sample, and its versions.
fn table(client: &mut Client) -> Vec<(Sample, Vec<i16>)> {
    let mut samples = samples::all();
    let advertised = samples::advertised(client).into_iter().filter(|(key, _)| !PRIVATE_KEYS.contains(key));
    let pair = |(key, versions): (i16, std::ops::RangeInclusive<i16>)| {
        let at = samples.iter().position(|sample| sample.key == key);
        let at = at.unwrap_or_else(|| panic!("add API {key} and its rights to tests/harness/src/samples.rs"));
        (samples.remove(at), versions.collect())
    };
    advertised.map(pair).collect()
}

#[test]
fn every_api_needs_each_of_its_rights_and_no_other() {
    let (site, mut operator) = site();
    let mut ann = site.log_in("ann");
    let commit = samples::all().into_iter().find(|sample| sample.key == ApiKey::OffsetCommit as i16).unwrap();
    let create = samples::all().into_iter().find(|sample| sample.key == ApiKey::CreateTopics as i16).unwrap();
    for (sample, versions) in table(&mut operator) {
        let mut check = |allowed: &[Right], denied: Option<Right>, is_refused: bool| {
            set_rules(&mut operator, allowed, denied);
            for &version in &versions {
                // So that what it names exists.
                _ = [(commit.call)(&mut operator, 8), (create.call)(&mut operator, 5)];
                let response = (sample.call)(&mut ann, version);
                let key = ApiKey::try_from(sample.key).unwrap();
                assert_eq!(
                    is_refusal(&response),
                    is_refused,
                    "{key:?} {version} without {denied:?}: {response}"
                );
            }
        };
        let everything: Vec<_> =
            sample.rights.iter().map(|&right| Right { operation: ALL, ..right }).collect();
        for &right in &sample.rights {
            check(&everything, Some(right), true);
        }
        check(&[], None, !sample.rights.is_empty());
        check(&sample.rights, None, false);
    }
}

#[test]
fn listings_leave_out_what_the_user_may_not_see() {
    let (site, mut operator) = site();
    let (mut ann, samples) = (site.log_in("ann"), samples::all());
    let sample = |key: ApiKey| samples.iter().find(|sample| sample.key == key as i16).unwrap();
    (sample(ApiKey::OffsetCommit).call)(&mut operator, 8);
    let visible: Vec<_> =
        sample(ApiKey::OffsetCommit).rights.iter().map(|&it| Right { operation: DESCRIBE, ..it }).collect();
    for rights in [&[][..], &visible] {
        set_rules(&mut operator, rights, None);
        let topics = ann.call(&MetadataRequest::default().with_topics(None), 12).topics;
        let lists_group = (sample(ApiKey::ListGroups).call)(&mut ann, 5).contains("\"group\"");
        assert_eq!([!topics.is_empty(), lists_group], [!rights.is_empty(); 2]);
    }
}

/// Whether anything comes back before the connection ends.
fn is_answered(address: SocketAddr, frame: &[u8]) -> bool {
    let client = Client::connect(address);
    client.socket().write_all(frame).is_ok() && matches!(client.socket().read(&mut [0]), Ok(1))
}

#[test]
fn a_stranger_may_only_ask_for_versions_and_log_in() {
    let (site, mut operator) = site();
    let open = [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate].map(|key| key as i16);
    for (sample, versions) in table(&mut operator) {
        for version in versions {
            let is_answered = is_answered(site.scram_address(), &(sample.frame)(version));
            assert_eq!(is_answered, open.contains(&sample.key), "API {} version {version}", sample.key);
        }
    }
    assert_eq!(operator.end_offset(TOPIC, 0), Ok(0));
}

#[test]
fn damaged_requests_of_every_api_harm_nobody_else() {
    let ((site, mut operator), mut random) = (site(), fastrand::Rng::with_seed(1));
    for (sample, versions) in table(&mut operator) {
        for _ in 0..20 {
            let mut frame = (sample.frame)(*random.choice(&versions).unwrap());
            for _ in 0..random.usize(1..4) {
                let at = random.usize(12..frame.len());
                frame[at] = *random.choice(&[0, 1, 0x7f, 0x80, 0xff, frame[at] ^ 1]).unwrap();
            }
            let client =
                Client::connect(*random.choice(&[site.gateway.address(), site.scram_address()]).unwrap());
            _ = client.socket().write_all(&frame);
            // Some wait for records or members, so an answer is not waited for long.
            client.socket().set_read_timeout(Some(std::time::Duration::from_millis(20))).unwrap();
            _ = client.socket().read(&mut [0]);
        }
    }
    operator.create_topic("afterwards", 1);
    assert!(!site.gateway.process().log().contains("panicked"));
}
