//! Takes requests apart, within limits, and fails with a [`Problem`].

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use usrun::text::size;

use crate::server::connection::READ_TIMEOUT;
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{Job, Slot, Tenant};

/// The limit on every body but a file's.
const MAX_BODY: u64 = 1 << 20;

/// A request's body, which may be neither too long nor too slow.
pub(super) struct Upload {
    body: Body,
    limit: u64,
    taken: u64,
}

impl Upload {
    pub(super) fn new(body: Body, limit: u64) -> Upload {
        Upload { body, limit, taken: 0 }
    }

    pub(super) async fn next(&mut self) -> Outcome<Option<Bytes>> {
        self.check(self.body.size_hint().lower())?;
        let frame = tokio::time::timeout(READ_TIMEOUT, self.body.frame()).await;
        let frame = frame.map_err(|_| Problem::too_slow("the request's body stopped coming"))?;
        let frame =
            frame.transpose().map_err(|_| Problem::invalid("the request's body broke off"))?;
        let Some(bytes) = frame.and_then(|frame| frame.into_data().ok()) else { return Ok(None) };
        self.taken += bytes.len() as u64;
        self.check(0).map(|()| Some(bytes))
    }

    fn check(&self, promised: u64) -> Outcome<()> {
        if self.taken.saturating_add(promised) > self.limit {
            return Err(Problem::too_large(format!("this body may have {}", size(self.limit))));
        }
        Ok(())
    }
}

/// A whole body of up to [`MAX_BODY`].
pub(super) struct WholeBody(pub(super) Vec<u8>);

impl<S: Sync> FromRequest<S> for WholeBody {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Outcome<WholeBody> {
        let mut upload = Upload::new(request.into_body(), MAX_BODY);
        let mut all = Vec::new();
        while let Some(bytes) = upload.next().await? {
            all.extend(bytes);
        }
        Ok(WholeBody(all))
    }
}

/// A JSON object, whatever its content type says: `curl -d` says another.
pub(super) struct Object<T>(pub(super) T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Object<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Outcome<Self> {
        let WholeBody(text) = WholeBody::from_request(request, state).await?;
        let text = match text.trim_ascii() {
            [] => b"{}",
            object @ [b'{', ..] => object,
            _ => return Err(Problem::invalid("the body must be a JSON object")),
        };
        let parsed = axum::Json::from_bytes(text);
        parsed.map(|json| Object(json.0)).map_err(|error| Problem::invalid(error.body_text()))
    }
}

pub(super) struct Query<T>(pub(super) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        let parsed = axum::extract::Query::try_from_uri(&parts.uri);
        parsed.map(|query| Query(query.0)).map_err(|error| Problem::invalid(error.body_text()))
    }
}

/// The parameters in the path, in their order.
async fn names(parts: &mut Parts) -> Outcome<Vec<String>> {
    let found = RawPathParams::from_request_parts(parts, &()).await;
    let found = found.map_err(|error| Problem::invalid(error.body_text()))?;
    Ok(found.iter().map(|(_, value)| value.to_owned()).collect())
}

/// The last parameter in the path.
pub(super) struct LastParam(pub(super) String);

impl<S: Sync> FromRequestParts<S> for LastParam {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<LastParam> {
        Ok(LastParam(names(parts).await?.pop().unwrap_or_default()))
    }
}

/// The sandbox that the path names first.
pub(super) struct TheSandbox(pub(super) Arc<Slot>);

impl FromRequestParts<Arc<Tenant>> for TheSandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, tenant: &Arc<Tenant>) -> Outcome<Self> {
        tenant.slot(names(parts).await?.first().map_or("", String::as_str)).map(TheSandbox)
    }
}

/// The command that the path names last.
pub(super) struct TheCommand(pub(super) Arc<Job>);

impl FromRequestParts<Arc<Tenant>> for TheCommand {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, tenant: &Arc<Tenant>) -> Outcome<Self> {
        let TheSandbox(slot) = TheSandbox::from_request_parts(parts, tenant).await?;
        let LastParam(id) = LastParam::from_request_parts(parts, tenant).await?;
        let job = tenant.jobs_of(&slot).into_iter().find(|job| job.id == id);
        job.map(TheCommand).ok_or_else(|| {
            Problem::not_found(format!("there is no command {id:?}, or it ended too long ago"))
        })
    }
}
