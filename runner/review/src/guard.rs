//! Which changes a plain commit holds back, and which it marks.
//!
//! A change is held back if the host would later run it without being asked, and marked if the
//! host would run it in the ordinary course of work.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::{Change, ChangeKind, Overlay, git};
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, names, split};
use vfs::view::defaults::outside_git_folder;

/// What the guard needs to know of the host.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    /// The folders on the host's PATH.
    pub path_folders: Vec<PathBuf>,
    /// usrun's policy files.
    pub held: Vec<PathBuf>,
}

/// Declares an enum whose variants each have a stable name and a description.
macro_rules! reasons {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $key:literal, $text:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $(#[doc = $text] $variant,)*
        }

        impl $name {
            /// A stable name, for JSON.
            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $key,)* }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
                to.write_str(match self { $($name::$variant => $text,)* })
            }
        }
    };
}

reasons! {
    /// Why a change is held back.
    Hold {
        OutsideProject = "outside-project", "outside the project";
        GitHook = "git-hook", "a git hook";
        GitCommandSetting = "git-setting", "git settings that may name a command";
        Policy = "policy", "usrun's policy";
        AgentSettings = "agent-settings", "an agent's settings";
        EditorSettings = "editor-settings", "an editor's settings";
        Envrc = "envrc", "run by the shell on entering the folder";
        HomeSettings = "home-settings", "settings in the home folder";
        HiddenPath = "hidden-path", "a path that is hidden from the sandbox";
        Hidden = "hidden", "would overwrite, delete or expose a hidden file";
        Device = "device", "a device node";
        TooDeep = "too-deep", "a path longer than 4095 bytes";
    }
}

impl Hold {
    /// Whether naming the path, or `--all`, commits it.
    pub fn can_be_released(self) -> bool {
        !matches!(self, Hold::Hidden | Hold::Device | Hold::TooDeep)
    }
}

reasons! {
    /// Why a change deserves a look.
    Mark {
        SymlinkLeavesProject = "symlink-leaves-project", "a symlink that leaves the project";
        CiWorkflow = "ci-workflow", "a CI workflow";
        InstallScript = "install-script", "runs when the package is installed";
        BuildScript = "build-script", "runs when the project is built";
        ProgramOnPath = "program-on-path", "a program in a folder on PATH";
    }
}

