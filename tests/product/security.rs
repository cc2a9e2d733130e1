//! TLS, logins and secrets, through the commands and the uplink.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;

use dormouse_harness::{
    Certificates, Client, Gateway, Link, Outcome, Port, Secured, beside_strangers, own_client, run,
    wait_until,
};
use dormouse_net::Secret;
use dormouse_net::client::{Error, Reply, Security};
use dormouse_net::sasl::{Hash, Mechanism, scram};
use kafka_protocol::messages::{ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest};

use crate::{DORMOUSE, dormouse};

const CLUSTER_SECRET: &str = "0123456789abcdef0123456789abcdef";

fn at(broker: SocketAddr, arguments: &str, input: &str) -> Outcome {
    run(&mut dormouse(&format!("{arguments} --broker {broker}")), input)
}

fn password_of(site: &Secured, user: &str) -> String {
    format!("--user {user} --password-file {}", site.files.path(&format!("{user}.password")))
}

fn trust(files: &Certificates) -> String {
    format!("--ca-file {}", files.path("ca.pem"))
}

fn certificate_of(files: &Certificates, user: &str) -> String {
    files.issue(&format!("--user {user}")).success();
    let stem = files.path(&format!("user-{user}"));
    format!("--cert-file {stem}.pem --key-file {stem}.key")
}

#[test]
fn commands_get_in_by_each_mechanism_and_do_only_what_was_granted() {
    let mut site = Secured::start(DORMOUSE, "");
    let password = site.add_user("ann", "--producer site.* --consumer site.hall");
    site.command("users add bob --certificate --producer site.hall").success();
    let first_log = site.gateway.process().log();
    site.gateway.restart();

    let (ann, ca) = (password_of(&site, "ann"), trust(&site.files));
    let ways = [
        (site.scram_address(), ann.clone()),
        (site.scram_address(), format!("{ann} --mechanism scram-sha-256")),
        (site.tls_address(), format!("{ann} {ca}")),
        (site.tls_address(), format!("{ann} {ca} --mechanism PLAIN")),
        (site.mutual_address(), format!("{ca} {}", certificate_of(&site.files, "bob"))),
    ];
    // Long enough for many TLS records.
    let line = format!("{}\n", "x".repeat(300_000));
    for (address, login) in &ways {
        at(*address, &format!("produce site.hall {login}"), &line).success();
        at(*address, &format!("produce other {login}"), "no\n").failure(&["TopicAuthorizationFailed"]);
        at(*address, &format!("status {login}"), "").failure(&["right"]);
        at(*address, &format!("users add eve --admin {login}"), "").failure(&["right"]);
    }
    let consume =
        |way: usize| at(ways[way].0, &format!("consume site.hall --exit-at-end {}", ways[way].1), "");
    assert!(consume(2).success() == line.repeat(ways.len()));
    consume(4).failure(&["TopicAuthorizationFailed"]);

    let mut from_variable = dormouse(&format!("topics list --user ann --broker {}", site.scram_address()));
    assert_eq!(run(from_variable.env("DORMOUSE_PASSWORD", &password), "").success(), "site.hall\n");
    let listed = site.command("users list").success();
    assert!(listed.contains("bob   certificate  Write on Topic site.hall"), "{listed}");
    for file in fs::read_dir(site.gateway.folder()).unwrap().map(Result::unwrap) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
        assert_eq!(memchr::memmem::find(&fs::read(file.path()).unwrap(), password.as_bytes()), None);
    }
    assert!(![first_log, site.gateway.process().log(), listed].concat().contains(&password));
}

