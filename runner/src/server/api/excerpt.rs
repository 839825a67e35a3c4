//! The start and the end of a stream that may be too long to return whole.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::server::problem::{Outcome, Problem};

const MAX_KEPT: usize = 1 << 20;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub(super) struct Bounds {
    /// How many bytes to keep from the start of each stream. By default, 1 MiB less `tail`.
    #[schemars(range(max = 1048576))]
    head: Option<usize>,
    /// How many to keep from its end. In text, a line `[usrun: N bytes cut]` then marks a cut.
    #[serde(default)]
    #[schemars(range(max = 1048576))]
    tail: usize,
}

pub(super) struct Excerpt {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_size: usize,
    tail_size: usize,
    cut: u64,
}

impl Excerpt {
    pub(super) fn new(Bounds { head, tail: tail_size }: Bounds) -> Outcome<Excerpt> {
        let head_size = head.unwrap_or(MAX_KEPT.saturating_sub(tail_size));
        if head_size.saturating_add(tail_size) > MAX_KEPT {
            let problem = "`head` and `tail` may have 1 MiB together; for more, stream the output";
            return Err(Problem::invalid(problem));
        }
        Ok(Excerpt { head: Vec::new(), tail: VecDeque::new(), head_size, tail_size, cut: 0 })
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        let (start, rest) = bytes.split_at(bytes.len().min(self.head_size - self.head.len()));
        self.head.extend(start);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.tail_size);
        self.tail.drain(..excess);
        self.cut += excess as u64;
    }

    /// How many bytes are left out.
    pub(super) fn cut(&self) -> u64 {
        self.cut
    }

    pub(super) fn into_bytes(mut self, is_text: bool) -> Vec<u8> {
        if is_text && self.cut > 0 && self.tail_size > 0 {
            let gap = if self.head.last().is_some_and(|&last| last != b'\n') { "\n" } else { "" };
            self.head.extend(format!("{gap}[usrun: {} bytes cut]\n", self.cut).bytes());
        }
        self.head.extend(self.tail);
        self.head
    }
}
