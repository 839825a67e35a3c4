//! Shell completions and man pages, made from the command line's grammar.

use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use usrun::{Context, Result};

use super::args::Arguments;

/// What the main page and `--help` say after the options.
pub(super) const AFTER_HELP: &str = "\
Examples:
  usrun --name try -- make      run it; the host stays unchanged
  usrun exec try -- make test   run one more command while it lasts
  usrun diff try                read what changed
  usrun commit try              apply it, or: usrun discard try

Exit status:
  The command's own, or 128 + signal. 124: timeout. 125: usrun failed.
  126: not executable. 127: not found.
  From commit, 1: a conflict, or a file held back.

Environment:
  USRUN_HOME    overlays and logs (default: ~/.local/state/usrun)
  USRUN_LOG     diagnostics, such as debug
  USRUN_PAGER   the pager, in place of PAGER";

pub(super) fn completions(shell: Shell) -> Result<()> {
    // The generator panics on a failed write, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "usrun", &mut script);
    io::stdout().write_all(&script).to("write the completions")
}

pub(super) fn man_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).at("create", folder)?;
    let mut grammar = Arguments::command().disable_help_subcommand(true);
    grammar.build();
    write_pages(&grammar, folder).at("write the man pages to", folder)
}

/// Writes the page of `command`, and those of its subcommands.
fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    let page = Man::new(command.clone()).source(concat!("usrun ", env!("CARGO_PKG_VERSION")));
    let mut text = Vec::new();
    page.render(&mut text)?;
    let text = String::from_utf8_lossy(&text).replace(".SH EXTRA", ".SH NOTES");
    std::fs::write(folder.join(page.get_filename()), text)?;
    let mut shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    shown.try_for_each(|inner| write_pages(inner, folder))
}
