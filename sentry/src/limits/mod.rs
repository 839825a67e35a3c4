//! The sandbox's limits, by the sentry's own accounting.
//!
//! Tasks are counted as they are made. The rest never passes through the sentry, so one thread
//! samples it, and exists only if such a limit is set.
//!
//! Lock order: the disk's count, then the list of reported limits.

mod disk;
mod limiter;
mod memory;
mod processor;
mod sampler;
mod tasks;

pub use limiter::Limiter;
pub use sampler::Sampler;

/// Sampling takes at most one part in this many of a processor.
const SAMPLING_SHARE: u32 = 10;
