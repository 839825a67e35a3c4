//! `usrun policy`: showing, checking, learning and trusting policies, and allowing hosts for later runs.

use std::path::PathBuf;

use clap::{ArgMatches, Subcommand};

use super::EXIT_INCOMPLETE;
use super::args::RunOptions;
use super::diagnostics::{self, say};
use super::layered;
use super::log::LogChoice;
use super::output::Output;
use crate::error::{Error, Result};
use crate::policy::{self, Key, Kind, Place, Profile, Reader, Scope};
use crate::state::State;
use crate::text::display;

#[derive(Subcommand)]
pub(super) enum PolicyAction {
    /// Print the policy that a run with these options would have, and each rule's origin
    #[command(mut_arg("command", |command| command.required(false)))]
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        run: Box<RunOptions>,
    },

    /// Check policy files (default: yours and the project's)
    Check {
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },

    /// Print the least policy that would have let a run through, from its log
    Learn(LogChoice),

    /// Let the project's usrun.toml count, as it is now
    Trust {
        /// Ignore it again
        #[arg(long)]
        revoke: bool,
    },

    /// Allow hosts in this project's later runs
    Allow {
        /// Allow them wherever this profile is used instead
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
        /// As for --allow-net
        #[arg(value_name = "RULE", required = true)]
        rules: Vec<String>,
    },
}

/// `matches` are those of the innermost subcommand.
pub(super) fn policy(state: &State, action: PolicyAction, matches: &ArgMatches) -> Result<u8> {
    let place = Place::here()?;
    match action {
        PolicyAction::Show { json, run } => show(state, &place, &run, matches, json),
        PolicyAction::Check { files } => return Ok(check(&place, files)),
        PolicyAction::Learn(choice) => learn(state, &place, &choice),
        PolicyAction::Trust { revoke: false } => trust(state, &place),
        PolicyAction::Trust { revoke: true } => policy::set_trust(state, &place.project, &[]),
        PolicyAction::Allow { profile, rules } => allow(state, &place, profile.as_deref(), &rules),
    }
    .map(|()| 0)
}

fn show(
    state: &State,
    place: &Place,
    options: &RunOptions,
    matches: &ArgMatches,
    is_json: bool,
) -> Result<()> {
    let resolved = layered::resolve(state, place, options, matches)?;
    resolved.notices.iter().for_each(|notice| say!("{notice}"));
    let mut output = Output::short();
    if is_json {
        let rules = resolved.policy.entries().iter().map(|entry| {
            let value = crate::overlay::Bytes::new(&entry.value);
            serde_json::json!({ "key": entry.key.full_name(), "value": value, "origin": entry.origin })
        });
        return output.json(&rules.collect::<Vec<_>>());
    }
    let mut text =
        "# On top of the built-in policy: the default view, and no network.\n".to_owned();
    if !resolved.arguments.is_empty() {
        let words: Vec<String> = resolved.arguments.iter().map(crate::text::shell_quote).collect();
        text += &format!("# The command's profile adds the arguments {}\n", words.join(" "));
    }
    output.raw(|out| out.write_all((text + &resolved.policy.to_toml()).as_bytes()))?;
    output.finish()
}

fn learn(state: &State, place: &Place, choice: &LogChoice) -> Result<()> {
    let mut reader = choice.find(state)?.read()?;
    let records = reader.records()?;
    let text = policy::learn(&reader.start, &records, place.home.as_deref());
    let mut output = Output::short();
    output.raw(|out| out.write_all(text.as_bytes()))?;
    output.finish()
}

fn check(place: &Place, mut files: Vec<PathBuf>) -> u8 {
    if files.is_empty() {
        files.extend(policy::user_file(place).into_iter().chain(policy::project_file(place)));
    }
    if files.is_empty() {
        say!("neither you nor this project has a policy file; name one to check");
    }
    let mut status = 0;
    for file in files {
        match read_whole(&mut Reader::new(place), place, &file) {
            Ok(_) => say!("{} is a valid policy", display(&file)),
            Err(error) => {
                diagnostics::line(&error.to_string());
                status = EXIT_INCOMPLETE;
            }
        }
    }
    status
}

/// Reads a file, and checks that the profiles it names exist.
fn read_whole(
    reader: &mut Reader,
    place: &Place,
    file: &std::path::Path,
) -> Result<policy::Policy> {
    let policy = reader.read(file)?;
    for entry in policy.entries().iter().filter(|entry| entry.key == Key::Profiles) {
        let name = entry.value.to_string_lossy();
        if name != policy::NO_PROFILE {
            Profile::load(&name, place, &mut Reader::new(place))
                .map_err(|error| Error::BadOption(format!("{}: {error}", entry.origin)))?;
        }
    }
    Ok(policy)
}

fn trust(state: &State, place: &Place) -> Result<()> {
    let file = policy::project_file(place).ok_or_else(|| {
        Error::BadOption(format!("{} has no usrun.toml to trust", display(&place.project)))
    })?;
    let mut reader = Reader::new(place);
    let policy = read_whole(&mut reader, place, &file)?;
    policy::set_trust(state, &place.project, &reader.files)?;
    say!("trusted {} until it changes. It says:", display(&file));
    diagnostics::line(policy.to_toml().trim_end());
    Ok(())
}

fn allow(state: &State, place: &Place, profile: Option<&str>, rules: &[String]) -> Result<()> {
    if let Some(name) = profile {
        Profile::load(name, place, &mut Reader::new(place))?;
    }
    let scope = profile.map_or(Scope::Project(&place.project), Scope::Profile);
    let rules = rules.iter().map(|rule| Kind::NetRule.clean(rule));
    let rules: Result<Vec<String>, String> = rules.collect();
    for rule in rules.map_err(|problem| Error::BadOption(display(problem)))? {
        let file = policy::remember_for(state, scope, Key::AllowNet, &rule)?;
        say!("allowed {} from now on; to take it back, edit {}", display(&rule), display(file));
    }
    Ok(())
}
