//! What a tool gives back to the model.

use std::collections::VecDeque;
use std::io::{self, Write};

/// The most bytes of a file, a patch or a command's output in one answer.
pub(super) const MAX_TEXT: usize = 48 << 10;
/// How much of that is from the start. The end of an output usually says more.
const HEAD: usize = MAX_TEXT / 4;

pub(super) type Answer = Result<String, Failure>;

/// A failure that the model reads, and may mend.
pub(super) struct Failure(pub(super) String);

impl From<usrun::Error> for Failure {
    fn from(error: usrun::Error) -> Failure {
        Failure(error.to_string())
    }
}

/// The start and the end of what is written to it.
#[derive(Default)]
pub(super) struct Excerpt {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Excerpt {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(MAX_TEXT - HEAD);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    pub(super) fn into_text(mut self) -> String {
        if self.left_out > 0 {
            self.head.extend(format!("\n[{} bytes are left out here]\n", self.left_out).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}

impl Write for Excerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
