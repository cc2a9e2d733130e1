//! Any requests, to a whole server on a simulated disk, get answers or a closed connection.
//!
//! An input is a byte that picks the open listener or the one for passwords, then requests, each after a 16-bit length.

#![no_main]

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use dormouse_harness::{Client, samples};
use dormouse_net::Listener;
use dormouse_net::sasl::HashedPassword;
use dormouse_node::{Config, Credential, Node};
use dormouse_server::{Authentication, Options};
use dormouse_storage::SimDisk;
use smol::future::FutureExt;
use smol::io::AsyncWriteExt;
use smol::{Async, LocalExecutor, Task, Timer};

/// What inputs create would otherwise fill every limit.
const INPUTS_PER_SERVER: u32 = 5000;
/// Some requests wait for records, or for other members.
const PATIENCE: Duration = Duration::from_millis(20);

struct Server {
    _task: Task<std::io::Error>,
    node: Node,
    addresses: [SocketAddr; 2],
    inputs: u32,
}

thread_local! {
    static EXECUTOR: Rc<LocalExecutor<'static>> = Rc::default();
    static SERVER: RefCell<Option<Server>> = RefCell::default();
}

fn run<T>(future: impl Future<Output = T>) -> T {
    EXECUTOR.with(|executor| smol::block_on(executor.run(future)))
}

async fn start() -> Server {
    let executor = EXECUTOR.with(Rc::clone);
    let config = Config { commit_interval: Duration::ZERO, disk_bytes: 64 << 20, ..Config::default() };
    let node = Node::open(SimDisk::new(1).mount(), config, &executor).await.unwrap();
    node.topic_or_create(samples::TOPIC).await.unwrap();
    node.add_user("ann", Credential::Password(HashedPassword::new(b"password")), &[]).await.unwrap();
    let listeners = [Authentication::None, Authentication::Password].map(|authentication| {
        (
            Listener::bind(([127, 0, 0, 1], 0).into()).unwrap(),
            Options { authentication, ..Options::default() },
        )
    });
    let addresses = listeners.each_ref().map(|(listener, _)| listener.local_addr());
    let (served, spawner) = (node.clone(), executor.clone());
    let task = executor.spawn(async move {
        let _users = served.answer_for_users();
        dormouse_server::serve(served, listeners.into(), &spawner).await
    });
    Server { _task: task, node, addresses, inputs: 0 }
}

fn seed() {
    let server = run(start());
    let (address, samples) = (server.addresses[0], samples::all());
    let advertised = run(smol::unblock(move || samples::advertised(&mut Client::connect(address))));
    let frame =
        |key, version| Some((samples.iter().find(|sample| sample.key == key)?.frame)(version)[2..].to_vec());
    let each = advertised
        .into_iter()
        .flat_map(|(key, versions)| versions.filter_map(move |version| frame(key, version)));
    let [old, new, step] = [(17, 0), (17, 1), (36, 1)].map(|(key, version)| frame(key, version).unwrap());
    dormouse_gateway_fuzz::seed(each.map(|frame| [vec![0], frame].concat()).chain([
        [&[1][..], &new, &step, &step].concat(),
        [&[1][..], &old, b"\0\x10n,,n=ann,r=nonce\0\x11c=biws,r=x,p=AAAA"].concat(),
        b"\0\0\x12\x64\x64\0\0\0\0\0\0\0\0\0\x05users\0".to_vec(),
    ]));
    SERVER.set(Some(server));
}

async fn send(address: SocketAddr, mut input: &[u8]) {
    let mut bytes = Vec::new();
    while let Some((length, rest)) = input.split_first_chunk() {
        let request;
        (request, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*length).into()));
        bytes.extend((request.len() as u32).to_be_bytes().iter().chain(request));
    }
    // No request is this long, so the server closes the connection once it has answered the others.
    bytes.extend([0xff; 4]);
    let mut stream = Async::<std::net::TcpStream>::connect(address).await.unwrap();
    stream.write_all(&bytes).await.unwrap();
    let answers = async { _ = smol::io::copy(stream, smol::io::sink()).await };
    answers.or(async { _ = Timer::after(PATIENCE).await }).await;
}

libfuzzer_sys::fuzz_target!(init: seed(), |input: &[u8]| {
    let Some((listener, requests)) = input.split_first() else { return };
    let mut server = SERVER.take().unwrap();
    run(send(server.addresses[usize::from(listener & 1)], requests));
    server.inputs += 1;
    if server.inputs == INPUTS_PER_SERVER {
        run(server.node.stop()).unwrap();
        server = run(start());
    }
    SERVER.set(Some(server));
});
