//! Real clients log in to Dormouse, and the uplink to real Kafka, by each mechanism.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::process::Command;

use dormouse_harness::{
    Certificates, Client, Gateway, Kafka, Outcome, Port, Secured, dormouse_command, java_tool, peer_path,
    run, wait_until,
};
use kafka_protocol::messages::AlterUserScramCredentialsRequest;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use ring::pbkdf2;

use crate::DORMOUSE;

/// One way in, with the settings that `dormouse certificate` prints.
struct Way {
    address: SocketAddr,
    protocol: &'static str,
    /// Empty for a client certificate.
    mechanism: &'static str,
    password: String,
    ca: String,
    /// The client's key, with its certificate.
    key: String,
}

fn site() -> (Secured, [Way; 4]) {
    let site = Secured::start(DORMOUSE, "");
    let password = site.add_user("ann", "--producer t --consumer t");
    site.command("users add bob --certificate --producer t --consumer t --group ann").success();
    site.files.issue("--user bob").success();
    let ways = [
        (site.scram_address(), "SASL_PLAINTEXT", "SCRAM-SHA-256"),
        (site.tls_address(), "SASL_SSL", "SCRAM-SHA-512"),
        (site.tls_address(), "SASL_SSL", "PLAIN"),
        (site.mutual_address(), "SSL", ""),
    ];
    let ways = ways.map(|(address, protocol, mechanism)| {
        let (password, ca, key) =
            (password.clone(), site.files.path("ca.pem"), site.files.path("user-bob.key"));
        Way { address, protocol, mechanism, password, ca, key }
    });
    site.command("topics create t").success();
    (site, ways)
}

impl Way {
    fn java(&self, files: &Certificates, tool: &str, arguments: &str, input: &str) -> Outcome {
        let Self { address, protocol, mechanism, password, ca, key } = self;
        let module = if *mechanism == "PLAIN" { "plain.PlainLoginModule" } else { "scram.ScramLoginModule" };
        let login = match *mechanism {
            "" => format!("ssl.keystore.type=PEM\nssl.keystore.location={key}"),
            _ => format!(
                "sasl.mechanism={mechanism}
                 sasl.jaas.config=org.apache.kafka.common.security.{module} required username=\"ann\" password=\"{password}\";"
            ),
        };
        // One of them stands for the clients that have no TLS 1.3.
        let version = if *mechanism == "PLAIN" { "ssl.enabled.protocols=TLSv1.2" } else { "" };
        let properties = format!(
            "security.protocol={protocol}\nssl.truststore.type=PEM\nssl.truststore.location={ca}\n{login}\n{version}"
        );
        let mut command = java_tool(&format!("org.apache.kafka.tools.{tool}"));
        command.args([
            "--bootstrap-server",
            &address.to_string(),
            "--command-config",
            &files.write("java", &properties),
        ]);
        run(command.args(arguments.split_whitespace()), input)
    }

    fn kcat(&self, arguments: &str, input: &str) -> Outcome {
        let Self { address, protocol, mechanism, password, ca, key } = self;
        let login = match *mechanism {
            "" => format!("ssl.certificate.location={key} ssl.key.location={key}"),
            _ => format!("sasl.mechanism={mechanism} sasl.username=ann sasl.password={password}"),
        };
        let settings = format!("security.protocol={protocol} ssl.ca.location={ca} {login}");
        let mut command = Command::new("kcat");
        command
            .args(["-b", &address.to_string()])
            .args(settings.split(' ').flat_map(|setting| ["-X", setting]));
        run(command.args(arguments.split_whitespace()), input)
    }

    fn franz(&self, arguments: &str, input: &str) -> Outcome {
        let Self { address, protocol, mechanism, password, ca, key } = self;
        let mut command = Command::new(peer_path("franz"));
        command.args(arguments.split_whitespace()).args(["-broker", &address.to_string(), "-key", key]);
        command.args(["-mechanism", mechanism, "-user", "ann", "-password", password]);
        run(command.args(["-ca", if protocol.ends_with("SSL") { ca } else { "" }]), input)
    }
}

