//! Telling damage inside a file of frames from an end that was cut off.
//!
//! A kill or a full disk leaves the start of one frame at the end, and a power cut may leave zeros
//! in place of the rest. Anything else is damage, and what follows it still counts.

use super::frames::{FRAME_HEAD_LENGTH, checksum, number};

/// A power cut loses whole sectors.
const SECTOR: u64 = 512;
/// No record ends in this many zeros.
const LOST_ZEROS: usize = 32;
/// The search passes over a longer frame, unless it is the last.
const LONGEST_SOUGHT: usize = 256 * 1024;
/// The bytes that the search may sum, since a guest chooses some of what it reads.
const SEARCH_BUDGET: usize = 1 << 30;

/// `tail` runs from a bad frame at `offset` to the file's end. Returns the length of its damaged
/// part, or `None` if it is a cut end.
pub(super) fn damaged_length(tail: &[u8], offset: u64) -> Option<usize> {
    // A writer has finished the frame since it was first read.
    if payload(tail).is_some_and(|payload| is_sealed(tail, payload)) {
        return None;
    }
    let written = tail.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let mut budget = SEARCH_BUDGET;
    for start in 1..written {
        let rest = &tail[start..];
        let Some(payload) = payload(rest) else { continue };
        if payload.len() > LONGEST_SOUGHT && FRAME_HEAD_LENGTH + payload.len() < rest.len() {
            continue;
        } else if is_sealed(rest, payload) {
            return Some(start);
        }
        let Some(left) = budget.checked_sub(payload.len()) else { return Some(tail.len()) };
        budget = left;
    }
    (!is_cut(tail, written, offset)).then_some(tail.len())
}

/// Judges a last frame, after whose first `written` bytes there are only zeros.
fn is_cut(tail: &[u8], written: usize, offset: u64) -> bool {
    let Some(rest) = tail.get(FRAME_HEAD_LENGTH..) else { return true };
    if is_sealed(tail, rest) {
        // Only its length is wrong.
        return false;
    }
    let Some(payload) = payload(tail) else { return true };
    let end = FRAME_HEAD_LENGTH + payload.len();
    let has_zero_sector = (offset + written as u64).next_multiple_of(SECTOR) < offset + end as u64;
    written < end && (end < tail.len() || end - written >= LOST_ZEROS || has_zero_sector)
        || written == 0
}

/// The payload of the frame that `bytes` starts with, if all of it is there.
fn payload(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(FRAME_HEAD_LENGTH..)?.get(..number(bytes) as usize)
}

fn is_sealed(frame: &[u8], payload: &[u8]) -> bool {
    u32::try_from(payload.len())
        .is_ok_and(|length| checksum(length, payload) == number(&frame[4..]))
}
