//! One connection to one broker: framing, version negotiation and deadlines.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_net::TcpStream;
use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{self, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes, VersionRange};
use smol::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use smol::{Timer, future};

use super::traffic::{CONNECTION_BYTES, Metered};
use super::{Address, Error, Result, Security, login};
use crate::{QUESTION_KEY, tls};

/// Mobile networks forget a quiet connection without telling either end, some after two minutes.
const MAX_IDLE: Duration = Duration::from_secs(110);

/// A request that the client sends.
pub(super) trait Api: Request {
    const NAME: &'static str;
    /// The versions that have every field we need, and that name topics rather than ids.
    const USABLE: VersionRange;
}

macro_rules! apis {
    ($($request:ident $name:literal $min:literal..=$max:literal,)*) => {$(
        impl Api for messages::$request {
            const NAME: &'static str = $name;
            const USABLE: VersionRange = VersionRange { min: $min, max: $max };
        }
    )*};
}

apis! {
    ApiVersionsRequest "ApiVersions" 0..=0,
    CreatePartitionsRequest "CreatePartitions" 0..=3,
    ConsumerGroupDescribeRequest "ConsumerGroupDescribe" 0..=1,
    CreateTopicsRequest "CreateTopics" 4..=7,
    DeleteGroupsRequest "DeleteGroups" 0..=2,
    DeleteTopicsRequest "DeleteTopics" 1..=5,
    DescribeConfigsRequest "DescribeConfigs" 1..=4,
    DescribeGroupsRequest "DescribeGroups" 0..=5,
    DescribeProducersRequest "DescribeProducers" 0..=0,
    FetchRequest "Fetch" 9..=12,
    FindCoordinatorRequest "FindCoordinator" 0..=3,
    HeartbeatRequest "Heartbeat" 0..=4,
    IncrementalAlterConfigsRequest "IncrementalAlterConfigs" 0..=1,
    InitProducerIdRequest "InitProducerId" 0..=4,
    JoinGroupRequest "JoinGroup" 1..=7,
    LeaveGroupRequest "LeaveGroup" 0..=2,
    ListGroupsRequest "ListGroups" 0..=4,
    ListOffsetsRequest "ListOffsets" 4..=7,
    MetadataRequest "Metadata" 4..=12,
    OffsetCommitRequest "OffsetCommit" 2..=9,
    OffsetFetchRequest "OffsetFetch" 2..=7,
    OffsetForLeaderEpochRequest "OffsetForLeaderEpoch" 2..=4,
    ProduceRequest "Produce" 3..=9,
    SaslAuthenticateRequest "SaslAuthenticate" 0..=2,
    SaslHandshakeRequest "SaslHandshake" 1..=1,
    SyncGroupRequest "SyncGroup" 0..=4,
}

/// What a connection runs over.
trait Transport: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport for T {}

pub(super) struct Connection {
    broker: Address,
    stream: Box<dyn Transport>,
    max_response_bytes: usize,
    versions: Vec<(i16, VersionRange)>,
    correlation_id: i32,
    last_used: Instant,
    /// When the broker will want a new login.
    expiry: Option<Instant>,
}

