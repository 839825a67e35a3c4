//! Starting the sentry: the usrun binary executed afresh, so that it holds none of the runner's
//! memory or environment. Its standard input is the control socket.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

const SENTRY_NAME: &str = "usrun-sentry";
/// All that the sentry keeps of the environment: settings for its diagnostics.
const KEPT_VARIABLES: [&str; 3] = ["USRUN_LOG", "USRUN_WITHOUT", "RUST_BACKTRACE"];

/// Starts `program`, which must call [`main_if_sentry`] first in its `main`, as a sentry. It speaks
/// [`crate::protocol`] over `control`.
pub fn launch(program: &Path, control: UnixStream) -> io::Result<Child> {
    let kept = KEPT_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    Command::new(program)
        .arg0(SENTRY_NAME)
        .env_clear()
        .envs(kept)
        .stdin(OwnedFd::from(control))
        .stdout(Stdio::null())
        .spawn()
}

/// Runs the sentry and never returns, if [`launch`] started this process. No thread may exist yet.
///
/// `start_diagnostics` installs the program's `tracing` subscriber.
pub fn main_if_sentry(start_diagnostics: fn()) {
    if std::env::args_os().next().is_some_and(|name| name == SENTRY_NAME) {
        start_diagnostics();
        super::start::main()
    }
}
