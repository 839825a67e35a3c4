//! Standard output for listings: plain in a pipe; on a terminal coloured, escaped and paged.

use std::ffi::OsString;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anstyle::{AnsiColor, Style};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use usrun::{Context, Result, text};

use super::args::{DisplayOptions, When};
use super::diagnostics::say;

pub(super) const PLAIN: Style = Style::new();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
pub(super) const RED: Style = AnsiColor::Red.on_default();
pub(super) const GREEN: Style = AnsiColor::Green.on_default();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default();
pub(super) const CYAN: Style = AnsiColor::Cyan.on_default();

const ACTION: &str = "write to standard output";

pub(super) struct Output {
    writer: BufWriter<Box<dyn Write>>,
    /// Dropped after the writer, whose closing ends its input.
    _pager: Option<Pager>,
    pub(super) is_terminal: bool,
    has_colour: bool,
}

impl Output {
    /// Output that is never paged.
    pub(super) fn short() -> Output {
        Output::open(DisplayOptions { no_pager: true, ..DisplayOptions::default() }, Path::new("/"))
    }

    pub(super) fn open(options: DisplayOptions, project: &Path) -> Output {
        let is_terminal = io::stdout().is_terminal();
        let is_capable = is_terminal && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        let has_colour = match options.color {
            When::Auto => {
                is_capable && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            }
            when => when == When::Always,
        };
        let mut pager = (is_capable && !options.no_pager).then(|| Pager::start(project)).flatten();
        let sink: Box<dyn Write> = match pager.as_mut().and_then(|pager| pager.child.stdin.take()) {
            Some(input) => Box::new(input),
            None => Box::new(io::stdout()),
        };
        Output {
            writer: BufWriter::with_capacity(1 << 16, sink),
            _pager: pager,
            is_terminal,
            has_colour,
        }
    }

    /// Whether a person reads this, and not a program.
    pub(super) fn is_for_reading(&self) -> bool {
        self.is_terminal || self.has_colour
    }

    /// Writes a line whose parts are inert text.
    pub(super) fn line(&mut self, parts: &[(Style, &str)]) -> Result<()> {
        for (style, part) in parts {
            let style = if self.has_colour && !part.is_empty() { style } else { &PLAIN };
            write!(self.writer, "{style}{part}{style:#}").to(ACTION)?;
        }
        self.writer.write_all(b"\n").to(ACTION)
    }

    /// Adds a remark, which goes to standard error where it would get in a program's way.
    pub(super) fn note(&mut self, style: Style, text: &str) -> Result<()> {
        if self.is_terminal {
            return self.line(&[(style, text)]);
        }
        self.writer.flush().to(ACTION)?;
        say!("{text}");
        Ok(())
    }

    /// Lets `write` put bytes out as they are.
    pub(super) fn raw(
        &mut self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        write(&mut self.writer).to(ACTION)
    }

    pub(super) fn json(mut self, value: &impl serde::Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(value).to(ACTION)?;
        self.line(&[(PLAIN, &text::inert_json(json))])?;
        self.finish()
    }

    /// Writes a table with its columns aligned. The first row holds the headings.
    pub(super) fn table<const N: usize>(&mut self, rows: &[[String; N]]) -> Result<()> {
        let widths: [usize; N] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for (number, row) in rows.iter().enumerate() {
            let cells: Vec<String> =
                row.iter().zip(widths).map(|(cell, width)| pad(cell, width)).collect();
            self.line(&[(if number == 0 { BOLD } else { PLAIN }, cells.join("  ").trim_end())])?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.writer.flush().to(ACTION)
    }
}

/// Unlike `format!`, this takes any width.
pub(super) fn pad(text: &str, width: usize) -> String {
    text.to_owned() + &" ".repeat(width.saturating_sub(text.chars().count()))
}

/// The user's pager. Dropping this waits until they leave it.
struct Pager {
    child: Child,
    mask_before: Option<SigSet>,
}

impl Pager {
    fn start(project: &Path) -> Option<Pager> {
        // A program in the project may have come from a guest.
        let path = std::env::var_os("PATH").unwrap_or_default();
        let is_trusted = |folder: &PathBuf| folder.is_absolute() && !folder.starts_with(project);
        let path: OsString =
            std::env::join_paths(std::env::split_paths(&path).filter(is_trusted)).ok()?;
        let mut command =
            match std::env::var_os("USRUN_PAGER").or_else(|| std::env::var_os("PAGER")) {
                Some(pager) if pager.is_empty() => return None,
                Some(pager) => {
                    let mut shell = Command::new("/bin/sh");
                    shell.arg("-c").arg(pager);
                    shell
                }
                None => Command::new("less"),
            };
        command.env("LESS", std::env::var_os("LESS").unwrap_or("FRX".into()));
        let child =
            command.env("PATH", path).current_dir("/").stdin(Stdio::piped()).spawn().ok()?;
        // Ctrl-C is for the pager, which would fight the shell for the terminal if usrun left.
        let mask_before = SigSet::from(Signal::SIGINT).thread_swap_mask(SigmaskHow::SIG_BLOCK).ok();
        Some(Pager { child, mask_before })
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        let _ = self.child.wait();
        if let Some(mask) = self.mask_before {
            let _ = mask.thread_set_mask();
        }
    }
}
