//! `/proc/PID/fd` and `/proc/PID/fdinfo`.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Caller, Node};

use super::task_folder::TaskFolder;
use crate::abi::Fd;
use crate::fd::{Body, Descriptor, Folder, Synthetic, number_named};

pub struct Descriptors {
    folder: TaskFolder,
    make: fn(TaskFolder, Fd, Vec<u8>) -> Synthetic,
}

impl Descriptors {
    pub fn links(folder: TaskFolder) -> Self {
        Self { folder, make: link }
    }

    pub fn info(folder: TaskFolder) -> Self {
        Self { folder, make: |folder, fd, path| Synthetic::text(path, move |_| info(&folder, fd)) }
    }
}

fn identify(folder: &TaskFolder, fd: Fd) -> Result<Descriptor> {
    folder.sources.files.identify(folder.task()?, fd).map_err(|_| Errno::ENOENT)
}

impl Folder for Descriptors {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        let numbers = self.folder.task().and_then(|task| task.descriptors()).unwrap_or_default();
        Ok(numbers.iter().map(|fd| fd.0.to_string().into()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let fd = identify(&self.folder, Fd(number_named(name).ok_or(Errno::ENOENT)?))?.fd;
        Ok(self.folder.own((self.make)(self.folder.clone(), fd, path)).into_node())
    }
}

fn link(folder: TaskFolder, fd: Fd, path: Vec<u8>) -> Synthetic {
    let (vfs, files) = (folder.sources.vfs, folder.sources.files);
    // The link's own mode shows how the file was opened.
    let flags = identify(&folder, fd).and_then(|descriptor| descriptor.flags(folder.task()?));
    let (readable, writable) = flags.map_or((false, false), crate::host::rights);
    let mode = if readable { 0o500 } else { 0 } | if writable { 0o300 } else { 0 };
    let target = move |caller: &Caller| {
        let descriptor = identify(&folder, fd)?;
        let task = folder.task_for(caller)?;
        Ok(files.link_names.dentry(task, fd, files.node(task, &descriptor)?))
    };
    let mut link = Synthetic::generated(path, mode, Body::MagicLink(vfs, Box::new(target)));
    link.stat.size = 64;
    link
}

/// The kernel's lines, less the sentry's tags, and with what the guest knows the file by.
fn info(folder: &TaskFolder, fd: Fd) -> Result<Vec<u8>> {
    let (task, descriptor) = (folder.task()?, identify(folder, fd)?);
    let real = task.descriptor_info(fd)?;
    let close_on_exec = real.open_flags() & OFlag::O_CLOEXEC;
    let mut text = Vec::new();
    for line in real.0.split_inclusive(|&byte| byte == b'\n') {
        match (line.split(|&byte| byte == b':').next(), descriptor.path_flags()) {
            (Some(b"lock"), _) => {}
            (Some(b"flags"), Some(flags)) => {
                text.extend(format!("flags:\t0{:o}\n", (flags | close_on_exec).bits()).bytes());
            }
            (Some(b"ino"), _) => {
                text.extend(
                    format!("ino:\t{}\n", folder.sources.files.stat(task, &descriptor)?.ino)
                        .bytes(),
                );
            }
            _ => text.extend(line),
        }
    }
    Ok(text)
}
