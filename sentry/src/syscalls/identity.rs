//! Users, groups and capabilities. Each call on users has a twin on groups.

use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::call::Call;
use super::targets::target;
use crate::abi::Pointer;
use crate::abi::numbers::low_u32;
use crate::task::{Capability, Identity, Ids, LAST_CAPABILITY, Reply};

const MAX_GROUPS: usize = 65536;
const CAPABILITY_VERSION_1: u32 = 0x1998_0330;
const CAPABILITY_VERSION_2: u32 = 0x2007_1026;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const SECBIT_KEEP_CAPS: i64 = 1 << 4;

pub trait IdKind {
    const CAPABILITY: Capability;
    fn of(identity: &Identity) -> Ids;
    fn with(identity: &Identity, ids: Ids) -> Identity;
}

pub struct User;
pub struct Group;

impl IdKind for User {
    const CAPABILITY: Capability = Capability::SetUid;

    fn of(identity: &Identity) -> Ids {
        identity.user
    }

    fn with(identity: &Identity, ids: Ids) -> Identity {
        identity.with_user(ids)
    }
}

impl IdKind for Group {
    const CAPABILITY: Capability = Capability::SetGid;

    fn of(identity: &Identity) -> Ids {
        identity.group
    }

    fn with(identity: &Identity, ids: Ids) -> Identity {
        identity.with_group(ids)
    }
}

/// An id of -1 means "leave it".
pub fn optional_id(id: u32) -> Option<u32> {
    (id != u32::MAX).then_some(id)
}

fn change<S: IdKind>(call: &Call, rule: impl FnOnce(Ids, bool) -> Result<Ids>) -> Result<Reply> {
    let ids = rule(S::of(&call.identity), call.identity.can(S::CAPABILITY))?;
    call.set_identity(S::with(&call.identity, ids));
    Ok(Reply::OK)
}

pub fn get_real<S: IdKind>(call: &Call) -> Result<Reply> {
    Ok(Reply::Value(S::of(&call.identity).real.into()))
}

pub fn get_effective<S: IdKind>(call: &Call) -> Result<Reply> {
    Ok(Reply::Value(S::of(&call.identity).effective.into()))
}

pub fn get_three<S: IdKind>(
    call: &Call,
    real: Pointer<u32>,
    effective: Pointer<u32>,
    saved: Pointer<u32>,
) -> Result<Reply> {
    let ids = S::of(&call.identity);
    for (out, id) in [(real, ids.real), (effective, ids.effective), (saved, ids.saved)] {
        call.memory().write(out, &id)?;
    }
    Ok(Reply::OK)
}

pub fn set_one<S: IdKind>(call: &Call, id: u32) -> Result<Reply> {
    change::<S>(call, |ids, privileged| {
        ids.set_one(optional_id(id).ok_or(Errno::EINVAL)?, privileged)
    })
}

pub fn set_two<S: IdKind>(call: &Call, real: u32, effective: u32) -> Result<Reply> {
    change::<S>(call, |ids, privileged| {
        ids.set_two(optional_id(real), optional_id(effective), privileged)
    })
}

pub fn set_three<S: IdKind>(call: &Call, real: u32, effective: u32, saved: u32) -> Result<Reply> {
    change::<S>(call, |ids, privileged| {
        ids.set_three([real, effective, saved].map(optional_id), privileged)
    })
}

pub fn set_filesystem<S: IdKind>(call: &Call, id: u32) -> Result<Reply> {
    change::<S>(call, |ids, privileged| {
        Ok(optional_id(id).map_or(ids, |id| ids.set_filesystem(id, privileged)))
    })?;
    Ok(Reply::Value(S::of(&call.identity).filesystem.into()))
}

pub fn getgroups(call: &Call, room: i32, out: Pointer<u32>) -> Result<Reply> {
    let groups = &call.identity.files.groups;
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => call.memory().write_bytes(out.0, groups.as_bytes())?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(Reply::count(groups.len()))
}

