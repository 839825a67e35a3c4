//! Learns a package manager's registries from the user's own client and settings.
//!
//! Nothing in the project counts, since a guest may have written it: not its settings files, and
//! not its programs, which would run here outside the sandbox.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use review::repository::read_small_file;

use super::Place;
use super::field::ProfileSection;
use crate::secrets::Site;
use crate::text::display;
use crate::threads;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OUTPUT: u64 = 1 << 20;

/// Each registry that `profile`'s sources name, with the source. `files` may be folders of files.
pub(super) fn learn(
    profile: &ProfileSection,
    files: impl Iterator<Item = PathBuf>,
    place: &Place,
) -> Vec<(Site, String)> {
    let words: Vec<&str> = profile.registry_lines.iter().map(String::as_str).collect();
    let mut found = Vec::new();
    let mut note = |text: &[u8], words: &[&str], source: String| {
        let sites = sites_in(&String::from_utf8_lossy(text), words);
        found.extend(sites.into_iter().map(|site| (site, source.clone())));
    };
    for name in &profile.registry_variables {
        note(std::env::var(name).unwrap_or_default().as_bytes(), &[""], format!("${name}"));
    }
    let listed = |path: PathBuf| match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![path],
    };
    for path in files.flat_map(listed).filter(|path| is_users_own(path, place)) {
        note(&read_small_file(&path).unwrap_or_default(), &words, display(&path));
    }
    for command in &profile.registry_commands {
        let output = ask_client(&command.split_whitespace().collect::<Vec<_>>(), place);
        note(&output.unwrap_or_default(), &words, format!("`{command}`"));
    }
    for script in &profile.registry_scripts {
        note(&run_script(script, place).unwrap_or_default(), &[""], "its client".to_owned());
    }
    found
}

/// Whether `path` lies outside the project, where no guest can have written it. If the project
/// holds the home folder any path counts, since a commit holds the user's settings files back.
pub(super) fn is_users_own(path: &Path, place: &Place) -> bool {
    let holds_home = place.home.as_ref().is_some_and(|home| home.starts_with(&place.project));
    let is_inside = |path: &Path| path.starts_with(&place.project);
    path.is_absolute() && (holds_home || !is_inside(path) && !is_inside(&vfs::view::resolve(path)))
}

pub(super) fn run_script(script: &str, place: &Place) -> Option<Vec<u8>> {
    ask_client(&["/bin/sh", "-c", script], place)
}

/// What a client prints when it runs away from the project, if it is installed and answers.
fn ask_client(command: &[&str], place: &Place) -> Option<Vec<u8>> {
    // An option such as `--require=FILE` can name the project, and make the client load its code.
    let is_clean = |name: &OsStr, value: &OsStr| {
        let project = place.project.as_os_str().as_bytes();
        let names_project = memchr::memmem::find(value.as_bytes(), project).is_some();
        name != "NODE_OPTIONS"
            && (!names_project || is_users_own(&place.project, place))
            && std::env::split_paths(value)
                .all(|path| path.is_relative() || is_users_own(&path, place))
    };
    let search_path = std::env::var_os("PATH")?;
    let folders = std::env::split_paths(&search_path).filter(|path| is_users_own(path, place));
    let (program, words) = command.split_first()?;
    let mut child = Command::new(program)
        .args(words)
        .current_dir("/")
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, value)| is_clean(name, value)))
        .env("PATH", std::env::join_paths(folders).ok()?)
        // Help texts must not wrap within a URL, and npm must not look for a newer self.
        .envs([("COLUMNS", "1000"), ("npm_config_update_notifier", "false")])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let mut stdout = child.stdout.take()?.take(MAX_OUTPUT);
    let (sender, receiver) = mpsc::channel();
    let _reader = threads::spawn("registry", move || {
        let mut output = Vec::new();
        let _ = stdout.read_to_end(&mut output);
        let _ = sender.send(output);
    });
    let output = receiver.recv_timeout(CLIENT_TIMEOUT).ok();
    let _ = child.kill();
    let _ = child.wait();
    output
}

/// The servers of the URLs on lines that hold one of `words` and are no comment.
pub(super) fn sites_in(text: &str, words: &[&str]) -> Vec<Site> {
    let is_edge = |c: char| c.is_whitespace() || "\"'(),=+<>|".contains(c);
    text.lines()
        .map(|line| line.split(" #").next().unwrap_or(line).trim_start())
        .filter(|line| {
            !line.starts_with(['#', ';']) && words.iter().any(|word| line.contains(word))
        })
        .flat_map(|line| line.split(is_edge).flat_map(|word| word.split("\\n")))
        .filter_map(Site::of_url)
        .collect()
}