#[test]
fn librdkafka_and_franz_go_log_in_by_each_mechanism() {
    let (_site, mut ways) = site();
    for (number, way) in ways.iter().enumerate() {
        way.kcat("-P -t t", "kcat\n").success();
        way.franz("produce -topic t", "key\tfranz\n").success();
        assert_eq!(way.kcat("-C -t t -e -q", "").success(), "kcat\nfranz\n".repeat(number + 1));
        let count = 2 * (number + 1);
        assert_eq!(
            way.franz(&format!("consume -topic t -count {count}"), "").success().lines().count(),
            count
        );
        way.franz("produce -topic other", "key\tno\n").failure(&["TOPIC_AUTHORIZATION_FAILED"]);
    }
    ways[1].password.push('x');
    ways[1].kcat("-L -m 2", "").failure(&["wrong user name or password"]);
}

#[test]
fn java_logs_in_by_each_mechanism_and_its_tool_manages_the_rules() {
    let (site, ways) = site();
    for way in &ways {
        way.java(&site.files, "ConsoleProducer", "--topic t --sync", &format!("{}\n", way.protocol))
            .success();
    }
    let consume = "--topic t --group ann --from-beginning --max-messages 4";
    let consumed = ways[3].java(&site.files, "consumer.ConsoleConsumer", consume, "").success();
    assert_eq!(consumed.lines().take(4).collect::<Vec<_>>(), ways.each_ref().map(|way| way.protocol));

    let acls = |arguments: &str| {
        let mut tool = java_tool("org.apache.kafka.tools.AclCommand");
        tool.args(["--bootstrap-server", &site.gateway.address().to_string()]);
        run(tool.args(arguments.split_whitespace()), "").success()
    };
    let rule = "--allow-principal User:ann --allow-host 127.0.0.1 --producer --topic site. --transactional-id tx \
                --resource-pattern-type prefixed";
    let produce = || ways[0].kcat("-P -t site.hall", "one\n");
    acls(&format!("--add {rule}"));
    produce().success();
    let listed = acls("--list --topic site.hall --resource-pattern-type match");
    assert!(
        listed.contains("principal=User:ann, host=127.0.0.1, operation=WRITE, permissionType=ALLOW"),
        "{listed}"
    );
    assert!(!listed.contains("User:bob"), "{listed}");
    acls(&format!("--remove --force {rule}"));
    produce().failure(&["authorization failed"]);
}

/// `{"alg":"none"}` and `{"sub":"site","exp":4102444800}`, which Kafka takes unless it is given a way to check tokens.
const TOKEN: &str = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJzaXRlIiwiZXhwIjo0MTAyNDQ0ODAwfQ.";
const PASSWORD: &str = "the centre's password";

/// A Kafka with an open listener, one for SASL, one for SASL inside TLS, and one for client certificates.
fn centre(files: &Certificates, ports: &[Port; 5]) -> Kafka {
    let [open, sasl, tls, mutual, controller] = ports.each_ref().map(Port::address);
    let listeners = format!("OPEN://{open},SASL://{sasl},TLS://{tls},MUTUAL://{mutual}");
    let jaas = |name: &str, module: &str| {
        format!("listener.name.{name}.sasl.jaas.config=org.apache.kafka.common.security.{module};")
    };
    let kafka = Kafka::start_in(
        &std::env::temp_dir(),
        &[
            &format!("listeners={listeners},CONTROLLER://{controller}\nadvertised.listeners={listeners}"),
            &format!("controller.quorum.voters=1@{controller}\ninter.broker.listener.name=OPEN"),
            "listener.security.protocol.map=OPEN:PLAINTEXT,SASL:SASL_PLAINTEXT,TLS:SASL_SSL,MUTUAL:SSL,CONTROLLER:PLAINTEXT",
            &format!("ssl.keystore.type=PEM\nssl.keystore.location={}", files.path("127.0.0.1.key")),
            &format!("ssl.truststore.type=PEM\nssl.truststore.location={}", files.path("ca.pem")),
            "listener.name.mutual.ssl.client.auth=required",
            "listener.name.sasl.sasl.enabled.mechanisms=SCRAM-SHA-256",
            "listener.name.tls.sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN,OAUTHBEARER",
            &jaas("sasl.scram-sha-256", "scram.ScramLoginModule required"),
            &jaas("tls.scram-sha-512", "scram.ScramLoginModule required"),
            &jaas("tls.plain", &format!("plain.PlainLoginModule required user_site=\"{PASSWORD}\"")),
            &jaas(
                "tls.oauthbearer",
                "oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"kafka\"",
            ),
        ],
    );
    for (mechanism, algorithm, bytes) in
        [(1, pbkdf2::PBKDF2_HMAC_SHA256, 32), (2, pbkdf2::PBKDF2_HMAC_SHA512, 64)]
    {
        let mut salted = vec![0; bytes];
        pbkdf2::derive(algorithm, NonZeroU32::new(8192).unwrap(), b"salt", PASSWORD.as_bytes(), &mut salted);
        let user = ScramCredentialUpsertion::default().with_name("site".into()).with_mechanism(mechanism);
        let user = user.with_iterations(8192).with_salt("salt".into()).with_salted_password(salted.into());
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![user]);
        assert_eq!(Client::connect(open).call(&request, 0).results[0].error_code, 0);
    }
    kafka
}

