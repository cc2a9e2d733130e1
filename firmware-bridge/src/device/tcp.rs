//! Devices that connect over TCP.

use std::io;
use std::rc::Rc;

use dormouse_base::throttled;
use dormouse_net::{Listener, Socket};
use smol::LocalExecutor;

use super::stream::{Conversation, Stream};
use super::{Admission, Bridge, Link};

pub(super) async fn serve(
    bridge: &Rc<Bridge>,
    listener: Listener,
    admission: Admission,
    executor: &LocalExecutor<'_>,
) -> io::Error {
    let handle = |socket: Socket| {
        let mut conversation = Conversation::new(Link::new(bridge.clone(), admission), socket);
        async move {
            match conversation.run().await {
                Err(error) if is_news(&error) => {
                    let peer = conversation.stream.peer_addr();
                    throttled!(Warn, "closed the device connection from {peer}: {error}")
                }
                _ => {}
            }
        }
    };
    let listener = listener.with_login(admission == Admission::KeysOnly);
    listener.serve(executor, &bridge.node.memory().sessions, handle).await
}

/// Devices reset and lose their signal all the time.
fn is_news(error: &io::Error) -> bool {
    !matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}

impl Stream for Socket {
    const IS_WIRE: bool = false;

    async fn readable(&self) -> io::Result<()> {
        self.readable().await;
        Ok(())
    }

    fn admit(&self) {
        self.admit();
    }

    fn read(&self, buffer: &mut [u8]) -> impl Future<Output = io::Result<usize>> {
        self.read(buffer)
    }

    fn write_all(&self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> {
        self.write_all(bytes)
    }
}
