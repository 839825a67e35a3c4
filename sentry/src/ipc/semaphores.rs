//! Semaphore sets.

use std::task::Waker;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::table::Table;

pub const MAX_VALUE: u16 = 32767;
const UNDO: i16 = 0x1000;
const NO_WAIT: i16 = 0x800;

#[derive(Default)]
pub struct Semaphores(Mutex<Table<SemaphoreSet>>);

/// The kernel's `sembuf`.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes)]
pub struct Operation {
    pub index: u16,
    pub change: i16,
    flags: i16,
}

#[derive(Clone, Copy, Default)]
pub struct Semaphore {
    pub value: u16,
    pub last_process: i32,
}

#[derive(Default)]
pub struct SemaphoreSet {
    pub semaphores: Vec<Semaphore>,
    pub last_operation: i64,
    /// What to add to a semaphore when a process ends.
    undo: FxHashMap<(Pid, usize), i32>,
    waiters: FxHashMap<Pid, (Operation, Waker)>,
}

/// The operation that cannot go ahead yet.
pub struct Blocked(pub Operation);

impl SemaphoreSet {
    pub fn new(count: usize) -> Self {
        Self { semaphores: vec![Semaphore::default(); count], ..Self::default() }
    }

    /// Does all the operations or none.
    pub fn operate(&mut self, process: Pid, operations: &[Operation]) -> Result<Option<Blocked>> {
        let mut values = FxHashMap::default();
        for &operation in operations {
            let index = usize::from(operation.index);
            let value = values
                .entry(index)
                .or_insert(self.semaphores.get(index).ok_or(Errno::EFBIG)?.value);
            match value
                .checked_add_signed(operation.change)
                .filter(|&new| operation.change != 0 || new == 0)
            {
                Some(new) if new > MAX_VALUE => return Err(Errno::ERANGE),
                Some(new) => *value = new,
                None if operation.flags & NO_WAIT != 0 => return Err(Errno::EAGAIN),
                None => return Ok(Some(Blocked(operation))),
            }
        }
        for (index, value) in values {
            self.semaphores[index] = Semaphore { value, last_process: process.as_raw() };
        }
        for operation in operations.iter().filter(|operation| operation.flags & UNDO != 0) {
            let owed = self.undo.entry((process, operation.index.into())).or_default();
            *owed = owed.saturating_sub(operation.change.into());
        }
        self.last_operation = vfs::Time::now().seconds;
        self.wake_all();
        Ok(None)
    }

    /// SETVAL, which also forgets what was to be undone.
    pub fn assign(&mut self, process: Pid, index: usize, value: u16) {
        self.semaphores[index] = Semaphore { value, last_process: process.as_raw() };
        self.undo.retain(|&(_, undone), _| undone != index);
        self.wake_all();
    }

    pub fn add_waiter(&mut self, tid: Pid, blocked: Blocked, waker: Waker) {
        self.waiters.insert(tid, (blocked.0, waker));
    }

    pub fn remove_waiter(&mut self, tid: Pid) {
        self.waiters.remove(&tid);
    }

    /// How many wait for this semaphore to reach zero, or to rise.
    pub fn waiting(&self, index: usize, for_zero: bool) -> usize {
        let matches = |operation: &Operation| {
            usize::from(operation.index) == index && (operation.change == 0) == for_zero
        };
        self.waiters.values().filter(|(operation, _)| matches(operation)).count()
    }

    pub fn wake_all(&self) {
        self.waiters.values().for_each(|(_, waker)| waker.wake_by_ref());
    }
}

impl Semaphores {
    pub fn lock(&self) -> MutexGuard<'_, Table<SemaphoreSet>> {
        self.0.lock()
    }

    pub fn stop_waiting(&self, id: i32, tid: Pid) {
        if let Some(set) = self.lock().objects.get_mut(&id) {
            set.inner.remove_waiter(tid);
        }
    }

    /// Takes back what a process that has ended did with SEM_UNDO.
    pub fn undo(&self, process: Pid) {
        for set in self.lock().objects.values_mut().map(|object| &mut object.inner) {
            let owed: Vec<_> = set.undo.extract_if(|&(pid, _), _| pid == process).collect();
            for ((_, index), change) in owed {
                let value = i32::from(set.semaphores[index].value).saturating_add(change);
                set.semaphores[index].value =
                    u16::try_from(value.min(MAX_VALUE.into())).unwrap_or(0);
                set.wake_all();
            }
        }
    }
}
