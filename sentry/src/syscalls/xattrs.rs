//! Extended attributes. Each call has three spellings, which differ in how they name the file.

use nix::Result;
use nix::errno::Errno;
use vfs::{Node, XattrMode};

use super::arguments::Argument;
use super::call::Call;
use crate::abi::{Address, AtFlags, Fd, GuestPath};
use crate::protocol::FileUse;
use crate::task::Reply;

const MAX_NAME: usize = 255;
const MAX_VALUE: usize = 65536;

pub trait Naming {
    type File: Argument;
    fn find(call: &Call, file: Self::File) -> Result<Node>;
}

pub struct ByPath;
pub struct ByLink;
pub struct ByDescriptor;

impl Naming for ByPath {
    type File = GuestPath;

    fn find(call: &Call, path: GuestPath) -> Result<Node> {
        call.lookup(Fd::CWD, path, AtFlags::empty())
    }
}

impl Naming for ByLink {
    type File = GuestPath;

    fn find(call: &Call, path: GuestPath) -> Result<Node> {
        call.lookup(Fd::CWD, path, AtFlags::AT_SYMLINK_NOFOLLOW)
    }
}

impl Naming for ByDescriptor {
    type File = Fd;

    fn find(call: &Call, fd: Fd) -> Result<Node> {
        call.opened_node(fd)
    }
}

fn read_name(call: &Call, name: GuestPath) -> Result<Vec<u8>> {
    call.memory()
        .read_string(name, MAX_NAME + 1)?
        .filter(|name| !name.is_empty())
        .ok_or(Errno::ERANGE)
}

/// A size of zero asks only how much room the answer needs.
fn deliver(call: &Call, answer: &[u8], buffer: Address, size: usize) -> Result<Reply> {
    match size {
        0 => {}
        _ if size < answer.len() => return Err(Errno::ERANGE),
        _ => call.memory().write_bytes(buffer, answer)?,
    }
    Ok(Reply::count(answer.len()))
}

pub fn get<N: Naming>(
    call: &Call,
    file: N::File,
    name: GuestPath,
    buffer: Address,
    size: usize,
) -> Result<Reply> {
    let value =
        call.vfs().get_xattr(&call.caller(), &N::find(call, file)?, &read_name(call, name)?)?;
    deliver(call, &value, buffer, size)
}

pub fn list<N: Naming>(call: &Call, file: N::File, buffer: Address, size: usize) -> Result<Reply> {
    deliver(call, &call.vfs().list_xattrs(&call.caller(), &N::find(call, file)?)?, buffer, size)
}

pub fn set<N: Naming>(
    call: &Call,
    file: N::File,
    name: GuestPath,
    value: Address,
    size: usize,
    flags: i32,
) -> Result<Reply> {
    let mode = match flags {
        0 => XattrMode::Any,
        libc::XATTR_CREATE => XattrMode::Create,
        libc::XATTR_REPLACE => XattrMode::Replace,
        _ => return Err(Errno::EINVAL),
    };
    let name = read_name(call, name)?;
    let value =
        if size > MAX_VALUE { Err(Errno::E2BIG) } else { call.memory().read_bytes(value, size) }?;
    let node = N::find(call, file)?;
    call.vfs().set_xattr(&call.caller(), &node, &name, &value, mode)?;
    call.audit().used(call, FileUse::Adjusted, &node);
    Ok(Reply::OK)
}

pub fn remove<N: Naming>(call: &Call, file: N::File, name: GuestPath) -> Result<Reply> {
    let node = N::find(call, file)?;
    call.vfs().remove_xattr(&call.caller(), &node, &read_name(call, name)?)?;
    call.audit().used(call, FileUse::Adjusted, &node);
    Ok(Reply::OK)
}
