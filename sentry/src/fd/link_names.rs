//! Remembers by which of its names a program was opened, since it may act on that when it is run.
//!
//! Open files in the store differ in their tags, and those of the host's in their real paths.

use std::ffi::OsString;

use nix::Result;
use nix::fcntl::readlink;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{Dentry, FileId, Node};

use super::tags::{self, Tag};
use crate::abi::Fd;
use crate::host::id_of;
use crate::task::Task;

#[derive(PartialEq, Eq, Hash)]
struct Key {
    id: FileId,
    tag: Option<Tag>,
    real_path: OsString,
}

impl Key {
    fn of(task: &Task, fd: Fd) -> Result<Self> {
        Ok(Self {
            id: id_of(&task.stat_descriptor(fd)?),
            tag: tags::read(&task.descriptor_info(fd)?),
            real_path: task.while_alive(|tid| readlink(&*format!("/proc/{tid}/fd/{}", fd.0)))?,
        })
    }
}

#[derive(Default)]
pub struct LinkNames(Mutex<FxHashMap<Key, Dentry>>);

impl LinkNames {
    /// The task has just opened `dentry` as `fd`.
    pub fn note(&self, task: &Task, fd: Fd, dentry: Dentry) {
        if let Ok(key) = Key::of(task, fd) {
            self.0.lock().insert(key, dentry);
        }
    }

    /// `node`, which is behind `fd`, with the name that it was opened by if that is known.
    pub fn dentry(&self, task: &Task, fd: Fd, node: Node) -> Dentry {
        let is_empty = self.0.lock().is_empty();
        let key = (!is_empty).then(|| Key::of(task, fd).ok()).flatten();
        let known = key.and_then(|key| self.0.lock().get(&key).cloned());
        known.filter(|known| known.node == node).unwrap_or_else(|| node.into())
    }

    pub(super) fn retain(&self, is_open: impl Fn(FileId, Option<Tag>, &Node) -> bool) {
        self.0.lock().retain(|key, dentry| is_open(key.id, key.tag, &dentry.node));
    }
}
