//! Walks a path through the table, as `vfs` does through the tree.

use core::slice;

use super::layout::{Key, Kind, MARK};
use super::table::{Table, Value};
use crate::sys::{FCNTL, GETTID};

pub const AT_FDCWD: i32 = -100;
const F_GETSIG: u64 = 11;
const PATH_MAX: usize = 4096;
const S_IFDIR: u64 = 0o040_000;
const S_IFLNK: u64 = 0o120_000;
/// A walk through more symlinks is left to the sentry, and so is one that nests them deeper. That
/// keeps the recursion to half of the stack.
const MAX_SYMLINKS: u32 = 32;
const MAX_DEPTH: u32 = 4;

const ENOENT: i64 = -2;
const ENOTDIR: i64 = -20;

#[derive(Clone, Copy)]
pub struct Node {
    pub serial: u64,
    kind: u64,
    /// Empty unless it is a symlink.
    pub target: &'static [u8],
}

impl Node {
    fn folder(serial: u64) -> Self {
        Self { serial, kind: S_IFDIR, target: &[] }
    }

    pub fn is_symlink(&self) -> bool {
        self.kind == S_IFLNK
    }
}

/// A node, or the call's result.
pub type Found = Result<Node, i64>;

/// Such a pointer is left to the real call. A fault, although the tracer hides it, makes the kernel
/// forget the handler of a thread that has SIGSEGV blocked.
pub fn is_null(address: u64) -> bool {
    address < 1 << 16
}

/// The C string at `address`, unless it is too long.
pub unsafe fn path_at(address: u64) -> Option<&'static [u8]> {
    let start = (!is_null(address)).then_some(address as *const u8)?;
    let length = (0..PATH_MAX).find(|&at| start.add(at).read_volatile() == 0)?;
    Some(slice::from_raw_parts(start, length))
}

/// The record of an open directory. The sentry gives each a signal number of its own to be known by.
pub unsafe fn directory(table: &Table, fd: i32) -> Option<Value> {
    let label = syscall!(FCNTL, fd.cast_unsigned(), F_GETSIG, 0, 0, 0, MARK);
    (label > 0).then(|| table.get(Kind::Directory, label.cast_unsigned()))?
}

pub unsafe fn lookup(table: &Table, dir: i32, path: &[u8], follows: bool) -> Option<Found> {
    let start = match path.first()? {
        b'/' => table.root(),
        _ if dir == AT_FDCWD => {
            let shared = table.get(Kind::Thread, syscall!(GETTID).cast_unsigned())?;
            table.get(Kind::WorkingFolder, shared.word(0))?.word(0)
        }
        _ => directory(table, dir)?.word(0),
    };
    let mut links_left = MAX_SYMLINKS;
    walk(table, start, path, follows, MAX_DEPTH, &mut links_left)
}

unsafe fn walk(
    table: &Table,
    start: u64,
    path: &[u8],
    follows: bool,
    depth_left: u32,
    links_left: &mut u32,
) -> Option<Found> {
    let mut node = Node::folder(if *path.first()? == b'/' { table.root() } else { start });
    let mut names = path.split(|&byte| byte == b'/').peekable();
    while let Some(name) = names.next() {
        if node.kind != S_IFDIR {
            return Some(Err(ENOTDIR));
        } else if name.is_empty() {
            continue;
        }
        let folder = node.serial;
        let above = table.get(Kind::Folder, folder)?.word(0);
        node = match name {
            [b'.'] => node,
            [b'.', b'.'] => Node::folder(above),
            _ => match table.find(Key::new(Kind::Name, folder, name))? {
                entry if entry.word(0) == 0 => return Some(Err(ENOENT)),
                entry => Node { serial: entry.word(0), kind: entry.word(1), target: entry.rest(2) },
            },
        };
        if node.is_symlink() && (follows || names.peek().is_some()) {
            *links_left = links_left.checked_sub(1)?;
            node = match walk(
                table,
                folder,
                node.target,
                true,
                depth_left.checked_sub(1)?,
                links_left,
            )? {
                Ok(node) => node,
                failed => return Some(failed),
            };
        }
    }
    Some(Ok(node))
}
