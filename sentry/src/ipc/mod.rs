//! System V shared memory and semaphores, private to the sandbox. Each table has one lock.

mod segments;
mod semaphores;
mod table;

pub use segments::{Segment, Segments};
pub use semaphores::{MAX_VALUE, Operation, SemaphoreSet, Semaphores};
pub use table::{Permissions, READ, WRITE};

#[derive(Default)]
pub struct Ipc {
    pub segments: Segments,
    pub semaphores: Semaphores,
}
