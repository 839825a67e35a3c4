//! `struct stat`. The stub compiles this file too.

#[cfg(not(usrun_stub))]
use zerocopy::{Immutable, IntoBytes};

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(not(usrun_stub), derive(Default, IntoBytes, Immutable))]
pub struct RawStat {
    pub dev: u64,
    pub ino: u64,
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    pub padding: u64,
    pub size: u64,
    pub block_size: u32,
    pub more_padding: u32,
    pub blocks: u64,
    pub atime: [i64; 2],
    pub mtime: [i64; 2],
    pub ctime: [i64; 2],
    pub unused: u64,
}