impl Connection {
    pub async fn open(
        broker: &Address,
        security: &Security,
        patience: Duration,
        max_response_bytes: usize,
        traffic_bytes: Rc<Cell<u64>>,
    ) -> Result<Self> {
        let unreachable = |cause| Error::Unreachable { broker: broker.clone(), cause };
        let unusable = |error: io::Error| Error::Denied { broker: broker.clone(), cause: error.to_string() };
        let config =
            security.check().and_then(|()| security.tls.as_ref().map(|tls| tls.config()).transpose());
        let config = config.map_err(unusable)?;
        let dialled = within(patience, dial(broker, &traffic_bytes)).await;
        let stream = Metered::new(dialled.map_err(|error| unreachable(error.to_string()))?, traffic_bytes);
        let opened = async {
            let (stream, binding): (Box<dyn Transport>, _) = match config {
                None => (Box::new(stream), Vec::new()),
                Some(config) => {
                    let shaken = within(patience, tls::connect(config, &broker.host, stream)).await;
                    if shaken.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                        security.reload();
                    }
                    let (stream, binding) = shaken.map_err(|error| broken(broker, error, patience, true))?;
                    (Box::new(stream), binding)
                }
            };
            let mut connection = Self {
                broker: broker.clone(),
                stream,
                max_response_bytes,
                versions: vec![(ApiVersionsRequest::KEY, ApiVersionsRequest::USABLE)],
                correlation_id: 0,
                last_used: Instant::now(),
                expiry: None,
            };
            connection.versions =
                (connection.call(&ApiVersionsRequest::default(), patience).await?.api_keys.iter())
                    .map(|api| (api.api_key, VersionRange { min: api.min_version, max: api.max_version }))
                    .collect();
            if let Some(login) = &security.login {
                connection.expiry = login::log_in(&mut connection, login, &binding, patience).await?;
            }
            Ok(connection)
        };
        opened.await.map_err(|error| match error {
            Error::Disconnected { .. } if security.tls.is_some() => unreachable(
                "it hung up without answering; does it use TLS, or demand a client certificate?".into(),
            ),
            Error::Disconnected { .. } => {
                unreachable("it hung up without answering; does it demand TLS?".into())
            }
            Error::TimedOut { .. } => unreachable(format!("no answer within {patience:?}")),
            // Read as a length, the first bytes of HTTP, TLS or SSH are huge.
            Error::TooLarge { broker, .. } => {
                Error::Malformed { broker, cause: "it speaks another protocol, such as TLS".into() }
            }
            error => error,
        })
    }

    pub fn broker(&self) -> &Address {
        &self.broker
    }

    /// Whether an idle connection is worth a request. A broker never speaks first, so anything to read
    /// means that it has hung up.
    pub async fn is_usable(&mut self) -> bool {
        self.last_used.elapsed() < MAX_IDLE
            && self.expiry.is_none_or(|expiry| Instant::now() < expiry)
            && future::poll_once(self.stream.read(&mut [0])).await.is_none()
    }

    pub async fn call<R: Api>(&mut self, request: &R, patience: Duration) -> Result<R::Response> {
        let mut responses = self.call_repeatedly(request, 1, patience).await?;
        Ok(responses.remove(0))
    }

    /// Sends `count` copies of a request in one round trip. All must fit in the socket's buffers.
    pub async fn call_repeatedly<R: Api>(
        &mut self,
        request: &R,
        count: usize,
        patience: Duration,
    ) -> Result<Vec<R::Response>> {
        let unsupported = |broker: &Address| Error::Unsupported { broker: broker.clone(), request: R::NAME };
        let version = self.version(R::KEY, R::USABLE).ok_or_else(|| unsupported(&self.broker))?;
        let mut header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_client_id(Some(StrBytes::from_static_str("dormouse")));
        let mut frames = BytesMut::new();
        for number in 1..=count {
            header.correlation_id = self.correlation_id.wrapping_add(number as i32);
            encode(&header, request, &mut frames).ok_or_else(|| unsupported(&self.broker))?;
        }
        self.send(frames, patience).await?;
        let mut responses = Vec::new();
        for _ in 0..count {
            let mut body = self.receive(R::Response::header_version(version), patience).await?;
            responses.push(R::Response::decode(&mut body, version).map_err(|error| self.malformed(error))?);
        }
        Ok(responses)
    }

    /// Sends the body of a private request, and returns that of its response.
    pub async fn ask(&mut self, version: i16, body: Vec<u8>, patience: Duration) -> Result<Bytes> {
        if self.version(QUESTION_KEY, VersionRange { min: 0, max: 0 }).is_none() {
            return Err(Error::Unsupported {
                broker: self.broker.clone(),
                request: "Dormouse's own requests",
            });
        }
        // It has no client id.
        let parts = [
            &QUESTION_KEY.to_be_bytes()[..],
            &version.to_be_bytes(),
            &self.correlation_id.wrapping_add(1).to_be_bytes(),
            &[0; 2],
            &body,
        ];
        let size_bytes: usize = parts.iter().map(|part| part.len()).sum();
        let mut frame = BytesMut::with_capacity(4 + size_bytes);
        frame.put_u32(size_bytes as u32);
        parts.iter().for_each(|part| frame.put_slice(part));
        drop(body);
        self.send(frame, patience).await?;
        self.receive(0, patience).await
    }

    fn version(&self, key: i16, usable: VersionRange) -> Option<i16> {
        let (_, offered) = self.versions.iter().find(|(offered, _)| *offered == key)?;
        Some(offered.intersect(&usable)).filter(|shared| !shared.is_empty()).map(|shared| shared.max)
    }

    async fn send(&mut self, frames: BytesMut, patience: Duration) -> Result<()> {
        self.write(frames, patience).await.map_err(|error| self.broken(error, patience))
    }

    /// The body of the next response.
    async fn receive(&mut self, header_version: i16, patience: Duration) -> Result<Bytes> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let mut size = [0; 4];
        self.read(&mut size, patience).await.map_err(|error| self.broken(error, patience))?;
        let (size_bytes, limit_bytes) = (u32::from_be_bytes(size) as usize, self.max_response_bytes);
        if size_bytes > limit_bytes {
            return Err(Error::TooLarge { broker: self.broker.clone(), size_bytes, limit_bytes });
        }
        let mut response = vec![0; size_bytes];
        self.read(&mut response, patience).await.map_err(|error| self.broken(error, patience))?;
        let mut response = Bytes::from(response);
        let header =
            ResponseHeader::decode(&mut response, header_version).map_err(|error| self.malformed(error))?;
        if header.correlation_id != self.correlation_id {
            return Err(self.malformed("it answered another request"));
        }
        self.last_used = Instant::now();
        Ok(response)
    }

    // Deadlines apply to each step rather than the whole frame, so that a slow link is not a dead one.
    async fn write(&mut self, frame: BytesMut, patience: Duration) -> io::Result<()> {
        let mut rest = &frame[..];
        while !rest.is_empty() {
            rest = &rest[progress(within(patience, self.stream.write(rest)).await?)?..];
        }
        within(patience, self.stream.flush()).await
    }

    async fn read(&mut self, mut rest: &mut [u8], patience: Duration) -> io::Result<()> {
        while !rest.is_empty() {
            let count = progress(within(patience, self.stream.read(rest)).await?)?;
            rest = &mut rest[count..];
        }
        Ok(())
    }

    fn broken(&self, error: io::Error, patience: Duration) -> Error {
        // TLS 1.3 refuses a client's certificate in place of the first response.
        broken(&self.broker, error, patience, self.versions.len() == 1)
    }

    fn malformed(&self, cause: impl ToString) -> Error {
        Error::Malformed { broker: self.broker.clone(), cause: cause.to_string() }
    }
}

