//! Lists the two sides of a mirror, less what it leaves out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use review::Seen;
use review::repository::{excludes_file, read_small_file};
use vfs::bytes_path::{as_bytes, as_path};
use vfs::{Kind, Stat, Time, host};

use crate::changes::Rules;
use crate::error::{Context, Result};

/// Larger files, and deeper ones, are left out.
const LARGEST_FILE: u64 = 256 << 20;
const MAX_DEPTH: usize = 64;
const LARGEST_RULES: u64 = 1 << 18;
/// How the names of the mirror's own files start.
pub(super) const OWN: &str = ".usrun-mirror";

/// Enough of a file's status to tell that it has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) kind: Kind,
    pub(super) mode: u32,
    pub(super) target: Option<PathBuf>,
    /// The inode number, size and time of a regular file. A rename does not change them.
    pub(super) data: Option<(u64, u64, Time)>,
}

impl Stamp {
    fn new(stat: &Stat, target: Option<PathBuf>) -> Stamp {
        let data = (stat.kind() == Kind::File).then_some((stat.ino, stat.size, stat.mtime));
        Stamp { kind: stat.kind(), mode: data.map_or(0, |_| stat.permissions()), target, data }
    }

    pub(super) fn of(seen: &Seen) -> Stamp {
        Stamp::new(seen.stat(), seen.target().map(|target| as_path(target).to_owned()))
    }

    pub(super) fn at(path: &Path) -> Option<Stamp> {
        let stat = host::stat_at(nix::fcntl::AT_FDCWD, as_bytes(path)).ok()?;
        Some(Stamp::new(
            &stat,
            (stat.kind() == Kind::Symlink).then(|| path.read_link().ok()).flatten(),
        ))
    }

    fn is_fit(&self) -> bool {
        matches!(self.kind, Kind::File | Kind::Directory | Kind::Symlink)
            && self.data.is_none_or(|(_, size, _)| size <= LARGEST_FILE)
    }

    /// Whether it is a symlink that may lead out of the tree in which it has the relative `path`.
    /// After a name, `..` could climb out of another symlink.
    pub(super) fn leads_out(&self, path: &Path) -> bool {
        self.target.as_ref().is_some_and(|target| {
            let parts = || target.components().filter(|part| *part != Component::CurDir);
            let ups = parts().take_while(|part| *part == Component::ParentDir).count();
            ups >= path.components().count()
                || !parts().skip(ups).all(|it| matches!(it, Component::Normal(_)))
        })
    }
}

/// Both sides, by relative path.
#[derive(Default)]
pub(super) struct Sides {
    pub(super) guest: BTreeMap<PathBuf, Seen>,
    pub(super) mirror: BTreeMap<PathBuf, Stamp>,
    /// The paths at which either side has something that is left out.
    pub(super) left_out: BTreeSet<PathBuf>,
}

pub(super) struct Scanner {
    project: PathBuf,
    global_rules: Option<Vec<u8>>,
    is_ignored: HashMap<(PathBuf, bool), bool>,
    /// The ignore files by which that was found.
    rule_files: Vec<Stamp>,
}

impl Scanner {
    pub(super) fn new(project: &Path) -> Scanner {
        let global_rules = excludes_file(project).and_then(|file| read_small_file(&file));
        Scanner {
            project: project.to_owned(),
            global_rules,
            is_ignored: HashMap::new(),
            rule_files: Vec::new(),
        }
    }

    pub(super) fn scan(&mut self, overlay: &review::Overlay, mirror: &Path) -> Result<Sides> {
        let sides = self.walk(overlay, mirror)?;
        let files = sides.guest.iter().filter(|(path, _)| path.ends_with(".gitignore"));
        let files: Vec<Stamp> = files.map(|(_, seen)| Stamp::of(seen)).collect();
        if std::mem::replace(&mut self.rule_files, files) == self.rule_files {
            return Ok(sides);
        }
        self.is_ignored.clear();
        self.walk(overlay, mirror)
    }

    fn walk(&mut self, overlay: &review::Overlay, mirror: &Path) -> Result<Sides> {
        let mut sides = Sides::default();
        let top = overlay.seen_at(&self.project)?.filter(|it| it.stat().kind() == Kind::Directory);
        let mut folders = vec![(PathBuf::new(), top, true)];
        while let Some((folder, guests, is_in_mirror)) = folders.pop() {
            let mut names = BTreeMap::<PathBuf, (Option<Seen>, Option<Stamp>)>::new();
            for (name, seen) in guests.map_or(Ok(Vec::new()), |it| overlay.seen_in(&it))? {
                names.entry(folder.join(OsStr::from_bytes(&name))).or_default().0 = Some(seen);
            }
            if is_in_mirror {
                // An error must not pass for an empty folder, which would delete the guest's files.
                for entry in mirror.join(&folder).read_dir().at("list", mirror.join(&folder))? {
                    let entry = entry.at("list", mirror.join(&folder))?;
                    names.entry(folder.join(entry.file_name())).or_default().1 =
                        Stamp::at(&entry.path());
                }
            }
            let is_folder = |(seen, stamp): &(Option<Seen>, Option<Stamp>)| {
                [seen.as_ref().map(|it| it.stat().kind()), stamp.as_ref().map(|it| it.kind)]
                    .map(|it| it == Some(Kind::Directory))
            };
            self.judge(
                overlay,
                names.iter().map(|(path, both)| (path, is_folder(both).contains(&true))),
            );
            for (path, both) in names {
                let [in_guest, in_mirror] = is_folder(&both);
                let (seen, stamp) = both;
                let name = path.file_name().unwrap_or_default();
                if self.is_ignored[&(path.clone(), in_guest || in_mirror)]
                    || name.eq_ignore_ascii_case(".git")
                    || name.as_bytes().starts_with(OWN.as_bytes())
                    || seen.is_none() && is_editors(name.as_bytes())
                    || seen.iter().map(Stamp::of).chain(stamp.clone()).any(|it| !it.is_fit())
                    || path.components().count() > MAX_DEPTH
                {
                    sides.left_out.insert(path);
                    continue;
                }
                if in_guest || in_mirror {
                    folders.push((path.clone(), seen.clone().filter(|_| in_guest), in_mirror));
                }
                sides.guest.extend(seen.map(|seen| (path.clone(), seen)));
                sides.mirror.extend(stamp.map(|stamp| (path, stamp)));
            }
        }
        Ok(sides)
    }

    /// Finds out whether git ignores those of these paths that are new.
    fn judge<'a>(
        &mut self,
        overlay: &review::Overlay,
        paths: impl Iterator<Item = (&'a PathBuf, bool)>,
    ) {
        let keys = paths.map(|(path, is_folder)| (path.clone(), is_folder));
        let new: Vec<_> = keys
            .filter(|key| !self.is_ignored.contains_key(key))
            .map(|key| (self.project.join(&key.0), key))
            .collect();
        let read = |path: &Path| overlay.read_file(path, LARGEST_RULES).ok()?;
        let global = || self.global_rules.clone();
        let mut rules = Rules::new(&self.project, &read, &global);
        for (path, key) in &new {
            self.is_ignored.insert(key.clone(), rules.ignored_part(path, key.1).is_some());
        }
    }
}

/// Whether it is the name of an editor's swap, lock, backup or draft file.
fn is_editors(name: &[u8]) -> bool {
    name.starts_with(b".#")
        || name == b"4913"
        || ["~", ".swp", ".swx", "___jb_tmp___", "___jb_old___"]
            .iter()
            .any(|end| name.ends_with(end.as_bytes()))
}
