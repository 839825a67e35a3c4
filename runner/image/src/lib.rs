//! The container images of the usrun sandbox.
//!
//! A [`Store`] keeps images unpacked, each in a folder that a sandbox takes as its tree. With the
//! feature `pull` it fetches them from a [`Source`]: a registry, an OCI layout or an archive.
//!
//! `docs/images.md` describes the limits and the store's format.

mod digest;
mod error;
mod options;
#[cfg(feature = "pull")]
mod pull;
mod source;
mod store;
mod user;

pub use error::{Error, Result};
pub use options::{Login, Progress, PullOptions};
pub use source::{Format, Source};
pub use store::{Image, Store};
pub use user::User;
