//! `usrun policy`: showing, checking, learning and trusting policies, and allowing hosts for later runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use usrun::policy::{self, Place, PolicyFile};
use usrun::spec::{Entry, NetRule};
use usrun::text::display;
use usrun::{Error, Explanation, Policy, Result, Sandbox, State};

use super::EXIT_INCOMPLETE;
use super::args::RunOptions;
use super::diagnostics::{self, say};
use super::flags;
use super::log::LogChoice;
use super::output::Output;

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

    /// Say whether a run with these options would see a path or a variable, and why not
    #[command(mut_arg("command", |command| command.required(false)))]
    Explain {
        /// Paths, and names of variables
        #[arg(value_name = "PATH_OR_NAME", required = true)]
        subjects: Vec<OsString>,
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

pub(super) fn policy(state: &State, action: PolicyAction) -> Result<u8> {
    let place = Place::here()?;
    match action {
        PolicyAction::Show { json, run } => show(state, *run, json),
        PolicyAction::Explain { subjects, run } => explain(state, *run, &subjects),
        PolicyAction::Check { files } => return Ok(check(&place, files)),
        PolicyAction::Learn(choice) => learn(state, &place, &choice),
        PolicyAction::Trust { revoke: false } => trust(state, &place),
        PolicyAction::Trust { revoke: true } => policy::revoke_trust(state, &place),
        PolicyAction::Allow { profile, rules } => allow(state, &place, profile.as_deref(), &rules),
    }
    .map(|()| 0)
}

fn show(state: &State, options: RunOptions, is_json: bool) -> Result<()> {
    let (policy, command) = flags::load(state, options)?;
    policy.notices.iter().for_each(|notice| say!("{notice}"));
    let mut output = Output::short();
    if is_json {
        let rules = policy.spec.entries().iter().map(|Entry { setting, origin, .. }| {
            let value = usrun::text::Bytes::new(setting.text());
            serde_json::json!({ "key": setting.key().full_name(), "value": value, "origin": origin })
        });
        return output.json(&rules.collect::<Vec<_>>());
    }
    let mut text =
        "# On top of the built-in policy: the default view, and no network.\n".to_owned();
    if !policy.arguments.is_empty() {
        let words: Vec<String> = policy.arguments.iter().map(usrun::text::shell_quote).collect();
        text += &format!("# The command's profile adds the arguments {}\n", words.join(" "));
    }
    text += "# `usrun policy explain PATH_OR_NAME` says why a path or a variable is hidden.\n";
    if let Ok(explanation) = explanation(state, &policy, &command) {
        for name in explanation.withheld() {
            text += &format!("# ${}: {}\n", display(name), explanation.variable(name));
        }
    }
    output.raw(|out| out.write_all((text + &policy.spec.to_toml()).as_bytes()))?;
    output.finish()
}

fn explanation(state: &State, policy: &Policy, command: &[OsString]) -> Result<Explanation> {
    Sandbox::builder().state(state.clone()).policy(policy).intended_for(command).explain()
}

fn explain(state: &State, options: RunOptions, subjects: &[OsString]) -> Result<()> {
    let (policy, command) = flags::load(state, options)?;
    let explanation = explanation(state, &policy, &command)?;
    let mut text = String::new();
    for subject in subjects {
        let name = subject.to_str().map(|text| text.trim_start_matches('$')).filter(|name| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        });
        // A word can be both.
        let is_file = Path::new(subject).symlink_metadata().is_ok();
        if is_file || name.is_none() {
            text += &format!("{}: {}\n", display(subject), explanation.path(subject.as_ref()));
        }
        if let Some(name) = name.filter(|name| !is_file || std::env::var_os(name).is_some()) {
            text += &format!("${name}: {}\n", explanation.variable(name.as_ref()));
        }
    }
    let mut output = Output::short();
    output.raw(|out| out.write_all(text.as_bytes()))?;
    output.finish()
}

fn learn(state: &State, place: &Place, choice: &LogChoice) -> Result<()> {
    let text = policy::learn(&choice.find(state)?, place)?;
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
        match PolicyFile::check(place, &file) {
            Ok(_) => say!("{} is a valid policy", display(&file)),
            Err(error) => {
                diagnostics::line(&error.to_string());
                status = EXIT_INCOMPLETE;
            }
        }
    }
    status
}

fn trust(state: &State, place: &Place) -> Result<()> {
    let (file, spec) = policy::trust(state, place)?;
    say!("trusted {} until it changes. It says:", display(&file));
    diagnostics::line(spec.to_toml().trim_end());
    Ok(())
}

fn allow(state: &State, place: &Place, profile: Option<&str>, rules: &[String]) -> Result<()> {
    let rules: Result<Vec<NetRule>, String> = rules.iter().map(|rule| rule.parse()).collect();
    for rule in rules.map_err(|problem| Error::BadOption(display(problem)))? {
        let text = display(rule.to_string());
        let file = policy::allow(state, place, profile, rule)?;
        say!("allowed {text} from now on; to take it back, edit {}", display(file));
    }
    Ok(())
}
