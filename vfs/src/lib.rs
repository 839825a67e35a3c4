//! The copy-on-write file tree of the usrun sandbox.
