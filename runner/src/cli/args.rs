//! The grammar of the command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Run a command in a sandbox, then review and commit what it changed.
#[derive(Parser)]
#[command(
    name = "usrun",
    version,
    override_usage = "usrun [OPTIONS] -- CMD [ARG]...\n       usrun <COMMAND>",
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true
)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub(super) action: Option<Action>,
    #[command(flatten)]
    pub(super) run: RunOptions,
}

#[derive(Subcommand)]
pub(super) enum Action {
    /// Run a command in a sandbox (the default)
    Run(Box<RunOptions>),
}

#[derive(Args)]
pub(super) struct RunOptions {
    /// Create or resume the overlay of this name
    #[arg(long)]
    pub(super) name: Option<String>,

    #[command(flatten, next_help_heading = "Afterwards (default: ask on a terminal, else keep)")]
    pub(super) afterwards: Afterwards,

    #[command(flatten, next_help_heading = "What the command sees")]
    pub(super) view: ViewOptions,

    #[command(flatten, next_help_heading = "Network (default: none)")]
    pub(super) network: NetworkOptions,

    #[command(flatten, next_help_heading = "Messages")]
    pub(super) messages: MessageOptions,

    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "CMD", help_heading = None)]
    pub(super) command: Vec<OsString>,
}

#[derive(Args, Clone, Copy)]
#[group(multiple = false)]
pub(super) struct Afterwards {
    /// Drop the changes
    #[arg(long)]
    pub(super) discard: bool,

    /// Keep the changes in the overlay
    #[arg(long)]
    pub(super) keep: bool,
}

#[derive(Args)]
pub(super) struct ViewOptions {
    /// Show a path that the default view leaves out
    #[arg(long, value_name = "PATH")]
    pub(super) show: Vec<PathBuf>,

    /// Hide a path; a glob without a slash applies throughout the project
    #[arg(long, value_name = "PATH_OR_GLOB")]
    pub(super) hide: Vec<OsString>,

    /// Set a variable, or pass one that looks like a credential
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub(super) env: Vec<OsString>,

    /// Run as uid 0, with no real privilege (the default for root)
    #[arg(long)]
    pub(super) root: bool,
}

#[derive(Args)]
pub(super) struct NetworkOptions {
    /// Allow a host, *.host, address or CIDR, with optional :PORT (a name without one: 80, 443)
    #[arg(long, value_name = "RULE")]
    pub(super) allow_net: Vec<String>,

    /// Refuse these, whatever allows them
    #[arg(long, value_name = "RULE")]
    pub(super) deny_net: Vec<String>,

    /// Dial this address for a name; allows nothing by itself
    #[arg(long, value_name = "NAME:ADDRESS")]
    pub(super) add_host: Vec<String>,

    /// Look allowed names up at this server instead of as the host does
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    pub(super) dns: Option<String>,

    /// Lead a port of the host, by default on its loopback, to a port inside
    #[arg(long, value_name = "[ADDRESS:]HOSTPORT:PORT")]
    pub(super) publish: Vec<String>,

    /// Allow one unix socket of the host
    #[arg(long, value_name = "PATH")]
    pub(super) allow_socket: Vec<PathBuf>,

    /// Write the command's packets to a file, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub(super) pcap: Option<PathBuf>,
}

#[derive(Args, Clone, Copy)]
pub(super) struct MessageOptions {
    /// Log the syscalls that the sentry serves, or all
    #[arg(long, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "served")]
    pub(super) strace: Option<Traced>,

    /// Print no closing summary
    #[arg(long, short)]
    pub(super) quiet: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Traced {
    Served,
    All,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_grammar_is_consistent() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn all_after_the_dashes_is_the_command() {
        let parsed =
            Arguments::try_parse_from(["usrun", "--strace", "--", "run", "--keep"]).unwrap();
        assert!(parsed.action.is_none() && !parsed.run.afterwards.keep);
        assert_eq!(parsed.run.command, ["run", "--keep"]);
    }
}
