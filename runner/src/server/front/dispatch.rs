//! Decides whose request it is. Nothing but `/healthz` is answered without a token.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use subtle::ConstantTimeEq;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::metrics::{self, RequestStats};
use super::worker::Worker;
use crate::server::config::Digest;
use crate::server::problem::{Outcome, Problem};

/// A shorter token could be guessed. This also refuses the hash of a variable that was not set.
const MIN_TOKEN_LENGTH: usize = 16;

#[derive(Clone, Copy)]
enum Bearer {
    Tenant(usize),
    Monitor,
}

pub(super) struct Dispatcher {
    workers: Vec<Arc<Worker>>,
    tokens: Vec<(Digest, Bearer)>,
    /// The requests of no tenant.
    others: RequestStats,
    draining: watch::Receiver<bool>,
}

impl Dispatcher {
    pub(super) fn new(
        workers: Vec<Arc<Worker>>,
        metrics_tokens: Vec<Digest>,
        draining: watch::Receiver<bool>,
    ) -> Dispatcher {
        let mut tokens: Vec<_> = metrics_tokens.into_iter().map(|t| (t, Bearer::Monitor)).collect();
        for (index, worker) in workers.iter().enumerate() {
            tokens
                .extend(worker.account.tokens.iter().map(|&token| (token, Bearer::Tenant(index))));
        }
        Dispatcher { workers, tokens, others: RequestStats::default(), draining }
    }

    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response {
        let started = Instant::now();
        let bearer = self.identify(request.headers());
        let method = request.method().clone();
        let uri = request.uri().clone();
        let unread =
            Arc::new(AtomicU64::new(request.body().size_hint().exact().unwrap_or(u64::MAX)));
        let request = request.map(|body| counting_down(body, Arc::clone(&unread)));
        let mut response = self.route(request, bearer).await.into_response();
        let headers = response.headers_mut();
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        // If the request's body has not been read to its end the connection may be closed, so tell
        // the client.
        if bearer.is_none() || unread.load(Relaxed) > 0 {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let (tenant, stats) = match bearer {
            Some(Bearer::Tenant(index)) => (self.workers[index].name(), &self.workers[index].stats),
            _ => ("", &self.others),
        };
        stats.count(response.status(), started.elapsed());
        tracing::info!(tenant, %method, path = uri.path(), status = response.status().as_u16());
        response
    }

    /// Every digest is compared, each in constant time.
    fn identify(&self, headers: &HeaderMap) -> Option<Bearer> {
        let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let token = token.trim();
        if !scheme.eq_ignore_ascii_case("bearer") || token.len() < MIN_TOKEN_LENGTH {
            return None;
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, token.as_bytes());
        self.tokens.iter().fold(None, |found, (known, bearer)| {
            if known.0.ct_eq(digest.as_ref()).into() { Some(*bearer) } else { found }
        })
    }

    async fn route(&self, request: Request<Body>, bearer: Option<Bearer>) -> Outcome<Response> {
        let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
        match (request.uri().path(), bearer) {
            ("/healthz", _) if only_reads && *self.draining.borrow() => Err(Problem::draining()),
            ("/healthz", _) if only_reads => Ok("ok\n".into_response()),
            (_, None) => {
                let problem = Problem::unauthenticated(format!(
                    "send `Authorization: Bearer TOKEN` with a token that this server knows, of \
                     {MIN_TOKEN_LENGTH} characters or more"
                ));
                Ok(([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response())
            }
            ("/healthz" | "/metrics", _) if !only_reads => {
                let problem = Problem::wrong_method("this path takes GET");
                Ok(([(header::ALLOW, "GET,HEAD")], problem).into_response())
            }
            ("/metrics", Some(Bearer::Monitor)) => {
                metrics::page(&self.workers, Some(&self.others)).await
            }
            (_, Some(Bearer::Monitor)) => Err(Problem::forbidden("this token only reads /metrics")),
            (path, Some(Bearer::Tenant(index))) => {
                let worker = &self.workers[index];
                let permit = Arc::clone(&worker.requests).try_acquire_owned().map_err(|_| {
                    let most = worker.account.max_requests;
                    Problem::quota(format!(
                        "all {most} of your requests are under way; let one end"
                    ))
                })?;
                if path == "/metrics" {
                    return metrics::page(std::slice::from_ref(worker), None).await;
                }
                let (mut parts, body) = request.into_parts();
                let client = parts.extensions.remove::<OnUpgrade>();
                keep_only_known_headers(&mut parts.headers);
                parts.version = axum::http::Version::HTTP_11;
                let request = Request::from_parts(parts, body);
                let permit = Arc::new(permit);
                let mut response = worker.send(request, Some(Arc::clone(&permit))).await?;
                keep_only_known_headers(response.headers_mut());
                if response.status() == StatusCode::SWITCHING_PROTOCOLS
                    && let Some(client) = client
                {
                    tokio::spawn(relay(client, hyper::upgrade::on(&mut response), permit));
                }
                Ok(response)
            }
        }
    }
}

fn counting_down(body: Incoming, unread: Arc<AtomicU64>) -> Body {
    Body::new(body.map_frame(move |frame| {
        unread.fetch_sub(frame.data_ref().map_or(0, |data| data.len() as u64), Relaxed);
        frame
    }))
}

/// Passes a WebSocket's bytes between the client and the worker, until either leaves.
async fn relay(client: OnUpgrade, worker: OnUpgrade, _permit: Arc<OwnedSemaphorePermit>) {
    let Ok((client, worker)) = tokio::try_join!(client, worker) else { return };
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_worker, mut to_worker) = tokio::io::split(TokioIo::new(worker));
    // What the worker has sent must still arrive when it takes no more.
    let inward = async {
        _ = tokio::io::copy(&mut from_client, &mut to_worker).await;
        _ = to_worker.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        () = inward => {}
        _ = tokio::io::copy(&mut from_worker, &mut to_client) => {}
    }
}

/// Drops all other headers, so that no token reaches a worker and each hop does its own framing.
fn keep_only_known_headers(headers: &mut HeaderMap) {
    let all = std::mem::take(headers);
    for name in [
        header::CONTENT_TYPE,
        header::CONTENT_LENGTH,
        header::ALLOW,
        header::UPGRADE,
        header::SEC_WEBSOCKET_KEY,
        header::SEC_WEBSOCKET_VERSION,
        header::SEC_WEBSOCKET_ACCEPT,
    ] {
        headers.extend(all.get(&name).cloned().map(|value| (name, value)));
    }
    if headers.contains_key(header::UPGRADE) {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
