//! Shows the programs on PATH with what they need beside them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vfs::View;

use super::{ViewInputs, places, show_existing};

/// What an installation keeps beside its `bin`.
const BESIDE_BIN: &[&str] = &["lib", "lib64", "libexec", "include", "pyvenv.cfg"];

pub(super) fn show(view: &mut View, inputs: &ViewInputs) {
    let path = inputs.variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let folders: BTreeSet<PathBuf> =
        std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect();
    let mut finder = ProgramFinder { view, inputs, prefixes: BTreeSet::new() };
    for folder in &folders {
        finder.show_folder(folder);
    }
    for program in inputs.programs {
        finder.show_program(program);
    }
}

struct ProgramFinder<'a> {
    view: &'a mut View,
    inputs: &'a ViewInputs<'a>,
    /// The installations already shown.
    prefixes: BTreeSet<PathBuf>,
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
        }
        let Ok(entries) = folder.read_dir() else { return };
        for entry in entries.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                && entry.path().read_link().is_ok_and(|target| target.components().count() > 1)
            {
                self.show_program(&entry.path());
            }
        }
    }

    fn show_program(&mut self, program: &Path) {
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
        if !metadata.is_file() || !is_installed && self.inputs.is_named_in_project(program) {
            return;
        }
        self.view.show(program);
        if is_target_shown {
            return;
        }
        if let Some(packages) = target.ancestors().filter(|a| a.ends_with("node_modules")).last() {
            self.view.show(packages);
        } else if let Some(folder) = target.parent() {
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
        if prefix.join("pyvenv.cfg").exists() {
            self.show_program(&bin.join("python"));
        }
    }
}
