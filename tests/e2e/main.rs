//! End-to-end tests: the built command, run as a user would, on scratch files.
//!
//! A module holds one subject. Its scenarios are functions of a [`harness::Host`], listed in
//! [`scenarios!`].

#[macro_use]
mod harness;

mod like_linux;
mod network;
mod programs;
mod run;
mod terminal;
mod unfit_hosts;
mod view;
