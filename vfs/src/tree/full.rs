//! A store that is over its limit on disk space.
//!
//! Nothing may be added to it. But a file is truncated through a descriptor that could also write,
//! so one that is large enough to make room may be opened, and is then watched.

use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::{Node, Vfs};
use crate::Result;

impl Vfs {
    /// Says by how many bytes the store is too large. Until that is 0, adding gives ENOSPC.
    pub fn set_excess(&self, bytes: u64) {
        self.budget.excess.store(bytes, Relaxed);
        if bytes == 0 {
            self.budget.shrinking.lock().clear();
        }
    }

    /// Whether a file that was opened to be truncated has grown instead, since this was last asked.
    pub fn has_grown_while_full(&self) -> bool {
        let mut has_grown = false;
        self.budget.shrinking.lock().retain_mut(|(node, most)| {
            let Some(now) = node.upgrade().and_then(|node| self.space_of(&node)) else {
                return false;
            };
            has_grown |= now > *most;
            *most = now.max(*most);
            true
        });
        has_grown
    }

    /// Checks that a regular file may be opened for writing with `flags`.
    pub(super) fn admit_writer(&self, node: &Node, flags: OFlag) -> Result<()> {
        let excess = self.budget.excess.load(Relaxed);
        if excess == 0 {
            return Ok(());
        }
        let only_appends = flags & (OFlag::O_APPEND | OFlag::O_TRUNC) == OFlag::O_APPEND;
        let space = self.space_of(node).filter(|&space| space >= excess && !only_appends);
        let space = space.ok_or(Errno::ENOSPC)?;
        let mut shrinking = self.budget.shrinking.lock();
        if !shrinking.iter().any(|(known, _)| known.upgrade().as_ref() == Some(node)) {
            shrinking.push((node.downgrade(), space));
        }
        Ok(())
    }

    /// The bytes that a file takes in the store.
    fn space_of(&self, node: &Node) -> Option<u64> {
        node.is_stored().then(|| self.stat(node).ok())?.map(|stat| stat.blocks * 512)
    }
}
