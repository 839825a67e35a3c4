//! The guest's descriptors: what each one stands for, when it ends, and how files become them.
//!
//! The kernel keeps the guest's descriptor tables, and the sentry never sees `close` or `dup`. So
//! it knows a descriptor by the real file behind it, whose device and inode it looks up in a table.
//!
//! Lock order: [`Locks`] or a copy-up's, then the sweep's, the scanner's, a migration's, and the table's.

pub mod copy_up;
mod descriptor;
mod directories;
mod external;
mod fifo;
mod files;
pub mod limit;
mod link_names;
mod lock_ranges;
mod locks;
mod migration;
mod open;
mod orphans;
mod paths;
mod publish;
mod scan;
mod synthetic;
mod table;
mod tags;

pub use descriptor::{Descriptor, OpenFile};
pub use directories::{LAST_LABEL, RemovedDirectory};
pub use files::{FileParts, Files, Terminals};
pub use lock_ranges::{Access, Range};
pub use locks::{Family, Locks, Request as LockRequest, Wait as LockWait};
pub use open::{install, open_to_execute};
pub use paths::GuestLocation;
pub use publish::expect_listings;
pub use scan::{read_table, survey};
pub use synthetic::{Body, Folder, Synthetic, number_named};
pub use tags::may_have_writers;
