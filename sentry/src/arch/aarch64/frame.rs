//! What the shortcut saves of a thread. The stub compiles this file too.

#[cfg(not(usrun_stub))]
use zerocopy::{FromBytes, IntoBytes};

/// A kernel has pages of 4, 16 or 64 KiB.
pub const MAX_PAGE_SIZE: u64 = 64 << 10;

/// What [`Frame::outcome`] is once the call has its answer.
pub const ANSWERED: u64 = 1 << 30;

/// From the thread's stack pointer down to its frame. Go keeps a word just below that pointer.
pub const FRAME_DEPTH: u64 = 16 + size_of::<Frame>() as u64;
/// The same to [`Frame::scratch`], which the trampoline fills.
pub const SCRATCH_DEPTH: u64 = FRAME_DEPTH - core::mem::offset_of!(Frame, scratch) as u64;
/// How far behind [`Frame::link`] a trampoline goes on with a call that has its answer.
pub const ANSWERED_OFFSET: u64 = 8;

/// One of the stub's own stacks. Its first word is the stack pointer of the thread that has it.
pub const STACK_SIZE: u64 = 4096;
pub const STACKS: u64 = 32;
/// Where in it that thread's vector registers are.
pub const VECTORS: u64 = 64;

/// All that the shortcut puts on the thread's own stack.
#[repr(C)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes))]
pub struct Frame {
    /// x0 to x5.
    pub args: [u64; 6],
    /// x6 and x7.
    pub lower: [u64; 2],
    /// x8.
    pub number: u64,
    /// x9 to x15, and x17 to x29.
    pub upper: [u64; 20],
    /// Where the trampoline goes on with a call that has no answer.
    pub link: u64,
    pub flags: u64,
    /// The stack that it has taken or is trying to, or 0.
    pub stack: u64,
    pub outcome: u64,
    pub result: i64,
    /// x16 and x30.
    pub scratch: [u64; 2],
}
