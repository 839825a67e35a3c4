//! Which changes a plain commit holds back, and which it marks.
//!
//! A change is held back if the host would later run it without being asked, and marked if the
//! host would run it in the ordinary course of work.

mod commands;
mod git_config;
mod names;
mod route;
mod search_path;
mod survey;

use std::cell::RefCell;
use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub use self::names::is_hook;
use self::names::is_one_of;
use self::search_path::SearchPath;
use self::survey::Survey;
use super::{Change, ChangeKind, Overlay, Version};
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, names, split};

/// What the guard needs to know of the host.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    /// The folders on the host's PATH.
    pub path_folders: Vec<PathBuf>,
    /// usrun's policy files.
    pub held: Vec<PathBuf>,
    /// Whether the project is this user's own. If it is a service's client's, git is never run on
    /// it, and the home folder has no bearing.
    pub is_users_project: bool,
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
        Envrc = "envrc", "run by the shell on entering the folder, or in place of a command";
        HomeSettings = "home-settings", "settings in the home folder";
        HiddenPath = "hidden-path", "a path that is hidden from the sandbox";
        Hidden = "hidden", "would overwrite, delete or expose a hidden file, or lose a credential that was redacted (--show shows it whole)";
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

const MARKED_NAMES: &[(Mark, &[&str])] = &[
    (Mark::CiWorkflow, &[".gitlab-ci.yml", ".travis.yml", "Jenkinsfile", "azure-pipelines.yml"]),
    (Mark::InstallScript, &["setup.py", "binding.gyp", "sitecustomize.py", ".pnpmfile.cjs"]),
    (Mark::BuildScript, &["build.rs"]),
];
const CI_FOLDERS: &[&str] =
    &[".github/workflows", ".github/actions", ".forgejo/workflows", ".circleci", ".buildkite"];
const NPM_INSTALL_SCRIPTS: &[&str] = &["preinstall", "install", "postinstall", "prepare"];
const LARGEST_MANIFEST: u64 = 1 << 20;

/// What is to be at a path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Folder,
    Symlink,
    Program,
    Data,
}

impl Shape {
    fn of(new: &Version) -> Shape {
        match new.kind {
            Kind::Directory => Shape::Folder,
            Kind::Symlink => Shape::Symlink,
            _ if new.mode & 0o111 != 0 => Shape::Program,
            _ => Shape::Data,
        }
    }
}

pub(super) struct Inspector<'a> {
    overlay: &'a Overlay,
    /// The project, and its git folder if that lies elsewhere.
    project: Vec<PathBuf>,
    policy_files: Vec<PathBuf>,
    search_path: SearchPath,
    home: Option<PathBuf>,
    is_users_project: bool,
    /// Made when it is first needed.
    survey: RefCell<Option<Survey>>,
    last_git_dir: RefCell<Option<Arc<Path>>>,
}

impl<'a> Inspector<'a> {
    pub fn new(overlay: &'a Overlay, guard: &Guard) -> Inspector<'a> {
        let top = &overlay.view.project;
        let git_folder = overlay.outside_git_folder();
        let resolved = |path: &PathBuf| [Some(path.clone()), path.canonicalize().ok()];
        Inspector {
            overlay,
            project: [top.clone()].into_iter().chain(git_folder).collect(),
            policy_files: guard.held.iter().flat_map(resolved).flatten().collect(),
            search_path: SearchPath::new(&guard.path_folders),
            home: std::env::home_dir().and_then(|home| home.canonicalize().ok()),
            is_users_project: guard.is_users_project,
            survey: RefCell::default(),
            last_git_dir: RefCell::default(),
        }
    }

    pub fn judge(&self, change: &mut Change) {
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
            .or((crosses || replaces_top).then_some(Hold::OutsideProject))
            .or_else(|| self.hold(change))
            .or_else(|| self.hold_by_path(as_bytes(from?)).filter(|&hold| hold == Hold::Policy));
        change.mark = self.mark(change);
    }

    /// The part of `path` below the project.
    fn in_project<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        self.project.iter().find_map(|top| below(path, as_bytes(top)))
    }

