//! What the shortcut saves of a thread. The stub compiles this file too.

#[cfg(not(usrun_stub))]
use zerocopy::{FromBytes, IntoBytes};

/// Pages have only this size here.
pub const MAX_PAGE_SIZE: u64 = 4096;

/// What [`Frame::outcome`] is once the call has its answer.
pub const ANSWERED: u64 = 1 << 30;

/// From the thread's stack pointer down to its frame, past the red zone.
pub const FRAME_DEPTH: u64 = 128 + size_of::<Frame>() as u64;

/// One of the stub's own stacks. Its first word is the stack pointer of the thread that has it.
pub const STACK_SIZE: u64 = 4096;
pub const STACKS: u64 = 32;
/// Where in it that thread's vector registers are.
pub const VECTORS: u64 = 64;

/// All that the shortcut puts on the thread's own stack.
#[repr(C)]
#[cfg_attr(not(usrun_stub), derive(FromBytes, IntoBytes))]
pub struct Frame {
    pub number: u64,
    pub args: [u64; 6],
    /// rbx, rbp, and r12 to r15.
    pub preserved: [u64; 6],
    pub outcome: u64,
    pub result: i64,
    /// The stack that it has taken or is trying to, or 0.
    pub stack: u64,
    /// The address of the `syscall` instruction.
    pub site: u64,
    pub flags: u64,
}
