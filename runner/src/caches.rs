//! `--keep-caches`: package downloads that outlast a committed run, for the project's later ones.
//!
//! They lie in `caches/PROJECT/COMMIT/`, by their paths in the guest's home. A guest wrote them and
//! nobody reviews them, so only archives are kept whose hash is checked before they are used.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use review::history::{Guest, Stopped};
use ring::digest::{Algorithm, Context as Digest, SHA256, SHA512};
use vfs::bytes_path::as_bytes;
use vfs::{Kind, Step};

use crate::error::{Context, Result};
use crate::overlay::LockedOverlay;
use crate::state::{self, State, hashed_name};
use crate::text::hex;

/// The most bytes that one project keeps, and that one file has.
const MOST_BYTES: u64 = 2 << 30;
const LARGEST_FILE: u64 = 256 << 20;
/// How many bytes are handed to the tree at a time.
const BATCH: usize = 64 << 20;

/// Folders of the home whose loss costs only time.
#[rustfmt::skip]
const DISPOSABLE: &[&str] = &[
    ".cache", ".npm", ".cargo/registry", ".cargo/git", ".cargo/.package-cache", ".cargo/.global-cache",
    ".cargo/.package-cache-mutate", "go/pkg", ".config/go/telemetry", ".yarn/berry", ".local/share/pnpm/store",
    ".m2/repository", ".gradle/caches", ".gradle/daemon", ".bun/install/cache",
];

/// Whether `change` is to a cache in the home folder, and so is no reason to keep an overlay.
pub fn is_disposable(change: &crate::Change) -> bool {
    let rest = state::home().and_then(|home| {
        Some(change.path.strip_prefix(vfs::view::resolve(&home)).ok()?.to_owned())
    });
    !change.in_project
        && rest
            .is_some_and(|rest| change.implied || DISPOSABLE.iter().any(|it| rest.starts_with(it)))
}

pub(crate) fn folder(state: &State) -> PathBuf {
    state.path().join("caches")
}

fn of_project(state: &State, project: &Path) -> PathBuf {
    folder(state).join(hashed_name(project))
}

/// Each kept file, and its path from the home folder.
fn files(state: &State, project: &Path) -> Vec<(PathBuf, PathBuf)> {
    let top = of_project(state, project);
    let all = ignore::WalkBuilder::new(&top).standard_filters(false).build().flatten();
    let files = all
        .filter(|it| it.file_type().is_some_and(|kind| kind.is_file()))
        .map(ignore::DirEntry::into_path);
    files
        .filter_map(|path| Some((path.strip_prefix(&top).ok()?.iter().skip(1).collect(), path)))
        .map(|(rest, path)| (path, rest))
        .collect()
}

/// The host's, which the user has reviewed.
fn cargo_lock(project: &Path) -> String {
    let text = review::repository::read_small_file(&project.join("Cargo.lock"));
    String::from_utf8_lossy(&text.unwrap_or_default()).into_owned()
}

/// Whether the file at `path` below the home is a download whose manager, or else this, checks it.
fn is_verified(path: &Path, open: impl Fn() -> Option<File>, cargo_lock: &str) -> bool {
    let hash = |algorithm: &'static Algorithm| {
        let (mut file, mut digest, mut buffer) =
            (open()?, Digest::new(algorithm), vec![0; 1 << 16]);
        while let count @ 1.. = file.read(&mut buffer).ok()? {
            digest.update(&buffer[..count]);
        }
        Some(hex(digest.finish().as_ref()))
    };
    let has_ending =
        |endings: &[&str]| path.extension().is_some_and(|it| endings.iter().any(|end| it == *end));
    if let Ok(name) = path.strip_prefix(".npm/_cacache/content-v2/sha512") {
        name.to_str().map(|name| name.replace('/', "")) == hash(&SHA512)
    } else if path.starts_with(".cargo/registry/cache") && has_ending(&["crate"]) {
        // Cargo checks a crate only as it downloads it.
        let name = path.file_stem().and_then(|it| it.to_str());
        let is_locked = |package: &str, sum: &str| {
            let field = |key: &str| {
                package
                    .lines()
                    .find_map(|it| it.strip_prefix(key)?.strip_prefix(" = \"")?.strip_suffix('"'))
            };
            field("checksum") == Some(sum)
                && field("name")
                    .zip(field("version"))
                    .map(|(it, version)| format!("{it}-{version}"))
                    .as_deref()
                    == name
        };
        hash(&SHA256).is_some_and(|sum| {
            cargo_lock.split("[[package]]").any(|package| is_locked(package, &sum))
        })
    } else {
        // Go checks against go.sum, if its own note of the hash is not there, and Yarn against its lock file.
        path.starts_with("go/pkg/mod/cache/download") && has_ending(&["zip", "mod"])
            || path.starts_with(".yarn/berry/cache") && has_ending(&["zip"])
    }
}

