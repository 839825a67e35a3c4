//! A tenant's projects: the only folders of the host that its commits reach.
//!
//! A named one lasts until it is deleted. An unnamed one belongs to a sandbox and its forks.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use usrun::changes::renamed_from;
use usrun::host::remove_tree;
use usrun::text::display;
use usrun::{Change, Context, Kind, Result};

use super::new_id;
use crate::folders::{make_private_folder, names_in};
use crate::server::problem::{Outcome, Problem};

/// No name that a tenant can give starts with this.
const UNNAMED: char = '_';

pub(in crate::server) struct Projects {
    folder: PathBuf,
    /// Held while one is made under a name, or removed.
    pub(super) mutex: tokio::sync::Mutex<()>,
}

pub(super) fn is_named(project: &str) -> bool {
    !project.starts_with(UNNAMED)
}

pub(super) fn unnamed() -> String {
    format!("{UNNAMED}{}", new_id())
}

impl Projects {
    pub(super) fn open(folder: PathBuf) -> Result<Projects> {
        make_private_folder(&folder)?;
        Ok(Projects { folder, mutex: Default::default() })
    }

    pub(super) fn path(&self, project: &str) -> PathBuf {
        self.folder.join(project)
    }

    pub(in crate::server) fn named(&self) -> Result<Vec<String>> {
        Ok(names_in(&self.folder)?.into_iter().filter(|name| is_named(name)).collect())
    }

    /// Makes a project, empty or as a copy of `template`. It appears whole or not at all.
    pub(super) fn make(&self, project: &str, template: Option<&Path>) -> Result<()> {
        let path = self.path(project);
        let Some(template) = template else { return fs::create_dir(&path).at("create", &path) };
        let draft = self.path(&unnamed());
        let made = copy_tree(template, &draft).and_then(|()| fs::rename(&draft, &path));
        made.at("copy the template", template).inspect_err(|_| _ = remove_tree(&draft))
    }

    /// Removes a project. It is renamed first, so that an interruption leaves no half of it under
    /// its name.
    pub(super) fn remove(&self, project: &str) -> Result<()> {
        let path = self.path(project);
        let renamed_path = self.path(&unnamed());
        match fs::rename(&path, &renamed_path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            renamed => renamed.at("remove", path)?,
        }
        remove_tree(&renamed_path)
    }

    pub(super) fn remove_unnamed(&self, is_used: impl Fn(&str) -> bool) -> Result<()> {
        let names = names_in(&self.folder)?;
        let mut unused = names.iter().filter(|name| !is_named(name) && !is_used(name));
        unused.try_for_each(|name| self.remove(name))
    }
}

/// Copies folders, files and symlinks. The copies are writable, even of a read-only mount's.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        let found = from.symlink_metadata()?;
        let with = |bits| Permissions::from_mode(found.mode() & 0o777 | bits);
        if found.is_symlink() {
            symlink(from.read_link()?, to)?;
        } else if found.is_file() {
            let mut copy = File::create_new(to)?;
            io::copy(&mut File::open(from)?, &mut copy)?;
            copy.set_permissions(with(0o600))?;
            copy.set_modified(found.modified()?)?;
        } else if found.is_dir() {
            fs::create_dir(&to)?;
            fs::set_permissions(&to, with(0o700))?;
            for entry in from.read_dir()? {
                let name = entry?.file_name();
                pending.push((from.join(&name), to.join(&name)));
            }
        }
    }
    Ok(())
}

/// Refuses a commit that would write or lead outside `project`, or put files out of reach.
///
/// On the command line the user may release such changes. A tenant may not.
pub(super) fn check_committable(project: &Path, changes: &[Change]) -> Outcome<()> {
    for change in changes.iter().filter(|change| change.in_project || *change.path == *project) {
        let mut paths = renamed_from(change).into_iter().chain([&*change.path]);
        let is_folder = change.new.as_ref().is_some_and(|new| new.kind == Kind::Directory);
        let problem = match &change.new {
            _ if *change.path == *project && !is_folder => {
                "is the project's own folder, which must stay one; make it again, or discard"
            }
            _ if !paths.all(|path| path.starts_with(project)) => {
                "reaches outside the project; copy such a file rather than move it"
            }
            Some(new) if new.kind == Kind::Directory && new.mode & 0o500 != 0o500 => {
                "is a folder that its owner cannot list; run chmod u+rx on it"
            }
            Some(new) if new.kind == Kind::File && new.mode & 0o400 == 0 => {
                "is a file that its owner cannot read; run chmod u+r on it"
            }
            _ => continue,
        };
        let path = display(&change.path);
        return Err(Problem::conflict(format!("nothing was committed: {path} {problem}")));
    }
    Ok(())
}
