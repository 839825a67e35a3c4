//! Making the store of an isolated overlay: a frozen copy of the project and its git folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use vfs::bytes_path::{as_bytes, as_path, below, names};
use vfs::lower::Lower;
use vfs::store::contents::Contents;
use vfs::store::copier::Copier;
use vfs::store::frozen::Frozen;
use vfs::store::snapshot::Snapshot;
use vfs::store::{Context, StoreError, journal};
use vfs::{View, host};

use crate::{Result, repository, upkeep};

/// How often the project is gone through while it keeps changing. The last pass stands.
const MOST_PASSES: usize = 8;
/// How long, over all passes, the user's git is given to finish.
const GIT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Git holds one of these for all of a checkout, a commit or a packing of refs.
const GIT_LOCKS: [&str; 3] = ["index.lock", "HEAD.lock", "packed-refs.lock"];

/// Makes `store`, which must not exist, with a copy of all that `view` shows of the project and
/// its repository. A guest then reads that copy and not the host.
pub fn isolate(store: &Path, view: &View) -> Result<()> {
    // A store exists whole or not at all.
    let draft = store.with_added_extension("new");
    upkeep::remove(&draft)?;
    (fill(&draft, view))
        .and_then(|()| Ok(std::fs::rename(&draft, store).context("create", store)?))
        .inspect_err(|_| drop(upkeep::remove(&draft)))
}

/// The project's own git folder, and the one that it shares with other worktrees.
fn git_folders(view: &View) -> Vec<PathBuf> {
    let own = repository::git_folder(&view.project);
    let both = own.into_iter().flat_map(|own| [repository::common_folder(&own), own]);
    let real = both.filter_map(|folder| folder.canonicalize().ok());
    real.filter(|folder| view.is_visible(folder.join("HEAD"))).collect()
}

/// The folders that [`isolate`] copies.
pub fn isolated_folders(view: &View) -> Vec<PathBuf> {
    let mut trees = git_folders(view);
    trees.push(view.project.clone());
    trees.sort();
    trees.dedup_by(|inner, outer| inner.starts_with(outer));
    trees
}

fn fill(store: &Path, view: &View) -> Result<()> {
    let contents = upkeep::create_store(store)?;
    let mut snapshot = Snapshot::default();
    snapshot.tidy(&contents)?;
    contents.number_from(snapshot.last_number + 1);
    snapshot.frozen = copy(&contents, view)?;
    snapshot.view = Some(view.clone());
    Ok(journal::replace(store, &snapshot.to_journal())?)
}

fn copy(contents: &Contents, view: &View) -> Result<Frozen> {
    let status = host::stat(contents.folder()).context("inspect", &contents.path)?;
    let lower = Lower::new(view, &status).map_err(StoreError::from)?.with_real_owners();
    let tops: Vec<Vec<u8>> =
        isolated_folders(view).iter().map(|tree| as_bytes(tree).to_vec()).collect();
    let git_folders = git_folders(view);
    // A lock that nobody will release would stop the guest's git for good.
    let is_git_lock = |path: &[u8]| {
        path.ends_with(b".lock")
            && (names(path).any(|name| name == b".git")
                || git_folders.iter().any(|folder| below(path, as_bytes(folder)).is_some()))
    };
    let (mut copier, mut timeout) = (Copier::new(&lower, contents), GIT_TIMEOUT);
    let mut unsettled = None;
    for _ in 0..MOST_PASSES {
        wait_for_git(&git_folders, &mut timeout);
        unsettled = (copier.pass(&tops, |path| !is_git_lock(path)))
            .or_else(|(error, path)| Err(error).context("keep a copy of", as_path(&path)))?;
        if unsettled.is_none() && (timeout.is_zero() || held_lock(&git_folders).is_none()) {
            break;
        }
    }
    if let Some(path) = unsettled {
        let path = as_path(&path);
        tracing::warn!("{path:?} kept changing, so its copy may not agree with the other files");
    } else if let Some(lock) = held_lock(&git_folders).filter(|_| timeout.is_zero()) {
        tracing::warn!("the project was copied while {lock:?} was held");
    }
    let mut frozen = copier.finish();
    tops.iter().for_each(|top| frozen.add_tree(top));
    Ok(frozen)
}

fn held_lock(git_folders: &[PathBuf]) -> Option<PathBuf> {
    let mut locks = git_folders.iter().flat_map(|folder| GIT_LOCKS.map(|name| folder.join(name)));
    locks.find(|lock| lock.symlink_metadata().is_ok())
}

/// Waits until git holds no lock, and takes the time from `timeout`.
fn wait_for_git(git_folders: &[PathBuf], timeout: &mut Duration) {
    while !timeout.is_zero() && held_lock(git_folders).is_some() {
        let started = Instant::now();
        std::thread::sleep(POLL_INTERVAL);
        *timeout = timeout.saturating_sub(started.elapsed());
    }
}
