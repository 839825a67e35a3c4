//! Between flags and policies. Flags become the top layer, and the sum of the layers becomes flags
//! again, so a key and its flag cannot come to differ.

use std::ffi::{OsStr, OsString};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, FromArgMatches};

use super::args::RunOptions;
use super::diagnostics::say;
use crate::error::{Error, Result};
use crate::policy::{self, Entry, Key, Kind, Place, Policy, Resolved};
use crate::state::State;
use crate::text::shell_quote;

/// The most hosts that the closing summary offers to remember.
const MAX_OFFERED: usize = 8;

/// The options of a run under all of its layers, and the layers' sum.
pub(super) fn apply(
    state: &State,
    options: RunOptions,
    matches: &ArgMatches,
) -> Result<(RunOptions, Resolved)> {
    let place = Place::here()?;
    let resolved = resolve(state, &place, &options, matches)?;
    policy::note_in_use(state, &resolved.files)?;
    let options = match resolved.is_flags_only {
        true => options,
        false => as_options(&resolved, &place, &options.command)?,
    };
    if !options.messages.quiet {
        resolved.notices.iter().for_each(|notice| say!("{notice}"));
    }
    Ok((options, resolved))
}

pub(super) fn resolve(
    state: &State,
    place: &Place,
    options: &RunOptions,
    matches: &ArgMatches,
) -> Result<Resolved> {
    let program = options.command.first().map(OsString::as_os_str);
    policy::resolve(state, place, &options.layers.policy, as_policy(matches, place), program)
}

/// The flags that were given. Each one's id is its name with underscores.
fn as_policy(matches: &ArgMatches, place: &Place) -> Policy {
    let mut policy = Policy::default();
    let ids = matches.ids().map(clap::Id::as_str);
    for id in ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine)) {
        let flag = id.replace('_', "-");
        let origin = format!("--{flag}");
        for value in matches.get_raw(id).into_iter().flatten() {
            match key_of(&flag, value) {
                Some(Key::Afterwards) => policy.add(Key::Afterwards, &flag, &origin),
                Some(key) => policy.add(key, clean(key.row().kind, value, place), &origin),
                None => {}
            }
        }
    }
    policy
}

fn key_of(flag: &str, value: &OsStr) -> Option<Key> {
    match flag {
        "commit" | "discard" | "keep" => Some(Key::Afterwards),
        "env" if value.as_encoded_bytes().contains(&b'=') => Some(Key::SetEnv),
        _ => Key::ALL.iter().copied().find(|key| key.row().flag == Some(flag)),
    }
}

/// A faulty value stays as it is, and is explained by the part that it is for.
fn clean(kind: Kind, value: &OsStr, place: &Place) -> OsString {
    match kind {
        Kind::Path | Kind::Pattern => place.as_policy_path(value, kind == Kind::Pattern),
        _ => value.to_str().and_then(|text| kind.clean(text).ok()).map_or(value.into(), Into::into),
    }
}

fn as_flag(Entry { key, value, .. }: &Entry, place: &Place) -> Option<OsString> {
    if *key == Key::Afterwards {
        return Some([OsStr::new("--"), value].into_iter().collect());
    }
    let flag = OsString::from(format!("--{}", key.row().flag?));
    let value = match key.row().kind {
        Kind::Switch => return (value == "true").then_some(flag),
        Kind::Path => place.absolute(value).into(),
        Kind::Pattern => place.as_flag_pattern(value),
        _ => value.clone(),
    };
    Some([flag, value].join(OsStr::new("=")))
}

fn grammar() -> clap::Command {
    RunOptions::augment_args(clap::Command::new("usrun").no_binary_name(true))
}

fn as_options(resolved: &Resolved, place: &Place, command: &[OsString]) -> Result<RunOptions> {
    let flags = resolved.policy.entries().iter().filter_map(|entry| as_flag(entry, place));
    let (program, arguments) = command.split_at(1.min(command.len()));
    let command = program.iter().chain(&resolved.arguments).chain(arguments).cloned();
    grammar()
        .try_get_matches_from(flags.chain(["--".into()]).chain(command))
        .and_then(|matches| RunOptions::from_arg_matches(&matches))
        .map_err(|error| Error::BadOption(format!("the policy's layers do not fit: {error}")))
}

/// Offers to remember refused hosts, where a package manager's profile may have missed them.
pub(super) fn offer_hosts(resolved: &Resolved, rules: &[String]) {
    let rules: Vec<String> = rules.iter().take(MAX_OFFERED).map(shell_quote).collect();
    for profile in resolved.registries.iter().filter(|_| !rules.is_empty()) {
        say!(
            "if {profile} needs them, this allows them from now on: \
             usrun policy allow --profile {profile} {}",
            rules.join(" ")
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A flag without a key would be lost whenever a policy file or a profile is in use.
    #[test]
    fn every_flag_has_a_key() {
        for argument in grammar().get_arguments() {
            let Some(flag) = argument.get_long().filter(|&flag| flag != "policy") else { continue };
            assert_eq!(argument.get_id().as_str().replace('_', "-"), flag);
            assert!(
                key_of(flag, OsStr::new("")).is_some(),
                "--{flag} needs a row in policy/key.rs"
            );
        }
    }
}
