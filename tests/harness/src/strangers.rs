//! Clients of a test's own gateway that never get in.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use crate::{Secured, own_client};

/// Runs `work` while the listener for TLS has `count` connections that say nothing or send a handshake a byte at a time,
/// and two clients that try a wrong password again and again.
pub fn beside_strangers<T>(site: &Secured, count: usize, work: impl FnOnce() -> T) -> T {
    /// Ends the strangers even if `work` panics.
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_done, address, wrong) =
        (AtomicBool::new(false), site.tls_address(), site.plain_login("ann", "wrong"));
    let streams: Vec<_> = (0..count).map(|_| TcpStream::connect(address).unwrap()).collect();
    scope(|threads| {
        threads.spawn(|| {
            // The header of a record of 16,000 bytes, which the gateway makes room for.
            let mut next: &[u8] = &[22, 3, 1, 0x3e, 0x80];
            while !is_done.load(Ordering::Relaxed) {
                streams.iter().step_by(2).for_each(|mut stream| _ = stream.write(next));
                next = &[0];
                sleep(Duration::from_millis(100));
            }
        });
        for _ in 0..2 {
            threads.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    assert!(smol::block_on(own_client(address, wrong.clone()).metadata(None)).is_err());
                }
            });
        }
        let _done = Done(&is_done);
        work()
    })
}
