//! Relays one intercepted connection, request by request. Bodies stream through both ways.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gateway::{Flow, Reason, RefusalSink};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, upgrade};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_bidirectional,
};
use tokio::sync::Mutex;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::authority::Failure;
use super::mask::{Mask, Masked};
use super::rules::is_unclear;
use super::{Secret, Site, Vault, headers};

const TLS_HANDSHAKE: u8 = 0x16;
/// With one of these, many servers act on another method or path than the request's own.
const OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
/// How much of a refused request's path is recorded.
const MAX_SHOWN_PATH: usize = 200;

type Reply = Response<Either<Masked, Full<Bytes>>>;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub(super) async fn serve(vault: Arc<Vault>, flow: Flow) {
    let Flow { host, port, guest, server, refusals, .. } = flow;
    let Some(site) = vault.site_at(&host, port) else { return };
    let mut guest = BufReader::new(guest);
    let mut server = BufReader::new(server);
    let first_byte = tokio::select! {
        biased;
        bytes = guest.fill_buf() => bytes.ok().and_then(|bytes| bytes.first().copied()),
        _ = server.fill_buf() => None,
    };
    let is_plain = first_byte != Some(TLS_HANDSHAKE);
    // The user says which hosts get a secret in the clear; the guest cannot choose that.
    let is_due = |secret: &&Secret| {
        secret.binding.site.is_at(&host, port) && (secret.binding.site.is_plain || !is_plain)
    };
    let relay = Relay {
        vault: &vault,
        site,
        port,
        secrets: vault.secrets.iter().filter(is_due).collect(),
        is_ruled: vault.rules.iter().any(|rule| rule.site.has_host(&site.host)),
        is_upgrading: AtomicBool::new(false),
        refusals,
    };
    let outcome = if !is_plain {
        relay.over_tls(guest, server).await
    } else if relay.is_ruled || !relay.secrets.is_empty() {
        relay.requests(guest, server).await
    } else {
        copy_bidirectional(&mut guest, &mut server).await.map(drop).map_err(Failure::from)
    };
    if let Err(error) = outcome {
        tracing::debug!(host, port, %error, "an intercepted connection failed");
    }
}

struct Relay<'a> {
    vault: &'a Vault,
    site: &'a Site,
    port: u16,
    secrets: Vec<&'a Secret>,
    /// Whether the host has rules, outside which no request passes.
    is_ruled: bool,
    /// Whether the connection is becoming a WebSocket.
    is_upgrading: AtomicBool,
    refusals: RefusalSink,
}

