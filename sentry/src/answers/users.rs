//! Says when the table is open: only while every task has the same credentials.
//!
//! Any process can read all of the table, so an answer for one user must not be there while another
//! runs. A second user closes and erases it. It opens again once one user is left.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use vfs::Node;

use super::publisher::{Publisher, directory_key, thread_key, working_folder_key};
use super::table::Table;
use crate::task::{Identity, Task, Tasks};
use crate::{arch, host};

/// How often the tasks are gone through while they have several users.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct Answers {
    table: Option<Table>,
    tasks: &'static Tasks,
    root: Node,
    user: Mutex<User>,
}

enum User {
    Only(std::sync::Arc<Identity>),
    Unknown { retry_at: Option<Instant> },
}

/// Whether both are told the same of every file, by `access` too.
fn are_alike(one: &Identity, other: &Identity) -> bool {
    let ids = |it: &Identity| {
        let (user, group) = (it.user, it.group);
        [user.real, user.effective, user.filesystem, group.real, group.effective, group.filesystem]
    };
    let (uid, gid) = (one.files.uid, one.files.gid);
    [one, other].map(ids) == [[uid, uid, uid, gid, gid, gid]; 2]
        && one.files.groups == other.files.groups
}

impl Answers {
    /// Without `words`, the table's memory, there are never any.
    pub fn new(words: Option<&'static [AtomicU64]>, tasks: &'static Tasks, root: Node) -> Self {
        let user = Mutex::new(User::Unknown { retry_at: None });
        Self { table: words.map(Table::new), tasks, root, user }
    }

    pub fn is_possible(&self) -> bool {
        self.table.is_some()
    }

    /// `None` while the table is closed.
    pub fn publisher(&'static self) -> Option<Publisher> {
        let table = self.table.as_ref()?;
        Some(Publisher { table, opening: table.opening()? })
    }

    /// As [`Self::publisher`], and opens the table if that may be done.
    pub(super) fn open(&'static self) -> Option<Publisher> {
        self.publisher().or_else(|| {
            let (table, mut user, now) = (self.table.as_ref()?, self.user.lock(), Instant::now());
            if matches!(*user, User::Unknown { retry_at } if retry_at.is_none_or(|at| at <= now)) {
                *user = User::Unknown { retry_at: Some(now + RETRY_INTERVAL) };
                let tasks = self.tasks.all();
                // The sandbox's own processes run nothing of the guest's.
                let guests = tasks.iter().filter(|task| !task.process.role.is_internal());
                let identities: Vec<_> = guests.map(|task| task.identity()).collect();
                let first = identities.first()?;
                if identities.iter().all(|other| are_alike(first, other)) {
                    *user = User::Only(first.clone());
                    table
                        .open(self.root.serial(), host::vdso_offset(arch::VDSO_CLOCK).unwrap_or(0));
                }
            }
            self.publisher()
        })
    }

    /// The task has new credentials or a new program, and has not run with them yet.
    pub fn admit(&self, task: &Task) {
        let mut user = self.user.lock();
        if matches!(&*user, User::Only(only) if !are_alike(only, &task.identity())) {
            *user = User::Unknown { retry_at: Some(Instant::now() + RETRY_INTERVAL) };
            self.table.iter().for_each(Table::close);
        }
    }

    /// The task has an id that another may have had.
    pub fn born(&self, task: &Task) {
        self.table.iter().for_each(|table| table.withdraw(thread_key(task.tid)));
    }

    /// Changes the working folder of the task, and of all that share it.
    pub fn change_folder(&self, task: &Task, folder: Node) {
        let mut fs = task.fs();
        self.table.iter().for_each(|table| table.withdraw(working_folder_key(task)));
        fs.cwd = folder;
    }

    /// The caller keeps anyone from publishing that directory meanwhile.
    pub fn withdraw_directory(&self, label: u8) {
        self.table.iter().for_each(|table| table.withdraw(directory_key(label)));
    }
}
