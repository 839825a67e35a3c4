//! What the stub and the sentry say to each other. Both compile this file.
//!
//! The stub asks with `prctl(STUB_REQUEST, request, ...)`. A syscall number of our own would not get past
//! a container's filter.

#[cfg(not(usrun_stub))]
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The `prctl` option that carries a request: "usrn".
pub const STUB_REQUEST: u32 = 0x7573_726e;
/// What to run after an exec: fills the [`Plan`] at the third argument.
pub const LOAD: u64 = 1;
/// Init waits for a command: fills the [`COMMAND_SPACE`] at the third argument with a [`Launch`].
pub const NEXT_COMMAND: u64 = 2;
/// No process could be made for the command. The third argument is the errno.
pub const NO_PROCESS: u64 = 3;
/// The command's exec failed. The third argument is the errno.
pub const NO_PROGRAM: u64 = 4;

/// The most loadable segments that a program may have.
pub const MAX_SEGMENTS: usize = 32;
/// Room for a path and five `#!` lines.
pub const TEXT_SPACE: usize = 4096 + 32 + 5 * 260;
/// Room for a command's arguments and environment. Linux takes at most 6 MiB.
pub const COMMAND_SPACE: usize = 8 << 20;

/// Be the sandbox's init.
pub const BE_INIT: u64 = 1;
/// Map the plan's objects and jump.
pub const RUN_PROGRAM: u64 = 2;
/// Replace the first argument with the plan's words and execute the stub again, so that the
/// kernel lays out a script's arguments.
pub const RUN_SCRIPT: u64 = 3;

/// Copy a regular file to descriptor 1.
pub const READ_FILE: u64 = 1;
/// Copy descriptor 0 to a regular file.
pub const WRITE_FILE: u64 = 2;
/// Describe a folder's entries on descriptor 1.
pub const LIST_FOLDER: u64 = 3;
/// Remove a file or an empty folder.
#[cfg_attr(usrun_stub, allow(dead_code))]
pub const REMOVE: u64 = 4;
/// Describe all below a folder on descriptor 1, with the contents.
pub const PACK_FOLDER: u64 = 5;
/// Make in a folder what descriptor 0 describes.
pub const UNPACK_FOLDER: u64 = 6;
/// Leave a written file's mode as it is.
pub const SAME_MODE: u64 = u64::MAX;

/// One `PT_LOAD` header.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes, Immutable))]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub protection: u64,
}

/// An ELF file that the sentry has checked. Addresses are the file's own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes, Immutable))]
pub struct Object {
    pub descriptor: u64,
    /// Zero for a file that must lie at its own addresses.
    pub alignment: u64,
    pub start: u64,
    pub span: u64,
    pub entry: u64,
    pub headers: u64,
    pub header_count: u64,
    /// Zero for an absent interpreter.
    pub segment_count: u64,
    pub segments: [Segment; MAX_SEGMENTS],
}

impl Object {
    /// A file at its own addresses is out of a jump's reach from the stub, so it gets the page
    /// below it for its trampolines.
    pub fn low_page(&self, page_size: u64) -> Option<u64> {
        self.start.checked_sub(page_size).filter(|&page| page > 0 && self.alignment == 0)
    }
}

/// The answer to [`LOAD`]. Text follows it: the path that was executed, or a script's words.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes, Immutable))]
pub struct Plan {
    pub action: u64,
    pub word_count: u64,
    pub stub_descriptor: u64,
    pub executable_stack: u64,
    pub page_size: u64,
    /// Real and effective uid, then real and effective gid, as the auxiliary vector has them.
    pub ids: [u64; 4],
    pub name: [u8; 16],
    pub program: Object,
    pub interpreter: Object,
}

/// The answer to [`NEXT_COMMAND`]. Its addresses point behind it.
#[repr(C)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes, Immutable))]
pub struct Launch {
    pub path: u64,
    /// Preceded by a spare slot, for running a file without `#!` under `shell`.
    pub args: u64,
    pub env: u64,
    pub shell: u64,
    pub ignored_signals: u64,
    /// The descriptor of the controlling terminal, or 3 for none.
    pub terminal: u64,
    /// What to do to `path` rather than execute it, such as [`READ_FILE`], or 0.
    pub file_op: u64,
    /// The mode for [`WRITE_FILE`].
    pub mode: u64,
}
