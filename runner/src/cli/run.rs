//! `usrun -- CMD`: one command in a sandbox of its own, on the user's streams.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::Path;

use tokio::runtime::Runtime;
use usrun::record::Event;
use usrun::spec::{Afterwards, Key, Traced};
use usrun::text::{display, shell_quote};
use usrun::{
    Builder, Command, Context, Error, Exit, Limit, Policy, Result, Sandbox, Setting, Spec, State,
    Stopped, policy,
};

use super::args::RunOptions;
use super::diagnostics::{self, say};
use super::signals::{Forwarder, Inherited};
use super::streams::{Streams, Terminal};
use super::{
    EXIT_FAILED, EXIT_STOPPED, EXIT_TIMED_OUT, after_run, ask, deadline, flags, report, selection,
};

/// The most hosts that the closing summary offers to remember.
const MAX_OFFERED: usize = 8;

/// A run that is over.
pub(super) struct Finished {
    pub(super) stopped: Stopped,
    pub(super) is_resumed: bool,
    pub(super) succeeded: bool,
    /// The variables withheld as credentials.
    pub(super) withheld: Vec<String>,
}

pub(super) fn run(state: State, options: RunOptions) -> Result<u8> {
    let (policy, mut command) = flags::load(&state, options)?;
    command.splice(1..1, policy.arguments.iter().cloned());
    tell_notices(&policy);
    if let Some(name) = policy.spec.name()
        && policy.spec.afterwards() == Some(&Afterwards::Discard)
        && state.overlay(name).is_ok()
    {
        return Err(Error::BadOption(format!(
            "--discard would also drop the earlier runs of overlay {name}; \
             run without it, then `usrun discard {name}`"
        )));
    }
    run_with(state, &policy, &command)
}

/// `usrun resume`.
pub(super) fn resume(state: State, name: Option<&str>) -> Result<u8> {
    let overlay = selection::newest(&state, name)?;
    let command: Vec<OsString> = overlay.command().map(OsString::from).collect();
    let Some(program) = command.first() else {
        return Err(Error::BadOption(format!(
            "overlay {0} has no command; give one with `usrun --name {0} -- CMD`",
            overlay.name()
        )));
    };
    let folder =
        Some(overlay.working_folder()).filter(|it| it.is_dir()).unwrap_or(overlay.project());
    let mut policy =
        Policy::load(&state, &policy::Place::at(folder)?, &[], Spec::default(), Some(program))?;
    policy.spec = overlay.spec()?;
    keep_overlay(&mut policy);
    for unset in policy.spec.set_variables().filter(|assignment| assignment.value.is_none()) {
        say!("{} is not set, since an overlay keeps no variable's value", display(&unset.name));
    }
    run_with(state, &policy, &command)
}

pub(super) fn tell_notices(policy: &Policy) {
    if !policy.spec.is_on(Key::Quiet) {
        policy.notices.iter().for_each(|notice| say!("{notice}"));
    }
}

/// Drops the settings that would commit or discard the overlay.
pub(super) fn keep_overlay(policy: &mut Policy) {
    policy.spec.retain(|setting| {
        !matches!(setting, Setting::Afterwards(Afterwards::Commit | Afterwards::Discard))
    });
}

fn run_with(state: State, policy: &Policy, command: &[OsString]) -> Result<u8> {
    let (finished, status) = event_loop(policy)?.block_on(run_in(policy, command, state))?;
    Ok(if after_run::finish(finished, policy)? { status } else { EXIT_FAILED })
}

/// Prepares this process for the policy's limits, and makes the runtime for its sandbox.
pub(super) fn event_loop(policy: &Policy) -> Result<Runtime> {
    let limits = policy.spec.limits();
    if limits.memory.is_some() || limits.cpus.is_some() || limits.require_cgroups {
        usrun::host::enter_user_scope();
    }
    limits.timeout.into_iter().for_each(deadline::set);
    tokio::runtime::Builder::new_current_thread().enable_all().build().to("start the event loop")
}

/// Offers to remember refused hosts, where a package manager's profile may have missed them.
pub(super) fn offer_hosts(policy: &Policy, stopped: &Stopped) {
    let rules: Vec<String> =
        stopped.missing_rules.iter().take(MAX_OFFERED).map(shell_quote).collect();
    let mut profiles: Vec<&String> =
        policy.registries.iter().filter(|_| !rules.is_empty()).collect();
    if profiles.len() > 1 {
        let programs = refused_programs(stopped).unwrap_or_default();
        let was_refused = |profile: &&String| {
            let name = if *profile == "maven" { "mvn" } else { profile };
            programs.iter().any(|program| program.starts_with(name))
        };
        if profiles.iter().any(was_refused) {
            profiles.retain(was_refused);
        }
    }
    for profile in profiles {
        say!(
            "if {profile} needs them, this allows them from now on: \
             usrun policy allow --profile {profile} {}",
            rules.join(" ")
        );
    }
}