#[test]
fn each_way_of_getting_it_wrong_is_named() {
    let (site, strangers) = (Secured::start(DORMOUSE, ""), Certificates::new(DORMOUSE));
    site.add_user("ann", "--admin");
    site.add_user("plug", "--plain-mqtt");
    site.files.write("eve.password", "not-the-password\r\n");
    let (scram, tls, mutual) = (site.scram_address(), site.tls_address(), site.mutual_address());
    let (ann, ca) = (password_of(&site, "ann"), trust(&site.files));
    let wrong = password_of(&site, "eve").replace("--user eve", "--user ann");
    for (address, login, cause) in [
        (scram, wrong.clone(), "wrong user name or password"),
        (tls, format!("{wrong} {ca} --mechanism plain"), "wrong user name or password"),
        (scram, password_of(&site, "eve"), "wrong user name or password"),
        (scram, password_of(&site, "plug"), "wrong user name or password"),
        (
            tls,
            format!("{} {ca} --mechanism plain", password_of(&site, "plug")),
            "wrong user name or password",
        ),
        (scram, String::new(), "--user"),
        (scram, "--user ann".into(), "DORMOUSE_PASSWORD"),
        (scram, format!("{ann} --mechanism plain"), "needs TLS"),
        (scram, format!("{ann} {ca}"), "does it use TLS"),
        (tls, ann.clone(), "does it demand TLS"),
        (tls, format!("{ann} {}", trust(&strangers)), "not from a trusted authority"),
        (tls, format!("{ca} --token-command true"), "SCRAM-SHA-512"),
        (mutual, ca.clone(), "client certificate"),
        (mutual, format!("{ca} {}", certificate_of(&strangers, "ann")), "certificate"),
        (mutual, format!("{ca} {}", certificate_of(&site.files, "ann")), "certificate"),
        (site.gateway.address(), ann.clone(), "takes no password"),
    ] {
        let outcome = at(address, &format!("topics list {login}"), "");
        outcome.failure(&[cause]);
        assert!(!outcome.stderr.contains("not-the-password"));
    }
    let by_name = format!("topics list {ann} {ca} --broker localhost:{}", tls.port());
    run(&mut dormouse(&by_name), "").failure(&["not valid for name"]);
    at(tls, &format!("users add carol {ann} {ca}"), "").success();
    assert!(!site.gateway.process().log().contains("not-the-password"));
}

