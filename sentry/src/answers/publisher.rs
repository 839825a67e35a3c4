//! Turns facts into the table's records.

use std::sync::Arc;

use nix::unistd::Pid;
use vfs::{Backing, Fact, Node, Serial, Stat, Subject, Subscriber};
use zerocopy::IntoBytes;

use super::layout::{self, Key, Kind, LISTING_END, MAX_LENGTH, Status};
use super::table::{Opening, Table};
use crate::abi::dirents::{self, Form};
use crate::abi::numbers::register;
use crate::task::Task;

const NEVER: i64 = i64::MAX;

/// Leave to publish, for as long as the table stays open.
#[derive(Clone, Copy)]
pub struct Publisher {
    pub(super) table: &'static Table,
    pub(super) opening: Opening,
}

pub fn status_of(stat: &Stat, detail: u32) -> Status {
    let birth = stat.btime.unwrap_or_default();
    let (birth, has_birth) = ([birth.seconds, birth.nanos.into()], stat.btime.is_some().into());
    Status { stat: (*stat).into(), birth, has_birth, detail }
}

fn key_of<'a>(subject: &'a Subject) -> Key<'a> {
    match subject {
        Subject::Folder(folder) => Key::new(Kind::Folder, *folder, &[]),
        Subject::Name(folder, name) => Key::new(Kind::Name, *folder, name),
        Subject::Status(node) => Key::new(Kind::Status, *node, &[]),
        Subject::Listing(folder) => Key::new(Kind::Listing, *folder, &[]),
        Subject::File(id) => Key::new(Kind::File, id.ino, id.dev.as_bytes()),
    }
}

pub(super) fn thread_key(tid: Pid) -> Key<'static> {
    Key::new(Kind::Thread, register(tid.as_raw()), &[])
}

pub(super) fn working_folder_key(task: &Task) -> Key<'static> {
    Key::new(Kind::WorkingFolder, task.fs_group(), &[])
}

pub(super) fn directory_key(label: u8) -> Key<'static> {
    Key::new(Kind::Directory, label.into(), &[])
}

impl Subscriber for Table {
    fn withdraw(&self, subject: Subject) {
        Table::withdraw(self, key_of(&subject));
    }
}

impl vfs::Publisher for Publisher {
    fn subscriber(&self) -> &'static dyn Subscriber {
        self.table
    }

    fn has(&self, subject: Subject, now: i64) -> bool {
        self.table.has(key_of(&subject), now)
    }

    fn publish(&self, subject: Subject, fact: Fact, expires: i64) {
        let put = |head: &[u64], rest: &[u8]| {
            self.table.publish(self.opening, key_of(&subject), expires, head, rest);
        };
        match fact {
            Fact::Folder { above } => put(&[above], &[]),
            Fact::Missing => put(&[0], &[]),
            Fact::Node { serial, kind, target } => put(&[serial, kind.mode_bits().into()], target),
            Fact::Status { stat, rights } => put(&[], status_of(stat, rights).as_bytes()),
            Fact::File(stat, backing) => {
                let detail = match backing {
                    Backing::Content => layout::BACKS_CONTENT,
                    Backing::Host => layout::BACKS_HOST,
                    Backing::Copy => layout::BACKS_COPY,
                };
                put(&[], status_of(stat, detail).as_bytes());
            }
            Fact::Listing(serial, entries) => {
                let (bytes, next) = dirents::encode(entries, 0, LISTING_END, MAX_LENGTH, Form::New);
                if next == LISTING_END {
                    put(&[serial], &bytes);
                }
            }
        }
    }
}

impl Publisher {
    /// Publishes where the task's relative paths start.
    pub fn working_folder(&self, task: &Arc<Task>) {
        let (thread, folder) = (thread_key(task.tid), working_folder_key(task));
        if self.table.has(thread, 0) && self.table.has(folder, 0) {
            return;
        }
        // Both numbers may have been another's, so the one that is reached last is written first.
        _ = task.while_alive(|_| {
            let fs = task.fs();
            self.table.publish(self.opening, folder, NEVER, &[fs.cwd.serial()], &[]);
            self.table.publish(self.opening, thread, NEVER, &[task.fs_group()], &[]);
            Ok(())
        });
    }

    /// Publishes the open directory that has `label`, with the listing that it reads from.
    pub fn directory(&self, label: u8, folder: &Node, listing: Option<Serial>) {
        let key = directory_key(label);
        if !self.table.has(key, 0) {
            let value = [folder.serial(), listing.unwrap_or(0)];
            self.table.publish(self.opening, key, NEVER, &value, &[]);
        }
    }
}
