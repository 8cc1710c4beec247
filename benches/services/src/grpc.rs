//! An echo over tonic and a Unix socket.
//!
//! These are the calls that tonic's generated code makes for a unary method, so the build needs no
//! protoc. Tonic has its best case: the server has no router, the payload is `Bytes`, one connection
//! batches the frames of all callers, and its flow-control windows never fill.

use std::convert::Infallible;
use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use http::uri::PathAndQuery;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// prost encodes `Bytes` as a message with one field.
type Codec = ProstCodec<Bytes, Bytes>;

/// Answers calls in a task of its own.
pub fn spawn_server(socket: &Path) -> Result<()> {
    let connections = UnixListenerStream::new(UnixListener::bind(socket)?);
    let service = service_fn(async |request: http::Request<Body>| {
        let echo = service_fn(async |query: Request<Bytes>| {
            Ok::<_, Status>(Response::new(query.into_inner()))
        });
        Ok::<_, Infallible>(tonic::server::Grpc::new(Codec::default()).unary(echo, request).await)
    });
    tokio::spawn(Server::builder().serve_with_incoming(service, connections));
    Ok(())
}

#[derive(Clone)]
pub struct Client(tonic::client::Grpc<Channel>);

impl Client {
    pub async fn connect(socket: &Path) -> Result<Client> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
        Ok(Client(tonic::client::Grpc::new(endpoint.connect().await?)))
    }

    pub async fn call(&mut self, payload: Bytes) -> Result<Bytes> {
        self.0.ready().await?;
        let method = PathAndQuery::from_static("/bench.Echo/Echo");
        Ok(self.0.unary(Request::new(payload), method, Codec::default()).await?.into_inner())
    }
}
