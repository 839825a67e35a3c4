//! Keys, ids and permissions, which all System V objects have in common.

use std::collections::BTreeMap;

use nix::Result;
use nix::errno::Errno;
use vfs::Time;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::task::{Capability, Identity};

/// The most objects of each kind. The next fails with ENOSPC.
const MAX_OBJECTS: usize = 4096;

pub const READ: u32 = 0o4;
pub const WRITE: u32 = 0o2;

/// The kernel's `ipc64_perm`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Permissions {
    pub key: i32,
    uid: u32,
    gid: u32,
    creator_uid: u32,
    creator_gid: u32,
    pub mode: u32,
    unused: [u32; 6],
}

pub struct Object<T> {
    pub permissions: Permissions,
    pub changed: i64,
    pub inner: T,
}

pub struct Table<T> {
    pub(super) objects: BTreeMap<i32, Object<T>>,
    last_id: i32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), last_id: 0 }
    }
}

impl Permissions {
    pub(super) fn new(who: &Identity, key: i32, mode: u32) -> Self {
        let (uid, gid) = (who.user.effective, who.group.effective);
        Self { key, uid, gid, creator_uid: uid, creator_gid: gid, mode, unused: [0; 6] }
    }

    pub(super) fn is_owned_by(&self, who: &Identity) -> bool {
        [self.uid, self.creator_uid].contains(&who.user.effective) || who.can(Capability::IpcOwner)
    }

    pub(super) fn allow(&self, who: &Identity, wanted: u32) -> Result<()> {
        let in_group = |gid| who.group.effective == gid || who.files.groups.contains(&gid);
        let granted = match () {
            () if [self.uid, self.creator_uid].contains(&who.user.effective) => self.mode >> 6,
            () if in_group(self.gid) || in_group(self.creator_gid) => self.mode >> 3,
            () => self.mode,
        };
        if wanted & !granted & 0o7 == 0 || who.can(Capability::IpcOwner) {
            Ok(())
        } else {
            Err(Errno::EACCES)
        }
    }
}

impl<T> Object<T> {
    /// IPC_SET.
    pub fn set_permissions(&mut self, new: &Permissions) {
        let mode = self.permissions.mode & !0o777 | new.mode & 0o777;
        self.permissions = Permissions { uid: new.uid, gid: new.gid, mode, ..self.permissions };
        self.changed = Time::now().seconds;
    }
}

impl<T> Table<T> {
    /// `shmget`, `semget` and `msgget`: the id of the object with `key`, if it `fits`, or of a new one.
    pub fn get(
        &mut self,
        who: &Identity,
        (key, flags): (i32, i32),
        fits: impl FnOnce(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<i32> {
        let (mode, exclusive) = (flags.cast_unsigned() & 0o777, libc::IPC_CREAT | libc::IPC_EXCL);
        let named = key != libc::IPC_PRIVATE;
        match self.objects.iter().find(|(_, object)| named && object.permissions.key == key) {
            Some(_) if flags & exclusive == exclusive => return Err(Errno::EEXIST),
            Some((_, object)) if !fits(&object.inner) => return Err(Errno::EINVAL),
            Some((&id, object)) => {
                return object.permissions.allow(who, mode >> 6 | mode >> 3 | mode).map(|()| id);
            }
            None if named && flags & libc::IPC_CREAT == 0 => return Err(Errno::ENOENT),
            None => {}
        }
        let id = self
            .last_id
            .checked_add(1)
            .filter(|_| self.objects.len() < MAX_OBJECTS)
            .ok_or(Errno::ENOSPC)?;
        let permissions = Permissions::new(who, key, mode);
        self.objects
            .insert(id, Object { permissions, changed: Time::now().seconds, inner: make()? });
        self.last_id = id;
        Ok(id)
    }

    pub fn access(&mut self, id: i32, who: &Identity, wanted: u32) -> Result<&mut Object<T>> {
        let object = self.objects.get_mut(&id).ok_or(Errno::EINVAL)?;
        object.permissions.allow(who, wanted).map(|()| object)
    }

    /// For IPC_SET and IPC_RMID.
    pub fn owned(&mut self, id: i32, who: &Identity) -> Result<&mut Object<T>> {
        let object = self.objects.get_mut(&id).ok_or(Errno::EINVAL)?;
        if object.permissions.is_owned_by(who) { Ok(object) } else { Err(Errno::EPERM) }
    }

    pub fn remove(&mut self, id: i32) -> Option<Object<T>> {
        self.objects.remove(&id)
    }
}
