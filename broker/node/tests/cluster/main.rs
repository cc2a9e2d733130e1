//! Whole clusters on virtual time.
//!
//! `SEEDS=0..10000 cargo test --release -p dormouse-node --test cluster faults` runs the long version.
//! `RUST_LOG=info` tells the story of a seed.

mod clients;
mod faults;
mod scenes;
mod world;

#[test]
fn no_faults_break_the_promises_of_a_partition() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..100");
    let mut total = faults::Counts::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let counts = world::run(seed, faults::story);
        for (name, count) in counts.unwrap_or_else(|fault| panic!("seed {seed}: {fault}")) {
            *total.entry(name).or_default() += count;
        }
    }
    println!("{total:#?}");
}
