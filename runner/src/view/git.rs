//! Shows the files that git's settings name, and its hooks.
//!
//! Git is asked about a file of settings only if that may name one, and `git-settings/HASH` in the
//! state folder keeps its answer until the file changes.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use memchr::memmem::find;
use review::repository::{
    bounded_output, common_folder, git_folder, host_git, is_hook, open_regular, read_small_file,
};
use serde::{Deserialize, Serialize};
use vfs::View;
use vfs::view::resolve;

use super::project::is_users;
use super::secrets::Settings;
use super::{ViewInputs, places, tracked};
use crate::overlay::Bytes;
use crate::state::{State, hashed_name};
use crate::text::shell_quote;

const VERSION: u32 = 1;
/// The most files of settings that are read, and the most names in a folder of hooks or keys.
const MAX_FILES: usize = 64;
const MAX_NAMES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Named {
    Include,
    Hooks,
    /// Read as it is, with all below it.
    Data,
    Signers,
    SigningKey,
}

/// The settings whose value is a path, by section and name. A subsection may stand between.
const PATH_SETTINGS: &[(&str, &str, Named)] = &[
    ("include", "path", Named::Include),
    ("includeif", "path", Named::Include),
    ("core", "hookspath", Named::Hooks),
    ("core", "excludesfile", Named::Data),
    ("core", "attributesfile", Named::Data),
    ("commit", "template", Named::Data),
    ("init", "templatedir", Named::Data),
    ("http", "sslcainfo", Named::Data),
    ("http", "sslcapath", Named::Data),
    ("mailmap", "file", Named::Data),
    ("blame", "ignorerevsfile", Named::Data),
    ("diff", "orderfile", Named::Data),
    ("gpg", "allowedsignersfile", Named::Signers),
    ("gpg", "revocationfile", Named::Signers),
    ("user", "signingkey", Named::SigningKey),
];

fn named_by(key: &[u8]) -> Option<Named> {
    let key = key.to_ascii_lowercase();
    let mut parts = key.split(|&byte| byte == b'.');
    let ends = (parts.next()?, parts.next_back()?);
    let row = PATH_SETTINGS.iter().find(|row| (row.0.as_bytes(), row.1.as_bytes()) == ends);
    row.map(|row| row.2)
}

/// Git's answer about one file. One that cannot be read is made again.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The file's inode number, size and change time.
    file: (u64, u64, i64, i64),
    /// Keys without their subsections, which may hold a credential, and values.
    settings: Vec<(String, Bytes)>,
}

pub(super) fn show(view: &mut View, inputs: &ViewInputs, state: &State, settings: &mut Settings) {
    let mut finder = Finder { view, inputs, state, settings, seen: BTreeSet::new() };
    let own = places::GIT_SETTINGS.into_iter().flat_map(|it| inputs.locate(it));
    let system = inputs.path_in("GIT_CONFIG_SYSTEM").unwrap_or(Path::new("/etc/gitconfig"));
    own.chain([system.to_owned()]).for_each(|file| finder.read(&file));
    for number in 0..MAX_NAMES {
        let get = |part| inputs.variables.get(OsStr::new(&format!("GIT_CONFIG_{part}_{number}")));
        let Some((key, value)) = get("KEY").zip(get("VALUE")) else { break };
        finder.follow(key.as_bytes(), value, Path::new("/"));
    }
    if let Some(folder) = inputs.path_in("GIT_TEMPLATE_DIR") {
        finder.show(folder);
    }
    finder.show_projects_hooks();
    if inputs.has_ssh_agent {
        let entries = inputs.locate(".ssh").filter_map(|folder| folder.read_dir().ok());
        let files = entries.flatten().flatten().take(MAX_NAMES).map(|entry| entry.path());
        files
            .filter(|file| file.extension() == Some("pub".as_ref()))
            .for_each(|it| finder.publish(it));
    }
}

struct Finder<'a> {
    view: &'a mut View,
    inputs: &'a ViewInputs<'a>,
    state: &'a State,
    settings: &'a mut Settings,
    seen: BTreeSet<PathBuf>,
}