impl LockedOverlay {
    /// Keeps the downloads that the commit of this name has left in the overlay.
    pub(crate) fn keep_downloads(&self, commit: &str, remaining: &[crate::Change]) -> Result<()> {
        let Some(home) = state::home().map(|home| vfs::view::resolve(&home)) else { return Ok(()) };
        let known = files(self.state(), self.project());
        let mut room = MOST_BYTES.saturating_sub(
            known.iter().filter_map(|(it, _)| Some(it.metadata().ok()?.len())).sum(),
        );
        let known: HashSet<&PathBuf> = known.iter().map(|(_, rest)| rest).collect();
        let store = review::Overlay::open(&self.store(), &self.view()?)?;
        let lock = cargo_lock(self.project());
        for change in remaining.iter().filter(|it| is_disposable(it)) {
            let size = change.new.as_ref().filter(|it| it.kind == Kind::File).map(|it| it.size);
            let Some((size, rest)) = size.zip(change.path.strip_prefix(&home).ok()) else {
                continue;
            };
            let open = || store.open_seen(&store.seen_at(&change.path).ok()??).ok()?;
            if size <= LARGEST_FILE.min(room)
                && !known.contains(&rest.to_owned())
                && is_verified(rest, open, &lock)
                && let Some(mut file) = open()
            {
                let top = of_project(self.state(), self.project());
                let (draft, kept) = (top.with_extension("new"), top.join(commit).join(rest));
                state::make_private_folder(kept.parent().unwrap_or(&kept))?;
                let copied =
                    File::create(&draft).and_then(|mut copy| std::io::copy(&mut file, &mut copy));
                copied.and_then(|_| fs::rename(&draft, &kept)).at("write", &kept)?;
                room -= size;
            }
        }
        Ok(())
    }

    /// Puts the project's kept downloads in the guest's `home`, where it has none of that name.
    pub(crate) fn add_downloads(&self, home: &Path) -> Result<()> {
        let view = self.view()?;
        let mut guest = Stopped::new(self.store(), view.clone());
        let (mut steps, mut size, mut folders) = (Vec::new(), 0, HashSet::new());
        let lock = cargo_lock(self.project());
        for (file, rest) in files(self.state(), self.project()) {
            // The lock file may have changed since.
            let is_stale =
                rest.starts_with(".cargo") && !is_verified(&rest, || File::open(&file).ok(), &lock);
            if is_stale || home.join(&rest).exists() && view.is_visible(home.join(&rest)) {
                continue;
            }
            let above: Vec<&Path> =
                rest.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty()).collect();
            for folder in above.into_iter().rev().filter(|it| folders.insert(it.to_path_buf())) {
                let step = Step::Make { mode: libc::S_IFDIR | 0o755, data: Vec::new() };
                steps.push((as_bytes(&home.join(folder)).to_vec(), step));
            }
            let data = fs::read(&file).at("read", &file)?;
            size += data.len();
            steps.push((
                as_bytes(&home.join(&rest)).to_vec(),
                Step::Make { mode: libc::S_IFREG | 0o644, data },
            ));
            if size > BATCH {
                guest.take_steps(std::mem::take(&mut steps))?;
                size = 0;
            }
        }
        if !steps.is_empty() {
            guest.take_steps(steps)?;
        }
        Ok(())
    }
}

/// Drops what the commit of this name has added.
pub(crate) fn forget_commit(state: &State, project: &Path, commit: &str) -> Result<()> {
    Ok(review::remove(&of_project(state, project).join(commit))?)
}

/// Drops the downloads of projects that have added none since `time`.
pub(crate) fn forget_before(state: &State, time: SystemTime) -> Result<()> {
    for path in state::names_in(&folder(state))?.iter().map(|name| folder(state).join(name)) {
        if path.metadata().and_then(|it| it.modified()).is_ok_and(|it| it <= time) {
            review::remove(&path)?;
        }
    }
    Ok(())
}
