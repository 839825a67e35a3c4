//! Works out how to send a `syscall` instruction through the shortcut. It takes bytes and does no I/O.
//!
//! Exactly one instruction before the site becomes a jump to a trampoline, which repeats it and
//! those that follow. All others stay where they are, the `syscall` too. So a jump from elsewhere to
//! any of them is still sound, and so is a thread that has stopped at any of them.

use std::cell::OnceCell;
use std::ops::Range;

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

use super::frame::MAX_PAGE_SIZE;
use crate::abi::numbers::to_usize;

/// How much of the code around a site is looked at.
pub const BYTES_BEFORE_SITE: u64 = 160;
pub const BYTES_AFTER_SITE: u64 = 128;

pub const TRAMPOLINE_SIZE: usize = 64;
/// The most bytes of instructions that a trampoline repeats.
const MAX_REPEATED: usize = 24;
// A trampoline ends in three words.
pub(super) const START_AT: usize = 40;
pub(super) const SITE_AT: usize = 48;
pub(super) const ENTER_AT: usize = 56;

const LONGEST_INSTRUCTION: usize = 15;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JUMP: u8 = 0xe9;
const JUMP_LENGTH: usize = 5;
const SHORT_JUMP: u8 = 0xeb;
const SHORT_JUMP_LENGTH: usize = 2;
const INT3: u8 = 0xcc;
const NOP: u8 = 0x90;

/// Bytes to write at addresses, in this order.
#[derive(Debug, PartialEq, Eq)]
pub struct Patch(pub Vec<(u64, Vec<u8>)>);

impl Patch {
    /// `code` is what lies at `address`. `None` wherever there is any doubt.
    pub fn plan(code: &[u8], address: u64, site: u64, trampoline: u64, enter: u64) -> Option<Self> {
        let site_at = to_usize(site.checked_sub(address)?);
        if code.get(site_at..site_at + SYSCALL.len())? != SYSCALL {
            return None;
        }
        let at = |offset: usize| address + offset as u64;
        let before = instructions_before(code, site_at);
        let repeatable = before.iter().take_while(|instruction| {
            site_at - instruction.start <= MAX_REPEATED && may_move(&code[(*instruction).clone()])
        });
        let of_length = |length| repeatable.clone().find(|instruction| instruction.len() >= length);
        let (start, jumps) = match of_length(JUMP_LENGTH) {
            Some(old) => {
                (old.start, vec![(at(old.start), fill(jump(at(old.start), trampoline)?, old))])
            }
            // Go has none so long. It takes two jumps, the second from between two functions.
            None => {
                let (old, hop) = (of_length(SHORT_JUMP_LENGTH)?, padding_after(code, site_at)?);
                let start = old.start;
                let distance = i8::try_from(hop - start - SHORT_JUMP_LENGTH).ok()?;
                let short_jump = fill(vec![SHORT_JUMP, distance.cast_unsigned()], old);
                (start, vec![(at(hop), jump(at(hop), trampoline)?), (at(start), short_jump)])
            }
        };
        // A page can go back to what its file has, and must then take the whole patch along.
        let page = |address: u64| address / MAX_PAGE_SIZE;
        let ends = jumps.iter().map(|(address, bytes)| address + bytes.len() as u64 - 1);
        if ends.into_iter().any(|end| page(end) != page(at(start))) {
            return None;
        }
        let body = trampoline_for(&code[start..site_at], [at(start), site, enter]);
        Some(Self([(trampoline, body)].into_iter().chain(jumps).collect()))
    }
}

/// Leaves nothing of the old instruction, which would mislead the decoding of a later site.
fn fill(mut jump: Vec<u8>, old: &Range<usize>) -> Vec<u8> {
    jump.resize(old.len(), NOP);
    jump
}

/// Where `code` leads, if it is a jump at `address` such as a patch has.
pub(super) fn target_of(code: [u8; JUMP_LENGTH], address: u64) -> Option<u64> {
    let [JUMP, distance @ ..] = code else { return None };
    (address + JUMP_LENGTH as u64).checked_add_signed(i32::from_le_bytes(distance).into())
}

