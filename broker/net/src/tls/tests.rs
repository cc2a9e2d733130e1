//! A listener's TLS against rustls's own client, over loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use dormouse_base::Budget;
use rustls::{ClientConnection, HandshakeKind, StreamOwned};
use smol::LocalExecutor;
use smol::future::FutureExt;

use super::*;
use crate::client::{Address, Client, Security};
use crate::{Listener, Socket};

type Stream = StreamOwned<ClientConnection, TcpStream>;

fn save(folder: &Path, name: &str, issued: Issued) -> Identity {
    let identity =
        Identity { certificate: folder.join(format!("{name}.pem")), key: folder.join(format!("{name}.key")) };
    std::fs::write(&identity.certificate, issued.certificate).unwrap();
    std::fs::write(&identity.key, issued.key).unwrap();
    identity
}

/// Sends the name in the client's certificate, and then whatever it is sent.
async fn echo(socket: Socket) {
    socket
        .write_all(format!("{:8}", socket.certificate_name().unwrap_or_default()).as_bytes())
        .await
        .unwrap();
    let mut buffer = vec![0; 3000];
    while let Ok(count @ 1..) = socket.read(&mut buffer).await {
        socket.write_all(&buffer[..count].repeat(7)).await.unwrap();
    }
}

/// Runs `clients` against an echo that has `pool_bytes`, with the TLS of one who has a certificate and one who has not.
fn with_echo(pool_bytes: usize, clients: impl FnOnce(SocketAddr, ClientTls, ClientTls) + Send + 'static) {
    let (folder, (authority, own)) = (tempfile::tempdir().unwrap(), Authority::create().unwrap());
    let ca = save(folder.path(), "ca", own).certificate;
    let server = save(folder.path(), "server", authority.for_server(&["127.0.0.1".into()]).unwrap());
    let ann = save(folder.path(), "ann", authority.for_user("ann").unwrap());
    let tls = ServerTls::load(server, ClientCertificates::Required(ca.clone())).unwrap();
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap().with_tls(Some(tls));
    let (address, pool, executor) = (listener.local_addr(), Budget::new(pool_bytes), LocalExecutor::new());
    let [ann, nobody] = [Some(ann), None].map(|identity| ClientTls::new(Trust::File(ca.clone()), identity));
    let test = async {
        smol::unblock(move || clients(address, ann, nobody)).await;
        while pool.free_bytes() < pool_bytes {
            smol::Timer::after(std::time::Duration::from_millis(1)).await;
        }
    };
    smol::block_on(
        executor.run(test.or(async { panic!("{}", listener.serve(&executor, &pool, echo).await) })),
    );
}

fn open(address: SocketAddr, tls: &ClientTls, record_bytes: Option<usize>) -> std::io::Result<Stream> {
    let mut config = (*tls.config()?).clone();
    config.max_fragment_size = record_bytes;
    let connection = ClientConnection::new(config.into(), address.ip().into()).unwrap();
    let (mut stream, mut name) = (StreamOwned::new(connection, TcpStream::connect(address)?), [0; 8]);
    stream.sock.set_nodelay(true)?;
    stream.read_exact(&mut name)?;
    assert_eq!(&name, b"ann     ");
    Ok(stream)
}

fn check_echo(stream: &mut Stream, byte: u8, count: usize) {
    stream.write_all(&vec![byte; count]).unwrap();
    let mut echoed = vec![0; 7 * count];
    stream.read_exact(&mut echoed).unwrap();
    assert!(echoed == vec![byte; 7 * count]);
}

#[test]
fn records_of_any_size_pass_through_a_small_pool_and_all_memory_returns() {
    with_echo(120 << 10, |address, ann, _| {
        let streams =
            [None, None, None, Some(32), Some(700), None].map(|size| open(address, &ann, size).unwrap());
        std::thread::scope(|scope| {
            for (seed, mut stream) in (0..).zip(streams) {
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for round in 0..30 {
                        let most = [2, 700, 40_000][random.usize(..3)];
                        check_echo(&mut stream, round, random.usize(1..most));
                        if random.bool() {
                            stream.conn.refresh_traffic_keys().unwrap();
                        }
                    }
                });
            }
        });
    });
}

#[test]
fn a_second_connection_resumes_and_keeps_its_name() {
    with_echo(1 << 20, |address, ann, _| {
        let kinds = [(); 3].map(|()| open(address, &ann, None).unwrap().conn.handshake_kind().unwrap());
        assert_eq!(kinds, [HandshakeKind::Full, HandshakeKind::Resumed, HandshakeKind::Resumed]);
    });
}

#[test]
fn a_client_without_a_certificate_is_told_so() {
    with_echo(1 << 20, |address, _, nobody| {
        let error = open(address, &nobody, None).unwrap_err().into_inner().unwrap();
        assert_eq!(explain(error.downcast_ref().unwrap()), "the other end demands a client certificate");
    });
}

#[test]
fn a_damaged_record_ends_only_its_own_connection() {
    with_echo(1 << 20, |address, ann, _| {
        let (mut honest, mut random) = (open(address, &ann, None).unwrap(), fastrand::Rng::with_seed(1));
        for _ in 0..20 {
            let (mut stream, mut record) = (open(address, &ann, None).unwrap(), Vec::new());
            stream.conn.writer().write_all(&[1; 20]).unwrap();
            stream.conn.write_tls(&mut record).unwrap();
            // Bytes 1 and 2, the version, are ignored in TLS 1.3.
            let at = random.usize(3..record.len());
            record[at] ^= random.u8(1..);
            stream.sock.write_all(&record).unwrap();
            stream.sock.shutdown(std::net::Shutdown::Write).ok();
            assert!(!matches!(stream.read(&mut [0]), Ok(1)));
            check_echo(&mut honest, 2, 10);
        }
    });
}

#[test]
fn a_certificate_from_another_time_points_at_the_clock() {
    for (from, until, expected) in
        [(2090, 2091, "clock is probably wrong"), (2001, 2002, "unless this machine's clock")]
    {
        let (folder, key) = (tempfile::tempdir().unwrap(), rcgen::KeyPair::generate().unwrap());
        let mut dated = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        [dated.not_before, dated.not_after] = [from, until].map(|year| rcgen::date_time_ymd(year, 1, 1));
        let issued = Issued { certificate: dated.self_signed(&key).unwrap().pem(), key: key.serialize_pem() };
        let identity = save(folder.path(), "dated", issued);
        let security = Security::tls(Some(identity.certificate.clone()), None);
        let tls = ServerTls::load(identity, ClientCertificates::NotAsked).unwrap();
        let listener = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap().with_tls(Some(tls));
        let address: Address = listener.local_addr().to_string().parse().unwrap();
        let client =
            Client::new(address, std::time::Duration::from_secs(60), 1 << 20).with_security(security);
        let (pool, executor) = (Budget::new(1 << 20), LocalExecutor::new());
        let server = async { panic!("{}", listener.serve(&executor, &pool, echo).await) };
        let error = smol::block_on(executor.run(client.metadata(None).or(server))).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
