//! From a call's directory and path arguments to a place in the file tree.

use nix::Result;
use nix::errno::Errno;
use vfs::{At, Caller, Dentry, Follow, Kind, Node, Resolve, Vfs};

use super::files::Files;
use crate::abi::{AtFlags, Fd};
use crate::task::{PendingCall, Task};

/// The sentry's copy of a path argument, and the directory that it starts from.
pub struct GuestLocation {
    start: Node,
    path: Vec<u8>,
    resolve: Resolve,
}

impl GuestLocation {
    pub fn at(&self) -> At<'_> {
        At { start: self.start.clone(), path: &self.path, resolve: self.resolve }
    }
}

impl Files {
    /// Finds where `path` starts, without walking it.
    pub fn location(
        &'static self,
        task: &Task,
        dir: Fd,
        path: Vec<u8>,
        resolve: Resolve,
    ) -> Result<GuestLocation> {
        let start = match path.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') if !resolve.contains(Resolve::IN_ROOT) => self.vfs.root(),
            Some(_) => self.node_or_cwd(task, dir)?,
        };
        if start.kind() != Kind::Directory {
            return Err(Errno::ENOTDIR);
        }
        Ok(GuestLocation { start, path, resolve })
    }

    /// The existing file that a call names, minding [`AtFlags::LOOKUP`].
    pub fn lookup(
        &'static self,
        task: &Task,
        who: &Caller,
        dir: Fd,
        path: Vec<u8>,
        flags: AtFlags,
    ) -> Result<Node> {
        if path.is_empty() && flags.contains(AtFlags::AT_EMPTY_PATH) {
            return self.node_or_cwd(task, dir);
        }
        let nofollow = flags.contains(AtFlags::AT_SYMLINK_NOFOLLOW);
        let follow = if nofollow { Follow::No } else { Follow::Yes };
        self.vfs.lookup(who, &self.location(task, dir, path, Resolve::empty())?.at(), follow)
    }

    /// The existing file at `path`, from the caller's working directory and through any link.
    pub fn follow_path(&'static self, call: &PendingCall, path: &[u8]) -> Result<Node> {
        self.lookup(call.task, &call.caller(), Fd::CWD, path.into(), AtFlags::empty())
    }

    /// As [`Self::lookup`], with the name that `/proc/PID/exe` is to show.
    pub fn lookup_program(
        &'static self,
        call: &PendingCall,
        dir: Fd,
        path: Vec<u8>,
        flags: AtFlags,
    ) -> Result<Dentry> {
        let node = self.lookup(call.task, &call.caller(), dir, path.clone(), flags)?;
        let dentry = match self.location(call.task, dir, path, Resolve::empty()) {
            Ok(location) => self.vfs.dentry(&call.caller(), &location.at(), node),
            Err(_) => self.link_names.dentry(call.task, dir, node),
        };
        // A program that runs itself again through that link keeps its name.
        Ok(match &call.task.process.image().program {
            Some((own, _)) if !dentry.has_name() && own.node == dentry.node => own.clone(),
            _ => dentry,
        })
    }

    pub fn vfs(&self) -> &'static Vfs {
        self.vfs
    }

    fn node_or_cwd(&'static self, task: &Task, fd: Fd) -> Result<Node> {
        match fd {
            Fd::CWD => Ok(task.fs().cwd.clone()),
            _ => self.node(task, &self.identify(task, fd)?),
        }
    }
}
