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
    /// Whether it is the top of a work tree, which the rules above it do not reach into.
    is_top: bool,
}

/// The rules of one side, read as they are needed.
pub(super) struct Rules<'a, 'r> {
    project: &'a Path,
    read: &'r dyn Fn(&Path) -> Option<Vec<u8>>,
    /// Gives the text of the user's own ignore file.
    global: &'r dyn Fn() -> Option<Vec<u8>>,
    folders: HashMap<&'a Path, Folder>,
    ignored_folders: HashMap<&'a Path, Option<&'a Path>>,
}

impl<'a, 'r> Rules<'a, 'r> {
    pub(super) fn new(
        project: &'a Path,
        read: &'r dyn Fn(&Path) -> Option<Vec<u8>>,
        global: &'r dyn Fn() -> Option<Vec<u8>>,
    ) -> Self {
        Rules { project, read, global, folders: HashMap::new(), ignored_folders: HashMap::new() }
    }

    /// The topmost of `path` and its folders that is ignored.
    pub(super) fn ignored_part(&mut self, path: &'a Path, is_folder: bool) -> Option<&'a Path> {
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
        let (project, bytes) = (self.project, path.as_os_str().as_bytes());
        let name_length = path.file_name()?.len();
        for folder in path
            .ancestors()
            .skip(1)
            .take_while(|it| it.as_os_str().len() >= project.as_os_str().len())
        {
            if !self.folders.contains_key(folder) {
                self.folders.insert(folder, self.load(folder));
            }
            let Folder { patterns, is_top } = &self.folders[folder];
            let relative = &bytes[folder.as_os_str().len()..];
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
                None if *is_top => break,
                None => {}
            }
        }
        None
    }

    fn load(&self, folder: &Path) -> Folder {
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
        Folder { patterns: patterns.map(|(pattern, ..)| pattern).collect(), is_top }
    }
}
