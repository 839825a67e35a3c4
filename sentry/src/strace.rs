//! The lines of `--strace`.

use std::time::Instant;

use nix::Result;

use crate::call::{Call, Reply};
use crate::protocol::Event;
use crate::sandbox::Sandbox;
use crate::table::{Action, Row};

/// A call's line up to its result, and when its handler began.
pub struct Opening(String, Instant);

/// Made before the handler runs, while the arguments are unchanged.
pub fn describe_call(call: &Call, row: Option<&Row>) -> Opening {
    let args = match row.map(|row| &row.otherwise) {
        Some(Action::Serve(handler) | Action::Check(handler)) => (handler.describe)(call),
        _ => call.args()[..4].iter().map(|register| format!("{register:#x}")).collect(),
    };
    let name = row.map_or_else(|| format!("syscall_{}", call.number()), |row| row.name().into());
    Opening(format!("[{}] {name}({})", call.task.tid, args.join(", ")), Instant::now())
}

pub fn report(sandbox: &Sandbox, Opening(call, began): Opening, reply: &Result<Reply>) {
    let micros = began.elapsed().as_secs_f64() * 1e6;
    let line = match reply {
        Ok(Reply::Value(value)) => format!("{call} = {value}"),
        Err(errno) => format!("{call} = -1 {errno:?}"),
        Ok(Reply::Continue | Reply::ContinueOn(_)) => format!("{call} runs in the kernel"),
        Ok(Reply::Park { .. } | Reply::Later(_)) => format!("{call} waits"),
        Ok(Reply::Divert(diversion)) => {
            let name = crate::table::row(diversion.syscall.number).map_or("?", Row::name);
            format!("{call} runs as {name}")
        }
    };
    sandbox.report(&Event::Trace(format!("{line} <{micros:.1}us>")));
}
