//! End-to-end tests: the built command, run as a user would, on scratch files.
//!
//! A module holds one subject. Its scenarios are functions of a [`harness::Host`], listed in
//! [`scenarios!`].

#[macro_use]
mod harness;

mod agents;
mod answers;
mod applications;
mod ask;
mod audit;
mod caches;
mod cgroups;
mod checkpoints;
mod choosing;
mod commit;
mod containment;
mod crashes;
mod credentials;
mod deployment;
mod descriptors;
mod exec;
mod git;
mod held;
mod images;
mod isolate;
mod learn;
mod library;
mod like_linux;
mod limits;
mod lived_in;
mod mcp;
mod mirror;
mod network;
mod nothing_lost;
mod overlays;
mod patches;
mod policy;
mod profiles;
mod programs;
mod readme;
mod records;
mod reference;
mod released_types;
mod resuming;
mod review;
mod rootfs;
mod run;
mod running;
mod secrets;
mod server;
mod slow_disk;
mod soak;
mod syscall_page;
mod terminal;
mod unfit_hosts;
mod view;