#[test]
fn the_uplink_reaches_kafka_by_each_mechanism_and_status_names_each_refusal() {
    let (files, ports) = (Certificates::new(DORMOUSE), [(); 5].map(|()| Port::reserve()));
    files.issue("--user site").success();
    let _kafka = centre(&files, &ports);
    let [open, sasl, tls, mutual, _] = ports.each_ref().map(Port::address);
    let ca = format!("ca-file = {:?}", files.path("ca.pem"));
    let password = |text| format!("user = 'site'\npassword-file = {:?}", files.write(text, text));
    let identity = format!("cert-file = {0:?}\nkey-file = {0:?}", files.path("user-site.key"));
    let routes = [
        ("scram-256", sasl, format!("{}\nmechanism = 'scram-sha-256'", password(PASSWORD)), None),
        ("scram-512", tls, format!("{ca}\n{}", password(PASSWORD)), None),
        ("plain", tls, format!("{ca}\n{}\nmechanism = 'plain'", password(PASSWORD)), None),
        ("token", tls, format!("{ca}\ntoken-command = 'echo {TOKEN}'"), None),
        ("certificate", mutual, format!("{ca}\n{identity}"), None),
        ("wrong", tls, format!("{ca}\n{}", password("mistaken")), Some("invalid credentials")),
        ("not-offered", sasl, password(PASSWORD), Some("but [\"SCRAM-SHA-256\"]")),
        ("bad-token", tls, format!("{ca}\ntoken-command = 'echo a.b.'"), Some("invalid_token")),
        ("no-token", tls, format!("{ca}\ntoken-command = 'exit 3'"), Some("token command failed")),
        ("untrusted", tls, format!("use-tls = true\n{}", password(PASSWORD)), Some("trusted authority")),
        ("no-certificate", mutual, ca.clone(), Some("certificate")),
    ];
    let dormouse = |gateway: &Gateway, arguments: &[&str], input: &str| {
        run(
            dormouse_command(DORMOUSE).args(arguments).args(["--broker", &gateway.address().to_string()]),
            input,
        )
    };
    let mut reader = Client::connect(open);
    for (name, upstream, settings, refusal) in routes {
        let route =
            format!("[[route]]\nupstream = '{upstream}'\nrename = '{name}'\ndelay = '0s'\n{settings}");
        let gateway = Gateway::new(DORMOUSE).with("--config", files.write("edge.toml", &route)).started();
        dormouse(&gateway, &["produce", "t"], "one\ntwo\n").success();
        match refusal {
            Some(cause) => wait_until(name, || dormouse(&gateway, &["status"], "").stdout.contains(cause)),
            None => {
                wait_until(name, || reader.end_offset(name, 0) == Ok(2));
                assert_eq!(reader.values(name), ["one", "two"]);
            }
        }
        let log = gateway.process().log();
        assert!([PASSWORD, "mistaken", TOKEN].iter().all(|secret| !log.contains(secret)), "{log}");
    }

    // The system's authorities are wherever this variable says.
    let mut list = dormouse_command(DORMOUSE);
    list.args(["topics", "list", "--use-tls", "--user", "site", "--broker", &tls.to_string()]);
    list.env("SSL_CERT_FILE", files.path("ca.pem")).env("DORMOUSE_PASSWORD", PASSWORD);
    assert!(run(&mut list, "").success().contains("scram-512\n"));
}
