//! Starts the sentry, wires its modules together, and shuts it down.

mod confine;
mod error;
mod housekeeping;
mod launch;
mod sandbox;
mod start;

pub use launch::{launch, main_if_sentry};
