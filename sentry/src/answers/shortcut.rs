//! Where the stub's shortcut lies in a process.

use std::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use crate::abi::Address;
use crate::arch::{self, GuestMemory, Registers, Rollback, Shortcut};
use crate::host::page_size;
use crate::task::{Image, Memory, Task};

const STUB_TRAMPOLINE_BYTES: u64 = 4096;

/// Addresses in the stub's file.
#[derive(Clone, Copy)]
pub struct StubSymbols {
    shortcut: Shortcut,
    call_site: u64,
    hits: u64,
}

impl GuestMemory for Memory<'_> {
    fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        Memory::read(*self, Address(address).cast()).ok()
    }

    fn write_word(&self, address: u64, word: u64) {
        _ = self.write(Address(address).cast(), &word);
    }
}

impl StubSymbols {
    pub fn find(symbol: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let (call_site, hits) = (symbol("usrun_call_site")?, symbol("usrun_hits")?);
        Some(Self { shortcut: Shortcut::find(symbol)?, call_site, hits })
    }

    fn base(&self, image: &Image) -> Option<u64> {
        Some(image.call_site?.wrapping_sub(self.call_site))
    }

    /// The shortcut, and the pages for trampolines: the stub's, and any beside the program.
    pub(super) fn locate(&self, image: &Image) -> Option<(Shortcut, [Range<u64>; 2])> {
        let shortcut = self.shortcut.at(self.base(image)?);
        let own = shortcut.trampolines..shortcut.trampolines + STUB_TRAMPOLINE_BYTES;
        Some((shortcut, [own, image.low_page.map_or(0..0, |start| start..start + page_size())]))
    }

    /// The process's count of statuses that it found in the table. It is only a hint.
    pub(super) fn hits(&self, task: &Task) -> Option<u64> {
        let address = self.base(&task.process.image())?.wrapping_add(self.hits);
        task.memory().read(Address(address).cast()).ok()
    }

    /// What puts the task back at its site, if it has stopped inside the shortcut.
    pub fn roll_back(&self, task: &Task, registers: Registers) -> Option<Rollback> {
        let (shortcut, areas) = self.locate(&task.process.image())?;
        arch::roll_back(&shortcut, registers, &areas, &task.memory())
    }
}
