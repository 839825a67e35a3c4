//! The routes. One table makes both the router and the OpenAPI document.

mod archives;
mod attach;
mod commands;
mod excerpt;
mod extract;
mod files;
mod history;
mod images;
mod monitoring;
mod ports;
mod review;
mod route;
mod sandboxes;
mod streams;
mod users;
mod websocket;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::http::Method;
use axum::{Json, Router};

use self::route::{BYTES, NDJSON, PATCH, Route, TAR, TEXT};
pub(super) use self::sandboxes::TenantInfo;
use super::problem::Problem;
use super::tenant::{Tenant, TerminalSize};

type Shared = axum::extract::State<Arc<Tenant>>;

/// As RFC 3339 has it. A guest can give a file a time that lies outside its range.
fn timestamp(time: SystemTime) -> String {
    let last = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(UNIX_EPOCH, last)).to_string()
}

#[rustfmt::skip]
fn routes() -> Vec<Route> {
    use self::{commands as c, files as f, history as h, monitoring as m, review as r, sandboxes as s};
    let [get, post, put, delete] = [Method::GET, Method::POST, Method::PUT, Method::DELETE]
        .map(|method| move |path, id, summary| Route::new(method.clone(), path, id, summary));
    vec![
        get("/healthz", "getHealth", "Whether the server takes work; 503 while it drains")
            .without_token().gives_raw(TEXT),
        get("/metrics", "getMetrics", "Prometheus metrics: your own, or with the metrics token all")
            .gives_raw(TEXT),
        get("/v1/openapi.json", "getOpenApi", "This document")
            .by(async || Json(route::document(&routes()))).gives::<serde_json::Value>(200),
        get("/v1/tenant", "getTenant", "Your quota and usage, and what the operator offers")
            .by(s::tenant).gives::<TenantInfo>(200),

        get("/v1/projects", "listProjects", "List your named projects")
            .by(s::projects).gives::<s::ProjectList>(200),
        delete("/v1/projects/{project}", "deleteProject", "Delete a project that no sandbox uses")
            .by(s::delete_project),

        get("/v1/images", "listImages", "List the images that you have pulled")
            .by(images::list).gives::<images::ImageList>(200),
        post("/v1/images", "pullImage", "Pull an image, or follow a tag that has moved")
            .by(images::pull).takes::<images::Pull>().gives::<images::Image>(200),
        delete("/v1/images/{image}", "deleteImage", "Delete an image that no sandbox uses, by its id or a reference")
            .by(images::delete),

        get("/v1/sandboxes", "listSandboxes", "List your sandboxes")
            .by(s::list).gives::<s::SandboxList>(200),
        post("/v1/sandboxes", "createSandbox", "Create a sandbox and start it")
            .by(s::create).takes::<s::NewSandbox>().gives::<s::SandboxInfo>(201),
        get("/v1/sandboxes/{sandbox}", "getSandbox", "Describe a sandbox")
            .by(s::get).gives::<s::SandboxInfo>(200),
        delete("/v1/sandboxes/{sandbox}", "deleteSandbox", "Kill its processes and delete it with its changes")
            .by(s::delete),
        post("/v1/sandboxes/{sandbox}/stop", "stopSandbox", "Kill its processes and keep its changes; a command starts it again")
            .by(s::stop).gives::<s::SandboxInfo>(200),
        post("/v1/sandboxes/{sandbox}/fork", "forkSandbox", "Stop or pause it, and copy it with its changes")
            .by(s::fork).takes::<s::Fork>().gives::<s::SandboxInfo>(201),

        post("/v1/sandboxes/{sandbox}/run", "runCommand", "Run a command to its end; leaving early kills it")
            .by(c::run).takes::<c::NewCommand>().query::<c::Format>().query::<excerpt::Bounds>().gives::<c::Finished>(200),
        get("/v1/sandboxes/{sandbox}/commands", "listCommands", "List its commands that run or have lately ended")
            .by(c::list).gives::<c::CommandList>(200),
        post("/v1/sandboxes/{sandbox}/commands", "startCommand", "Start a command")
            .by(c::start).takes::<c::NewCommand>().gives::<c::CommandInfo>(201),
        get("/v1/sandboxes/{sandbox}/commands/{command}", "getCommand", "Describe a command")
            .by(c::get).gives::<c::CommandInfo>(200),
        get("/v1/sandboxes/{sandbox}/commands/{command}/output", "streamOutput", "Follow its output to its exit, an event a line")
            .by(c::output).query::<c::Format>().query::<c::Position>().gives_lines::<c::OutputEvent>(),
        post("/v1/sandboxes/{sandbox}/commands/{command}/input", "sendInput", "Write up to 1 MiB to its standard input")
            .by(c::input).query::<c::Closing>().takes_bytes(),
        post("/v1/sandboxes/{sandbox}/commands/{command}/signal", "sendSignal", "Signal its process group")
            .by(c::signal).takes::<c::Signalling>(),
        post("/v1/sandboxes/{sandbox}/commands/{command}/resize", "resizeTerminal", "Resize its terminal")
            .by(c::resize).takes::<TerminalSize>(),
        get("/v1/sandboxes/{sandbox}/commands/{command}/attach", "attachCommand", "Its input and output as binary messages. In text go `resize` and `eof`, and come `gap`, `exit` and `error`")
            .by(attach::attach).query::<c::Position>().gives_websocket(),
        get("/v1/sandboxes/{sandbox}/ports/{port}", "connectPort", "A TCP connection to a port inside, as binary messages. The text `{\"type\":\"eof\"}` ends a direction")
            .by(ports::connect).gives_websocket(),

        get("/v1/sandboxes/{sandbox}/file", "readFile", "Read a regular file")
            .by(f::read).query::<f::PathQuery>().gives_raw(BYTES),
        put("/v1/sandboxes/{sandbox}/file", "writeFile", "Write a file of up to 256 MiB, making the folders above it")
            .by(f::write).query::<f::PathQuery>().query::<f::Mode>().takes_bytes(),
        delete("/v1/sandboxes/{sandbox}/file", "removeFile", "Remove a file or an empty folder")
            .by(f::remove).query::<f::PathQuery>(),
        get("/v1/sandboxes/{sandbox}/folder", "listFolder", "List a folder")
            .by(f::list).query::<f::PathQuery>().gives::<f::Listing>(200),
        get("/v1/sandboxes/{sandbox}/archive", "downloadFolder", "All that is below a folder, as a tar archive")
            .by(archives::download).query::<f::PathQuery>().gives_raw(TAR),
        put("/v1/sandboxes/{sandbox}/archive", "uploadFolder", "Unpack a tar archive of up to 1 GiB, plain or gzipped, into a folder")
            .by(archives::upload).query::<f::PathQuery>().takes_bytes(),

        get("/v1/sandboxes/{sandbox}/checkpoints", "listCheckpoints", "List the checkpoints of its project")
            .by(h::list).gives::<h::CheckpointList>(200),
        post("/v1/sandboxes/{sandbox}/checkpoints", "createCheckpoint", "Take a checkpoint of its project")
            .by(h::create).takes::<h::NewCheckpoint>().gives::<h::Checkpoint>(201),
        post("/v1/sandboxes/{sandbox}/rewind", "rewindSandbox", "Make its project as it was at a checkpoint; its processes live on")
            .by(h::rewind).takes::<h::Rewind>().gives::<h::Rewound>(200),

        get("/v1/sandboxes/{sandbox}/changes", "listChanges", "List its changes to the project")
            .by(r::list).gives::<r::ChangeList>(200),
        get("/v1/sandboxes/{sandbox}/changes.patch", "getPatch", "The changes for `git apply`, less git's own files and what it ignores")
            .by(r::patch).gives_raw(PATCH),
        get("/v1/sandboxes/{sandbox}/changes.tar", "getTar", "Every changed file of the project; `.wh.NAME` marks a removal")
            .by(r::tar).gives_raw(TAR),
        post("/v1/sandboxes/{sandbox}/commit", "commitChanges", "Stop or pause it, and apply its changes to the project")
            .by(r::commit).takes::<r::Commit>().gives::<r::Committed>(200),
        post("/v1/sandboxes/{sandbox}/discard", "discardChanges", "Stop it, and drop all its changes")
            .by(r::discard),

        get("/v1/sandboxes/{sandbox}/audit", "streamAudit", "The audit log of each of its runs, an event a line")
            .by(m::audit).query::<m::Following>().gives_raw(NDJSON),
        get("/v1/sandboxes/{sandbox}/questions", "listQuestions", "List the connections that wait for an answer")
            .by(m::questions).gives::<m::QuestionList>(200),
        post("/v1/sandboxes/{sandbox}/questions/{question}", "answerQuestion", "Allow or refuse a connection")
            .by(m::answer).takes::<m::Reply>(),
    ]
}

pub(super) fn router(tenant: Arc<Tenant>) -> Router {
    let router = routes().into_iter().fold(Router::new(), Route::add_to);
    let hint = "GET /v1/openapi.json lists the routes";
    router
        .fallback(async move || Problem::not_found(format!("there is no such path; {hint}")))
        .method_not_allowed_fallback(async move || {
            Problem::wrong_method(format!("this path does not take that method; {hint}"))
        })
        .with_state(tenant)
}
