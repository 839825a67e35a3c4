//! The copy-on-write file tree of the usrun sandbox.
//!
//! - A [`View`] says which part of the host a guest sees.
//! - A [`Vfs`] is the live tree over that view. It never writes to the host: every change goes
//!   to a store, a folder with a journal and numbered content files.
//! - [`review`] compares a store with the host, and commits it or takes a commit back.
//!
//! `docs/overlay.md` describes the formats and the guarantees.

mod bytes_path;
mod host;
mod lower;
pub mod review;
mod ring;
mod stock;
mod store;
mod tree;
mod types;
pub mod view;

pub use stock::Stock;
pub use store::StoreError;
pub use tree::{At, Foreign, Node, Opened, Vfs, Watcher, Withheld, WriteDenial};
pub use types::*;
pub use view::{View, ViewError};
