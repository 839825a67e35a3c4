//! The process that serves the syscalls of a usrun sandbox.
