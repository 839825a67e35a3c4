//! Keeps a history within its bounds.

use std::time::SystemTime;

use rustc_hash::FxHashSet;
use vfs::host;

use super::History;
use crate::Result;

/// The most checkpoints without a name. Past it, a tenth of them go.
const MOST_AUTOMATIC: usize = 1000;
/// Versions take at most this fraction of their filesystem, or they would crowd out a small one's work.
const DISK_SHARE: u64 = 16;

impl History {
    /// Drops checkpoints without a name until the rest fit, and then the versions that none has.
    pub(super) fn thin(&mut self) -> Result<()> {
        let mut merged = FxHashSet::default();
        if self.droppable().count() >= MOST_AUTOMATIC {
            for _ in 0..MOST_AUTOMATIC / 10 {
                let Some(index) = self.least_missed() else { break };
                merged.insert(self.merge(index));
            }
        }
        // A filesystem without a limit gives its size as zero.
        let disk = host::statfs(self.contents.folder()).ok().filter(|disk| disk.f_blocks > 0);
        let share = disk
            .map(|disk| (disk.f_blocks / DISK_SHARE).saturating_mul(disk.f_frsize.cast_unsigned()));
        let bound = self.bound.min(share.unwrap_or(u64::MAX));
        while self.needed_bytes() > bound {
            let oldest: Vec<usize> = self.droppable().collect();
            if oldest.is_empty() {
                break;
            }
            for &index in oldest[..oldest.len().div_ceil(4)].iter().rev() {
                merged.insert(self.merge(index));
            }
        }
        if !merged.is_empty() {
            for index in 0..self.log.steps.len() {
                if merged.contains(&self.log.steps[index].checkpoint.id) {
                    let differences = self
                        .sources()
                        .compare(&self.log.tree_after(index), &self.log.tree_after(index + 1));
                    super::sum_up(&mut self.log.steps[index].checkpoint, &differences, &self.roots);
                }
            }
            // Before any version goes, so that a kill leaves no checkpoint without its data.
            self.log.rewrite()?;
        }
        let needed = self.needed();
        for version in self.saved.extract_if(.., |version| !needed.contains(version)) {
            self.contents.remove_version(version);
            self.sizes.remove(&version);
        }
        Ok(())
    }

    /// Returns the id of the checkpoint that takes its place.
    fn merge(&mut self, index: usize) -> u64 {
        self.log.merge(index);
        self.log.steps[index].checkpoint.id
    }

    fn droppable(&self) -> impl Iterator<Item = usize> {
        let all_but_last = 0..self.log.steps.len().saturating_sub(1);
        all_but_last.filter(|&index| {
            let checkpoint = &self.log.steps[index].checkpoint;
            checkpoint.name.is_none() && !self.pinned.contains(&checkpoint.id)
        })
    }

    /// The one that leaves the smallest gap for its age, so that old ones lie further apart.
    fn least_missed(&self) -> Option<usize> {
        let now = SystemTime::now();
        let age = |index: usize| {
            now.duration_since(self.log.steps[index].checkpoint.time)
                .unwrap_or_default()
                .as_secs_f64()
        };
        let gap =
            |index: &usize| (age(index.saturating_sub(1)) - age(index + 1)) / (age(*index) + 1.0);
        self.droppable().min_by(|one, other| gap(one).total_cmp(&gap(other)))
    }

    fn needed(&self) -> FxHashSet<vfs::store::versions::Version> {
        let sources = self.sources();
        self.log.versions().filter_map(|version| sources.saved_for(version)).collect()
    }

    fn needed_bytes(&mut self) -> u64 {
        let folder = self.contents.folder();
        let size_of = |version: vfs::store::versions::Version| {
            host::stat_at(folder, &version.name()).map_or(0, |found| found.blocks * 512)
        };
        let needed = self.needed().into_iter();
        needed.map(|version| *self.sizes.entry(version).or_insert_with(|| size_of(version))).sum()
    }
}