#[test]
fn unsafe_or_senseless_settings_are_refused() {
    let files = Certificates::new(DORMOUSE);
    let [certificate, key, other_key] =
        ["127.0.0.1.pem", "127.0.0.1.key", "ca.key"].map(|name| files.path(name));
    let open_table = files.write("open.toml", "[[listener]]\nlisten = '0.0.0.0:0'");
    let bare_route = files.write("route.toml", "[[route]]\nupstream = 'centre:9092'\nuser = 'ann'");
    let check = |flags: &str| run(&mut dormouse(&format!("serve --check --volatile {flags}")), "");
    check("--listen 0.0.0.0:0 --auth password").success();
    for (flags, cause) in [
        (format!("--listen 0.0.0.0:0 --tls-cert {certificate} --tls-key {key}"), "--auth password"),
        (format!("--config {open_table}"), "--allow-anonymous"),
        ("--listen 0.0.0.0:0 --allow-anonymous mqtt".into(), "--allow-anonymous kafka"),
        ("--allow-anonymous kafka,all".into(), "mqtt-tls and lines"),
        ("--mqtt-listen 0.0.0.0:0 --mqtt-login --allow-anonymous mqtt".into(), "need not"),
        (
            format!(
                "--mqtt-tls-listen 0.0.0.0:0 --allow-anonymous mqtt-tls \
                 --tls-cert {certificate} --tls-key {key} --tls-client-ca {certificate}"
            ),
            "no listener uses --tls-client-ca",
        ),
        ("--local-listen 0.0.0.0:0".into(), "loopback"),
        (format!("--tls-cert {certificate} --tls-key {key}"), "no listener uses --tls-cert"),
        (
            format!("--tls --tls-cert {certificate} --tls-key {key} --tls-client-ca {certificate}"),
            "--auth certificate",
        ),
        (
            "--listen 0.0.0.0:1 --allow-anonymous --node-id 1 --peers 1@a:1,2@b:1".into(),
            "--cluster-secret-file",
        ),
        ("--tls".into(), "dormouse certificate"),
        (format!("--tls --tls-cert {certificate} --tls-key {other_key}"), "is not the key of"),
        (format!("--tls --tls-cert {certificate} --tls-key {certificate}"), "no PEM private key"),
        (format!("--auth certificate --tls-cert {certificate} --tls-key {key}"), "--tls-client-ca"),
        (format!("--cluster-secret-file {}", files.write("short", "secret")), "32 characters"),
        ("--upstream-use-tls".into(), "need --upstream"),
        ("--upstream centre:9092 --upstream-token-command true".into(), "needs TLS"),
        (format!("--config {bare_route}"), "password-file"),
    ] {
        check(&flags).failure(&[cause]);
    }
    files.issue("--host 127.0.0.1").failure(&["exists already"]);
    files.issue("--user ../ann").failure(&["letters"]);
    assert_eq!(fs::metadata(key).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_client_that_dials_a_name_is_sent_on_to_that_name() {
    let files = Certificates::new(DORMOUSE);
    files.issue("--host localhost").success();
    let gateway = Gateway::new(DORMOUSE).with("--tls", true).with("--tls-cert", files.path("localhost.pem"));
    let gateway = gateway.with("--tls-key", files.path("localhost.key")).started();
    let produce = format!("produce t {} --broker localhost:{}", trust(&files), gateway.address().port());
    run(&mut dormouse(&produce), "one\n").success();
}

#[test]
fn removing_a_user_ends_its_connections() {
    let site = Secured::start(DORMOUSE, "");
    site.command("topics create t").success();
    for user in ["ann", "bob"] {
        site.add_user(user, "--consumer t");
    }
    let (ann, mut bob) = (site.log_in("ann"), site.log_in("bob"));
    site.command("users remove ann").success();
    assert_eq!(ann.socket().peek(&mut [0]).unwrap(), 0);
    assert_eq!(bob.end_offset("t", 0), Ok(0));
    site.command("users remove ann").failure(&["no user"]);
}

#[test]
fn sighup_takes_a_new_certificate_and_keeps_connections_and_a_good_one() {
    let (site, renewed) = (Secured::start(DORMOUSE, ""), Certificates::new(DORMOUSE));
    site.add_user("ann", "--admin");
    let list = |files| {
        at(site.tls_address(), &format!("topics list {} {}", password_of(&site, "ann"), trust(files)), "")
    };
    let replace = |name: &str, expected: &str| {
        site.files.write(name, &fs::read_to_string(renewed.path(name)).unwrap());
        site.gateway.process().hang_up();
        wait_until("it has reloaded", || site.gateway.process().log().contains(expected));
    };
    let mut open = site.log_in("ann");
    replace("127.0.0.1.pem", "keeps those that it had");
    list(&site.files).success();
    replace("127.0.0.1.key", "reloaded certificates");
    list(&renewed).success();
    list(&site.files).failure(&["trusted authority"]);
    open.create_topic("t", 1);
}

#[test]
fn an_uplink_shows_a_refusal_and_takes_a_new_password_and_resumes_tls() {
    let port = Port::reserve();
    let link = Link::to(port.address());
    let listener =
        format!("[[listener]]\nlisten='{}'\nauth='password'\nadvertise='{}'", port.address(), link.address());
    let centre = Secured::start(DORMOUSE, &listener);
    let (password, file) =
        (centre.add_user("site", "--uplink readings"), centre.files.write("uplink", "outdated"));
    let (upstream, ca) = (link.address(), centre.files.path("ca.pem"));
    let route = format!(
        "[[route]]\nupstream='{upstream}'\nca-file={ca:?}\nuser='site'\npassword_file={file:?}\ndelay='0s'"
    );
    let gateway = Gateway::new(DORMOUSE).with("--config", centre.files.write("edge.toml", &route)).started();
    at(gateway.address(), "produce readings", "one\n").success();
    wait_until("status gives the cause", || {
        at(gateway.address(), "status", "").stdout.contains("wrong user name or password")
    });

    centre.files.write("uplink", &password);
    let mut reader = Client::connect(centre.gateway.address());
    wait_until("it arrives", || reader.end_offset("readings", 0) == Ok(1));
    assert!(!gateway.process().log().contains(&password) && !gateway.process().log().contains("outdated"));

    let security = centre.plain_login("site", &password);
    let [first_bytes, second_bytes] = [(); 2].map(|()| {
        let client = own_client(centre.tls_address(), security.clone());
        smol::block_on(client.metadata(Some(&[]))).unwrap();
        client.traffic_bytes()
    });
    assert!(second_bytes + 300 < first_bytes, "{first_bytes} bytes, then {second_bytes}");
}

#[test]
fn only_the_clusters_secret_makes_a_peer_and_it_works_on_every_listener() {
    let files = Certificates::new(DORMOUSE);
    let site = Secured::start(
        DORMOUSE,
        &format!("cluster-secret-file = {:?}", files.write("secret", CLUSTER_SECRET)),
    );
    let ask = |address, security| smol::block_on(own_client(address, security).ask("between-nodes", &[]));
    let peer = |secret: &str, has_tls| Security::peer(Secret::Known(secret.into()), has_tls);
    let (open, scram) = (site.gateway.address(), site.scram_address());
    for (address, has_tls) in
        [(open, false), (scram, false), (site.tls_address(), true), (site.mutual_address(), true)]
    {
        assert_eq!(ask(address, peer(CLUSTER_SECRET, has_tls)).unwrap(), Reply::NobodyThere);
        smol::block_on(own_client(address, peer(CLUSTER_SECRET, has_tls)).call_peer(vec![0])).unwrap();
        let refusal = ask(address, peer(&CLUSTER_SECRET.replace('0', "1"), has_tls)).unwrap_err();
        assert!(matches!(refusal, Error::Denied { .. }), "{refusal}");
    }
    let password = Secret::Known(site.add_user("root", "--admin"));
    let root = Security::default().with_password("scram-sha-256".parse().unwrap(), "root".into(), password);
    for (address, security) in [(open, Security::default()), (scram, root)] {
        let call = smol::block_on(own_client(address, security.clone()).call_peer(vec![0]));
        assert!(matches!(call, Err(Error::Disconnected { .. })), "{call:?}");
        assert!(
            matches!(ask(address, security), Ok(Reply::Refusal(reason)) if reason.contains("only a node"))
        );
    }
    assert!(ask(site.mutual_address(), Security::tls(Some(site.files.path("ca.pem").into()), None)).is_err());
}

#[test]
fn old_clients_log_in_with_bare_messages() {
    let site = Secured::start(DORMOUSE, "");
    let (password, mut client) = (site.add_user("ann", "--admin"), Client::connect(site.scram_address()));
    let refused = Client::connect(site.scram_address())
        .call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 0);
    assert_eq!((refused.error_code, refused.mechanisms.len()), (33, 2), "PLAIN needs TLS");
    client.call(&SaslHandshakeRequest::default().with_mechanism("SCRAM-SHA-512".into()), 0);
    let exchange = |message: Vec<u8>| {
        let mut length = (message.len() as u32).to_be_bytes();
        client.socket().write_all(&[&length[..], &message].concat()).unwrap();
        client.socket().read_exact(&mut length).unwrap();
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        client.socket().read_exact(&mut reply).map(|()| reply).unwrap()
    };
    let (scram, greeting) = scram::Client::greet(Hash::Sha512, "ann");
    let (proof, due) = scram.prove(&password, &exchange(greeting)).unwrap();
    assert_eq!(exchange(proof), due);
    client.create_topic("t", 1);
}

#[test]
fn a_name_keeps_its_salt_over_a_restart_whether_or_not_it_is_a_user() {
    let mut site = Secured::start(DORMOUSE, "");
    site.add_user("ann", "");
    let salts = |site: &Secured| {
        ["ann", "nobody", "no-one"].map(|name| {
            let mut client = Client::connect(site.scram_address());
            client.call(&SaslHandshakeRequest::default().with_mechanism("SCRAM-SHA-512".into()), 1);
            let greeting = scram::Client::greet(Hash::Sha512, name).1;
            let reply = client.call(&SaslAuthenticateRequest::default().with_auth_bytes(greeting.into()), 1);
            String::from_utf8_lossy(&reply.auth_bytes).split_once(",s=").unwrap().1.to_owned()
        })
    };
    let before = salts(&site);
    site.add_user("bob", "");
    site.gateway.restart();
    assert_eq!(salts(&site), before);
    assert_ne!(before[1], before[2]);
}

#[test]
fn a_stranger_gets_small_requests_and_few() {
    let site = Secured::start(DORMOUSE, "");
    let versions = Client::frame(&ApiVersionsRequest::default(), 0, 0);
    for (bytes, most_bytes) in [(1_000_000_u32.to_be_bytes().to_vec(), 0), (versions.repeat(30), 4000)] {
        let (client, mut answers) = (Client::connect(site.scram_address()), Vec::new());
        client.socket().write_all(&bytes).unwrap();
        let ended = client.socket().read_to_end(&mut answers);
        assert!(
            ended.is_ok() || ended.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
        );
        assert!(answers.len() <= most_bytes, "{} bytes", answers.len());
    }
}

#[test]
fn users_get_in_and_work_beside_idle_slow_and_wrong_ones() {
    let site = Secured::start(DORMOUSE, "memory = '16MiB'");
    site.add_user("ann", "--admin");
    let produce = format!("produce t {} {}", password_of(&site, "ann"), trust(&site.files));
    let mut early = site.log_in("ann");
    // More than the 64 that may wait at once.
    beside_strangers(&site, 100, || {
        at(site.tls_address(), &produce, "one\n").success();
        assert_eq!(early.values("t"), ["one"]);
    });
    assert!(site.gateway.process().log().contains("slow to authenticate"));
}

#[test]
fn a_closed_cluster_shares_its_users_and_ends_their_connections_everywhere() {
    let (files, locals) = (Certificates::new(DORMOUSE), [(); 3].map(|()| Port::reserve()));
    let nodes = [(); 3].map(|()| Gateway::new(DORMOUSE));
    let peers: Vec<_> = (1..).zip(&nodes).map(|(id, node)| format!("{id}@{}", node.address())).collect();
    let (secret, key) = (files.write("secret", CLUSTER_SECRET), files.path("127.0.0.1.key"));
    let start = |((node, local), id): ((Gateway, &Port), i32)| {
        let node = node
            .with("--node-id", id)
            .with("--peers", peers.join(","))
            .with("--cluster-secret-file", &secret);
        let node = node.with("--auth", "password").with("--tls-cert", &key).with("--tls-key", &key);
        node.with("--local-listen", local.address()).started()
    };
    let nodes: Vec<_> = nodes.into_iter().zip(&locals).zip(1..).map(start).collect();
    wait_until("the cluster has formed", || at(locals[1].address(), "cluster status", "").status.success());
    at(locals[1].address(), "users add ann --producer t --consumer t --password-from-stdin", "password")
        .success();

    let login = format!("{} --user ann --password-file {}", trust(&files), files.write("ann", "password"));
    let security = Security::tls(Some(files.path("ca.pem").into()), None);
    let security = security.with_password(Mechanism::Plain, "ann".into(), Secret::Known("password".into()));
    let clients: Vec<_> = nodes.iter().map(|node| own_client(node.address(), security.clone())).collect();
    for (node, client) in nodes.iter().zip(&clients) {
        wait_until("each node knows the user", || smol::block_on(client.metadata(None)).is_ok());
        at(node.address(), &format!("produce t {login}"), "one\n").success();
    }
    assert_eq!(
        at(nodes[0].address(), &format!("consume t --exit-at-end {login}"), "").success(),
        "one\n".repeat(3)
    );

    at(locals[2].address(), "users remove ann", "").success();
    for client in &clients {
        wait_until("its connection ends", || smol::block_on(client.drop_dead_connections()));
        assert!(matches!(smol::block_on(client.metadata(None)), Err(Error::Denied { .. })));
    }
}
