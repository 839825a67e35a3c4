//! What an audit trail needs of the tree: a mark on each node, so that a file is noted once, and
//! word of each path that the view withholds.

use std::sync::Arc;

use super::walk::Last;
use super::{At, Node, Vfs};
use crate::Caller;
use crate::bytes_path::join;
use crate::lower::HostFolder;

/// A path that a walk could not follow because the view leaves it out. The host was not asked,
/// so there may be no such file.
#[derive(Debug)]
pub struct Withheld<'a> {
    /// The process that asked.
    pub pid: i32,
    /// The host's path of the last folder that could be entered.
    pub folder: &'a [u8],
    /// The names that were asked for below it, joined by slashes.
    pub rest: &'a [u8],
}

pub(super) type AuditHook = Box<dyn Fn(Withheld<'_>) + Send + Sync>;

/// Where a walk left the view.
pub(super) struct Miss {
    folder: Arc<HostFolder>,
    rest: Vec<u8>,
}

impl Miss {
    pub fn new(folder: &Node, name: &[u8]) -> Option<Miss> {
        Some(Miss { folder: folder.read().folder().ok()?.lower.clone()?, rest: name.to_vec() })
    }

    /// Adds the names that the walk did not get to.
    pub fn extend<'p>(&mut self, names: impl Iterator<Item = &'p [u8]>) {
        for name in names.take_while(|name| *name != b"..").filter(|name| *name != b".") {
            if self.rest.len() < crate::host::PATH_MAX {
                self.rest.push(b'/');
                self.rest.extend_from_slice(name);
            }
        }
    }
}

impl Vfs {
    /// Has `hook` called, with no lock held, after each walk that the view cut short. Only the
    /// first hook counts.
    pub fn on_withheld(&self, hook: impl Fn(Withheld<'_>) + Send + Sync + 'static) {
        self.audit_hook.get_or_init(|| Box::new(hook));
    }

    pub(super) fn report_miss(&self, caller: &Caller, Miss { folder, rest }: &Miss) {
        if let Some(hook) = self.audit_hook.get() {
            hook(Withheld { pid: caller.pid, folder: &folder.path, rest });
        }
    }

    /// The absolute path of the name that `at` ends in, which need not exist. If its folder has
    /// gone, the path stays as it was spelled.
    pub fn path_of_name(&self, caller: &Caller, at: &At) -> Vec<u8> {
        match self.parent(caller, at).map(|parent| (parent.folder, parent.last)) {
            Ok((folder, Last::Name(name))) => join(&self.path_of(&folder).bytes, name),
            _ if at.path.starts_with(b"/") => at.path.to_vec(),
            _ => join(&self.path_of(&at.start).bytes, at.path),
        }
    }
}
