//! Running commands: to their end, or with streamed output, input and signals.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::Signal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use usrun::Command;

use super::Shared;
use super::excerpt::{Bounds, Excerpt};
use super::extract::{Object, Query, TheCommand, TheSandbox, WholeBody};
use super::route::NDJSON;
use super::streams::{Source, respond};
use super::users::as_user;
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{
    Ending, Job, JobOptions, Next, Overflow, Slot, Stream, Tenant, TerminalSize, WORKSPACE,
};

const DEFAULT_TIMEOUT_SECONDS: f64 = 3600.0;
const MAX_TIMEOUT_SECONDS: f64 = 604_800.0;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewCommand {
    /// The program, which is searched in PATH, and its arguments. No shell is involved.
    #[schemars(length(min = 1))]
    args: Vec<String>,
    /// Variables on top of the sandbox's.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// A path inside the sandbox; by default the project.
    cwd: Option<String>,
    /// Text for its standard input.
    #[serde(default)]
    stdin: String,
    /// Leave standard input open after that, for `sendInput`.
    #[serde(default)]
    open_stdin: bool,
    /// Then its process group is killed. By default an hour.
    #[schemars(range(min = 0.001, max = 604800))]
    timeout_seconds: Option<f64>,
    #[serde(default)]
    overflow: Overflow,
    /// `USER[:GROUP]`, by name or number, as the sandbox's own files have them. By default root,
    /// or a pulled image's USER.
    user: Option<String>,
    /// Give it a terminal of this size. Its input then stays open, and all output is `stdout`.
    terminal: Option<TerminalSize>,
}

