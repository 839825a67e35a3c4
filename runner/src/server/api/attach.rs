//! A command's input and output on one WebSocket, as a terminal needs them.

use axum::response::Response;
use serde::Deserialize;

use super::commands::{OutputEvent, Position};
use super::extract::{Query, TheCommand};
use super::websocket::{Handshake, Received, Receiver, Sender};
use crate::server::problem::Outcome;
use crate::server::tenant::{Job, Next, TerminalSize};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputEvent {
    Resize(TerminalSize),
    Eof,
}

pub(super) async fn attach(
    TheCommand(job): TheCommand,
    Query(from): Query<Position>,
    handshake: Handshake,
) -> Outcome<Response> {
    let position = from.in_output_of(&job)?;
    Ok(handshake.accept(move |mut sender, mut receiver| async move {
        let outcome = tokio::select! {
            outcome = pass_output(&job, position, &mut sender) => outcome,
            outcome = pass_input(&job, &mut receiver) => outcome,
        };
        (sender, receiver, outcome)
    }))
}

async fn pass_output(job: &Job, mut position: u64, sender: &mut Sender) -> Outcome<()> {
    loop {
        match sender.ping_during(job.output.next(&mut position)).await? {
            Next::Piece(_, bytes) => sender.send_bytes(bytes).await?,
            Next::Gap(_) => sender.send_event(&OutputEvent::Gap { next: position }).await?,
            Next::End(exit) => return sender.send_event(&OutputEvent::Exit { exit }).await,
        }
    }
}

async fn pass_input(job: &Job, receiver: &mut Receiver) -> Outcome<()> {
    while let Some(received) = receiver.next().await? {
        // Input that comes too late, or has nowhere to go, must not cost the client its output.
        _ = match received {
            Received::Bytes(bytes) => job.feed(&bytes, false).await,
            Received::Event(InputEvent::Eof) => job.feed(&[], true).await,
            Received::Event(InputEvent::Resize(size)) => job.resize(size),
        };
    }
    Ok(())
}
