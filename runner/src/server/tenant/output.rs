//! A command's latest output, in a bounded buffer that any number of readers follow.

use std::collections::VecDeque;

use axum::body::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const CAPACITY: usize = 1 << 20;
/// What a piece counts for beyond its bytes, so that tiny ones are bounded too.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::server) enum Stream {
    Out = 0,
    Err = 1,
}

/// What happens once 1 MiB of output is unread.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(in crate::server) enum Overflow {
    /// The command blocks, as on a full pipe.
    #[default]
    Wait,
    /// The oldest output is dropped.
    Drop,
}

/// How a command ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
#[schemars(rename = "Exit")]
pub(in crate::server) struct Ending {
    /// Its exit status; 127 if the program was not found, 126 if it could not be executed.
    pub(super) code: Option<u8>,
    /// The signal that killed it.
    pub(super) signal: Option<u8>,
    /// Whether it was killed for its timeout.
    pub(super) timed_out: bool,
    /// Why it never started, or why the sandbox ended under it.
    pub(super) error: Option<String>,
    /// What killed it, unless that was a process inside. With status 137 or 153, which a shell
    /// gives when its child is killed, it is the limit that did so.
    pub(super) killed_by: Option<Killer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Killer {
    /// Its `timeout_seconds`.
    Timeout,
    /// The sandbox's limit on memory.
    Memory,
    /// The sandbox's limit on disk.
    Disk,
    /// A signal that you sent.
    Request,
    /// The sandbox was stopped: by you, by the policy's timeout or by the server's shutdown.
    Stop,
}

/// What a reader finds at its position.
#[derive(Debug, PartialEq)]
pub(in crate::server) enum Next {
    Piece(Stream, Bytes),
    /// This many pieces have been dropped.
    Gap(u64),
    End(Ending),
}

#[derive(Default)]
struct Buffer {
    pieces: VecDeque<(Stream, Bytes)>,
    size: usize,
    /// The number of the first piece that is still here, and of the first that nobody has read.
    first: u64,
    unread: u64,
    overflow: Overflow,
    ending: Option<Ending>,
}

impl Buffer {
    fn end(&self) -> u64 {
        self.first + self.pieces.len() as u64
    }

    fn shrink(&mut self) {
        while self.size >= CAPACITY
            && (self.overflow == Overflow::Drop || self.first < self.unread)
            && let Some((_, bytes)) = self.pieces.pop_front()
        {
            (self.size, self.first) = (self.size - bytes.len() - OVERHEAD, self.first + 1);
        }
    }

    fn read(&mut self, position: &mut u64) -> Option<Next> {
        if *position < self.first {
            return Some(Next::Gap(self.first - std::mem::replace(position, self.first)));
        }
        let Some((stream, bytes)) = self.pieces.get(usize::try_from(*position - self.first).ok()?)
        else {
            return self.ending.clone().map(Next::End);
        };
        let piece = Next::Piece(*stream, bytes.clone());
        *position += 1;
        self.unread = self.unread.max(*position);
        self.shrink();
        Some(piece)
    }
}

pub(in crate::server) struct Output(watch::Sender<Buffer>);

impl Output {
    pub(super) fn new(overflow: Overflow) -> Output {
        Output(watch::Sender::new(Buffer { overflow, ..Buffer::default() }))
    }

    pub(super) async fn room(&self) {
        _ = self.0.subscribe().wait_for(|buffer| buffer.size < CAPACITY).await;
    }

    pub(super) fn push(&self, stream: Stream, bytes: &[u8]) {
        self.0.send_modify(|buffer| {
            buffer.size += bytes.len() + OVERHEAD;
            buffer.pieces.push_back((stream, Bytes::copy_from_slice(bytes)));
            buffer.shrink();
        });
    }

    pub(super) fn finish(&self, ending: Ending) {
        self.0.send_modify(|buffer| buffer.ending = Some(ending));
    }

    pub(in crate::server) fn ending(&self) -> Option<Ending> {
        self.0.borrow().ending.clone()
    }

    pub(super) async fn ended(&self) {
        _ = self.0.subscribe().wait_for(|buffer| buffer.ending.is_some()).await;
    }

    /// How many pieces there have been.
    pub(in crate::server) fn length(&self) -> u64 {
        self.0.borrow().end()
    }

    /// Waits for what comes at `position`, and moves that on.
    pub(in crate::server) async fn next(&self, position: &mut u64) -> Next {
        let mut changes = self.0.subscribe();
        let mut next = None;
        loop {
            self.0.send_if_modified(|buffer| {
                let was_full = buffer.size >= CAPACITY;
                next = buffer.read(position);
                was_full && buffer.size < CAPACITY
            });
            match next.take() {
                Some(next) => return next,
                None => _ = changes.changed().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn overfilled(overflow: Overflow) -> Output {
        let output = Output::new(overflow);
        (0..2).for_each(|byte| output.push(Stream::Out, &vec![byte; CAPACITY / 2]));
        output
    }

    #[tokio::test]
    async fn unread_output_holds_the_writer_back_and_read_output_makes_room() {
        let output = overfilled(Overflow::Wait);
        let mut position = 0;
        assert!(output.room().now_or_never().is_none());
        assert!(matches!(output.next(&mut position).await, Next::Piece(_, bytes) if bytes[0] == 0));
        assert!(output.room().now_or_never().is_some());
        assert_eq!(output.next(&mut 0).await, Next::Gap(1));
    }

    #[tokio::test]
    async fn dropping_never_holds_the_writer_back_and_tells_the_reader() {
        let output = overfilled(Overflow::Drop);
        let mut position = 0;
        assert!(output.room().now_or_never().is_some());
        output.finish(Ending::default());
        assert_eq!(output.next(&mut position).await, Next::Gap(1));
        assert!(matches!(output.next(&mut position).await, Next::Piece(_, bytes) if bytes[0] == 1));
        assert_eq!(output.next(&mut position).await, Next::End(Ending::default()));
    }
}
