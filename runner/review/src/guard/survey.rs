//! Finding the files of the project that the host runs under another name: through a symlink, or
//! because a git setting names them.
//!
//! It looks at the host as it is, from the project's top down and within bounds. Past those, it
//! still looks at the folders above each path that it is asked about.

use std::cell::Cell;
use std::collections::VecDeque;
use std::path::{Component, Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use vfs::bytes_path::{as_bytes, as_path, below, names, split};
use vfs::view::Route;

use super::commands::{Named, named_by};
use super::git_config::{self, Setting};
use super::route::stops;
use super::{Hold, names as known};

/// How much of the project is looked at unasked.
const MOST_FOLDERS: usize = 10_000;
const MOST_ENTRIES: usize = 200_000;
const MOST_REPOSITORIES: usize = 64;
/// How many names of one folder are read, and how many symlinks are remembered.
const LONGEST_LISTING: usize = 50_000;
const MOST_LINKS: usize = 20_000;
/// How many names are resolved in all, and how long a chain of held symlinks is followed. Past
/// either, the whole project is held.
const MOST_RESOLVED_NAMES: usize = 50_000;
const LONGEST_CHAIN: usize = 40;
/// How many includes of one repository are read although their condition does not hold now.
const MOST_DORMANT_INCLUDES: usize = 16;

/// How much of a path is held.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reach {
    /// The path and all below it.
    Tree,
    /// The path, unless it is a folder. A symlink there could redirect what lies below.
    File,
    /// The files in it that have a hook's name.
    Hooks,
}

pub struct Survey {
    project: PathBuf,
    home: Option<PathBuf>,
    git: Option<PathBuf>,
    held: FxHashMap<Reach, FxHashMap<Vec<u8>, Hold>>,
    /// No held path is longer.
    longest: usize,
    /// The project's relative settings, which hold in any worktree or repository inside it too.
    relative: Vec<(PathBuf, Reach, Hold)>,
    /// The programs that settings look for on PATH.
    pub programs: FxHashSet<Vec<u8>>,
    /// The symlinks that have not been found to be held.
    links: Vec<PathBuf>,
    examined: FxHashSet<Vec<u8>>,
    entries: usize,
    repositories: usize,
    resolved_names: Cell<usize>,
}

impl Survey {
    /// `git` is the program to ask for settings, if one may be run.
    pub fn new(project: &Path, home: Option<&Path>, git: Option<PathBuf>) -> Survey {
        Survey {
            project: project.to_owned(),
            home: home.map(Path::to_owned),
            git,
            held: FxHashMap::default(),
            longest: 0,
            relative: Vec::new(),
            programs: ["git", "usrun"].into_iter().map(Vec::from).collect(),
            links: Vec::new(),
            examined: FxHashSet::default(),
            entries: 0,
            repositories: 0,
            resolved_names: Cell::new(0),
        }
    }

    /// Looks at the project, and at what leads into it from outside. `is_held` says why a symlink
    /// is held for its place alone.
    pub fn explore(&mut self, git_folder: Option<&Path>, is_held: &impl Fn(&Path) -> Option<Hold>) {
        let project = self.project.clone();
        self.read_settings(&project);
        git_folder.inspect(|folder| self.follow_hooks(&folder.join("hooks")));
        if let Some(home) = self.home.clone() {
            let is_dotted = |link: &PathBuf| split(as_bytes(link)).1.starts_with(b".");
            let links = links_in(&home).filter(is_dotted).chain(links_in(&home.join(".config")));
            links.for_each(|link| self.hold(&link, Reach::Tree, Hold::HomeSettings));
            for file in git_config::global_files(&home) {
                self.hold(&file, Reach::File, Hold::GitCommandSetting);
            }
            // Shells and agents also read the folders above the one that they are in.
            for link in project.ancestors().skip(1).flat_map(links_in) {
                if let Some(hold) = known::hold(split(as_bytes(&link)).1) {
                    self.hold(&link, Reach::Tree, hold);
                }
            }
        }
        let mut pending = VecDeque::from([project]);
        while let Some(folder) = pending.pop_front()
            && self.examined.len() < MOST_FOLDERS
            && self.entries < MOST_ENTRIES
        {
            pending.extend(self.examine(&folder, self.repositories < MOST_REPOSITORIES));
        }
        self.follow_links(is_held);
    }

    /// Looks at the folders above `path` that the bounds left out.
    pub fn reach(&mut self, path: &[u8], is_held: &impl Fn(&Path) -> Option<Hold>) {
        let top = as_bytes(&self.project).to_vec();
        let missed: Vec<&[u8]> = folders_above(path)
            .take_while(|folder| below(folder, &top).is_some() && !self.examined.contains(*folder))
            .collect();
        let known_links = self.links.len();
        let mut is_opaque =
            missed.last().is_some_and(|first| names(&first[top.len()..]).any(known::is_opaque));
        for folder in missed.into_iter().rev() {
            is_opaque |= folder.len() > top.len() && known::is_opaque(split(folder).1);
            if is_opaque {
                self.examined.insert(folder.to_vec());
            } else {
                self.examine(as_path(folder), true);
            }
        }
        if self.links.len() > known_links {
            let earlier: Vec<PathBuf> = self.links.drain(..known_links).collect();
            self.follow_links(is_held);
            self.links.extend(earlier);
        }
    }

