//! `usrun exec NAME -- CMD`: one more command in a running sandbox, on the user's streams.

use std::ffi::OsString;

use clap::Args;
use usrun::{Command, Context, Limit, Overlay, Result, State};

use super::diagnostics::say;
use super::signals::{Forwarder, Inherited};
use super::streams::Streams;
use super::{EXIT_TIMED_OUT, flags, selection};

/// These variables describe the terminal that the command is on, which need not be the run's.
const TERMINAL_VARIABLES: [&str; 2] = ["TERM", "COLORTERM"];

#[derive(Args)]
#[command(override_usage = "usrun exec [OPTIONS] [NAME] -- CMD [ARG]...")]
pub(super) struct ExecOptions {
    /// The running overlay (default: this project's newest)
    name: Option<String>,

    /// Set a variable, or pass one of yours; all others are the run's
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// Let the command set and read the clipboard through your terminal
    #[arg(long)]
    allow_clipboard: bool,

    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(super) fn exec(state: &State, options: &ExecOptions) -> Result<u8> {
    let overlay = match &options.name {
        Some(name) => state.overlay(name)?,
        None => selection::newest_running(state)?,
    };
    let inherited = Inherited::read()?;
    let mut command = inherited.apply(Command::new(&options.command));
    let settings = TERMINAL_VARIABLES.map(OsString::from);
    for setting in settings.iter().chain(&options.env) {
        let (name, value) = flags::variable(setting)?;
        if let Some(value) = value.map(OsString::from).or_else(|| std::env::var_os(name)) {
            command = command.env(name, value);
        }
    }
    if let Some(folder) =
        std::env::current_dir().ok().filter(|at| at.starts_with(overlay.project()))
    {
        command = command.working_folder(folder);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    runtime.to("start the event loop")?.block_on(attach(
        &overlay,
        command,
        inherited,
        options.allow_clipboard,
    ))
}

async fn attach(
    overlay: &Overlay,
    command: Command,
    inherited: Inherited,
    allows_clipboard: bool,
) -> Result<u8> {
    // Signals are caught first, so that none can leave the terminal raw.
    let forwarder = Forwarder::new(inherited).to("catch signals")?;
    let (streams, command) = Streams::connect(command, allows_clipboard)?;
    let mut process = overlay.join(command)?;
    let exit = forwarder.supervise(&mut process, streams.terminal.as_ref()).await;
    streams.finish(|| drop(forwarder));
    if process.has_reached(Limit::Timeout) {
        say!("the run's --timeout has passed");
        return Ok(EXIT_TIMED_OUT);
    }
    Ok(exit?.shell_status())
}
