//! The grammar of the command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Run a command in a sandbox, then review and commit what it changed.
#[derive(Parser)]
#[command(
    name = "usrun",
    version,
    override_usage = "usrun [OPTIONS] -- CMD [ARG]...\n       usrun <COMMAND>",
    after_long_help = super::reference::AFTER_HELP,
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

// Only the subcommand that is used gets built, which spares every run's start-up.
#[derive(Subcommand)]
#[command(defer = true)]
pub(super) enum Action {
    /// Run a command in a sandbox (the default)
    Run(Box<RunOptions>),

    /// Run one more command in a sandbox that is running
    Exec(super::exec::ExecOptions),

    /// Give an MCP client tools that work in one sandbox, on standard input and output
    Mcp(Box<super::mcp::McpOptions>),

    /// Run an overlay's last command again, with the settings that it was made with
    Resume {
        /// The overlay (default: this project's newest)
        name: Option<String>,
    },

    /// End a run, and keep its overlay
    Stop {
        /// The running overlay (default: this project's only one)
        name: Option<String>,
    },

    /// Let a running sandbox reach more hosts
    #[command(override_usage = "usrun allow [NAME] RULE...")]
    Allow {
        /// The running overlay (default: this project's only one), and rules as for --allow-net
        #[arg(required = true, value_name = "RULE")]
        words: Vec<String>,
    },

    /// List an overlay's checkpoints
    History(super::history::HistoryOptions),

    /// Take a checkpoint
    Checkpoint(super::history::CheckpointOptions),

    /// Put the project back as it was at a checkpoint, also while a command runs
    Rewind(super::history::RewindOptions),

    /// Keep a new folder in step with an overlay's project, both ways, until interrupted
    #[command(override_usage = "usrun mirror [NAME] DIR")]
    Mirror {
        /// The overlay (default: this project's only one, or the one that runs), and the folder
        #[arg(required = true, num_args = 1..=2, value_name = "DIR")]
        words: Vec<PathBuf>,
    },

    /// List the overlays
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    /// List an overlay's changes
    Status(ListingOptions),

    /// Print an overlay's changes as a patch
    Diff(DiffOptions),

    /// Show what a run did: programs, files, connections and refusals
    Log(super::log::LogOptions),

    /// Go through an overlay's changes full-screen, and pick what to commit
    Review {
        /// The overlay (default: this project's newest)
        name: Option<String>,

        /// Only read what has changed since a checkpoint, or a time ago such as 5m
        #[arg(long, value_name = "POINT")]
        since: Option<String>,
    },

    /// Apply an overlay's changes to the host
    Commit(CommitArguments),

    /// Remove an overlay with its changes
    Discard {
        /// The overlay (default: this project's only one)
        name: Option<String>,
    },

    /// Revert this project's last commit, and return its changes to an overlay
    Undo,

    /// Say what this host offers, and check usrun's claims on it
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    /// One attempt of the doctor's
    #[command(hide = true)]
    DoctorProbe { probe: super::doctor::Probe, decoy: OsString },

    /// Copy an overlay
    Fork {
        /// The overlay to copy
        name: String,
        /// The copy's name
        new: String,
    },

    /// Remove old overlays, old logs and what undoes old commits
    Gc(GcOptions),

    /// Pull, list and remove container images
    #[command(subcommand)]
    Image(super::image::ImageAction),

    /// Show, check, learn and trust policies
    #[command(subcommand)]
    Policy(super::policy::PolicyAction),

    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },

    /// Write the man pages to a folder
    Man {
        /// The folder, such as ~/.local/share/man/man1
        folder: PathBuf,
    },

    /// Serve sandboxes to several tenants over HTTP
    #[cfg(feature = "server")]
    Serve(super::serve::ServeOptions),

    /// Show how each syscall is handled
    Syscalls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(super) struct ListingOptions {
    /// The overlay (default: this project's newest)
    pub(super) name: Option<String>,

    /// Also list git's own files, what git ignores, and what lies outside the project
    #[arg(long)]
    pub(super) all: bool,

    /// Compare with a checkpoint, or a time ago such as 5m, and not with the host
    #[arg(long, value_name = "POINT")]
    pub(super) since: Option<String>,

    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten)]
    pub(super) display: DisplayOptions,

    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    pub(super) paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(super) struct DiffOptions {
    #[command(flatten)]
    pub(super) listing: ListingOptions,

    /// Count each file's changed lines
    #[arg(long)]
    pub(super) stat: bool,
}

#[derive(Args, Clone, Copy, Default)]
pub(super) struct DisplayOptions {
    /// When to use colour
    #[arg(long, value_name = "WHEN", default_value = "auto", num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    pub(super) color: When,

    /// Do not page the output
    #[arg(long)]
    pub(super) no_pager: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(super) enum When {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Args)]
pub(super) struct CommitArguments {
    /// The overlay (default: this project's only one)
    pub(super) name: Option<String>,

    /// Also take what is held back: files outside the project, and those the host runs unasked
    #[arg(long)]
    pub(super) all: bool,

    /// In a conflict, take the overlay's side
    #[arg(long)]
    pub(super) force: bool,

    /// Put the work on a new git branch, and leave your files, index and HEAD as they are
    #[arg(long, value_name = "BRANCH", conflicts_with = "force")]
    pub(super) branch: Option<String>,

