//! A TCP connection to a port inside a sandbox, carried by a WebSocket. The server never reads it
//! as HTTP, so no page of a guest's gets the server's origin.

use std::num::NonZero;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::watch;

use super::Shared;
use super::extract::{LastParam, TheSandbox};
use super::streams::PIECE_SIZE;
use super::websocket::{Handshake, Received, Receiver, Sender};
use crate::server::problem::{Outcome, Problem};

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event {
    /// The sender has no more data.
    Eof,
}

pub(super) async fn connect(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    LastParam(port): LastParam,
    handshake: Handshake,
) -> Outcome<Response> {
    let port: NonZero<u16> =
        port.parse().map_err(|_| Problem::invalid("a port is a number from 1 to 65535"))?;
    let (mut stream, activity) = tenant.connect(&slot, port.get()).await?;
    Ok(handshake.accept(move |mut sender, mut receiver| async move {
        let (from_guest, to_guest) = stream.split();
        let (end_input, mut input_ended) = watch::channel(false);
        let outward = async {
            pass_out(from_guest, &mut sender).await?;
            // The guest may still be reading.
            let ended = async {
                tokio::select! {
                    _ = input_ended.wait_for(|&has_ended| has_ended) => {}
                    () = slot.stopped() => {}
                }
            };
            sender.ping_during(ended).await
        };
        let outcome = tokio::select! {
            outcome = outward => outcome,
            outcome = pass_in(&mut receiver, to_guest, &end_input) => outcome,
        };
        drop(activity);
        (sender, receiver, outcome)
    }))
}

async fn pass_out(mut from_guest: ReadHalf<'_>, sender: &mut Sender) -> Outcome<()> {
    loop {
        let mut piece = Vec::with_capacity(PIECE_SIZE);
        match sender.ping_during(from_guest.read_buf(&mut piece)).await? {
            Ok(0) => return sender.send_event(&Event::Eof).await,
            Ok(_) => sender.send_bytes(piece.into()).await?,
            Err(_) => return Err(Problem::conflict("the connection was reset in the sandbox")),
        }
    }
}

/// Returns when the client closes the WebSocket.
async fn pass_in(
    receiver: &mut Receiver,
    mut to_guest: WriteHalf<'_>,
    end_input: &watch::Sender<bool>,
) -> Outcome<()> {
    while let Some(received) = receiver.next().await? {
        let is_taken = match received {
            Received::Bytes(bytes) => to_guest.write_all(&bytes).await.is_ok(),
            Received::Event(Event::Eof) => false,
        };
        if !is_taken {
            _ = to_guest.shutdown().await;
            end_input.send_replace(true);
        }
    }
    Ok(())
}
