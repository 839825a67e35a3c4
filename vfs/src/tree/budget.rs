//! The bound on the memory that a guest can make the tree hold.
//!
//! Each recorded node and each entry carries a [`Charge`] for as long as it exists. Past the
//! limit, calls that add a name or an attribute fail with ENOSPC. Removing and changing host
//! files is never refused: the host's own size bounds that.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use nix::errno::Errno;
use parking_lot::Mutex;

use super::node::{Entry, Inode, Name, Place, State, WeakNode};
use crate::Result;

/// About three million files.
const DEFAULT_LIMIT: usize = 2 << 30;
/// What a small allocation and its slot in a map cost beyond their content.
const OVERHEAD: usize = 64;

pub(super) struct Budget {
    used: AtomicUsize,
    pub limit: AtomicUsize,
    /// How many bytes the store is over its limit on disk space.
    pub excess: AtomicU64,
    /// The files that were opened for writing all the same, and the space that each took then.
    pub shrinking: Mutex<Vec<(WeakNode, u64)>>,
}

pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new() -> Arc<Budget> {
        let (used, excess, shrinking) = Default::default();
        Arc::new(Budget { used, limit: DEFAULT_LIMIT.into(), excess, shrinking })
    }

    pub fn check_disk(&self) -> Result<()> {
        if self.excess.load(Relaxed) > 0 { Err(Errno::ENOSPC) } else { Ok(()) }
    }

    pub fn check_room(&self) -> Result<()> {
        self.check_disk()?;
        if self.used.load(Relaxed) < self.limit.load(Relaxed) { Ok(()) } else { Err(Errno::ENOSPC) }
    }

    /// Charges a node for what it holds now, in place of what it held before.
    pub fn charge_node(self: &Arc<Budget>, state: &mut State) {
        let xattrs = (state.xattrs.iter())
            .map(|(name, value)| OVERHEAD + name.len() + value.as_ref().map_or(0, |v| v.len()));
        let folder = state.folder.as_deref().map_or(0, size_of_val);
        let target = state.target.as_ref().map_or(0, |target| target.len());
        let bytes = size_of::<Inode>() + OVERHEAD + folder + target + xattrs.sum::<usize>();
        state.charge = Some(self.charge(bytes));
    }

    pub fn charge_entry(self: &Arc<Budget>, name: &[u8]) -> Charge {
        self.charge(size_of::<(Name, Entry, Place)>() + OVERHEAD + name.len())
    }

    fn charge(self: &Arc<Budget>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        Charge { budget: Arc::clone(self), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
