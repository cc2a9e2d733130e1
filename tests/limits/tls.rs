//! Many TLS connections against the memory budget: idle, sending readings, and moving large batches beside strangers.

use std::path::Path;
use std::time::{Duration, Instant};

use dormouse_base::Offset;
use dormouse_harness::{Client, Producer, Secured, beside_strangers, memory_mib, own_client};
use dormouse_records::Codec;
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::noise;

const READINGS: usize = 20;
const LARGE_VALUE_BYTES: usize = 100_000;
const STRANGERS: usize = 300;

#[derive(clap::Parser)]
pub struct Options {
    /// The budgets to try, in MiB
    #[arg(long, value_delimiter = ',', default_value = "16,32")]
    budgets: Vec<u32>,
    /// How many connections log in
    #[arg(long, default_value_t = 500)]
    connections: usize,
}

pub fn run(options: &Options, binary: &Path) {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    println!(
        "| Budget MiB | Seconds to log in | KiB each, idle | Peak MiB, readings | Peak MiB, batches and strangers |"
    );
    println!("|--:|--:|--:|--:|--:|");
    for &budget_mib in &options.budgets {
        let site = Secured::start(binary, &format!("memory = '{budget_mib}MiB'"));
        let (security, id) =
            (site.plain_login("ann", &site.add_user("ann", "--admin")), site.gateway.process().id());
        let mut operator = Client::connect(site.gateway.address());
        operator.create_topic("t", 1);
        let new_client = || own_client(site.tls_address(), security.clone());
        let target = &smol::block_on(new_client().topic("t", false)).unwrap().partitions[0].target;

        let (before_mib, start) = (memory_mib(id, "RssAnon"), Instant::now());
        let clients: Vec<_> = (0..options.connections).map(|_| new_client()).collect();
        // This one thread works for all of them, and would keep the gateway waiting if they all began at once.
        for some in clients.chunks(50) {
            smol::block_on(join_all(
                some.iter().map(async |client| client.metadata(Some(&[])).await.unwrap()),
            ));
        }
        let (seconds, each_kib) = (
            start.elapsed().as_secs_f64(),
            (memory_mib(id, "RssAnon") - before_mib) * 1024.0 / clients.len() as f64,
        );

        let send_all = |value: &str| -> Vec<Offset> {
            let batch = Producer::new(-1).batch(Codec::None, None, [value]);
            let send = async |client: &dormouse_net::client::Client| {
                client.produce(&[(target, batch.clone())]).await
            };
            smol::block_on(join_all(clients.iter().map(send)))
                .into_iter()
                .flatten()
                .map(Result::unwrap)
                .collect()
        };
        (0..READINGS).for_each(|_| _ = send_all("{\"temperature\":21.5}"));
        let readings_mib = memory_mib(id, "VmHWM");

        beside_strangers(&site, STRANGERS, || {
            let offsets = send_all(&noise(1, LARGE_VALUE_BYTES));
            let read = clients.iter().zip(offsets).map(async |(client, offset)| {
                let fetched = client.fetch(&[(target, offset)], 1, Duration::ZERO).await.remove(0);
                assert!(fetched.unwrap().len() > LARGE_VALUE_BYTES);
            });
            smol::block_on(join_all(read));
            smol::block_on(new_client().metadata(None)).unwrap();
        });
        let peak_mib = memory_mib(id, "VmHWM");
        println!("| {budget_mib} | {seconds:.1} | {each_kib:.1} | {readings_mib:.1} | {peak_mib:.1} |");
        assert_eq!(operator.end_offset("t", 0), Ok((clients.len() * (READINGS + 1)) as i64));
        assert!(peak_mib <= budget_mib.into(), "too much memory was used");
    }
}
