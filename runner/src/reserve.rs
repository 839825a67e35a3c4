//! Disk space that the state folder sets aside, so that a full disk leaves a way out.
//!
//! After a guest has filled the disk, resuming its overlay or committing a part of it still needs
//! a few blocks and inodes. The reserve is given up a part at a time, since a resumed guest may
//! fill the disk again, and is made whole once there is room.

use std::fs::File;
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::{Statvfs, statvfs};

use crate::state;

const FOLDER_NAME: &str = "reserve";
const PIECES: u64 = 32;
const LARGEST_PIECE: u64 = 256 << 10;
/// The reserve takes at most one part in this many of its filesystem.
const SHARE: u64 = 8;
/// How many pieces' worth of space a command is given.
const PIECES_NEEDED: u64 = 8;
const INODES_NEEDED: u64 = 24;

struct Disk {
    piece: u64,
    free: u64,
    free_inodes: u64,
}

impl Disk {
    fn of(state: &Path) -> Option<Disk> {
        let found: Statvfs = statvfs(state).ok()?;
        let piece = LARGEST_PIECE.min(found.blocks() * found.fragment_size() / SHARE / PIECES);
        // Some filesystems count no inodes.
        let free_inodes = if found.files() == 0 { u64::MAX } else { found.files_available() };
        Some(Disk { piece, free: found.blocks_available() * found.fragment_size(), free_inodes })
    }
}

/// Makes the reserve whole, if that leaves room to spare. A failure is ignored, since usrun works
/// without a reserve.
pub(crate) fn fill(state: &Path) {
    let folder = state.join(FOLDER_NAME);
    if folder.join((PIECES - 1).to_string()).exists() {
        return;
    }
    let has_room =
        |disk: &Disk| disk.free >= 2 * PIECES * disk.piece && disk.free_inodes >= 4 * PIECES;
    // Going over this limit would end the process.
    let longest = getrlimit(Resource::RLIMIT_FSIZE).map_or(0, |(soft, _)| soft);
    let Some(disk) = Disk::of(state).filter(|disk| has_room(disk) && disk.piece <= longest) else {
        return;
    };
    let make = |number: u64| {
        let path = folder.join(number.to_string());
        let file = File::options().create(true).append(true).open(path).ok()?;
        // Where the filesystem cannot set space aside, the piece still holds an inode.
        _ = fallocate(&file, FallocateFlags::empty(), 0, disk.piece.cast_signed());
        Some(())
    };
    if state::make_private_folder(&folder).is_ok() {
        (0..PIECES).try_for_each(make);
    }
}

/// If the disk is full, gives up enough of the reserve for a command that writes.
pub(crate) fn release(state: &Path) {
    let Some(disk) = Disk::of(state).filter(|disk| disk.piece > 0) else { return };
    let for_space = PIECES_NEEDED.saturating_sub(disk.free / disk.piece);
    let wanted = for_space.max(INODES_NEEDED.saturating_sub(disk.free_inodes));
    let folder = state.join(FOLDER_NAME);
    let remove = |number: &u64| std::fs::remove_file(folder.join(number.to_string())).is_ok();
    (0..wanted).zip((0..PIECES).rev().filter(remove)).for_each(drop);
}