impl Finder<'_> {
    fn show(&mut self, path: &Path) -> bool {
        let may = !self.inputs.is_too_wide(path) && !self.inputs.leaves_project(path);
        may.then(|| self.view.show(path)).is_some()
    }

    /// Shows one of the user's files of settings, and what it names.
    fn read(&mut self, file: &Path) {
        let Some(real) = file.is_file().then(|| file.canonicalize().ok()).flatten() else { return };
        if self.seen.len() < MAX_FILES && self.show(file) && self.seen.insert(real.clone()) {
            for (key, value) in path_settings(self.state, self.inputs.project, &real) {
                self.follow(key.as_bytes(), &value.0, file.parent().unwrap_or(file));
            }
            self.settings.redacted.push(real);
        }
    }

    fn expand(&self, value: &OsStr) -> PathBuf {
        let in_home = Path::new(value).strip_prefix("~").ok().zip(self.inputs.home);
        in_home.map_or(value.into(), |(rest, home)| home.join(rest))
    }

    /// An include starts `beside` its file. Any other relative path is in the work tree.
    fn follow(&mut self, key: &[u8], value: &OsStr, beside: &Path) {
        let path = self.expand(value);
        match named_by(key) {
            Some(Named::Include) => self.read(&beside.join(path)),
            _ if path.is_relative() => {}
            Some(Named::Hooks) if self.show(&path) => {
                let entries = path.read_dir().into_iter().flatten().flatten().take(MAX_NAMES);
                for link in entries.map(|entry| entry.path()).filter(|it| it.is_symlink()) {
                    self.show(&link);
                }
            }
            Some(Named::Data) => _ = self.show(&path),
            Some(Named::Signers) => self.publish(path),
            Some(Named::SigningKey) if self.inputs.has_ssh_agent => {
                // Given a private key's name, ssh-keygen makes do with the public one and the agent.
                self.publish(path.with_added_extension("pub"));
                self.publish(path);
            }
            _ => {}
        }
    }

    /// Shows a file even in a hidden folder, if it has nothing but public keys of ssh.
    fn publish(&mut self, path: PathBuf) {
        let Some(text) = read_small_file(&path) else { return };
        let is_key = |line: &[u8]| {
            line.is_empty() || line.starts_with(b"#") || find(line, b" AAAA").is_some()
        };
        if text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).all(is_key)
            && !self.inputs.is_named_in_project(&path)
        {
            self.settings.public.push(path);
        }
    }

    /// The repository may be a stranger's, so of what its hooks lead to only programs are shown.
    fn show_projects_hooks(&mut self) {
        let Some(folder) = git_folder(self.inputs.project) else { return };
        let Ok(folder) = common_folder(&folder).canonicalize() else { return };
        let settings = folder.join("config");
        let mut hooks = folder.join("hooks");
        for (key, value) in path_settings(self.state, self.inputs.project, &settings) {
            let path = self.expand(&value.0);
            match named_by(key.as_bytes()) {
                Some(Named::Hooks) => hooks = self.inputs.project.join(path),
                Some(Named::Include) => self.suggest(&folder.join(path)),
                Some(Named::Data) => self.suggest(&self.inputs.project.join(path)),
                _ => {}
            }
        }
        self.settings.redacted.push(settings);
        // Any pull may bring a link into the work tree.
        let is_in_work_tree =
            self.inputs.is_named_in_project(&hooks) && !resolve(&hooks).starts_with(&folder);
        let entries = hooks.read_dir().into_iter().flatten().flatten().take(MAX_NAMES);
        for hook in entries.filter(|it| is_hook(it.file_name().as_bytes())).map(|it| it.path()) {
            if is_in_work_tree || hook.is_symlink() && !is_users(self.state, &hook) {
                self.suggest(&hook);
            } else if is_program(&hook) {
                self.view.show(hook);
            }
        }
    }

    /// Git would silently do without `path`, so the user is told if that is out of view.
    fn suggest(&self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        let mut visible = self.inputs.shown.iter().map(|it| resolve(it));
        let is_visible = real.starts_with(self.inputs.project)
            || places::is_in_system(&real)
            || real.ancestors().any(|it| self.view.was_shown(it))
            || visible.any(|shown| real.starts_with(shown));
        if !is_visible && !places::is_private_key(&real) {
            tracing::warn!(
                "the project's git settings or hooks lead to a file that is not shown; if you trust \
                 it, add --show {}",
                shell_quote(&real)
            );
        }
    }
}

/// On some filesystems every file has the mode of a program, so its start counts too.
fn is_program(path: &Path) -> bool {
    let Some(mut file) = open_regular(path) else { return false };
    let mut start = [0; 4];
    file.metadata().is_ok_and(|found| found.mode() & 0o111 != 0)
        && file.read_exact(&mut start).is_ok()
        && (start.starts_with(b"#!") || start == *b"\x7fELF")
}

/// The settings in `file` that name a path, without those of its includes.
fn path_settings(state: &State, project: &Path, file: &Path) -> Vec<(String, Bytes)> {
    let text = read_small_file(file).unwrap_or_default().to_ascii_lowercase();
    let is_in = |word: &str| find(&text, word.as_bytes()).is_some();
    let may_have = PATH_SETTINGS.iter().any(|(section, name, _)| is_in(name) && is_in(section));
    let Some(found) = may_have.then(|| file.metadata().ok()).flatten() else { return Vec::new() };
    let stamp = (found.ino(), found.size(), found.ctime(), found.ctime_nsec());
    let record_file = state.path().join("git-settings").join(hashed_name(file));
    let known = std::fs::read(&record_file).ok();
    let known = known.and_then(|text| serde_json::from_slice::<Record>(&text).ok());
    if let Some(known) = known.filter(|known| (known.version, known.file) == (VERSION, stamp)) {
        return known.settings;
    }
    let Some(settings) = ask_git(project, file) else { return Vec::new() };
    let record = Record { version: VERSION, file: stamp, settings };
    tracked::keep_answer(&record_file, &record);
    record.settings
}

fn ask_git(project: &Path, file: &Path) -> Option<Vec<(String, Bytes)>> {
    let mut git = host_git(project)?;
    git.args(["config", "-z", "--list", "--no-includes", "--file"]).arg(file);
    let (_, listing) = bounded_output(&mut git, 4 << 20).ok()?;
    let settings = listing.split(|&byte| byte == 0).filter_map(|setting| {
        let (key, value) = setting.split_at(setting.iter().position(|&byte| byte == b'\n')?);
        named_by(key)?;
        let key = String::from_utf8_lossy(key);
        let short = format!("{}.{}", key.split('.').next()?, key.rsplit('.').next()?);
        Some((short, Bytes(OsString::from(OsStr::from_bytes(&value[1..])))))
    });
    Some(settings.collect())
}
