//! Git's ignore rules, on the guest's files or on the host's. See gitignore(5).

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;
use review::repository::{common_folder, git_folder, read_small_file};

/// What one folder adds.
struct Folder {
    /// The last that matches decides.
    patterns: Vec<Pattern>,
    path_length: usize,
    /// The next folder up with patterns, short of leaving the work tree.
    above: Option<usize>,
}

/// The rules of one side, read as they are needed.
pub(crate) struct Rules<'a, 'r> {
    project: &'a Path,
    read: &'r dyn Fn(&Path) -> Option<Vec<u8>>,
    /// Gives the text of the user's own ignore file.
    global: &'r dyn Fn() -> Option<Vec<u8>>,
    /// Only those with patterns, so that depth alone costs nothing.
    folders: Vec<Folder>,
    /// For each folder, the nearest of those at or above it.
    nearest: HashMap<&'a Path, Option<usize>>,
    ignored_folders: HashMap<&'a Path, Option<&'a Path>>,
}

impl<'a, 'r> Rules<'a, 'r> {
    pub(crate) fn new(
        project: &'a Path,
        read: &'r dyn Fn(&Path) -> Option<Vec<u8>>,
        global: &'r dyn Fn() -> Option<Vec<u8>>,
    ) -> Self {
        let (folders, nearest, ignored_folders) = Default::default();
        Rules { project, read, global, folders, nearest, ignored_folders }
    }

    /// The topmost of `path` and its folders that is ignored.
    pub(crate) fn ignored_part(&mut self, path: &'a Path, is_folder: bool) -> Option<&'a Path> {
        let project = self.project;
        let is_below = |folder: &&Path| folder.as_os_str().len() > project.as_os_str().len();
        let folders = path.ancestors().skip(1).take_while(is_below);
        let unknown: Vec<&Path> =
            folders.take_while(|folder| !self.ignored_folders.contains_key(folder)).collect();
        for folder in unknown.into_iter().rev() {
            let verdict = self.judge(folder, true);
            self.ignored_folders.insert(folder, verdict);
        }
        Some(path).filter(is_below).and_then(|path| self.judge(path, is_folder))
    }

    /// The verdict on a path whose folders have had theirs.
    fn judge(&mut self, path: &'a Path, is_folder: bool) -> Option<&'a Path> {
        if let Some(Some(above)) = self.ignored_folders.get(path.parent()?) {
            return Some(above);
        } else if path.ends_with(".gitignore") {
            return None;
        }
        let bytes = path.as_os_str().as_bytes();
        let name_length = path.file_name()?.len();
        let mut next = self.nearest(path.parent()?);
        while let Some(Folder { patterns, path_length, above }) = next.map(|at| &self.folders[at]) {
            let relative = &bytes[*path_length..];
            let relative = relative.strip_prefix(b"/").unwrap_or(relative);
            let matches = |pattern: &&Pattern| {
                let (name, mode) =
                    (Some(relative.len() - name_length), Mode::NO_MATCH_SLASH_LITERAL);
                pattern.matches_repo_relative_path(
                    relative.into(),
                    name.filter(|&at| at > 0),
                    Some(is_folder),
                    Case::Sensitive,
                    mode,
                )
            };
            match patterns.iter().rev().find(matches) {
                Some(pattern) => return (!pattern.is_negative()).then_some(path),
                None => next = *above,
            }
        }
        None
    }

    fn nearest(&mut self, folder: &'a Path) -> Option<usize> {
        if let Some(&known) = self.nearest.get(folder) {
            return known;
        }
        let (path_length, (patterns, is_top)) = (folder.as_os_str().len(), self.load(folder));
        let goes_on = !is_top && path_length > self.project.as_os_str().len();
        let mut nearest = folder.parent().filter(|_| goes_on).and_then(|above| self.nearest(above));
        if !patterns.is_empty() {
            let above = nearest.replace(self.folders.len());
            self.folders.push(Folder { patterns, path_length, above });
        }
        self.nearest.insert(folder, nearest);
        nearest
    }

    /// A folder's patterns, and whether it is the top of a work tree.
    fn load(&self, folder: &Path) -> (Vec<Pattern>, bool) {
        let hosts = git_folder(folder);
        let is_top = hosts.is_some() || (self.read)(&folder.join(".git/HEAD")).is_some();
        let mut texts = Vec::new();
        if is_top {
            let linked = || read_small_file(&common_folder(&hosts?).join("info/exclude"));
            texts.extend([
                (self.global)(),
                (self.read)(&folder.join(".git/info/exclude")).or_else(linked),
            ]);
        }
        texts.push((self.read)(&folder.join(".gitignore")));
        let patterns = texts.iter().flatten().flat_map(|text| gix_ignore::parse(text, false));
        (patterns.map(|(pattern, ..)| pattern).collect(), is_top)
    }
}
