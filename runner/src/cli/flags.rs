//! Turns a run's flags into the top layer of its policy.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use usrun::policy::{self, Place};
use usrun::spec::{Afterwards, Assignment, Key, Pattern, Traced};
use usrun::text::count;
use usrun::{Error, Policy, Result, Setting, Spec, State};

use super::args::{
    self, LayerOptions, LimitOptions, MessageOptions, NetworkOptions, RunOptions, ViewOptions,
};

/// The policy of a run with these options in the working folder, and its command.
pub(super) fn load(state: &State, options: RunOptions) -> Result<(Policy, Vec<OsString>)> {
    // Every struct is destructured in full, so a flag that is left out does not compile.
    let RunOptions {
        name,
        audit,
        afterwards,
        layers,
        mut view,
        network,
        limits,
        messages,
        command,
    } = options;
    let LayerOptions { policy: files, profile } = layers;
    let mut flags = Flags::default();
    flags.add(profile, Setting::Profiles);
    flags.add(name, Setting::Name);
    flags.add(audit, Setting::Audit);
    flags.add_afterwards(afterwards);
    let place = Place::here()?;
    let env_files = std::mem::take(&mut view.env_file);
    for file in &env_files {
        flags.0.extend(policy::read_env_file(state, &place, file)?);
    }
    flags.add_view(view)?;
    flags.add_network(network)?;
    flags.add_limits(limits);
    flags.add_messages(messages);
    let program = command.first().map(OsString::as_os_str);
    let mut policy = Policy::load(state, &place, &files, flags.0, program)?;
    // Such a file can pass any variable, so a commit must hold it back as it does a policy.
    policy.files.extend(env_files.iter().filter_map(|file| file.canonicalize().ok()));
    add_kept_restrictions(state, &mut policy)?;
    Ok((policy, command))
}

/// Adds what a resumed overlay keeps. The sandbox would apply it anyway, but this way
/// `policy show` lists it and the run can mention it.
fn add_kept_restrictions(state: &State, policy: &mut Policy) -> Result<()> {
    let Some(Ok(overlay)) = policy.spec.name().map(|name| state.overlay(name)) else {
        return Ok(());
    };
    let mut kept = overlay.restrictions()?;
    kept.retain(|setting| !policy.spec.contains(setting));
    if !kept.entries().is_empty() {
        policy.notices.push(format!(
            "overlay {name} keeps {} from its earlier runs; see `usrun policy show --name {name}`",
            count(kept.entries().len(), "restriction"),
            name = overlay.name()
        ));
    }
    policy.spec.narrow(&kept);
    Ok(())
}

/// The name in an `--env` setting, and its value if it has one.
pub(super) fn variable(setting: &OsStr) -> Result<(&OsStr, Option<&OsStr>)> {
    let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    match parts.next().filter(|name| !name.is_empty()) {
        Some(name) => Ok((name, parts.next())),
        None => Err(Error::BadOption("--env takes NAME or NAME=VALUE".to_owned())),
    }
}

#[derive(Default)]
struct Flags(Spec);

impl Flags {
    fn set(&mut self, setting: Setting) {
        let origin = format!("--{}", setting.key().flag().unwrap_or_default());
        self.0.add(setting, origin);
    }

    fn add<T>(&mut self, values: impl IntoIterator<Item = T>, setting: fn(T) -> Setting) {
        values.into_iter().for_each(|value| self.set(setting(value)));
    }

    /// A switch that is not given leaves the lower layers' value alone.
    fn switch(&mut self, is_given: bool, setting: fn(bool) -> Setting) {
        self.add(is_given.then_some(true), setting);
    }

    fn parse(&mut self, texts: impl IntoIterator<Item = String>, key: Key) -> Result<()> {
        texts.into_iter().try_for_each(|text| key.parse(text).map(|setting| self.set(setting)))
    }

    fn add_afterwards(&mut self, args::Afterwards { commit, discard, keep }: args::Afterwards) {
        let choices = [
            (commit, Afterwards::Commit, "--commit"),
            (discard, Afterwards::Discard, "--discard"),
            (keep, Afterwards::Keep, "--keep"),
        ];
        if let Some((_, choice, flag)) = choices.into_iter().find(|(is_given, ..)| *is_given) {
            self.0.add(Setting::Afterwards(choice), flag);
        }
    }

    fn add_view(&mut self, options: ViewOptions) -> Result<()> {
        let ViewOptions {
            image,
            rootfs,
            isolate,
            keep_caches,
            show,
            hide,
            persist,
            env,
            env_file: _,
            allow_clipboard,
            root,
        } = options;
        self.parse(image, Key::Image)?;
        self.add(rootfs, Setting::Rootfs);
        self.switch(isolate, Setting::Isolate);
        self.switch(keep_caches, Setting::KeepCaches);
        self.add(show, Setting::Show);
        self.add(hide.into_iter().map(Pattern::new), Setting::Hide);
        self.add(persist, Setting::Persist);
        for text in &env {
            self.set(match variable(text)? {
                (name, Some(value)) => Setting::SetEnv(Assignment::new(name, value)),
                (name, None) => Setting::PassEnv(name.to_owned()),
            });
        }
        self.switch(allow_clipboard, Setting::AllowClipboard);
        self.switch(root, Setting::Root);
        Ok(())
    }

    fn add_network(&mut self, options: NetworkOptions) -> Result<()> {
        let NetworkOptions {
            allow_net,
            deny_net,
            secret,
            git_credential,
            ssh_agent,
            allow_http,
            ask,
            add_host,
            dns,
            publish,
            allow_socket,
            pcap,
        } = options;
        self.parse(allow_net, Key::AllowNet)?;
        self.parse(deny_net, Key::DenyNet)?;
        self.parse(secret, Key::Secrets)?;
        self.parse(git_credential, Key::GitCredentials)?;
        self.switch(ssh_agent, Setting::SshAgent);
        self.parse(allow_http, Key::AllowHttp)?;
        self.switch(ask, Setting::Ask);
        self.parse(add_host, Key::AddHost)?;
        self.parse(dns, Key::Dns)?;
        self.parse(publish, Key::Publish)?;
        self.add(allow_socket, Setting::AllowSocket);
        self.add(pcap, Setting::Pcap);
        Ok(())
    }

    fn add_limits(&mut self, LimitOptions { memory, pids, cpus, disk, timeout }: LimitOptions) {
        self.add(memory, Setting::Memory);
        self.add(pids, Setting::Pids);
        self.add(cpus, Setting::Cpus);
        self.add(disk, Setting::Disk);
        self.add(timeout, Setting::Timeout);
    }

    fn add_messages(&mut self, MessageOptions { strace, quiet }: MessageOptions) {
        let traced = strace.map(|traced| match traced {
            args::Traced::Served => Traced::Served,
            args::Traced::All => Traced::All,
        });
        self.add(traced, Setting::Strace);
        self.switch(quiet, Setting::Quiet);
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    /// The table's flags are the origins that `policy show` prints, and errors name them.
    #[test]
    fn the_table_of_settings_names_the_flags_that_there_are() {
        let grammar = RunOptions::augment_args(clap::Command::new("usrun"));
        let mut flags: Vec<&str> =
            grammar.get_arguments().filter_map(clap::Arg::get_long).collect();
        let mut named: Vec<&str> = Key::ALL.iter().filter_map(|key| key.flag()).collect();
        named.extend(["policy", "env-file", "commit", "discard", "keep"]);
        flags.sort_unstable();
        named.sort_unstable();
        named.dedup();
        assert_eq!(flags, named);
    }
}
