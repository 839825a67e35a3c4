//! The sandbox's limits, by the sentry's own accounting.
//!
//! Tasks are counted as they are made. The rest never passes through the sentry, so one thread
//! samples it, and exists only if such a limit is set.
//!
//! Lock order: the disk's count or the count of reported limits, then the list of those reached.

mod disk;
mod limiter;
mod memory;
mod pace;
mod processor;
mod rest;
mod sampler;
mod tasks;

pub use limiter::Limiter;
pub use sampler::Sampler;