/// `Denied` says that the caller's request was not sent, so it is only for a connection that `is_opening`.
fn broken(broker: &Address, error: io::Error, patience: Duration, is_opening: bool) -> Error {
    let broker = broker.clone();
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(cause) if is_opening => Error::Denied { broker, cause: tls::explain(cause) },
        _ if error.kind() == io::ErrorKind::TimedOut => Error::TimedOut { broker, patience },
        _ => Error::Disconnected { broker, cause: error.to_string() },
    }
}

/// An attempt that finds no address or no route is taken not to have left the machine, and costs nothing.
async fn dial(broker: &Address, traffic_bytes: &Cell<u64>) -> io::Result<TcpStream> {
    let addresses = async_net::resolve((broker.host.as_str(), broker.port)).await?;
    traffic_bytes.update(|bytes| bytes + CONNECTION_BYTES);
    let stream = TcpStream::connect(&addresses[..]).await.inspect_err(|error| {
        if error.kind() == io::ErrorKind::NetworkUnreachable {
            traffic_bytes.update(|bytes| bytes.saturating_sub(CONNECTION_BYTES));
        }
    })?;
    stream.set_nodelay(true)?;
    // Otherwise the kernel goes on retransmitting an abandoned request for minutes, even after the
    // process has died, and it can arrive long after its sender concluded that it was lost.
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
    Ok(stream)
}

fn encode<R: Api>(header: &RequestHeader, request: &R, frame: &mut BytesMut) -> Option<()> {
    let version = header.request_api_version;
    let header_version = R::header_version(version);
    let size_bytes = header.compute_size(header_version).ok()? + request.compute_size(version).ok()?;
    frame.reserve(4 + size_bytes);
    frame.put_i32(size_bytes.try_into().ok()?);
    header.encode(frame, header_version).ok()?;
    request.encode(frame, version).ok()
}

fn progress(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::Error::other("closed by the broker")) } else { Ok(count) }
}

async fn within<T>(patience: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    future::or(work, async {
        Timer::after(patience).await;
        Err(io::ErrorKind::TimedOut.into())
    })
    .await
}