fn jump(from: u64, to: u64) -> Option<Vec<u8>> {
    let distance = i32::try_from(to.wrapping_sub(from + JUMP_LENGTH as u64).cast_signed()).ok()?;
    Some([&[JUMP][..], &distance.to_le_bytes()].concat())
}

fn trampoline_for(repeated: &[u8], words: [u64; 3]) -> Vec<u8> {
    const MOV_R11_RSP: [u8; 3] = [0x49, 0x89, 0xe3];
    const MOV_RCX_FROM: [u8; 3] = [0x48, 0x8b, 0x0d];
    const JMP_THROUGH: [u8; 2] = [0xff, 0x25];
    let mut bytes = [repeated, &MOV_R11_RSP].concat();
    for (opcode, word_at) in [(&MOV_RCX_FROM[..], SITE_AT), (&JMP_THROUGH, ENTER_AT)] {
        bytes.extend(opcode);
        bytes.extend(&(word_at - bytes.len() - 4).to_le_bytes()[..4]);
    }
    bytes.resize(START_AT, INT3);
    bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    bytes
}

fn decode(code: &[u8]) -> Option<(Instruction, usize)> {
    let instruction = InstDecoder::default().decode_slice(code).ok()?;
    Some((instruction, to_usize(instruction.len().to_const())))
}

/// The instructions that surely lead up to `site`, the last one first.
///
/// Some instruction begins in the first fifteen bytes. Decoding from each of them thus includes
/// the true reading, and what all readings agree on is true. They agree within a few instructions.
/// That holds only without data in between, which nearly always has a zero where no compiler would.
fn instructions_before(code: &[u8], site: usize) -> Vec<Range<usize>> {
    let mut readings = Vec::new();
    // The readings soon meet, so most instructions are in all of them.
    let lengths = vec![OnceCell::new(); site];
    'starts: for mut at in 0..LONGEST_INSTRUCTION.min(site) {
        let mut reading = Vec::new();
        while at < site {
            let length = lengths[at].get_or_init(|| decode(&code[at..]).map(|(_, length)| length));
            let Some(length) = *length else { continue 'starts };
            reading.push(at..at + length);
            at += length;
        }
        if at != site {
            return Vec::new();
        }
        reading.reverse();
        readings.push(reading);
    }
    let agreed = readings.into_iter().reduce(|one, other| {
        one.into_iter().zip(other).map_while(|(one, other)| (one == other).then_some(one)).collect()
    });
    agreed.filter(|all| all.iter().all(|it| code[it.start] != 0)).unwrap_or_default()
}

/// Whether an instruction does the same at any address, and is of those that set up a call.
fn may_move(code: &[u8]) -> bool {
    use Opcode::*;
    let Some((instruction, _)) = decode(code) else { return false };
    let is_plain = |index| match instruction.operand(index) {
        Operand::MemDeref { base } | Operand::Disp { base, .. } => {
            [RegSpec::rsp(), RegSpec::rbp()].contains(&base)
        }
        other => !other.is_memory(),
    };
    [MOV, MOVSXD, MOVSX, MOVZX, LEA, XOR, OR, AND, ADD, SUB, CDQE].contains(&instruction.opcode())
        && (0..instruction.operand_count()).all(is_plain)
}