/// How output is written in JSON.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    /// As UTF-8, with U+FFFD for what is not.
    #[default]
    Text,
    /// Exactly.
    Base64,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Format {
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Position {
    /// The `next` of the last event that you have, to go on after it.
    #[serde(default)]
    from: u64,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Closing {
    /// Close standard input afterwards.
    #[serde(default)]
    close: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Signalling {
    /// A name, with or without SIG.
    #[schemars(example = &"SIGTERM")]
    signal: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Finished {
    exit: Ending,
    stdout: String,
    stderr: String,
    /// Whether output is missing.
    truncated: bool,
    /// How many bytes of standard output are left out after its `head`.
    stdout_cut: u64,
    stderr_cut: u64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Command")]
pub(super) struct CommandInfo {
    id: String,
    args: Vec<String>,
    /// Null while it runs.
    exit: Option<Ending>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CommandList {
    commands: Vec<CommandInfo>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OutputEvent {
    Stdout {
        data: String,
        next: u64,
    },
    Stderr {
        data: String,
        next: u64,
    },
    /// Output is missing here, since the buffer has moved on.
    Gap {
        next: u64,
    },
    /// The last event.
    Exit {
        exit: Ending,
    },
}

impl Encoding {
    fn encode(self, bytes: &[u8]) -> String {
        match self {
            Encoding::Text => String::from_utf8_lossy(bytes).into_owned(),
            Encoding::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }
}

pub(super) fn check_variables(variables: &BTreeMap<String, String>) -> Outcome<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    match variables.iter().find(is_bad) {
        Some((name, _)) => Err(Problem::invalid(format!(
            "the variable {name:?} needs a name without '=', and can hold no NUL"
        ))),
        None => Ok(()),
    }
}

async fn launch(tenant: &Arc<Tenant>, slot: Arc<Slot>, new: NewCommand) -> Outcome<Arc<Job>> {
    let seconds = new.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    if !(0.001..=MAX_TIMEOUT_SECONDS).contains(&seconds) {
        return Err(Problem::invalid("timeout_seconds must lie between 0.001 and 604800, a week"));
    }
    let mut command = as_user(tenant, &slot, Command::new(&new.args), new.user.as_deref()).await?;
    let pulled = slot.record.request.pulled.as_ref();
    command = match new.cwd {
        Some(folder) => command.working_folder(folder),
        None if pulled.is_some_and(|image| image.has_workdir) => command,
        // A shell keeps this name if it leads to where the shell is.
        None => command.env("PWD", WORKSPACE),
    };
    if new.terminal.is_some() {
        command = command.env("TERM", "xterm-256color");
    }
    let variables = slot.record.request.env.iter().chain(&new.env);
    let command = variables.fold(command, |all, (name, value)| all.env(name, value));
    let options = JobOptions {
        stdin: new.stdin.into(),
        keeps_stdin_open: new.open_stdin || new.terminal.is_some(),
        terminal: new.terminal,
        timeout: Duration::from_secs_f64(seconds),
        overflow: new.overflow,
    };
    Job::start(tenant, slot, (new.args, command), options).await
}

fn describe(job: &Arc<Job>) -> CommandInfo {
    CommandInfo { id: job.id.clone(), args: job.args.clone(), exit: job.output.ending() }
}

/// Kills a command when its request is dropped.
struct KillOnDrop(Arc<Tenant>, Arc<Job>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.1.kill();
        self.0.forget_job(&self.1);
    }
}

pub(super) async fn run(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Query(Format { encoding }): Query<Format>,
    Query(bounds): Query<Bounds>,
    Object(new): Object<NewCommand>,
) -> Outcome<Json<Finished>> {
    let mut collected = [Excerpt::new(bounds)?, Excerpt::new(bounds)?];
    // It is read as fast as it comes, so nothing need be dropped.
    let new = NewCommand { overflow: Overflow::Wait, ..new };
    let running = KillOnDrop(Arc::clone(&tenant), launch(&tenant, slot, new).await?);
    let mut position = 0;
    let mut truncated = false;
    let exit = loop {
        match running.1.output.next(&mut position).await {
            Next::Piece(stream, bytes) => collected[stream as usize].push(&bytes),
            Next::Gap(_) => truncated = true,
            Next::End(exit) => break exit,
        }
    };
    let [stdout_cut, stderr_cut] = collected.each_ref().map(Excerpt::cut);
    truncated |= stdout_cut + stderr_cut > 0;
    let [stdout, stderr] =
        collected.map(|one| encoding.encode(&one.into_bytes(encoding == Encoding::Text)));
    Ok(Json(Finished { exit, stdout, stderr, truncated, stdout_cut, stderr_cut }))
}

pub(super) async fn start(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Object(new): Object<NewCommand>,
) -> Outcome<(StatusCode, Json<CommandInfo>)> {
    Ok((StatusCode::CREATED, Json(describe(&launch(&tenant, slot, new).await?))))
}

pub(super) async fn list(State(tenant): Shared, TheSandbox(slot): TheSandbox) -> Json<CommandList> {
    Json(CommandList { commands: tenant.jobs_of(&slot).iter().map(describe).collect() })
}

pub(super) async fn get(TheCommand(job): TheCommand) -> Json<CommandInfo> {
    Json(describe(&job))
}

pub(super) async fn input(
    TheCommand(job): TheCommand,
    Query(Closing { close }): Query<Closing>,
    WholeBody(bytes): WholeBody,
) -> Outcome<StatusCode> {
    job.feed(&bytes, close).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn signal(
    TheCommand(job): TheCommand,
    Object(Signalling { signal }): Object<Signalling>,
) -> Outcome<StatusCode> {
    let name = signal.to_ascii_uppercase();
    let known: Signal = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name))
        .parse()
        .map_err(|_| Problem::invalid(format!("{signal:?} is no signal; name one, as SIGTERM")))?;
    job.signal(known as i32).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn resize(
    TheCommand(job): TheCommand,
    Object(size): Object<TerminalSize>,
) -> Outcome<StatusCode> {
    job.resize(size).map(|()| StatusCode::NO_CONTENT)
}

impl Position {
    pub(super) fn in_output_of(self, job: &Job) -> Outcome<u64> {
        let position = Some(self.from).filter(|&from| from <= job.output.length());
        position.ok_or_else(|| Problem::invalid("`from` lies past the output so far"))
    }
}

pub(super) async fn output(
    TheCommand(job): TheCommand,
    Query(Format { encoding }): Query<Format>,
    Query(from): Query<Position>,
) -> Outcome<Response> {
    let position = from.in_output_of(&job)?;
    let (unfinished, has_ended) = Default::default();
    Ok(respond(NDJSON, Follower { job, position, encoding, unfinished, has_ended }))
}

struct Follower {
    job: Arc<Job>,
    position: u64,
    encoding: Encoding,
    /// For each stream, the start of a character whose end has not come yet.
    unfinished: [Vec<u8>; 2],
    has_ended: bool,
}

impl Follower {
    fn event(&mut self, stream: Stream, bytes: &[u8]) -> Option<OutputEvent> {
        let unfinished = &mut self.unfinished[stream as usize];
        let mut all = [&std::mem::take(unfinished), bytes].concat();
        if self.encoding == Encoding::Text && !self.has_ended {
            let rest = all.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            *unfinished = all.split_off(all.len() - rest);
        }
        let data = self.encoding.encode(&all);
        let next = self.position;
        (!all.is_empty()).then_some(match stream {
            Stream::Out => OutputEvent::Stdout { data, next },
            Stream::Err => OutputEvent::Stderr { data, next },
        })
    }
}

impl Source for Follower {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        if self.has_ended {
            return Ok(None);
        }
        let events = match self.job.output.next(&mut self.position).await {
            Next::Piece(stream, bytes) => vec![self.event(stream, &bytes)],
            Next::Gap(_) => vec![Some(OutputEvent::Gap { next: self.position })],
            Next::End(exit) => {
                self.has_ended = true;
                let [stdout, stderr] = [Stream::Out, Stream::Err].map(|one| self.event(one, &[]));
                vec![stdout, stderr, Some(OutputEvent::Exit { exit })]
            }
        };
        let mut lines = Vec::new();
        for event in events.iter().flatten() {
            serde_json::to_writer(&mut lines, event).map_err(Problem::internal)?;
            lines.push(b'\n');
        }
        Ok(Some(lines.into()))
    }
}
