//! `usrun -- CMD`: one command in a sandbox of its own, on the user's streams.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use clap::ArgMatches;

use super::args::{LimitOptions, NetworkOptions, RunOptions, Traced};
use super::diagnostics::{self, say};
use super::signals::{Forwarder, Inherited};
use super::streams::{Streams, Terminal};
use super::{EXIT_FAILED, EXIT_TIMED_OUT, aftermath, ask, layered, report};
use crate::error::{Context, Error, Result};
use crate::limits::{Limit, Limits};
use crate::network::Network;
use crate::policy::{self, Key, Policy, Scope};
use crate::sandbox::{Builder, Command, Exit, Sandbox, Stopped};
use crate::state::State;
use crate::text::display;

/// A run that is over.
pub(super) struct Finished {
    pub(super) stopped: Stopped,
    pub(super) is_resumed: bool,
    pub(super) succeeded: bool,
    /// The variables withheld as credentials.
    pub(super) withheld: Vec<String>,
}

pub(super) fn run(state: State, flags: RunOptions, matches: &ArgMatches) -> Result<u8> {
    let (options, resolved) = &layered::apply(&state, flags, matches)?;
    if let Some(name) = &options.name
        && options.afterwards.discard
        && state.overlay(name).is_ok()
    {
        return Err(Error::BadOption(format!(
            "--discard would also drop the earlier runs of overlay {name}; \
             run without it, then `usrun discard {name}`"
        )));
    }
    let builder = builder(options, &resolved.policy)?.state(state.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.to("start the event loop")?;
    let (finished, status) = runtime.block_on(run_in(builder, options, state))?;
    Ok(if aftermath::settle(finished, options, resolved)? { status } else { EXIT_FAILED })
}

fn builder(options: &RunOptions, policy: &Policy) -> Result<Builder> {
    let mut builder = Sandbox::builder().joinable().intended_for(&options.command);
    builder = options.name.iter().fold(builder, Builder::name);
    builder = options.audit.iter().fold(builder, Builder::copy_log);
    builder = options.view.rootfs.iter().fold(builder, Builder::rootfs);
    builder = options.view.show.iter().fold(builder, Builder::show);
    builder = options.view.hide.iter().fold(builder, Builder::hide);
    builder = options.view.persist.iter().fold(builder, Builder::persist);
    for setting in &options.view.env {
        builder = match variable(setting)? {
            (name, Some(value)) => builder.env(name, value),
            (name, None) => builder.pass_env(name),
        };
    }
    builder = policy.switch(Key::Root).into_iter().fold(builder, Builder::root);
    if policy.is_on(Key::RequireLandlock) {
        builder = builder.require_landlock();
    }
    if let Some(traced) = options.messages.strace {
        builder = builder.strace(traced == Traced::All, diagnostics::line);
    }
    let require_cgroups = policy.is_on(Key::RequireCgroups);
    builder = builder.limits(Limits { require_cgroups, ..limits(options.limits) });
    Ok(builder.network(network(&options.network)))
}

/// The name in an `--env` setting, and its value if it has one.
pub(super) fn variable(setting: &OsStr) -> Result<(&OsStr, Option<&OsStr>)> {
    let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    match parts.next().filter(|name| !name.is_empty()) {
        Some(name) => Ok((name, parts.next())),
        None => Err(Error::BadOption("--env takes NAME or NAME=VALUE".to_owned())),
    }
}

fn limits(LimitOptions { memory, pids, cpus, disk, timeout }: LimitOptions) -> Limits {
    Limits { memory, pids, cpus, disk, timeout, require_cgroups: false }
}

fn network(options: &NetworkOptions) -> Network {
    let mut network = options.allow_net.iter().fold(Network::default(), Network::allow);
    network = options.deny_net.iter().fold(network, Network::deny);
    network = options.secret.iter().fold(network, Network::secret);
    network = options.allow_http.iter().fold(network, Network::allow_http);
    network = options.add_host.iter().fold(network, Network::add_host);
    network = options.dns.iter().fold(network, Network::name_server);
    network = options.publish.iter().fold(network, Network::publish);
    network = options.allow_socket.iter().fold(network, Network::allow_socket);
    options.pcap.iter().fold(network, Network::capture)
}

/// Starts the sandbox, runs the command to its end, and stops the sandbox.
async fn run_in(
    mut builder: Builder,
    options: &RunOptions,
    state: State,
) -> Result<(Finished, u8)> {
    let inherited = Inherited::read()?;
    let mut questions = None;
    if options.network.ask {
        let (sender, receiver) = std::sync::mpsc::channel();
        builder = builder.ask(move |question| _ = sender.send(question));
        questions = Some(receiver);
    }
    let sandbox = builder.start().await?;
    if !sandbox.has_landlock() {
        say!("this kernel has no Landlock, so the syscall filter is the only layer");
    }
    for warning in sandbox.warnings() {
        say!("warning: {warning}");
    }
    let is_resumed = sandbox.is_resumed();
    let withheld = sandbox.withheld_variables().iter().map(display).collect();

    let command = inherited.apply(Command::new(&options.command));
    let project = sandbox.overlay().project().to_owned();
    let remember = move |rule: &str| {
        policy::remember_for(&state, Scope::Project(&project), Key::AllowNet, rule).map(drop)
    };
    let on_terminal = |terminal: Option<&Terminal>| {
        if let Some(questions) = questions {
            ask::serve(questions, terminal, remember);
        }
    };
    let (outcome, mut stopped) = attach(sandbox, command, inherited, on_terminal).await;
    let outcome = stopped.failure.take().map_or(outcome, Err);
    for &limit in &stopped.limits {
        say!("{}", limits(options.limits).describe(limit));
    }
    let status = match outcome {
        Ok(_) if stopped.limits.contains(&Limit::Timeout) => EXIT_TIMED_OUT,
        // What it wrote may be cut short.
        Ok(exit) if exit.is_success() && stopped.limits.contains(&Limit::Disk) => EXIT_FAILED,
        Ok(exit) => exit.shell_status(),
        Err(error) => report(&error),
    };
    let succeeded = status == 0;
    Ok((Finished { stopped, is_resumed, succeeded, withheld }, status))
}

/// Runs `command` on usrun's own streams and signals, and gives them back whatever happens.
async fn attach(
    sandbox: Sandbox,
    command: Command,
    inherited: Inherited,
    on_terminal: impl FnOnce(Option<&Terminal>),
) -> (Result<Exit>, Stopped) {
    // Signals are caught first, so that none can leave the terminal raw.
    let forwarder = Forwarder::new(inherited).to("catch signals");
    let (forwarder, (streams, command)) =
        match forwarder.and_then(|forwarder| Ok((forwarder, Streams::connect(command)?))) {
            Ok(connected) => connected,
            Err(error) => return (Err(error), sandbox.stop().await),
        };
    on_terminal(streams.terminal.as_ref());
    let outcome = match sandbox.spawn(command) {
        Ok(mut process) => forwarder.supervise(&mut process, streams.terminal.as_ref()).await,
        Err(error) => Err(error),
    };
    let stopped = sandbox.stop().await;
    streams.finish(|| drop(forwarder));
    (outcome, stopped)
}