/// Room for a jump behind the `ret` that ends the site's function, where nothing ever runs.
fn padding_after(code: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let (instruction, length) = decode(&code[at..])?;
        at += length;
        if instruction.opcode() == Opcode::RETURN && code[at..].starts_with(&[INT3; JUMP_LENGTH]) {
            return Some(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ADDRESS: u64 = 0x40_1000;
    const TRAMPOLINE: u64 = 0x3f_f000;
    const MOV_EAX: &[u8] = &[0xb8, 0x06, 0x01, 0, 0];
    const MOV_RDI: &[u8] = &[0x48, 0x89, 0xdf];
    const LEAD: usize = 40;

    /// Where the jumps go, counted from the start of `before`.
    fn jumps(before: &[&[u8]], after: &[u8]) -> Option<Vec<(u64, usize)>> {
        let before = before.concat();
        let code = [&[0x90; LEAD], &before[..], &SYSCALL, after].concat();
        let site = ADDRESS + (LEAD + before.len()) as u64;
        let Patch(writes) = Patch::plan(&code, ADDRESS, site, TRAMPOLINE, 7)?;
        let start = to_usize(writes.last().unwrap().0 - ADDRESS) - LEAD;
        assert!(writes[0].1.starts_with(&before[start..]) && writes[0].1.len() == TRAMPOLINE_SIZE);
        Some(writes[1..].iter().map(|(at, to)| (at - ADDRESS - LEAD as u64, to.len())).collect())
    }

    #[test]
    fn the_nearest_long_instruction_becomes_the_jump() {
        assert_eq!(jumps(&[MOV_RDI, MOV_EAX], &[]), Some(vec![(3, 5)]));
        assert_eq!(jumps(&[MOV_EAX, MOV_RDI, MOV_RDI], &[]), Some(vec![(0, 5)]));
    }

    #[test]
    fn short_instructions_need_padding_behind_a_return() {
        let padded = [0xc3, INT3, INT3, INT3, INT3, INT3];
        assert_eq!(jumps(&[MOV_RDI, MOV_RDI], &padded), Some(vec![(9, 5), (3, 3)]));
        assert_eq!(jumps(&[MOV_RDI, MOV_RDI], &padded[1..]), None);
        assert_eq!(jumps(&[MOV_RDI, MOV_RDI], &padded[..5]), None);
    }

    #[test]
    fn what_depends_on_its_address_is_not_moved() {
        assert_eq!(jumps(&[MOV_EAX, &[0x48, 0x8d, 0x35, 1, 0, 0, 0]], &[]), None);
        assert_eq!(jumps(&[MOV_EAX, &[0x74, 0x02]], &[]), None);
        assert_eq!(jumps(&[&[0xe8, 1, 0, 0, 0]], &[]), None);
    }

    #[test]
    fn bytes_inside_another_instruction_are_not_taken_for_one() {
        // The end of a ten-byte `movabs` looks like the `mov` of a call's number.
        assert_eq!(jumps(&[&[0x48, 0xbe, 1, 2, 3], MOV_EAX], &[]), Some(vec![(0, 10)]));
        // Nor is padding taken for the start of one.
        assert_eq!(jumps(&[&[0xc3, 0, 0, 0], MOV_EAX], &[0]), None);
        assert_eq!(jumps(&[&[0xc3, 1], MOV_EAX], &[0]), None);
        // And here the site itself is in the constant.
        assert_eq!(jumps(&[&[0x48, 0xbe, 1], MOV_EAX], &[0xc3]), None);
    }

    #[test]
    fn a_trampoline_out_of_reach_is_refused() {
        let code = [&[0x90; LEAD], MOV_EAX, &SYSCALL].concat();
        assert_eq!(Patch::plan(&code, ADDRESS, ADDRESS + 45, 1 << 40, 7), None);
    }

    proptest! {
        #[test]
        fn any_bytes_give_no_patch_or_one_that_spares_the_site(
            before in prop::collection::vec(any::<u8>(), 0..60),
            after in prop::collection::vec(any::<u8>(), 0..60),
        ) {
            let code = [&before[..], MOV_EAX, &SYSCALL, &after].concat();
            let site = ADDRESS + (before.len() + MOV_EAX.len()) as u64;
            let writes = Patch::plan(&code, ADDRESS, site, TRAMPOLINE, 7).map_or(vec![], |it| it.0);
            for (at, bytes) in writes.iter().skip(1) {
                prop_assert!(*at >= site + 2 || at + bytes.len() as u64 <= site);
            }
        }
    }
}
