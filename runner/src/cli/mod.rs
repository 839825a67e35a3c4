//! The `usrun` command line, built on the library. It is no part of the library's interface.

mod aftermath;
mod args;
pub(crate) mod diagnostics;
mod run;
mod signals;
mod streams;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use self::args::{Action, Arguments};
use self::diagnostics::say;
use crate::error::{Error, Result};

const EXIT_FAILED: u8 = 125;
const EXIT_NOT_EXECUTABLE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

/// Runs the command line.
pub fn main() -> ExitCode {
    crate::init();
    diagnostics::init();
    diagnostics::restore_terminal_on_panic();
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { EXIT_FAILED } else { 0 });
        }
    };
    ExitCode::from(dispatch(arguments).unwrap_or_else(|error| report(&error)))
}

fn dispatch(arguments: Arguments) -> Result<u8> {
    match arguments.action {
        None => run::run(arguments.run),
        Some(Action::Run(options)) => run::run(*options),
    }
}

/// Tells the user of `error`, and returns the exit status for it.
fn report(error: &Error) -> u8 {
    say!("{error}");
    match error {
        Error::NotStarted { source, .. } if source.kind() == ErrorKind::NotFound => EXIT_NOT_FOUND,
        Error::NotStarted { .. } => EXIT_NOT_EXECUTABLE,
        _ => EXIT_FAILED,
    }
}
