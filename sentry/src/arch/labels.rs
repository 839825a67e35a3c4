//! What each architecture's `rollback.rs` goes by.

use zerocopy::{FromBytes, IntoBytes};

/// Where the labels of the architecture's `shortcut.rs` are.
#[derive(Clone, Copy)]
pub struct Shortcut {
    pub enter: u64,
    pub trampolines: u64,
    pub(super) saved: u64,
    pub(super) left: u64,
    pub(super) claimed: u64,
    pub(super) stacks: u64,
}

/// The memory of a stopped thread.
pub trait GuestMemory {
    fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T>;
    fn write_word(&self, address: u64, word: u64);
}

impl Shortcut {
    pub fn find(symbol: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        Some(Self {
            enter: symbol("usrun_enter")?,
            trampolines: symbol("usrun_trampolines")?,
            saved: symbol("usrun_saved")?,
            left: symbol("usrun_left")?,
            claimed: symbol("usrun_claimed")?,
            stacks: symbol("usrun_stacks")?,
        })
    }

    /// The same labels in a stub that was mapped at `base`.
    pub fn at(self, base: u64) -> Self {
        let Self { enter, trampolines, saved, left, claimed, stacks } = self;
        let [enter, trampolines, saved, left, claimed, stacks] =
            [enter, trampolines, saved, left, claimed, stacks].map(|it| it.wrapping_add(base));
        Self { enter, trampolines, saved, left, claimed, stacks }
    }
}