pub fn setgroups(call: &Call, count: u32, groups: Pointer<u32>) -> Result<Reply> {
    if !call.identity.can(Capability::SetGid) {
        return Err(Errno::EPERM);
    } else if count as usize > MAX_GROUPS {
        return Err(Errno::EINVAL);
    }
    let (mut groups, mut identity) =
        (call.memory().read_array(groups, count as usize)?, Identity::clone(&call.identity));
    groups.sort_unstable();
    identity.files.groups = groups.into();
    call.set_identity(identity);
    Ok(Reply::OK)
}

/// The task that a capability header names, and how many triples of 32 bits its version has.
fn capability_header(call: &Call, header: Pointer<[u32; 2]>) -> Result<(i32, usize)> {
    match call.memory().read(header)? {
        [CAPABILITY_VERSION_1, pid] => Ok((pid.cast_signed(), 1)),
        [CAPABILITY_VERSION_2 | CAPABILITY_VERSION_3, pid] => Ok((pid.cast_signed(), 2)),
        _ => call.memory().write(header.0.cast(), &CAPABILITY_VERSION_3).and(Err(Errno::EINVAL)),
    }
}

pub fn capget(call: &Call, header: Pointer<[u32; 2]>, out: Pointer<[u32; 3]>) -> Result<Reply> {
    let (pid, triples) = match capability_header(call, header) {
        // That is how a program asks for the version.
        Err(Errno::EINVAL) | Ok(_) if out.0.is_null() => return Ok(Reply::OK),
        other => other?,
    };
    let held = target(call, pid)?.live()?.identity().capabilities;
    let halves = [0, 32].map(|shift| {
        [held.effective, held.permitted, held.inheritable].map(|set| low_u32(set >> shift))
    });
    call.memory().write_bytes(out.0, halves[..triples].as_bytes())?;
    Ok(Reply::OK)
}

pub fn capset(call: &Call, header: Pointer<[u32; 2]>, given: Pointer<[u32; 3]>) -> Result<Reply> {
    let (pid, triples) = capability_header(call, header)?;
    if pid != 0 && pid != call.task.tid.as_raw() {
        return Err(Errno::EPERM);
    }
    let halves = call.memory().read_array(given, triples)?;
    let set =
        |index: usize| halves.iter().rev().fold(0, |set, half| set << 32 | u64::from(half[index]));
    call.set_identity(call.identity.with_capabilities(set(0), set(1), set(2))?);
    Ok(Reply::OK)
}

/// The options of `prctl` that concern capabilities. The ambient set is always empty.
pub fn prctl(call: &Call, option: i32, first: u64, second: u64) -> Result<Reply> {
    let mut identity = Identity::clone(&call.identity);
    let held = &mut identity.capabilities;
    match (option, i32::try_from(first)) {
        (libc::PR_GET_KEEPCAPS, _) => return Ok(Reply::Value(held.kept.into())),
        (libc::PR_GET_SECUREBITS, _) => {
            return Ok(Reply::Value(i64::from(held.kept) * SECBIT_KEEP_CAPS));
        }
        (libc::PR_SET_KEEPCAPS, Ok(keep @ 0..=1)) => held.kept = keep == 1,
        (libc::PR_CAPBSET_READ, _) if first <= LAST_CAPABILITY => {
            return Ok(Reply::Value((held.bounding >> first & 1).cast_signed()));
        }
        (libc::PR_CAPBSET_DROP, _) if !call.identity.can(Capability::SetCapabilities) => {
            return Err(Errno::EPERM);
        }
        (libc::PR_CAPBSET_DROP, _) if first <= LAST_CAPABILITY => held.bounding &= !(1 << first),
        (libc::PR_SET_SECUREBITS, _) | (libc::PR_CAP_AMBIENT, Ok(libc::PR_CAP_AMBIENT_RAISE)) => {
            return Err(Errno::EPERM);
        }
        (libc::PR_CAP_AMBIENT, Ok(1..=libc::PR_CAP_AMBIENT_CLEAR_ALL))
            if second <= LAST_CAPABILITY => {}
        _ => return Err(Errno::EINVAL),
    }
    call.set_identity(identity);
    Ok(Reply::OK)
}
