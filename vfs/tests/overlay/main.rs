//! Tests of the crate through its public interface. Linux is the oracle wherever it can be.

mod calls;
mod commit_like_linux;
mod fixture;
mod like_linux;
mod picture;
