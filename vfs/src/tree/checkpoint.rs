//! The live tree's part in a checkpoint: it fixes the journal's end, and the files' content.

use std::fs::File;

use nix::fcntl::OFlag;

use super::{Vfs, WeakNode};
use crate::Result;
use crate::bytes_path::below;
use crate::store::journal::JournalEnd;
use crate::store::record::Number;
use crate::store::versions::Epoch;

/// Content files that have been opened for writing.
#[derive(Default)]
pub struct Written(Vec<Number>);

impl Vfs {
    /// Adds those that have been opened since the last call.
    pub fn gather_written(&self, written: &mut Written) {
        written.0.extend(self.contents.take_written());
    }

    /// Drops those of which `is_open`, given another open file, says that they are closed.
    pub fn drop_closed(&self, written: &mut Written, is_open: impl Fn(&File) -> bool) {
        let probe = |number| self.contents.open_file(number, OFlag::O_NONBLOCK);
        written.0.retain(|&number| match probe(number) {
            Ok(file) => is_open(&file),
            Err(errno) => errno != nix::errno::Errno::ENOENT,
        });
    }

    /// Whether one of them may have a name below one of `roots`.
    pub fn has_written_in(&self, written: &Written, roots: &[Vec<u8>]) -> bool {
        written.0.iter().any(|&number| self.may_lie_in(number, roots))
    }

    fn may_lie_in(&self, number: Number, roots: &[Vec<u8>]) -> bool {
        let node = self.opened.lock().get(&number).and_then(WeakNode::upgrade);
        node.is_some_and(|node| {
            let path = self.path_of(&node).bytes;
            node.read().stat().nlink > 1 || roots.iter().any(|root| below(&path, root).is_some())
        })
    }

    /// Puts them back, for the next [`Self::gather_written`].
    pub fn return_written(&self, written: Written) {
        self.contents.note_written(written.0);
    }

    /// Begins an epoch. No call may be under way, and nothing may write to those of the `open` files
    /// that lie below `roots`, since they are copied now.
    pub fn begin_epoch(
        &self,
        epoch: Epoch,
        open: &Written,
        roots: &[Vec<u8>],
    ) -> Result<JournalEnd> {
        self.flush()?;
        self.contents.begin_epoch(epoch);
        for &number in open.0.iter().filter(|&&number| self.may_lie_in(number, roots)) {
            self.contents.save_version(number)?;
        }
        self.journal.lock().end()
    }
}
