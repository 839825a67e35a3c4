//! The copy-on-write file tree of the usrun sandbox.

mod types;
pub mod view;

pub use types::*;
pub use view::{View, ViewError};