/// Files and folders that are held back at any depth, by name.
const HELD_NAMES: &[(Hold, &[&str])] = &[
    (Hold::Policy, &["usrun.toml", ".usrun.toml", ".usrun"]),
    (Hold::Envrc, &[".envrc", ".direnv", ".mise.toml", "mise.toml", "mise.local.toml"]),
    (Hold::GitHook, &[".husky", ".githooks", ".pre-commit-config.yaml"]),
    (Hold::GitHook, &["lefthook.yml", ".lefthook.yml", "lefthook-local.yml"]),
    (Hold::AgentSettings, &[".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".continue"]),
    (Hold::AgentSettings, &[".mcp.json", ".aider.conf.yml", "opencode.json", ".opencode"]),
    (Hold::EditorSettings, &[".vscode", ".idea", ".zed", ".helix", ".devcontainer"]),
    (Hold::EditorSettings, &[".exrc", ".nvimrc", ".nvim.lua", ".vimrc", ".dir-locals.el"]),
];

/// Folders of installed packages. They often ship their authors' settings, which nothing reads.
const PACKAGE_FOLDERS: &[&str] = &["node_modules", "site-packages"];

const MARKED_NAMES: &[(Mark, &[&str])] = &[
    (Mark::CiWorkflow, &[".gitlab-ci.yml", ".travis.yml", "Jenkinsfile", "azure-pipelines.yml"]),
    (Mark::InstallScript, &["setup.py", "binding.gyp", "sitecustomize.py", ".pnpmfile.cjs"]),
    (Mark::BuildScript, &["build.rs"]),
];
const CI_FOLDERS: &[&str] =
    &[".github/workflows", ".github/actions", ".forgejo/workflows", ".circleci", ".buildkite"];
const NPM_INSTALL_SCRIPTS: &[&str] = &["preinstall", "install", "postinstall", "prepare"];
const LARGEST_MANIFEST: u64 = 1 << 20;

fn is_one_of(name: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

pub(super) struct Inspector<'a> {
    overlay: &'a Overlay,
    /// The project, and its git folder if that lies elsewhere.
    project: Vec<PathBuf>,
    /// Paths that are held back with all below them.
    held: Vec<(PathBuf, Hold)>,
    path_folders: Vec<PathBuf>,
    home: Option<PathBuf>,
    last_git_dir: Option<Arc<Path>>,
}

impl<'a> Inspector<'a> {
    pub fn new(overlay: &'a Overlay, guard: &Guard) -> Inspector<'a> {
        let top = &overlay.view.project;
        let git_folder = outside_git_folder(top);
        let resolved = |path: &PathBuf| [Some(path.clone()), path.canonicalize().ok()];
        let mut held = git::paths_that_run(top, git_folder.as_deref());
        held.extend(
            guard.held.iter().flat_map(resolved).flatten().map(|path| (path, Hold::Policy)),
        );
        Inspector {
            overlay,
            project: [top.clone()].into_iter().chain(git_folder).collect(),
            held,
            path_folders: guard.path_folders.iter().flat_map(resolved).flatten().collect(),
            home: std::env::home_dir().and_then(|home| home.canonicalize().ok()),
            last_git_dir: None,
        }
    }

    pub fn judge(&mut self, change: &mut Change) {
        let from = match &change.kind {
            ChangeKind::Renamed { from } => Some(from.as_path()),
            _ => None,
        };
        let path = as_bytes(&change.path);
        change.in_project = self.in_project(path).is_some()
            || from.is_some_and(|from| self.in_project(as_bytes(from)).is_some());
        change.git_dir = self.git_dir(path);
        let crosses = from
            .into_iter()
            .chain([&*change.path])
            .any(|each| self.in_project(as_bytes(each)).is_none());
        // A symlink in place of the project would make another folder the project of later runs.
        let replaces_top = self.project.contains(&change.path)
            && change.new.as_ref().is_some_and(|new| new.kind != Kind::Directory);
        change.hold = (change.hold)
            .or_else(|| git::exposes_hidden_file(self.overlay, change).then_some(Hold::Hidden))
            .or((crosses || replaces_top).then_some(Hold::OutsideProject))
            .or_else(|| self.hold(change))
            .or_else(|| self.hold_by_path(as_bytes(from?)).filter(|&hold| hold == Hold::Policy));
        change.mark = self.mark(change);
    }

    /// The part of `path` below the project.
    fn in_project<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        self.project.iter().find_map(|top| below(path, as_bytes(top)))
    }

    fn git_dir(&mut self, path: &[u8]) -> Option<Arc<Path>> {
        if let Some(last) = &self.last_git_dir
            && below(path, as_bytes(last)).is_some()
        {
            return Some(Arc::clone(last));
        }
        let outside = self.project.get(1).filter(|git| below(path, as_bytes(git)).is_some());
        let found = match outside {
            Some(git) => git.as_path(),
            None if !names(path).any(|name| name == b".git") => return None,
            None => as_path(path).ancestors().filter(|above| above.ends_with(".git")).last()?,
        };
        self.last_git_dir = Some(found.into());
        self.last_git_dir.clone()
    }

    fn hold(&self, change: &Change) -> Option<Hold> {
        let path = as_bytes(&change.path);
        let by_path = self.hold_by_path(path);
        match change.new.as_ref().map(|new| new.kind) {
            // Taking a hook or a setting away runs nothing, but a policy may be a restriction.
            None => by_path.filter(|&hold| hold == Hold::Policy),
            Some(Kind::Directory) => by_path,
            Some(_) => by_path.or_else(|| git::hold(self.overlay, change)),
        }
        .or_else(|| {
            let is_hidden = self.overlay.lower.view.scope_of(path).is_hidden();
            (is_hidden && change.old.is_none()).then_some(Hold::HiddenPath)
        })
    }

    pub fn hold_by_path(&self, path: &[u8]) -> Option<Hold> {
        if let Some((_, hold)) =
            self.held.iter().find(|(at, _)| below(path, as_bytes(at)).is_some())
        {
            return Some(*hold);
        }
        let relative = self.in_project(path)?;
        if self.home.as_ref() == self.project.first() && relative.starts_with(b".") {
            return (below(relative, b".git").is_none()).then_some(Hold::HomeSettings);
        }
        // A branch may have any name.
        let own = names(relative)
            .take_while(|&name| name != b".git" && !is_one_of(name, PACKAGE_FOLDERS));
        own.into_iter().find_map(|name| {
            let known = HELD_NAMES.iter().find(|(_, known)| is_one_of(name, known));
            let is_workspace = name.ends_with(b".code-workspace").then_some(Hold::EditorSettings);
            known.map(|&(hold, _)| hold).or(is_workspace)
        })
    }

    fn mark(&self, change: &Change) -> Option<Mark> {
        let new = change.new.as_ref().filter(|new| new.kind != Kind::Directory)?;
        let (folder, name) = split(as_bytes(&change.path));
        let is_program = new.kind == Kind::Symlink || new.mode & 0o111 != 0;
        let is_in = |known: &&str| as_path(folder).ancestors().any(|above| above.ends_with(known));
        if is_program && self.path_folders.iter().any(|on_path| as_bytes(on_path) == folder) {
            Some(Mark::ProgramOnPath)
        } else if !change.in_project {
            None
        } else if new.target.as_ref().is_some_and(|target| self.leaves(as_path(folder), target)) {
            Some(Mark::SymlinkLeavesProject)
        } else if names(folder).any(|name| name.starts_with(b".")) && CI_FOLDERS.iter().any(is_in) {
            Some(Mark::CiWorkflow)
        } else if name.ends_with(b".pth") && folder.ends_with(b"site-packages")
            || name == b"package.json" && self.has_new_install_script(change)
        {
            Some(Mark::InstallScript)
        } else if folder.ends_with(b"/.cargo") && name.starts_with(b"config") {
            Some(Mark::BuildScript)
        } else {
            MARKED_NAMES.iter().find(|(_, known)| is_one_of(name, known)).map(|&(mark, _)| mark)
        }
    }

    /// Whether a symlink in `folder` may lead out of the project. A `..` after a name could
    /// climb out of another symlink, so it counts if that name is one.
    fn leaves(&self, folder: &Path, target: &Path) -> bool {
        let mut at = folder.to_owned();
        for component in target.components() {
            match component {
                Component::ParentDir => {
                    let file = self.overlay.guest_file_at(as_bytes(&at)).ok().flatten();
                    if file.is_some_and(|file| file.kind() == Kind::Symlink) {
                        return true;
                    }
                    at.pop();
                }
                Component::CurDir => {}
                other => at.push(other),
            }
        }
        self.in_project(as_bytes(&at)).is_none()
    }

    fn has_new_install_script(&self, change: &Change) -> bool {
        let scripts = |data| {
            let text = self.overlay.read_data(data, LARGEST_MANIFEST).ok()??;
            let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text);
            let manifest: serde_json::Value = serde_json::from_slice(text).ok()?;
            let scripts = NPM_INSTALL_SCRIPTS.iter().map(|&name| manifest["scripts"][name].clone());
            Some(scripts.collect::<Vec<_>>())
        };
        let old = change.old_data.as_ref().and_then(scripts).unwrap_or_default();
        change.new_data.as_ref().and_then(scripts).is_none_or(|new| {
            new.iter().enumerate().any(|(at, new)| !new.is_null() && old.get(at) != Some(new))
        })
    }
}