    /// Notes a folder's symlinks and its repository, and returns the folders to go on with.
    fn examine(&mut self, folder: &Path, may_ask_git: bool) -> Vec<PathBuf> {
        let mut subfolders = Vec::new();
        let (mut is_repository, mut is_cache) = (false, false);
        for entry in folder.read_dir().into_iter().flatten().flatten().take(LONGEST_LISTING) {
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            self.entries += 1;
            is_repository |= name == ".git";
            is_cache |= name == "CACHEDIR.TAG";
            if kind.is_symlink() && self.links.len() < MOST_LINKS {
                self.links.push(entry.path());
            } else if kind.is_dir() && !known::is_opaque(name.as_encoded_bytes()) {
                subfolders.push(entry.path());
            }
        }
        if is_repository && folder != self.project {
            if !may_ask_git {
                return Vec::new();
            }
            self.read_settings(folder);
        }
        self.examined.insert(as_bytes(folder).to_vec());
        // A build's output can be most of a project.
        if is_cache && folder != self.project { Vec::new() } else { subfolders }
    }

    /// Holds the target of each held symlink. That may be a folder with more of them.
    fn follow_links(&mut self, is_held: &impl Fn(&Path) -> Option<Hold>) {
        for link in self.links.clone() {
            for (pattern, hold) in known::held_inside(split(as_bytes(&link)).1) {
                self.hold(&link.join(pattern.replace('*', "")), Reach::Tree, hold);
            }
        }
        for _ in 0..LONGEST_CHAIN {
            let count = self.links.len();
            for link in std::mem::take(&mut self.links) {
                match is_held(&link).or_else(|| self.look_up(as_bytes(&link), false)) {
                    Some(hold) => self.hold(&link, Reach::Tree, hold),
                    None => self.links.push(link),
                }
            }
            if self.links.len() == count {
                return;
            }
        }
        self.hold_all(&self.project.clone(), "its symlinks lead too far");
    }

    /// What cannot be judged is not let through.
    fn hold_all(&mut self, top: &Path, cause: &str) {
        if self.look_up(as_bytes(top), false).is_none() {
            tracing::warn!("all changes in {top:?} are held back, because {cause}");
            self.insert(top, Reach::Tree, Hold::GitCommandSetting);
        }
    }

    fn route(&mut self, path: &Path) -> Route {
        let count = &self.resolved_names;
        let route = Route::through(path, |name| match count.replace(count.get() + 1) {
            ..MOST_RESOLVED_NAMES => name.read_link(),
            _ => Err(std::io::ErrorKind::QuotaExceeded.into()),
        });
        if count.get() > MOST_RESOLVED_NAMES {
            self.hold_all(&self.project.clone(), "it has too many symlinks to follow");
        }
        route
    }

    fn follow_hooks(&mut self, folder: &Path) {
        if folder.is_symlink() {
            self.hold_hooks(folder);
        }
        links_in(folder).for_each(|link| self.hold(&link, Reach::File, Hold::GitHook));
    }

    fn hold_hooks(&mut self, folder: &Path) {
        // A hook may read any file beside it, but a whole work tree is not held for that.
        let is_work_tree = folder.join(".git").exists() || self.route(folder).end == self.project;
        self.hold(folder, if is_work_tree { Reach::Hooks } else { Reach::Tree }, Hold::GitHook);
    }

    fn read_settings(&mut self, top: &Path) {
        self.repositories += 1;
        self.follow_hooks(&top.join(".git/hooks"));
        let Some(git) = self.git.clone() else { return };
        let mut files = VecDeque::from([None]);
        let mut origins = FxHashSet::default();
        for _ in 0..=MOST_DORMANT_INCLUDES {
            let Some(file): Option<Option<PathBuf>> = files.pop_front() else { break };
            let settings = match git_config::list(&git, top, file.as_deref()) {
                Ok(settings) => settings,
                Err(error) => {
                    return self.hold_all(top, &format!("git cannot list its settings: {error}"));
                }
            };
            for origin in settings.iter().filter_map(|setting| setting.origin.as_ref()) {
                if origins.insert(origin.clone()) {
                    self.note_origin(origin);
                }
            }
            for setting in &settings {
                // Checking out a branch, or adding a remote, can bring these into force.
                let may_wake = ["includeif.onbranch:", "includeif.hasconfig:"]
                    .iter()
                    .any(|condition| setting.key.starts_with(condition));
                let included = self
                    .note_setting(top, setting)
                    .filter(|file| may_wake && file.is_file() && origins.insert(file.clone()));
                files.extend(included.map(Some));
            }
        }
    }

    /// A file of settings may be a symlink into the project, or a submodule's with its hooks.
    fn note_origin(&mut self, origin: &Path) {
        if !self.route(origin).end.iter().any(|name| name == ".git") {
            self.hold(origin, Reach::File, Hold::GitCommandSetting);
        }
        if origin.ends_with("config") && origin.with_file_name("HEAD").exists() {
            self.follow_hooks(&origin.with_file_name("hooks"));
        }
    }

