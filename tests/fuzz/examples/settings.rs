//! Any configuration file is valid, or gets an error.

#![no_main]

const SEEDS: [&str; 5] = [
    "data-dir = 'data'\nmemory = '16MiB'\ndisk = '4GB'\ncommit_interval = '1s'\nstatus-interval = 'off'",
    "listen = '[::1]:9092'\nadvertise = 'a:1'\nauth = 'password'\nupstream = 'a:1,[::1]:2'\ndefault-partitions = 3",
    "[[route]]\nname = 'r'\nupstream = 'a:1'\ntopics = ['a*']\nrename = '{gateway}.{topic}'\nrate = '20kB/s'\n\
     quota = '1MB/day'\ncodec = 'zstd'\ndelay = '5s'\nuser = 'ann'\npassword-env = 'PWD'\nmechanism = 'scram-sha-256'",
    "allow-anonymous = true\n[[listener]]\nlisten = '0.0.0.0:1'\nauth = 'none'\ntls = false\nadvertise = 'a:1'",
    "gateway-name = 'g'\ndevice-listen = 'off'\n[[serial]]\npath = 'tty'\nbaud = 9600",
];

libfuzzer_sys::fuzz_target!(init: dormouse_gateway_fuzz::seed(SEEDS.map(Vec::from)), |input: &[u8]| {
    // Files that it names stay within this folder.
    if input.windows(2).any(|pair| matches!(pair, b"'/" | b"\"/" | b"\n/" | b"..")) {
        return;
    }
    std::fs::write("dormouse.toml", input).unwrap();
    _ = dormouse::run(["dormouse", "serve", "--check", "--config", "dormouse.toml"].map(Into::into).into());
});
