//! The audit log of each run: `logs/MICROSECONDS-OVERLAY.jsonl` in the state folder.
//!
//! [`record`] is the format. A [`Recorder`] turns what the sentry and the gateway report into
//! records, and a [`Log`] reads them back, also while they are being written.

mod events;
mod hidden;
mod log;
pub mod record;
mod recorder;
mod writer;

pub use self::events::{Event, Events};
pub(crate) use self::hidden::Inspector;
pub use self::log::{Log, LogReader};
pub(crate) use self::recorder::Recorder;
