//! What a sandbox did, and what it is waiting to do: its audit log and its questions.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use usrun::record::microseconds;
use usrun::{Log, LogReader};

use super::Shared;
use super::extract::{LastParam, Object, Query, TheSandbox};
use super::route::NDJSON;
use super::streams::{PIECE_SIZE, Source, respond};
use crate::server::problem::{Outcome, Problem};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Deserialize, JsonSchema)]
pub(super) struct Following {
    /// Go on until the sandbox stops.
    #[serde(default)]
    follow: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct QuestionList {
    questions: Vec<Question>,
}

/// A connection that waits for up to a minute, and is then refused.
#[derive(Serialize, JsonSchema)]
struct Question {
    id: String,
    /// HOST:PORT.
    destination: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reply {
    answer: Answer,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Answer {
    /// Allow this connection.
    Once,
    /// Allow this destination until the sandbox stops.
    Run,
    /// Refuse this destination until the sandbox stops.
    No,
}

pub(super) async fn questions(TheSandbox(slot): TheSandbox) -> Json<QuestionList> {
    let all = slot.questions.list().into_iter();
    Json(QuestionList {
        questions: all.map(|(id, destination)| Question { id, destination }).collect(),
    })
}

pub(super) async fn answer(
    TheSandbox(slot): TheSandbox,
    LastParam(id): LastParam,
    Object(Reply { answer }): Object<Reply>,
) -> Outcome<StatusCode> {
    let answer = match answer {
        Answer::Once => usrun::Answer::Once,
        Answer::Run => usrun::Answer::ThisRun,
        Answer::No => usrun::Answer::No,
    };
    match slot.questions.take(&id).is_some_and(|question| question.answer(answer)) {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Problem::not_found(format!("no question {id:?} waits; its time may be up"))),
    }
}

pub(super) async fn audit(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(Following { follow }): Query<Following>,
) -> Outcome<Response> {
    let mut logs = tenant.state.logs()?;
    logs.retain(|log| log.overlay() == Some(&slot.name));
    let since_us = microseconds(slot.record.created);
    Ok(respond(NDJSON, AuditStream { logs, reader: None, since_us, follows: follow }))
}

struct AuditStream {
    /// The newest first. The last is being read.
    logs: Vec<Log>,
    reader: Option<LogReader>,
    /// Earlier logs are those of a deleted sandbox with the same name.
    since_us: u64,
    follows: bool,
}

/// A refused file is logged only if the host has it, which is not for a tenant to learn.
fn is_for_tenants(line: &str) -> bool {
    #[derive(Deserialize)]
    struct Head {
        event: String,
    }
    serde_json::from_str(line).is_ok_and(|Head { event }| event != "refuse_file")
}

impl Source for AuditStream {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        while let Some(log) = self.logs.last() {
            if self.reader.is_none() {
                self.reader = log.read().ok().filter(|reader| reader.start_us() >= self.since_us);
            }
            let may_grow = self.follows && log.is_running();
            let mut lines = String::new();
            while lines.len() < PIECE_SIZE
                && let Some(reader) = &mut self.reader
                && let Some(line) = reader.next_line()?
            {
                if is_for_tenants(&line) {
                    lines.extend([&line, "\n"]);
                }
            }
            if !lines.is_empty() {
                return Ok(Some(lines.into()));
            } else if may_grow {
                tokio::time::sleep(POLL_INTERVAL).await;
            } else {
                (self.reader, _) = (None, self.logs.pop());
            }
        }
        Ok(None)
    }
}
