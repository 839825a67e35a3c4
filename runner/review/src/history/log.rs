//! The store's file `history`: a frame for each checkpoint, with the entries that it changed.
//!
//! The sentry could write it, so nothing in it is trusted.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::fcntl::OFlag;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vfs::bytes_path::{as_bytes, below, is_normal};
use vfs::host;
use vfs::store::Context;
use vfs::store::frames::{Format, Frames, each_value};
use vfs::store::versions::{Version, replace_file};

use super::tree::{Delta, Entry, Key, Tree};
use crate::Result;

const NAME: &str = "history";
const FORMAT: Format = Format { magic: *b"usrunhst", version: 1 };

/// A moment that the project can be rewound to. This is a stored format, and the guest chose the
/// text of its commands and paths.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its number, from 1.
    pub id: u64,
    /// When it was taken.
    pub time: SystemTime,
    /// Its name. One that has a name is never thinned out.
    pub name: Option<String>,
    /// The last of the commands that ended since the one before.
    pub commands: Vec<String>,
    /// How many files, apart from git's own, were added, modified and deleted since then.
    pub counts: [u64; 3],
    /// The first of those files.
    pub paths: Vec<Vec<u8>>,
}

/// A checkpoint, and the entries after it at the paths that it changed.
type Frame<'a> = (Checkpoint, Vec<(&'a [u8], Option<Entry>)>);

pub struct Step {
    pub checkpoint: Checkpoint,
    /// Each path with its entry before and after.
    pub entries: Vec<(Key, Option<Entry>, Option<Entry>)>,
}

impl Step {
    fn write_to(&self, frames: &mut Frames) {
        let entries: Vec<_> =
            self.entries.iter().map(|(path, _, after)| (&**path, after)).collect();
        frames.push_alone(&(&self.checkpoint, entries));
    }
}

pub struct Log {
    path: PathBuf,
    pub length: u64,
    pub steps: Vec<Step>,
    /// The entries after the last step.
    pub latest: FxHashMap<Key, Entry>,
}

impl Log {
    /// A cut or damaged end is left out.
    pub fn read(store: &Path, roots: &[Vec<u8>]) -> Result<Log> {
        let path = store.join(NAME);
        let mut log =
            Log { path: path.clone(), length: 0, steps: Vec::new(), latest: FxHashMap::default() };
        if !path.is_file() {
            return Ok(log);
        }
        let is_sound = |(path, entry): &(&[u8], Option<Entry>)| {
            let origin =
                if let Some(Entry::Present { origin, .. }) = entry { origin } else { &None };
            is_normal(path)
                && origin.as_deref().is_none_or(is_normal)
                && roots.iter().any(|root| below(path, root).is_some())
        };
        let extent = FORMAT.read(&path, 0, |payload| {
            each_value(payload, |(checkpoint, entries): Frame| {
                let entries = entries.into_iter().filter(is_sound);
                log.push(checkpoint, entries.map(|(path, entry)| (path.into(), entry)).collect());
                Some(())
            })
        })?;
        Ok(Log { length: extent.good, ..log })
    }

    fn push(&mut self, checkpoint: Checkpoint, delta: Delta) {
        let apply = |(path, after): (Key, Option<Entry>)| {
            let before = match &after {
                Some(entry) => self.latest.insert(path.clone(), entry.clone()),
                None => self.latest.remove(&path),
            };
            (path, before, after)
        };
        let entries = delta.into_iter().map(apply).collect();
        self.steps.push(Step { checkpoint, entries });
    }

    pub fn append(&mut self, checkpoint: Checkpoint, delta: Delta) -> Result<()> {
        let mut frames = Frames::default();
        let entries: Vec<_> = delta.iter().map(|(path, after)| (&**path, after)).collect();
        frames.push_alone(&(&checkpoint, entries));
        let header = if self.length == 0 { FORMAT.header() } else { Vec::new() };
        let bytes = [header, frames.take()].concat();
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_NONBLOCK;
        let file = std::fs::File::from(
            host::open(as_bytes(&self.path), flags).context("open", &self.path)?,
        );
        let written =
            file.set_len(self.length).and_then(|()| file.write_all_at(&bytes, self.length));
        written.context("write", &self.path)?;
        self.length += bytes.len() as u64;
        self.push(checkpoint, delta);
        Ok(())
    }

    /// Writes it anew, after steps have been merged.
    pub fn rewrite(&mut self) -> Result<()> {
        let mut frames = Frames::default();
        self.steps.iter().for_each(|step| step.write_to(&mut frames));
        let bytes = [FORMAT.header(), frames.take()].concat();
        replace_file(&self.path, &bytes)?;
        self.length = bytes.len() as u64;
        Ok(())
    }

    /// Has the step after the one at `index` stand for both.
    pub fn merge(&mut self, index: usize) {
        let Step { checkpoint, entries } = self.steps.remove(index);
        let next = &mut self.steps[index];
        let mut earlier: FxHashMap<_, _> =
            entries.into_iter().map(|(path, before, after)| (path, (before, after))).collect();
        for (path, before, _) in &mut next.entries {
            earlier.remove(path).into_iter().for_each(|(first, _)| *before = first);
        }
        next.entries
            .extend(earlier.into_iter().map(|(path, (before, after))| (path, before, after)));
        next.entries.retain(|(_, before, after)| before != after);
        next.checkpoint.commands.splice(..0, checkpoint.commands);
    }

    /// The tree after this many steps.
    pub fn tree_after(&self, steps: usize) -> Tree<'_> {
        let later = self.steps[steps..].iter().rev().flat_map(|step| &step.entries);
        Tree {
            latest: &self.latest,
            over: later.map(|(path, before, _)| (&**path, before.as_ref())).collect(),
        }
    }

    pub fn tree_with<'a>(&'a self, delta: &'a Delta) -> Tree<'a> {
        Tree {
            latest: &self.latest,
            over: delta.iter().map(|(path, entry)| (&**path, entry.as_ref())).collect(),
        }
    }

    /// The versions that some checkpoint has.
    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.steps.iter().flat_map(|step| &step.entries).filter_map(|(_, _, after)| match after {
            Some(Entry::Present { version, .. }) => *version,
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = include_bytes!("history-version-1");

    fn read(bytes: &[u8]) -> Result<Log> {
        let store = tempfile::tempdir().unwrap();
        std::fs::write(store.path().join(NAME), bytes).unwrap();
        Log::read(store.path(), &[b"/".to_vec()])
    }

    #[test]
    fn version_1_reads_and_writes_back_the_same() {
        let log = read(VERSION_1).unwrap();
        assert_eq!(log.steps[1].checkpoint.name.as_deref(), Some("named"));
        let mut frames = Frames::default();
        log.steps.iter().for_each(|step| step.write_to(&mut frames));
        assert_eq!([FORMAT.header(), frames.take()].concat(), VERSION_1);
    }

    #[test]
    fn a_newer_log_is_refused_and_a_cut_one_loses_its_end() {
        let newer = [&VERSION_1[..8], &[2, 0, 0, 0], &VERSION_1[12..]].concat();
        assert!(read(&newer).is_err_and(|error| error.to_string().contains("upgrade usrun")));
        assert_eq!(read(&VERSION_1[..VERSION_1.len() - 1]).unwrap().steps.len(), 1);
    }
}
