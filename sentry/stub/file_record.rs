//! How the stub and the runner describe a file to each other. Both compile this file.

#[cfg(not(usrun_stub))]
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How many folders deep a tree is packed.
pub const MAX_DEPTH: u64 = 256;
/// The most bytes of a name or a target, with its NUL.
pub const MAX_TEXT: u64 = 4096;

/// One file of a stream. Its name and its target follow it, each up to a NUL or its length. In a
/// packed tree, a regular file's `size` bytes come next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes, Immutable))]
pub struct FileRecord {
    /// How many of the folders before it lie above it. In a stream to unpack, names are paths.
    pub depth: u64,
    /// `st_mode`. Without a type it is a hard link to its target.
    pub mode: u64,
    /// `st_size`.
    pub size: u64,
    /// `st_mtim`: seconds, which are signed, and nanoseconds.
    pub modified: [u64; 2],
    /// `st_uid` and `st_gid`.
    pub owner: [u32; 2],
    /// Zero ends the stream.
    pub name_length: u64,
    /// Zero unless it is a link.
    pub target_length: u64,
}
