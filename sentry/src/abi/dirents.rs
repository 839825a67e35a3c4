//! A listing as `getdents` and `getdents64` give it.

use vfs::DirEntry;

use super::numbers::to_usize;

/// An entry's inode, offset and length, its type, and the NUL behind its name.
const ENTRY_OVERHEAD: usize = 20;
const HEAD: usize = 18;

/// The two calls differ in where an entry's type is.
#[derive(Clone, Copy)]
pub enum Form {
    Old,
    New,
}

/// As many entries from position `start` on as fit in `room`, and the position behind them. An
/// entry's position is its index, and that behind the last one is `end`.
pub fn encode(all: &[DirEntry], start: u64, end: u64, room: usize, form: Form) -> (Vec<u8>, u64) {
    let rest = all.get(to_usize(start)..).unwrap_or_default();
    let (mut bytes, mut next) = (Vec::with_capacity(room.min(rest.len() * 48)), start);
    for DirEntry { name, ino, kind } in rest {
        let (at, length) = (bytes.len(), (ENTRY_OVERHEAD + name.len()).next_multiple_of(8));
        if at + length > room {
            break;
        }
        next = if next + 1 == all.len() as u64 { end } else { next + 1 };
        bytes.extend_from_slice(&ino.to_ne_bytes());
        bytes.extend_from_slice(&next.to_ne_bytes());
        bytes.extend_from_slice(&length.to_le_bytes()[..2]);
        bytes.resize(at + length, 0);
        let (kind_at, name_at) = match form {
            Form::Old => (length - 1, HEAD),
            Form::New => (HEAD, HEAD + 1),
        };
        bytes[at + kind_at] = (kind.mode_bits() >> 12).to_le_bytes()[0];
        bytes[at + name_at..][..name.len()].copy_from_slice(name);
    }
    (bytes, next)
}
