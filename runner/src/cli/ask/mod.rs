//! `--ask`: puts the sandbox's questions to the user, one at a time, on a thread of its own.

mod keys;

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use usrun::{Answer, Question, Result};

use self::keys::KeyFilter;
use super::diagnostics::say;
use super::streams::{Screen, Terminal};
use crate::threads;

/// Keys are ignored until none has come for this long, since the user may still be typing for the
/// guest.
const QUIET_PERIOD: Duration = Duration::from_millis(400);
const RECHECK_MILLIS: u8 = 50;
const MAX_ANSWER_LENGTH: usize = 16;

/// Answers `questions` on `terminal`, and calls `remember` with each destination that is to be
/// allowed always. Where the user cannot be asked safely, all are refused.
pub(super) fn serve(
    questions: Receiver<Question>,
    terminal: Option<&Terminal>,
    remember: impl Fn(&str) -> Result<()> + Send + 'static,
) {
    let console = match terminal {
        None => return say!("--ask has no terminal to ask on, so the answer is no"),
        Some(_) if is_piped(io::stdout()) || is_piped(io::stderr()) => {
            return say!(
                "--ask cannot keep a pipeline from writing over its question, so the answer is no; \
                 send the output to the terminal or a file"
            );
        }
        Some(terminal) => terminal.console(),
    };
    let work = move || {
        for question in questions.iter().filter(|question| !question.is_withdrawn()) {
            let destination = question.destination();
            // The rule is saved while the terminal is still taken over. The end of the run waits
            // for that, so it cannot cut the saving short.
            let outcome = console.take_over(|screen| {
                Ok(match prompt(screen, &question)? {
                    Some(Answer::Always) => {
                        let remembered = remember(&destination);
                        question.answer(Answer::Always);
                        remembered
                    }
                    answer => Ok(_ = answer.map(|answer| question.answer(answer))),
                })
            });
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(error)) => say!("{destination} is allowed for this run only: {error}"),
                Err(error) => tracing::debug!(%error, destination, "cannot ask"),
            }
        }
    };
    if let Err(error) = threads::spawn("ask", work) {
        say!("--ask cannot start its thread, so the answer is no: {error}");
    }
}

fn is_piped(stream: impl AsFd) -> bool {
    let kind = fstat(stream).map(|stat| FileType::from_raw_mode(stat.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::Socket))
}

/// `None` if the question was withdrawn.
fn prompt(screen: Screen<'_>, question: &Question) -> io::Result<Option<Answer>> {
    // It sets explicit RGB colours, since a guest can have changed the palette.
    screen.write(&format!(
        "\x1b[38;2;255;255;255;48;2;0;48;112m\x1b[2J\r\n  \
         usrun: the sandbox wants to connect to\r\n\r\n      {}\r\n\r\n  \
         No rule allows that. It is refused unless you answer within {} seconds.\r\n\r\n      \
         o  once\r\n      r  for this run\r\n      a  always, in this project\r\n      n  no\r\n\r\n",
        usrun::text::display(question.destination()),
        Question::TIMEOUT.as_secs(),
    ))?;
    let mut keys = KeyFilter::default();
    let mut line = String::new();
    let mut silent_since = Some(Instant::now());
    while !question.is_withdrawn() {
        let sent = read_some(screen)?;
        let typed: Vec<u8> = sent.iter().filter_map(|&byte| keys.feed(byte)).collect();
        match silent_since {
            _ if typed.contains(&0x03) => return Ok(Some(Answer::No)),
            Some(_) if !sent.is_empty() => silent_since = Some(Instant::now()),
            Some(since) if since.elapsed() >= QUIET_PERIOD => silent_since = None,
            None if !typed.is_empty() => {
                if let Some(answer) = typed.into_iter().find_map(|key| edit(&mut line, key)) {
                    return Ok(Some(answer));
                }
            }
            _ => continue,
        }
        if silent_since.is_none() {
            screen.write(&format!("\r\x1b[K  Type a letter, then Enter: {line}"))?;
        }
    }
    Ok(None)
}

/// What the terminal sends within a moment.
fn read_some(screen: Screen<'_>) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 4096];
    if poll(&mut [PollFd::new(screen.keys, PollFlags::POLLIN)], RECHECK_MILLIS) != Ok(1) {
        return Ok(Vec::new());
    }
    match nix::unistd::read(screen.keys, &mut buffer) {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(count) => Ok(buffer[..count].to_vec()),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(Vec::new()),
        Err(errno) => Err(errno.into()),
    }
}

/// Applies a key to the line, and returns the answer that it completes.
fn edit(line: &mut String, key: u8) -> Option<Answer> {
    match key {
        b'\r' | b'\n' => match &*std::mem::take(line) {
            "o" | "once" => return Some(Answer::Once),
            "r" | "run" => return Some(Answer::ThisRun),
            "a" | "always" => return Some(Answer::Always),
            "n" | "no" => return Some(Answer::No),
            _ => {}
        },
        0x08 | 0x7f => _ = line.pop(),
        b' '..=b'~' if line.len() < MAX_ANSWER_LENGTH => line.push(key.to_ascii_lowercase().into()),
        _ => {}
    }
    None
}