/// The names by which the processes that were refused a host were started. A script's comes after
/// its interpreter's, and a module's after an option too.
fn refused_programs(stopped: &Stopped) -> Result<BTreeSet<String>> {
    let (mut names, mut refused) = (HashMap::<_, Vec<String>>::new(), Vec::new());
    for record in stopped.log.read()?.records()? {
        match record.event {
            Event::Exec { args, .. } => {
                let words = args.iter().take(3).filter_map(|it| Path::new(&it.0).file_name());
                names.entry(record.pid).or_default().extend(words.map(display));
            }
            Event::RefuseNet(_) => refused.push(record.pid),
            _ => {}
        }
    }
    Ok(refused.iter().filter_map(|pid| names.remove(pid)).flatten().collect())
}

pub(super) fn builder(state: State, policy: &Policy) -> Builder {
    let mut builder = Sandbox::builder().state(state).policy(policy).checkpoints();
    if let Some(&traced) = policy.spec.strace() {
        builder = builder.strace(traced == Traced::All, diagnostics::line);
    }
    if !policy.spec.is_on(Key::Quiet) {
        builder = builder.pull_progress(super::image::show_progress());
    }
    builder
}

/// Starts the sandbox, and says what the user should know of it.
pub(super) async fn start(builder: Builder, policy: &Policy) -> Result<Sandbox> {
    let sandbox = builder.start().await?;
    if !sandbox.has_landlock() {
        say!("this kernel has no Landlock, so the syscall filter is the only layer");
    }
    for warning in sandbox.warnings() {
        say!("warning: {warning}");
    }
    if let Some(folder) = sandbox.image().and_then(|image| image.working_folder.as_ref())
        && !policy.spec.is_on(Key::Quiet)
    {
        let project = display(sandbox.overlay().project());
        say!(
            "commands start in {}, the image's WORKDIR; the project is at {project}",
            display(folder)
        );
    }
    for preset in &policy.presets {
        preset.apply(&sandbox).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    Ok(sandbox)
}

pub(super) fn withheld(sandbox: &Sandbox) -> Vec<String> {
    sandbox.withheld_variables().iter().map(display).collect()
}

/// Starts the sandbox, runs the command to its end, and stops the sandbox.
async fn run_in(policy: &Policy, command: &[OsString], state: State) -> Result<(Finished, u8)> {
    let inherited = Inherited::read()?;
    let mut builder = builder(state.clone(), policy).intended_for(command);
    let mut questions = None;
    if policy.spec.is_on(Key::Ask) {
        let (sender, receiver) = std::sync::mpsc::channel();
        builder = builder.ask(move |question| _ = sender.send(question));
        questions = Some(receiver);
    }
    let sandbox = start(builder, policy).await?;
    let is_resumed = sandbox.is_resumed();
    let withheld = withheld(&sandbox);

    let command = inherited.apply(Command::new(command));
    let place = policy.place.clone();
    let remember = move |destination: &str| {
        let rule = destination.parse().map_err(Error::BadOption)?;
        policy::allow(&state, &place, None, rule).map(drop)
    };
    let on_terminal = |terminal: Option<&Terminal>| {
        if let Some(questions) = questions {
            ask::serve(questions, terminal, remember);
        }
    };
    let (outcome, mut stopped) =
        attach(sandbox, command, inherited, policy.spec.is_on(Key::AllowClipboard), on_terminal)
            .await;
    let status = status(policy, outcome, &mut stopped);
    let succeeded = status == 0;
    Ok((Finished { stopped, is_resumed, succeeded, withheld }, status))
}

/// Tells of any failure and of the limits that were reached, and returns usrun's exit status.
pub(super) fn status(policy: &Policy, outcome: Result<Exit>, stopped: &mut Stopped) -> u8 {
    let outcome = stopped.failure.take().map_or(outcome, Err);
    for &limit in &stopped.limits {
        say!("{}", policy.spec.limits().describe(limit));
    }
    match outcome {
        _ if stopped.was_stopped => EXIT_STOPPED,
        Ok(_) if stopped.limits.contains(&Limit::Timeout) => EXIT_TIMED_OUT,
        // The command succeeded, but the disk limit may have cut its files short.
        Ok(exit) if exit.is_success() && stopped.limits.contains(&Limit::Disk) => EXIT_FAILED,
        Ok(exit) => exit.shell_status(),
        Err(error) => report(&error),
    }
}

/// Runs `command` on usrun's own streams and signals, and gives them back whatever happens.
async fn attach(
    sandbox: Sandbox,
    command: Command,
    inherited: Inherited,
    allows_clipboard: bool,
    on_terminal: impl FnOnce(Option<&Terminal>),
) -> (Result<Exit>, Stopped) {
    // Signals are caught first, so that none can leave the terminal raw.
    let forwarder = Forwarder::new(inherited).to("catch signals");
    let (forwarder, (streams, command)) = match forwarder
        .and_then(|forwarder| Ok((forwarder, Streams::connect(command, allows_clipboard)?)))
    {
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
