//! Answers inside the guest. The sentry publishes what it knows of files in a table that every guest
//! maps, and patches hot syscall sites to look there first.
//!
//! None of this is a boundary. The table is sealed against the guest's writes, and holds answers only
//! while all tasks have the same credentials, so that any of them could have asked for each one.
//!
//! Lock order: `user`, then the table's lock, which is a leaf.

#[path = "../../stub/answers/layout.rs"]
pub mod layout;
mod patching;
mod prefill;
mod probes;
mod publisher;
mod read_ahead;
mod shortcut;
mod table;
mod users;

pub use patching::Patcher;
pub use prefill::prefill;
pub use probes::{fill_in_probes, note_missing};
pub use publisher::{Publisher, status_of};
pub use read_ahead::read_ahead;
pub use shortcut::StubSymbols;
pub use users::Answers;
