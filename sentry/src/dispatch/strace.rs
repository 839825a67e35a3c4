//! The lines of `--strace`.

use std::time::Instant;

use nix::Result;

use crate::syscalls::Call;
use crate::table::{self, Action, Row};
use crate::task::Reply;

/// A call's line up to its result, and when its handler began.
pub struct Line(String, Instant);

impl Line {
    /// Made before the handler runs, while the arguments are unchanged.
    pub fn begin(call: &Call, row: Option<&Row>) -> Self {
        let args = match row.map(|row| &row.otherwise) {
            Some(Action::Serve(handler) | Action::Check(handler)) => (handler.describe)(call),
            _ => call.args()[..4].iter().map(|register| format!("{register:#x}")).collect(),
        };
        let number = call.syscall().number;
        let name = row.map_or_else(|| format!("syscall_{number}"), |row| row.name().into());
        Self(format!("[{}] {name}({})", call.task.tid, args.join(", ")), Instant::now())
    }

    pub fn finish(self, reply: &Result<Reply>) -> String {
        let Self(call, began) = self;
        let micros = began.elapsed().as_secs_f64() * 1e6;
        let line = match reply {
            Ok(Reply::Value(value)) => format!("{call} = {value}"),
            Err(errno) => format!("{call} = -1 {errno:?}"),
            Ok(Reply::Continue | Reply::ContinueOn(_)) => format!("{call} runs in the kernel"),
            Ok(Reply::Park { .. } | Reply::Later(_)) => format!("{call} waits"),
            Ok(Reply::Inject(injected)) => {
                let name = table::row(injected.syscall.number).map_or("?", Row::name);
                format!("{call} runs as {name}")
            }
        };
        format!("{line} <{micros:.1}us>")
    }
}
