use std::net::IpAddr;

use dormouse_net::sasl::HashedPassword;
use dormouse_storage::SimDisk;
use smol::future::poll_once;

use super::Operation::*;
use super::Resource::*;
use super::*;
use crate::Config;
use crate::tests::{damage, until, with_node};

const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));

async fn user(node: &Node, name: &str, rules: &[Rule<'_>]) -> Principal {
    node.add_user(name, Credential::Certificate, rules).await.unwrap();
    node.log_in_by_certificate(name, HERE).await.unwrap().unwrap()
}

#[test]
fn rules_are_read_as_kafka_reads_them() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let rules = [
            Rule::allow("ann", Write, Topic("site.*")),
            Rule { allows: false, ..Rule::allow("ann", Write, Topic("site.door")) },
            Rule::allow("ann", All, Group("*")),
            Rule { host: Some(HERE), ..Rule::allow("ann", Read, Topic("near")) },
            Rule { host: "10.0.0.8".parse().ok(), ..Rule::allow("ann", Read, Topic("far")) },
            Rule::allow("*", AlterConfigs, Topic("common")),
            Rule::allow("anna", All, Cluster),
        ];
        let (ann, bob) = (user(node, "ann", &rules).await, user(node, "bob", &[]).await);
        for (who, operation, resource, expected) in [
            (&ann, Write, Topic("site.hall"), true),
            (&ann, Describe, Topic("site.hall"), true),
            (&ann, Read, Topic("site.hall"), false),
            (&ann, Write, Topic("site"), false),
            (&ann, Write, Topic("site.door"), false),
            (&ann, Describe, Topic("site.door"), true),
            (&ann, Write, TransactionalId("site.hall"), false),
            (&ann, Delete, Group("any"), true),
            (&ann, Read, Topic("near"), true),
            (&ann, Read, Topic("far"), false),
            (&ann, Describe, Cluster, false),
            (&bob, DescribeConfigs, Topic("common"), true),
            (&bob, Describe, Topic("common"), false),
            (&bob, Write, Topic("site.hall"), false),
            (&Principal::Stranger, DescribeConfigs, Topic("common"), false),
        ] {
            assert_eq!(node.allows(who, operation, resource), expected, "{who} {operation:?} {resource}");
        }
        assert!(node.allows_on_some_topic(&ann, Write) && !node.allows_on_some_topic(&bob, Write));
        assert!(!node.may_administer(&ann) && !node.may_administer(&Principal::Anonymous));
    });
}

#[test]
fn a_removed_user_loses_everything_even_if_its_name_returns() {
    with_node(&SimDisk::new(1), Config::default(), async |node| {
        let rules = [Rule::allow("ann", Read, Topic("own")), Rule::allow("*", Read, Topic("common"))];
        let old = user(node, "ann", &rules).await;
        let mut removed = Box::pin(node.removed(&old));
        user(node, "bob", &[]).await;
        assert!(poll_once(&mut removed).await.is_none());
        node.remove_user("ann").await.unwrap();
        let new = user(node, "ann", &[]).await;
        removed.await;
        assert!(!node.allows(&old, Read, Topic("common")));
        assert!(node.allows(&new, Read, Topic("common")) && !node.allows(&new, Read, Topic("own")));
    });
}

#[test]
fn each_credential_works_in_its_own_place_and_outlasts_a_restart() {
    let disk = SimDisk::new(1);
    with_node(&disk, Config::default(), async |node| {
        assert!(node.log_in("ann", b"", Channel::Encrypted, HERE).await.unwrap().is_none());
        assert!(!node.has_table(TABLE));
        let hashed = HashedPassword::new(b"secret");
        node.add_user("ann", Credential::Password(hashed.clone()), &[]).await.unwrap();
        node.add_user("plug", Credential::PlainMqtt(hashed), &[]).await.unwrap();
        for name in ["ann", "", "a b", "*"] {
            assert!(node.add_user(name, Credential::Certificate, &[]).await.is_err(), "{name:?}");
        }
    });
    with_node(&disk, Config::default(), async |node| {
        for (name, password, channel, expected) in [
            ("ann", "secret", Channel::Encrypted, true),
            ("ann", "Secret", Channel::Encrypted, false),
            ("ann", "secret", Channel::PlainMqtt, false),
            ("plug", "secret", Channel::PlainMqtt, true),
            ("plug", "secret", Channel::Encrypted, false),
        ] {
            let user = node.log_in(name, password.as_bytes(), channel, HERE).await.unwrap();
            assert_eq!(user.is_some(), expected, "{name} {password} {channel:?}");
        }
        assert!(node.log_in_by_certificate("ann", HERE).await.unwrap().is_none());
    });
}

#[test]
fn damage_drops_older_rules_that_allow_but_not_those_that_deny() {
    let disk = SimDisk::new(1);
    let decoy = with_node(&disk, Config::default(), async |node| {
        let denial = Rule { allows: false, ..Rule::allow("*", Read, Topic("payroll")) };
        user(node, "old", &[denial, Rule::allow("*", Write, Topic("*"))]).await;
        until(|| node.store().is_settled()).await;
        user(node, "marker", &[]).await;
        user(node, "ann", &[Rule::allow("ann", Read, Topic("*"))]).await;
        encode(&node.decoy_password("nobody"))
    });
    damage(&disk, "journal", b"marker");
    with_node(&disk, Config::default(), async |node| {
        let ann = node.log_in_by_certificate("ann", HERE).await.unwrap().unwrap();
        assert!(node.allows(&ann, Read, Topic("news")) && !node.allows(&ann, Read, Topic("payroll")));
        assert!(!node.allows(&ann, Write, Topic("news")) && node.account("old").await.unwrap().is_none());
        assert_eq!(encode(&node.decoy_password("nobody")), decoy);
    });
}
