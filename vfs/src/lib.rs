//! The copy-on-write file tree of the usrun sandbox.
//!
//! - A [`View`] says which part of the host a guest sees.
//! - A [`Vfs`] is the live tree over that view. It never writes to the host: every change goes
//!   to a store, a folder with a journal and numbered content files.
//! - `usrun-review` reads a store through the hidden modules, to compare and commit it.
//!
//! `docs/overlay.md` describes the formats and the guarantees.

#[doc(hidden)]
pub mod bytes_path;
#[doc(hidden)]
pub mod host;
#[doc(hidden)]
pub mod lower;
mod pool;
mod redacted;
mod ring;
#[doc(hidden)]
pub mod store;
mod tree;
mod types;
pub mod view;

pub use store::StoreError;
pub use store::frozen::{Group, Names};
pub use tree::{
    At, Backing, Dentry, Fact, Foreign, Listing, Node, Opened, Publisher, Restored, Serial, Step,
    Subject, Subscriber, Vfs, Watcher, WeakNode, Withheld, WriteDenial, Written, acl,
    shows_through,
};
pub use types::*;
pub use view::{View, ViewError};