    fn git_dir(&self, path: &[u8]) -> Option<Arc<Path>> {
        if let Some(last) = &*self.last_git_dir.borrow()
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
        Some(Arc::clone(self.last_git_dir.borrow_mut().insert(found.into())))
    }

    fn hold(&self, change: &Change) -> Option<Hold> {
        let path = as_bytes(&change.path);
        match change.new.as_ref().map(Shape::of) {
            // Taking a hook or a setting away runs nothing, but a policy may be a restriction.
            None => self.hold_by_path(path).filter(|&hold| hold == Hold::Policy),
            Some(Shape::Folder) => self.hold_of_folder(path),
            Some(shape) => self.hold_as(path, shape),
        }
        .or_else(|| {
            (change.old.is_none() && self.overlay.lower.hides(path)).then_some(Hold::HiddenPath)
        })
    }

    /// Why a file or a symlink at `path` would be held, whatever it is. It need not exist.
    pub fn hold_by_path(&self, path: &[u8]) -> Option<Hold> {
        // Whatever holds a file holds a symlink, which can also stand in for a folder.
        self.hold_as(path, Shape::Symlink)
    }

    /// The same for a folder, which is held only if all below it is.
    pub fn hold_of_folder(&self, path: &[u8]) -> Option<Hold> {
        self.hold_as(path, Shape::Folder)
    }

    fn hold_as(&self, path: &[u8], shape: Shape) -> Option<Hold> {
        if let Some(hold) = self.hold_by_name(path) {
            return Some(hold);
        }
        let top = &self.project[0];
        let relative = below(path, as_bytes(top))?;
        let is_held_link = |link: &Path| {
            let shadows = self.search_path.is_shadowed_by(as_bytes(link)) && link.is_file();
            self.hold_by_name(as_bytes(link)).or(shadows.then_some(Hold::Envrc))
        };
        let mut survey = self.survey.borrow_mut();
        let survey = survey.get_or_insert_with(|| {
            let git = self.search_path.find_outside("git", top).filter(|_| self.is_users_project);
            let home = self.home.as_deref().filter(|_| self.is_users_project);
            let mut survey = Survey::new(top, home, git);
            survey.explore(self.project.get(1).map(PathBuf::as_path), &is_held_link);
            survey
        });
        survey.reach(path, &is_held_link);
        let is_work_tree = |folder: &Path| {
            self.overlay.guest_file_at(as_bytes(&folder.join(".git"))).is_ok_and(|it| it.is_some())
        };
        let (folder, name) = split(path);
        let shadows = || {
            matches!(shape, Shape::Program | Shape::Symlink)
                && self.search_path.has(folder)
                && (survey.programs.contains(name) || self.search_path.is_shadowed_by(path))
        };
        let as_folder = || {
            let by_name = names::held_inside(name).next().map(|(_, hold)| hold);
            let by_name = by_name.filter(|_| !names(relative).any(names::is_opaque));
            by_name.or_else(|| self.search_path.passes(path).then_some(Hold::Envrc))
        };
        (survey.verdict(path, shape != Shape::Folder, is_work_tree))
            .or_else(|| shadows().then_some(Hold::Envrc))
            .or_else(|| (shape == Shape::Symlink).then(as_folder).flatten())
    }

    fn hold_by_name(&self, path: &[u8]) -> Option<Hold> {
        if self.policy_files.iter().any(|file| below(path, as_bytes(file)).is_some()) {
            return Some(Hold::Policy);
        }
        let relative = self.in_project(path)?;
        if self.home.as_ref() == self.project.first() && relative.starts_with(b".") {
            return (below(relative, b".git").is_none()).then_some(Hold::HomeSettings);
        }
        names::hold(relative)
    }

    fn mark(&self, change: &Change) -> Option<Mark> {
        let new = change.new.as_ref().filter(|new| new.kind != Kind::Directory)?;
        let (folder, name) = split(as_bytes(&change.path));
        let is_program = Shape::of(new) != Shape::Data;
        let is_in = |known: &&str| as_path(folder).ancestors().any(|above| above.ends_with(known));
        if is_program && self.search_path.has(folder) {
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
