//! Works out how to send an `svc` instruction through the shortcut. It takes bytes and does no I/O.
//!
//! The instruction before the site becomes a branch to a trampoline, which repeats it. The `svc`
//! stays where it is, so a branch from elsewhere to either of them is still sound.

use super::frame::SCRATCH_DEPTH;
use super::registers::SVC;
use crate::abi::numbers::{low_u32, to_usize};

/// How much of the code around a site is looked at.
pub const BYTES_BEFORE_SITE: u64 = 4;
pub const BYTES_AFTER_SITE: u64 = 4;

pub const TRAMPOLINE_SIZE: usize = 64;
// Offsets in a trampoline. It ends in two words.
pub(super) const SAVE_AT: u64 = 4;
pub(super) const LINK_AT: u64 = 16;
pub(super) const SITE_AT: u64 = 48;
pub(super) const ENTER_AT: u64 = 56;

/// Bytes to write at addresses, in this order.
#[derive(Debug, PartialEq, Eq)]
pub struct Patch(pub Vec<(u64, Vec<u8>)>);

impl Patch {
    /// `code` is what lies at `address`. `None` wherever there is any doubt.
    pub fn plan(code: &[u8], address: u64, site: u64, trampoline: u64, enter: u64) -> Option<Self> {
        let instruction = |at: u64| {
            let bytes = code.get(to_usize(at.checked_sub(address)?)..)?.first_chunk()?;
            Some(u32::from_le_bytes(*bytes))
        };
        let start = site.checked_sub(4)?;
        let moved = instruction(start).filter(|&it| may_move(it))?;
        instruction(site).filter(|&it| it == SVC)?;

        // x16 and x30, below the stack pointer.
        let pair =
            low_u32((SCRATCH_DEPTH / 8).wrapping_neg() & 0x7f) << 15 | 30 << 10 | 31 << 5 | 16;
        let (save, restore) = (0xa900_0000 | pair, 0xa940_0000 | pair);
        let load_enter = 0x5800_0000 | low_u32((ENTER_AT - 8) / 4) << 5 | 16;
        const CALL_X16: u32 = 0xd63f_0200;
        let instructions = [
            moved,
            save,
            load_enter,
            CALL_X16,
            restore,
            branch(trampoline + 20, site)?,
            restore,
            branch(trampoline + 28, site + 4)?,
        ];
        let mut body: Vec<u8> = instructions.into_iter().flat_map(u32::to_le_bytes).collect();
        body.resize(to_usize(SITE_AT), 0);
        body.extend([site, enter].into_iter().flat_map(u64::to_le_bytes));
        let jump = branch(start, trampoline)?.to_le_bytes().into();
        Some(Self(vec![(trampoline, body), (start, jump)]))
    }
}

/// `b`, which reaches 128 MiB either way.
fn branch(from: u64, to: u64) -> Option<u32> {
    let distance = to.wrapping_sub(from).cast_signed() / 4;
    let fits = (-(1 << 25)..1 << 25).contains(&distance);
    fits.then(|| 0x1400_0000 | low_u32(distance.cast_unsigned()) & 0x03ff_ffff)
}

/// Whether an instruction does the same at any address, and is of those that set up a call.
fn may_move(instruction: u32) -> bool {
    let has = |mask: u32, bits: u32| instruction & mask == bits;
    let (with_constant, with_registers) =
        (has(0x1c00_0000, 0x1000_0000), has(0x0e00_0000, 0x0a00_0000));
    let takes_own_address = has(0x1f00_0000, 0x1000_0000);
    // Through a base register: one at a time, or a pair.
    let loads_or_stores = has(0x3e00_0000, 0x3800_0000) || has(0x3e00_0000, 0x2800_0000);
    with_constant && !takes_own_address || with_registers || loads_or_stores
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: u64 = 0x40_1000;

    fn plan(before: u32, trampoline: u64) -> Option<Patch> {
        let code = [before, SVC].map(u32::to_le_bytes).concat();
        Patch::plan(&code, ADDRESS, ADDRESS + 4, trampoline, 7)
    }

    #[test]
    fn what_sets_up_a_call_is_moved_and_what_depends_on_its_address_is_not() {
        // mov x8, #79; mov x6, x7; sxtw x0, w0; ldr x8, [sp, #8]; ldr x8, [x1]
        for moved in [0xd280_09e8, 0xaa07_03e6, 0x9340_7c00, 0xf940_07e8, 0xf940_0028] {
            let Patch(writes) = plan(moved, ADDRESS - 64).unwrap();
            assert!(writes[0].1.starts_with(&moved.to_le_bytes()));
            assert_eq!(writes[1], (ADDRESS, 0x17ff_fff0_u32.to_le_bytes().into()));
        }
        // adr, adrp, a load of a literal, bl, cbz, and ldxr
        for kept in [0x1000_0001, 0x9000_0001, 0x5800_0041, 0x9400_0001, 0xb400_0040, 0xc85f_7c20] {
            assert_eq!(plan(kept, ADDRESS - 64), None, "{kept:x}");
        }
    }

    #[test]
    fn a_trampoline_out_of_reach_is_refused() {
        assert_eq!(plan(0xd280_09e8, ADDRESS + (1 << 27)), None);
    }
}
