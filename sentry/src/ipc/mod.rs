//! System V objects and POSIX message queues, private to the sandbox.
//!
//! Each table has one lock. A POSIX queue has its own, and waiters come after either.

mod messages;
mod posix_queues;
mod segments;
mod semaphores;
mod table;
mod waiters;

use parking_lot::Mutex;

pub use messages::{MAX_CAPACITY, MAX_MESSAGE, Message, MessageQueue};
pub use posix_queues::{Notice, PosixQueue, QueueSize, QueueState, Subscriber};
pub use segments::{Segment, Segments};
pub use semaphores::{MAX_VALUE, Operation, SemaphoreSet, Semaphores};
pub use table::{Permissions, READ, WRITE};
pub use waiters::{Waiters, Waiting};

#[derive(Default)]
pub struct Ipc {
    pub segments: Segments,
    pub semaphores: Semaphores,
    pub message_queues: Mutex<table::Table<MessageQueue>>,
    pub posix_queues: Mutex<posix_queues::PosixQueues>,
}
