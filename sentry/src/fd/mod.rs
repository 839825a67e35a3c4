//! The guest's descriptors: what each one stands for, when it ends, and how files become them.
//!
//! The kernel keeps the guest's descriptor tables, and the sentry never sees `close` or `dup`. So
//! it knows a descriptor by the real file behind it, whose device and inode it looks up in a table.
//!
//! Lock order: a process's replacements or [`Locks`], then the sweep's lock, then the table's.

pub mod copy_up;
mod descriptor;
pub mod directory_reads;
mod external;
mod fifo;
mod files;
mod lock_ranges;
mod locks;
mod open;
mod paths;
mod scan;
mod synthetic;
mod table;
mod tags;
mod token;

pub use descriptor::{Descriptor, OpenFile};
pub use files::{Files, Terminals};
pub use lock_ranges::{Access, Range};
pub use locks::{Family, Locks, Request as LockRequest, Wait as LockWait};
pub use open::{install, open_to_execute};
pub use paths::GuestLocation;
pub use scan::scan;
pub use synthetic::{Body, Folder, Synthetic, number_named};
pub use table::SWEEPS_TO_FORGET;
pub use token::Token;