    /// Returns the file that the setting includes, if it does.
    fn note_setting(&mut self, top: &Path, setting: &Setting) -> Option<PathBuf> {
        for named in named_by(&setting.key, &setting.value) {
            match named {
                Named::Include(path) => {
                    let beside = setting.origin.as_deref().and_then(Path::parent).unwrap_or(top);
                    let file = beside.join(self.expand(&path));
                    self.hold(&file, Reach::File, Hold::GitCommandSetting);
                    return Some(file);
                }
                Named::Hooks(path) => {
                    let folder = self.note_relative(top, &path, Reach::Hooks, Hold::GitHook);
                    self.hold_hooks(&folder);
                    self.follow_hooks(&folder);
                }
                Named::File(path) => {
                    let file = self.note_relative(top, &path, Reach::File, Hold::GitCommandSetting);
                    self.hold(&file, Reach::File, Hold::GitCommandSetting);
                }
                Named::Program(name) => _ = self.programs.insert(name),
            }
        }
        None
    }

    /// Returns the path that a setting's `path` stands for in the work tree at `top`.
    fn note_relative(&mut self, top: &Path, path: &[u8], reach: Reach, hold: Hold) -> PathBuf {
        let path = self.expand(path);
        let mut parts = path.components().filter(|part| *part != Component::CurDir);
        if top == self.project && parts.clone().all(|part| matches!(part, Component::Normal(_))) {
            self.relative.push((parts.by_ref().collect(), reach, hold));
        }
        top.join(path)
    }

    /// Replaces a leading `~` or `~USER`, as git and the shell do.
    fn expand(&self, path: &[u8]) -> PathBuf {
        let Some(rest) = path.strip_prefix(b"~") else { return as_path(path).to_owned() };
        let mut parts = rest.splitn(2, |&byte| byte == b'/');
        let home = match parts.next().map(std::str::from_utf8) {
            Some(Ok("")) => self.home.clone(),
            Some(Ok(user)) => nix::unistd::User::from_name(user).ok().flatten().map(|it| it.dir),
            _ => None,
        };
        let rest = as_path(parts.next().unwrap_or_default());
        home.map_or_else(|| as_path(path).to_owned(), |home| home.join(rest))
    }

    /// Holds where `path` leads, and each symlink and folder on the way against being replaced.
    fn hold(&mut self, path: &Path, reach: Reach, hold: Hold) {
        let route = self.route(path);
        if reach == Reach::Hooks || !self.project.starts_with(&route.end) {
            self.insert(&route.end, reach, hold);
        }
        for stop in stops(&route) {
            let length = as_bytes(&self.project).len();
            let ways = stop.ancestors().take_while(|way| as_bytes(way).len() > length);
            // A `.git` file is judged by what it says.
            ways.filter(|way| !way.ends_with(".git"))
                .for_each(|way| self.insert(way, Reach::File, hold));
        }
    }

    fn insert(&mut self, path: &Path, reach: Reach, hold: Hold) {
        if path.starts_with(&self.project) {
            self.longest = self.longest.max(as_bytes(path).len());
            self.held.entry(reach).or_default().entry(as_bytes(path).to_vec()).or_insert(hold);
        }
    }

    fn look_up(&self, path: &[u8], is_file: bool) -> Option<Hold> {
        let get = |reach, path: &[u8]| self.held.get(&reach)?.get(path).copied();
        let (folder, name) = split(path);
        let near_top = &path[..path.len().min(self.longest + 1)];
        let mut trees = [path].into_iter().chain(folders_above(near_top));
        trees.find_map(|at| get(Reach::Tree, at)).or_else(|| {
            let hook = || get(Reach::Hooks, folder).filter(|_| known::is_hook(name));
            is_file.then(|| get(Reach::File, path).or_else(hook)).flatten()
        })
    }

    /// Why the host would run what is at `path`. `is_work_tree` says whether a folder is the top
    /// of one in the guest's tree.
    pub fn verdict(
        &self,
        path: &[u8],
        is_file: bool,
        is_work_tree: impl Fn(&Path) -> bool,
    ) -> Option<Hold> {
        let by_ending = |(ending, reach, hold): &(PathBuf, Reach, Hold)| {
            let (folder, name) = split(path);
            let named = match reach {
                Reach::Hooks => known::is_hook(name).then(|| as_path(folder))?,
                _ => as_path(path),
            };
            // The repository may come in a later commit, but one bare name is too common for that.
            let depth = named.ends_with(ending).then(|| ending.iter().count())?;
            let is_distinct = depth + usize::from(*reach == Reach::Hooks) > 1;
            (is_distinct || is_work_tree(named.ancestors().nth(depth)?)).then_some(*hold)
        };
        self.look_up(path, is_file)
            .or_else(|| self.relative.iter().filter(|_| is_file).find_map(by_ending))
    }
}

/// From the nearest up.
fn folders_above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |&at| (at != b"/").then(|| split(at).0)).skip(1)
}

fn links_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten().take(LONGEST_LISTING);
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_symlink())).map(|it| it.path())
}
