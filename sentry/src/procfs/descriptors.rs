//! `/proc/PID/fd` and `/proc/PID/fdinfo`.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Caller, Node};

use super::number_named;
use super::process::Subject;
use crate::call::Fd;
use crate::files::{Body, Descriptor, Folder, Special};

pub struct Descriptors {
    subject: Subject,
    make: fn(Subject, Fd, Vec<u8>) -> Special,
}

impl Descriptors {
    pub fn links(subject: Subject) -> Self {
        Self { subject, make: link }
    }

    pub fn info(subject: Subject) -> Self {
        Self { subject, make: |subject, fd, path| Special::text(path, move |_| info(&subject, fd)) }
    }
}

fn identify(subject: &Subject, fd: Fd) -> Result<Descriptor> {
    subject.sandbox.files.identify(subject.task()?, fd).map_err(|_| Errno::ENOENT)
}

impl Folder for Descriptors {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        let numbers = self.subject.task().and_then(|task| task.descriptors()).unwrap_or_default();
        Ok(numbers.iter().map(|fd| fd.0.to_string().into()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let fd = identify(&self.subject, Fd(number_named(name).ok_or(Errno::ENOENT)?))?.fd;
        Ok(self.subject.own((self.make)(self.subject.clone(), fd, path)).into_node())
    }
}

fn link(subject: Subject, fd: Fd, path: Vec<u8>) -> Special {
    let sandbox = subject.sandbox;
    // The link's own mode shows how the file was opened.
    let flags = identify(&subject, fd).and_then(|descriptor| descriptor.flags(subject.task()?));
    let (readable, writable) = flags.map_or((false, false), crate::files::rights);
    let mode = if readable { 0o500 } else { 0 } | if writable { 0o300 } else { 0 };
    let target =
        move |caller: &Caller| identify(&subject, fd)?.node(sandbox, subject.task_for(caller)?);
    let mut link = Special::made_up(path, mode, Body::Jump(sandbox, Box::new(target)));
    link.stat.size = 64;
    link
}

/// The kernel's lines, less the sentry's tags, and with what the guest knows the file by.
fn info(subject: &Subject, fd: Fd) -> Result<Vec<u8>> {
    let (task, descriptor) = (subject.task()?, identify(subject, fd)?);
    let real = task.descriptor_info(fd)?;
    let close_on_exec = real.open_flags() & OFlag::O_CLOEXEC;
    let mut text = Vec::new();
    for line in real.0.split_inclusive(|&byte| byte == b'\n') {
        match (line.split(|&byte| byte == b':').next(), descriptor.token()) {
            (Some(b"lock"), _) => {}
            (Some(b"flags"), Some(token)) => {
                text.extend(
                    format!("flags:\t0{:o}\n", (token.flags | close_on_exec).bits()).bytes(),
                );
            }
            (Some(b"ino"), _) => {
                text.extend(
                    format!("ino:\t{}\n", descriptor.stat(subject.sandbox, task)?.ino).bytes(),
                );
            }
            _ => text.extend(line),
        }
    }
    Ok(text)
}
