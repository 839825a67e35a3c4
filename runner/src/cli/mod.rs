//! The `usrun` command line, built on the library's public interface and no part of it.

mod after_run;
mod args;
mod ask;
mod commit;
mod deadline;
mod describe;
mod diagnostics;
mod diff;
mod doctor;
mod exec;
mod flags;
mod history;
mod host;
mod image;
mod interrupt;
mod log;
mod mcp;
mod output;
mod overlays;
mod policy;
mod prompt;
mod reference;
mod review;
mod run;
mod running;
mod selection;
#[cfg(feature = "server")]
mod serve;
mod signals;
mod status;
mod streams;
mod syscalls;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind::{InvalidSubcommand, UnknownArgument};
use usrun::{Error, Result, State};

use self::args::{Action, Arguments};
use self::diagnostics::say;

/// A conflict, a file held back, or an undo that was refused.
const EXIT_INCOMPLETE: u8 = 1;
const EXIT_TIMED_OUT: u8 = 124;
const EXIT_FAILED: u8 = 125;
const EXIT_NOT_EXECUTABLE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;
const EXIT_INTERRUPTED: u8 = 130;
/// As if killed by SIGTERM, after `usrun stop`.
const EXIT_STOPPED: u8 = 143;
/// As if killed by SIGPIPE, when the reader of a listing has left.
const EXIT_BROKEN_PIPE: u8 = 141;

/// Runs the command line.
pub fn main() -> ExitCode {
    usrun::init();
    diagnostics::init();
    diagnostics::restore_terminal_on_panic();
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            let is_misplaced = matches!(error.kind(), UnknownArgument | InvalidSubcommand);
            if is_misplaced && !std::env::args_os().any(|arg| arg == "--") {
                say!("a command to run, or a path, goes after `--`");
            }
            return ExitCode::from(if error.use_stderr() { EXIT_FAILED } else { 0 });
        }
    };
    let status = dispatch(arguments).unwrap_or_else(|error| report(&error));
    if status == EXIT_INTERRUPTED {
        interrupt::pass_on();
    }
    ExitCode::from(status)
}

fn dispatch(arguments: Arguments) -> Result<u8> {
    let done = |()| 0;
    let complete = |is_complete| if is_complete { 0 } else { EXIT_INCOMPLETE };
    match arguments.action.unwrap_or(Action::Run(Box::new(arguments.run))) {
        Action::Run(options) => run::run(state()?, *options),
        Action::Exec(options) => exec::exec(&state()?, &options),
        Action::Mcp(options) => mcp::mcp(state()?, *options),
        Action::Resume { name } => run::resume(state()?, name.as_deref()),
        Action::Stop { name } => running::stop(&state()?, name.as_deref()).map(done),
        Action::Allow { words } => running::allow(&state()?, &words).map(done),
        Action::Mirror { words } => running::mirror(&state()?, &words).map(done),
        Action::History(options) => history::history(&state()?, &options).map(done),
        Action::Checkpoint(options) => history::checkpoint(&state()?, &options).map(done),
        Action::Rewind(options) => history::rewind(&state()?, &options).map(done),
        Action::Image(action) => image::image(&state()?, action).map(done),
        Action::Policy(action) => policy::policy(&state()?, action),
        Action::List { json } => overlays::list(&state()?, json).map(done),
        Action::Status(options) => status::status(&state()?, &options).map(done),
        Action::Diff(options) => diff::diff(&state()?, &options).map(done),
        Action::Log(options) => log::log(&state()?, &options).map(done),
        Action::Review { name, since } => {
            review::review(&state()?, name.as_deref(), since.as_deref()).map(complete)
        }
        Action::Commit(arguments) => commit::commit(&state()?, &arguments).map(complete),
        Action::Discard { name } => overlays::discard(&state()?, name.as_deref()).map(done),
        Action::Undo => commit::undo(&state()?).map(complete),
        Action::Fork { name, new } => overlays::fork(&state()?, &name, &new).map(done),
        Action::Gc(options) => overlays::gc(&state()?, &options).map(done),
        Action::Doctor { json } => doctor::doctor(json),
        Action::DoctorProbe { probe, decoy } => Ok(doctor::attempt(probe, &decoy)),
        Action::Completions { shell } => reference::completions(shell).map(done),
        Action::Man { folder } => reference::man_pages(&folder).map(done),
        #[cfg(feature = "server")]
        Action::Serve(options) => serve::serve(options).map(done),
        Action::Syscalls { json } => syscalls::syscalls(json).map(done),
    }
}

/// The state folder, after finishing whatever a killed usrun left undone.
fn state() -> Result<State> {
    let state = State::from_env()?;
    match state.recover() {
        Ok(actions) => actions.iter().for_each(|action| say!("{action}")),
        // Commit and undo try again and fail; other commands can still be of use.
        Err(error) => say!("cannot finish an interrupted command's work: {error}"),
    }
    Ok(state)
}

fn is_broken_pipe(error: &Error) -> bool {
    matches!(error, Error::System { source, .. } if source.kind() == ErrorKind::BrokenPipe)
}

/// Tells the user of `error`, and returns the exit status for it.
fn report(error: &Error) -> u8 {
    if is_broken_pipe(error) {
        return if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
            0
        } else {
            EXIT_BROKEN_PIPE
        };
    }
    say!("{error}");
    match error {
        Error::NotStarted { source, .. } if source.kind() == ErrorKind::NotFound => EXIT_NOT_FOUND,
        Error::NotStarted { .. } => EXIT_NOT_EXECUTABLE,
        _ => EXIT_FAILED,
    }
}
