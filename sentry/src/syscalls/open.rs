//! `open` and its kin.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Follow, Opened, Resolve};

use super::call::Call;
use crate::abi::numbers::low_i32;
use crate::abi::{Address, Fd, GuestPath, Mode};
use crate::answers;
use crate::arch::O_LARGEFILE;
use crate::host::page_size;
use crate::task::Reply;

const KNOWN_FLAGS: OFlag = OFlag::all().union(O_LARGEFILE);
const PATH_FLAGS: OFlag =
    OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);

pub fn open(call: &Call, path: GuestPath, flags: OFlag, mode: Mode) -> Result<Reply> {
    openat(call, Fd::CWD, path, flags, mode)
}

pub fn creat(call: &Call, path: GuestPath, mode: Mode) -> Result<Reply> {
    open(call, path, OFlag::O_CREAT | OFlag::O_WRONLY | OFlag::O_TRUNC, mode)
}

pub fn openat(call: &Call, dir: Fd, path: GuestPath, flags: OFlag, mode: Mode) -> Result<Reply> {
    open_resolving(call, dir, path, flags & meaningful(flags), mode.0, Resolve::empty())
}

pub fn openat2(call: &Call, dir: Fd, path: GuestPath, how: Address, size: usize) -> Result<Reply> {
    const KNOWN_SIZE: usize = 24;
    if size < KNOWN_SIZE {
        return Err(Errno::EINVAL);
    } else if size as u64 > page_size() {
        return Err(Errno::E2BIG);
    }
    let [flags, mode, resolve] = call.memory().read::<[u64; 3]>(how.cast())?;
    if call
        .memory()
        .read_bytes(how.offset(KNOWN_SIZE), size - KNOWN_SIZE)?
        .iter()
        .any(|&byte| byte != 0)
    {
        return Err(Errno::E2BIG);
    }
    let flags = i32::try_from(flags).map(OFlag::from_bits_retain).map_err(|_| Errno::EINVAL)?;
    let resolve = Resolve::from_bits(resolve).ok_or(Errno::EINVAL)?;
    let creates = flags.contains(OFlag::O_CREAT) || flags.contains(OFlag::O_TMPFILE);
    let mode = u32::try_from(mode).ok().filter(|&mode| mode <= if creates { 0o7777 } else { 0 });
    if !meaningful(flags).contains(flags) || resolve.contains(Resolve::BENEATH | Resolve::IN_ROOT) {
        return Err(Errno::EINVAL);
    }
    open_resolving(call, dir, path, flags, mode.ok_or(Errno::EINVAL)?, resolve)
}

fn meaningful(flags: OFlag) -> OFlag {
    if flags.contains(OFlag::O_PATH) { PATH_FLAGS } else { KNOWN_FLAGS }
}

fn open_resolving(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    flags: OFlag,
    mode: u32,
    resolve: Resolve,
) -> Result<Reply> {
    let location = call.location_of(dir, call.memory().read_path(path)?, resolve)?;
    if flags.intersects(OFlag::O_CREAT | OFlag::O_TRUNC) && call.task.has_no_free_descriptor() {
        // Handing the file over would fail only after the file has been changed.
        return Err(Errno::EMFILE);
    }
    let mode = call.create_mode(mode);
    let opened = call.vfs().open(&call.caller(), &location.at(), flags, mode);
    if matches!(opened, Err(Errno::ENOENT))
        && let Some(to) = call.publisher()
    {
        let follow = if flags.contains(OFlag::O_NOFOLLOW) { Follow::No } else { Follow::Yes };
        to.working_folder(call.task);
        call.vfs().publish_again(&to, &call.caller(), &location.at(), follow);
        answers::note_missing(&to, call.task, location.at().path);
    }
    let opened = opened?;
    if let Opened::Handle(node) = &opened
        && let Some(to) = call.publisher()
    {
        answers::fill_in_probes(&to, call.vfs(), call, &location.at(), node);
    }
    let name = call.vfs().name_of_program(&call.caller(), &location.at(), &opened);
    let reply = call.install(opened, flags)?;
    if let (Some(name), Reply::Value(fd)) = (name, &reply) {
        call.files().link_names.note(call.task, Fd(low_i32(fd.cast_unsigned())), name);
    }
    Ok(reply)
}