    /// Only these files and folders; the rest stays in the overlay
    #[arg(last = true, value_name = "PATH")]
    pub(super) paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(super) struct GcOptions {
    /// How long an overlay must have gone unused
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = usrun::text::parse_duration)]
    pub(super) older_than: Duration,

    /// Also remove old overlays that hold uncommitted changes to their project
    #[arg(long)]
    pub(super) force: bool,
}

#[derive(Args)]
pub(super) struct RunOptions {
    /// Create or resume the overlay of this name
    #[arg(long)]
    pub(super) name: Option<String>,

    /// Also write the audit log to this file
    #[arg(long, value_name = "FILE")]
    pub(super) audit: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Afterwards (default: ask on a terminal, else keep)")]
    pub(super) afterwards: Afterwards,

    #[command(flatten, next_help_heading = "Policy")]
    pub(super) layers: LayerOptions,

    #[command(flatten, next_help_heading = "What the command sees")]
    pub(super) view: ViewOptions,

    #[command(flatten, next_help_heading = "Network (default: none)")]
    pub(super) network: NetworkOptions,

    #[command(flatten, next_help_heading = "Limits")]
    pub(super) limits: LimitOptions,

    #[command(flatten, next_help_heading = "Messages")]
    pub(super) messages: MessageOptions,

    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "CMD", help_heading = None)]
    pub(super) command: Vec<OsString>,
}

#[derive(Args, Clone, Copy)]
#[group(multiple = false)]
pub(super) struct Afterwards {
    /// Commit the changes if the command succeeds, and otherwise keep them
    #[arg(long)]
    pub(super) commit: bool,

    /// Drop the changes
    #[arg(long)]
    pub(super) discard: bool,

    /// Keep the changes in the overlay
    #[arg(long)]
    pub(super) keep: bool,
}

#[derive(Args)]
pub(super) struct LayerOptions {
    /// Apply a policy file; flags go on top
    #[arg(long, value_name = "FILE")]
    pub(super) policy: Vec<PathBuf>,

    /// Add an agent's profile, such as claude (default: by the command's name); github, npm, yarn,
    /// pip, uv, cargo, go, maven, gradle or apt; or none
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) profile: Vec<String>,
}

#[derive(Args)]
pub(super) struct ViewOptions {
    /// Use this container image in place of the host's files; the project is mounted in it
    #[arg(long, value_name = "REF", conflicts_with = "rootfs")]
    pub(super) image: Option<String>,

    /// The same with an image that you have unpacked
    #[arg(long, value_name = "DIR")]
    pub(super) rootfs: Option<PathBuf>,

    /// Work on the project as it is now: your later edits and commits do not show
    #[arg(long)]
    pub(super) isolate: bool,

    /// Start with the packages that earlier runs downloaded, and add this one's if it is committed
    #[arg(long)]
    pub(super) keep_caches: bool,

    /// Show a path that the default view leaves out
    #[arg(long, value_name = "PATH")]
    pub(super) show: Vec<PathBuf>,

    /// Hide a path; a glob without a slash applies throughout the project
    #[arg(long, value_name = "PATH_OR_GLOB")]
    pub(super) hide: Vec<OsString>,

    /// Show a path, even a credential, and copy changes to it to the host at once
    #[arg(long, value_name = "PATH")]
    pub(super) persist: Vec<PathBuf>,

    /// Set a variable, or pass one that looks like a credential
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub(super) env: Vec<OsString>,

    /// Set the variables in a file, written as for docker run
    #[arg(long, value_name = "FILE")]
    pub(super) env_file: Vec<PathBuf>,

    /// Let the command set and read the clipboard through your terminal
    #[arg(long)]
    pub(super) allow_clipboard: bool,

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

    /// Give the command a placeholder for a variable; only requests to HOST get the value
    #[arg(long, value_name = "NAME@HOST")]
    pub(super) secret: Vec<String>,

    /// Log git in to HOST over HTTPS with the token in a variable, which the command never sees
    #[arg(long, value_name = "NAME@HOST")]
    pub(super) git_credential: Vec<String>,

    /// Let your ssh agent sign commits, and logins to known hosts that a rule names
    #[arg(long)]
    pub(super) ssh_agent: bool,

    /// Allow a host only such requests, as in 'GET,HEAD example.org/v1/*'
    #[arg(long, value_name = "RULE")]
    pub(super) allow_http: Vec<String>,
    /// Ask on the terminal about a connection that no rule allows or denies
    #[arg(long)]
    pub(super) ask: bool,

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
pub(super) struct LimitOptions {
    /// Resident memory, such as 2G; past it the largest process is killed
    #[arg(long, value_name = "SIZE", value_parser = usrun::text::parse_size)]
    pub(super) memory: Option<u64>,

    /// Processes and threads [default: 16384]
    #[arg(long, value_name = "N")]
    pub(super) pids: Option<u32>,

    /// Processors' worth of time, such as 2 or 0.5
    #[arg(long, value_name = "N")]
    pub(super) cpus: Option<f64>,

    /// The overlay's size; past it the command is killed
    #[arg(long, value_name = "SIZE", value_parser = usrun::text::parse_size)]
    pub(super) disk: Option<u64>,

    /// End the command after this time, such as 90s or 2h, and exit 124
    #[arg(long, value_name = "DURATION", value_parser = usrun::text::parse_duration)]
    pub(super) timeout: Option<std::time::Duration>,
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