impl Relay<'_> {
    /// The real server is verified first, so the guest's handshake fails if that does.
    async fn over_tls(&self, guest: impl Stream, server: impl Stream) -> Result<(), Failure> {
        let authority = &self.vault.authority;
        let name = ServerName::try_from(self.site.host.clone())?;
        let server = TlsConnector::from(authority.client()?).connect(name, server).await;
        let server = server.inspect_err(|error| {
            self.refusals.refuse(Reason::Unverified(error.to_string().escape_default().collect()));
        })?;
        let guest = TlsAcceptor::from(authority.server(&self.site.host)?).accept(guest).await?;
        self.requests(guest, server).await
    }

    async fn requests(&self, guest: impl Stream, server: impl Stream) -> Result<(), Failure> {
        let (sender, upstream) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .handshake(TokioIo::new(server))
            .await?;
        let sender = Mutex::new(sender);
        let service = service_fn(|request| self.exchange(request, &sender));
        let downstream = hyper::server::conn::http1::Builder::new()
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(guest), service)
            .with_upgrades();
        let mut downstream = std::pin::pin!(downstream);
        // It must outlive this function to complete an upgrade, and ends once `sender` is gone.
        let upstream = tokio::spawn(upstream.with_upgrades());
        let outcome = tokio::select! {
            outcome = &mut downstream => outcome,
            ended = upstream => {
                // The guest learns that an idle connection has closed, as it would directly.
                if !matches!(ended, Ok(Ok(()))) || !self.is_upgrading.load(Ordering::Relaxed) {
                    downstream.as_mut().graceful_shutdown();
                }
                downstream.await
            }
        };
        if self.is_ruled && outcome.as_ref().is_err_and(hyper::Error::is_parse) {
            self.refusals.refuse(Reason::WrongSite(None));
        }
        Ok(outcome?)
    }

    async fn exchange(
        &self,
        mut request: Request<Incoming>,
        sender: &Mutex<SendRequest<Incoming>>,
    ) -> hyper::Result<Reply> {
        if let Err(reason) = self.check(&request) {
            return Ok(forbidden(&self.refusals.refuse(reason).to_string()));
        }
        let mut values = headers::substitute(&mut request, &self.secrets);
        if !values.is_empty() {
            // A compressed reply could not be masked.
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            request.headers_mut().remove(SEC_WEBSOCKET_EXTENSIONS);
        }
        values.extend(self.secrets.iter().map(|secret| secret.value.clone()));
        // After another upgrade, such as to HTTP/2, requests would pass unchecked.
        let is_websocket = |name: &HeaderValue| name.as_bytes().eq_ignore_ascii_case(b"websocket");
        if !request.headers().get_all(UPGRADE).iter().all(is_websocket) {
            request.headers_mut().remove(UPGRADE);
        }
        let guest = upgrade::on(&mut request);
        self.is_upgrading.store(request.headers().contains_key(UPGRADE), Ordering::Relaxed);

        let mut sender = sender.lock().await;
        sender.ready().await?;
        let mut response = sender.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = upgrade::on(&mut response);
            let mask = Mask::new(values.clone());
            tokio::spawn(async move {
                if let Ok((guest, server)) = tokio::try_join!(guest, server) {
                    let _ = splice(TokioIo::new(guest), TokioIo::new(server), mask).await;
                }
            });
        } else {
            self.is_upgrading.store(false, Ordering::Relaxed);
        }
        let mask = Mask::new(values);
        mask.headers(response.headers_mut());
        // The status line's own words could repeat a value too.
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        Ok(response.map(|body| Either::Left(Masked::new(body, mask))))
    }

    fn check(&self, request: &Request<Incoming>) -> Result<(), Reason> {
        // One server often has many sites, and the secret is for one of them.
        let hosts = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
        let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        for named in hosts.chain(target) {
            let is_own = Authority::try_from(named).is_ok_and(|own| self.site.has_host(own.host()));
            if !is_own || named.contains(&b'@') {
                return Err(Reason::WrongSite(Some(shown(named))));
            }
        }
        let method = request.method();
        let path = request.uri().path();
        let is_overridden = OVERRIDES.iter().any(|name| request.headers().contains_key(*name));
        let has_rule = (self.vault.rules.iter())
            .filter(|rule| rule.site.is_at(&self.site.host, self.port))
            .any(|rule| rule.allows(method.as_str(), path));
        if method == Method::CONNECT || self.is_ruled && (is_overridden || is_unclear(path)) {
            return Err(Reason::UnclearRequest(shown(path.as_bytes())));
        } else if self.is_ruled && !has_rule {
            let method = shown(method.as_str().as_bytes());
            let path = shown(path.as_bytes());
            return Err(Reason::Request { method, path });
        }
        Ok(())
    }
}

/// Joins the two ends of a WebSocket, and masks what the server sends.
async fn splice(guest: impl Stream, server: impl Stream, mut mask: Mask) -> std::io::Result<()> {
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let (from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await
    };
    let down = async {
        let mut from_server = BufReader::new(from_server);
        while let piece @ [_, ..] = from_server.fill_buf().await? {
            let piece = Bytes::copy_from_slice(piece);
            from_server.consume(piece.len());
            to_guest.write_all(&mask.feed(piece)).await?;
            to_guest.flush().await?;
        }
        to_guest.write_all(&mask.finish()).await?;
        to_guest.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}

/// A guest's text, shortened, in characters that are inert also between a shell's quotes.
fn shown(bytes: &[u8]) -> String {
    const UNSAFE: &percent_encoding::AsciiSet =
        &percent_encoding::CONTROLS.add(b' ').add(b'\'').add(b'*');
    percent_encoding::percent_encode(&bytes[..bytes.len().min(MAX_SHOWN_PATH)], UNSAFE).to_string()
}

fn forbidden(refusal: &str) -> Reply {
    let mut reply = Response::new(Either::Right(format!("usrun refused {refusal}\n").into()));
    *reply.status_mut() = StatusCode::FORBIDDEN;
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}
