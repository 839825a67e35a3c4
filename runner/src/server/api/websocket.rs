//! The server's end of a WebSocket: the handshake, the limits and the farewell.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::server::problem::{Outcome, Problem};

/// From RFC 6455.
const GUID: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const MAX_MESSAGE: usize = 1 << 20;
const READ_BUFFER_SIZE: usize = 16 << 10;
/// A ping finds a peer that has died, and keeps a proxy from closing a quiet connection.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// A request for a WebSocket.
pub(super) struct Handshake {
    accept: String,
    upgrade: OnUpgrade,
}

impl<S: Sync> FromRequestParts<S> for Handshake {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Handshake> {
        let field = |name| parts.headers.get(name).map_or(&[][..], |value| value.as_bytes());
        let key = field(header::SEC_WEBSOCKET_KEY);
        let is_valid = field(header::UPGRADE).eq_ignore_ascii_case(b"websocket")
            && field(header::SEC_WEBSOCKET_VERSION) == b"13"
            && !key.is_empty();
        let accept =
            BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key, GUID].concat()));
        match parts.extensions.remove() {
            Some(upgrade) if is_valid => Ok(Handshake { accept, upgrade }),
            _ => Err(Problem::invalid("this path is a WebSocket; connect with a client for that")),
        }
    }
}

impl Handshake {
    /// Agrees, and then has `talk` use the socket. Its failure is the last message.
    pub(super) fn accept<F: Future<Output = (Sender, Receiver, Outcome<()>)> + Send>(
        self,
        talk: impl FnOnce(Sender, Receiver) -> F + Send + 'static,
    ) -> Response {
        tokio::spawn(async move {
            let Ok(upgraded) = self.upgrade.await else { return };
            let config = WebSocketConfig::default()
                .read_buffer_size(READ_BUFFER_SIZE)
                .max_message_size(Some(MAX_MESSAGE))
                .max_frame_size(Some(MAX_MESSAGE));
            let socket =
                Socket::from_raw_socket(TokioIo::new(upgraded), Role::Server, Some(config));
            let (sink, stream) = socket.await.split();
            let (sender, receiver, outcome) = talk(Sender(sink), Receiver(stream)).await;
            _ = timeout(CLOSE_TIMEOUT, close(sender, receiver, outcome)).await;
        });
        let headers = [
            (header::UPGRADE, "websocket".to_owned()),
            (header::SEC_WEBSOCKET_ACCEPT, self.accept),
        ];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

async fn close(mut sender: Sender, mut receiver: Receiver, outcome: Outcome<()>) {
    #[derive(Serialize)]
    #[serde(tag = "type", rename = "error")]
    struct Failure {
        #[serde(flatten)]
        problem: Problem,
    }
    let code = if outcome.is_ok() { CloseCode::Normal } else { CloseCode::Policy };
    if let Err(problem) = outcome {
        _ = sender.send_event(&Failure { problem }).await;
    }
    _ = sender.0.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await;
    while let Some(Ok(_)) = receiver.0.next().await {}
}

fn gone(error: Error) -> Problem {
    match error {
        Error::Capacity(_) => Problem::too_large("a message may have 1 MiB"),
        error => Problem::invalid(error),
    }
}

pub(super) struct Sender(SplitSink<Socket, Message>);

impl Sender {
    pub(super) async fn send_bytes(&mut self, bytes: Bytes) -> Outcome<()> {
        self.0.send(Message::Binary(bytes)).await.map_err(gone)
    }

    pub(super) async fn send_event(&mut self, event: &impl Serialize) -> Outcome<()> {
        let text = serde_json::to_string(event).map_err(Problem::internal)?;
        self.0.send(Message::text(text)).await.map_err(gone)
    }

    /// Pings the client until `work` is done.
    pub(super) async fn ping_during<T>(&mut self, work: impl Future<Output = T>) -> Outcome<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(PING_INTERVAL, &mut work).await {
                Ok(done) => return Ok(done),
                Err(_) => self.0.send(Message::Ping(Bytes::new())).await.map_err(gone)?,
            }
        }
    }
}

pub(super) enum Received<T> {
    Bytes(Bytes),
    /// A text message, which is JSON.
    Event(T),
}

pub(super) struct Receiver(SplitStream<Socket>);

impl Receiver {
    /// None once the client has closed it.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Outcome<Option<Received<T>>> {
        loop {
            return match self.0.next().await.transpose().map_err(gone)? {
                Some(Message::Binary(bytes)) => Ok(Some(Received::Bytes(bytes))),
                Some(Message::Text(text)) => match serde_json::from_str(&text) {
                    Ok(event) => Ok(Some(Received::Event(event))),
                    Err(error) => Err(Problem::invalid(format!(
                        "a text message must be a JSON event, and data binary: {error}"
                    ))),
                },
                Some(Message::Close(_)) | None => Ok(None),
                Some(_) => continue,
            };
        }
    }
}
