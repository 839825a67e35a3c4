//! Shows the programs on PATH with what they need beside them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use review::repository::read_small_file;
use vfs::View;

use super::{ViewInputs, places, show_existing};

/// What an installation keeps beside its `bin`.
const BESIDE_BIN: &[&str] = &["lib", "lib64", "libexec", "include", "pyvenv.cfg"];
/// The folders in which a version manager keeps what it has installed.
const VERSION_FOLDERS: [&str; 3] = ["versions", "installs", "tools"];
const MANAGERS_PARTS: [&str; 4] = ["plugins", "shims", "version", "versions"];
/// The usual names of a project's Python environment.
const ENVIRONMENTS: [&str; 4] = [".venv", "venv", ".env", "env"];
/// The most versions of one manager that are looked at.
const MAX_VERSIONS: usize = 256;

pub(super) fn show(view: &mut View, inputs: &ViewInputs) {
    let path = inputs.variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let folders: BTreeSet<PathBuf> =
        std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect();
    let mut finder =
        ProgramFinder { view, inputs, prefixes: BTreeSet::new(), has_version_files: false };
    for folder in &folders {
        finder.show_folder(folder);
    }
    for program in inputs.programs {
        finder.show_program(program, true);
    }
    for folder in inputs.project_folders() {
        ENVIRONMENTS.iter().for_each(|name| finder.show_environment(&folder.join(name)));
    }
}

/// Whether `prefix` is recognisably an installation of Python, Node.js or Ruby.
fn is_interpreter(prefix: &Path) -> bool {
    let libraries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let is_python = |entry: &std::fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(b"py")
            && entry.path().join("os.py").exists()
    };
    ["pyvenv.cfg", "include/node", "lib/ruby"].iter().any(|mark| prefix.join(mark).exists())
        || libraries.take(16 * MAX_VERSIONS).any(|entry| is_python(&entry))
}

struct ProgramFinder<'a> {
    view: &'a mut View,
    inputs: &'a ViewInputs<'a>,
    /// The installations already shown.
    prefixes: BTreeSet<PathBuf>,
    has_version_files: bool,
}

impl ProgramFinder<'_> {
    fn show_folder(&mut self, folder: &Path) {
        // The distribution's folders are large, and their links stay within the system.
        if ["/bin", "/sbin", "/usr/bin", "/usr/sbin"].iter().any(|known| folder == Path::new(known))
        {
            return;
        }
        let project = self.inputs.project;
        if self.inputs.is_named_in_project(folder) {
            // It may be a symlink that a guest made.
            if !folder.canonicalize().is_ok_and(|real| real.starts_with(project)) {
                return;
            }
        } else if !places::is_in_system(folder) {
            if self.inputs.is_too_wide(folder) {
                return;
            }
            self.view.show(folder);
            self.show_installation(folder);
            self.show_manager(folder);
        }
        let Ok(entries) = folder.read_dir() else { return };
        for entry in entries.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                && entry.path().read_link().is_ok_and(|target| target.components().count() > 1)
            {
                self.show_program(&entry.path(), false);
            }
        }
    }

    /// If `folder` has the shims or the program of a version manager, shows that manager.
    fn show_manager(&mut self, folder: &Path) {
        let is_managers = folder.ends_with("shims") || folder.ends_with("bin");
        let Some(root) = folder.parent().filter(|_| is_managers) else { return };
        // A `tools` beside a `bin` says nothing.
        let names = &VERSION_FOLDERS[..if folder.ends_with("shims") { 3 } else { 1 }];
        let Some(versions) = names.iter().find_map(|name| root.join(name).read_dir().ok()) else {
            return;
        };
        if self.inputs.is_too_wide(root) || root.ends_with(".local") {
            return;
        }
        if folder.ends_with("shims") {
            self.view.show(root);
        } else {
            // Other tools have such a pair too, beside their keys.
            MANAGERS_PARTS.iter().for_each(|name| show_existing(self.view, root.join(name)));
        }
        // A version may be a link to an installation elsewhere.
        for version in versions.flatten().take(MAX_VERSIONS).map(|entry| entry.path()) {
            if version.is_symlink() && version.join("bin").is_dir() {
                self.show_installation(&version.join("bin"));
            }
        }
        if folder.ends_with("shims") && !std::mem::replace(&mut self.has_version_files, true) {
            for above in self.inputs.project.ancestors().skip(1).chain(self.inputs.home) {
                places::VERSION_FILES
                    .iter()
                    .for_each(|it| show_existing(self.view, above.join(it)));
            }
        }
    }

    /// Shows the interpreter of a Python environment, and the environment if that is a symlink.
    fn show_environment(&mut self, folder: &Path) {
        let Some(settings) = read_small_file(&folder.join("pyvenv.cfg")) else { return };
        if folder.is_symlink() {
            self.show_installation(&folder.join("bin"));
            self.view.hide_env_files(folder);
        }
        self.show_program(&folder.join("bin/python"), false);
        // One that has a copy of the program still needs its library.
        let settings = String::from_utf8_lossy(&settings);
        let home = settings.lines().find_map(|line| line.strip_prefix("home = ")).map(Path::new);
        let is_fit = |bin: &&Path| bin.is_absolute() && !places::is_in_system(bin);
        if let Some(bin) =
            home.filter(is_fit).filter(|bin| bin.parent().is_some_and(is_interpreter))
        {
            self.show_installation(bin);
        }
    }

    /// What a link in the project leads to is shown alone, unless that is an interpreter, a package
    /// or the command that the user has named.
    fn show_program(&mut self, program: &Path, is_named: bool) {
        let Ok(target) = program.canonicalize() else { return };
        let is_target_shown =
            places::is_in_system(&target) || target.starts_with(self.inputs.project);
        if is_target_shown && places::is_in_system(program) {
            return;
        }
        let Ok(metadata) = target.metadata() else { return };
        // A link in the project may be a guest's, and on some filesystems every file has the
        // mode of a program.
        let is_installed = metadata.mode() & 0o111 != 0
            && target.parent().is_some_and(|folder| folder.ends_with("bin"));
        let is_projects = self.inputs.is_named_in_project(program);
        if !metadata.is_file() || !is_installed && is_projects {
            return;
        }
        self.view.show(program);
        if is_target_shown {
            return;
        }
        if let Some(packages) = target.ancestors().filter(|a| a.ends_with("node_modules")).last() {
            self.view.show(packages);
        } else if let Some(folder) = target.parent()
            && (is_named || !is_projects || folder.parent().is_some_and(is_interpreter))
        {
            self.show_installation(folder);
        }
    }

    /// If `bin` is an installation's program folder, shows it with its libraries.
    fn show_installation(&mut self, bin: &Path) {
        let Some(prefix) = bin.parent().filter(|_| bin.ends_with("bin")) else { return };
        if !self.prefixes.insert(prefix.to_owned()) || self.inputs.is_too_wide(prefix) {
            return;
        }
        self.view.show(bin);
        for name in BESIDE_BIN {
            show_existing(self.view, prefix.join(name));
        }
        // `~/.local/share` holds every application's data.
        if !prefix.ends_with(".local") {
            show_existing(self.view, prefix.join("share"));
        }
        // Conda's programs keep their settings and certificates there too.
        if prefix.join("conda-meta").exists() {
            ["etc", "ssl"].iter().for_each(|name| show_existing(self.view, prefix.join(name)));
        }
        self.show_environment(prefix);
    }
}
