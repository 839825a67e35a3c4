//! Fills in the names that a task looks for in each folder that it opens, as ripgrep and git look
//! for `.gitignore`.

use parking_lot::{Mutex, MutexGuard};
use vfs::bytes_path::split;
use vfs::{At, Follow, Kind, Node, Publisher as _, Serial, Subject, Vfs};

use super::publisher::Publisher;
use crate::task::{PendingCall, Task};

const MAX_NAMES: usize = 8;
/// The most folders in which a name is filled in before a trip shows that it is still wanted.
const MAX_WINDOW: u32 = 256;

#[derive(Default)]
struct Probes {
    last_opened: Serial,
    names: Vec<Probe>,
}

struct Probe {
    name: Box<[u8]>,
    /// It doubles at each trip, so no more is filled in vain than was used.
    window: u32,
    folders_left: u32,
}

fn probes(task: &Task) -> MutexGuard<'_, Probes> {
    task.locals.get::<Mutex<Probes>>().lock()
}

/// The task has made a trip to learn that `path` is missing, and that has been published.
pub fn note_missing(to: &Publisher, task: &Task, path: &[u8]) {
    let (_, name) = split(path);
    let Probes { last_opened, names } = &mut *probes(task);
    if !to.has(Subject::Name(*last_opened, name), 0) {
        return;
    }
    let earlier = names.extract_if(.., |probe| *probe.name == *name).next();
    let window = earlier.map_or(0, |probe| (2 * probe.window).clamp(1, MAX_WINDOW));
    names.insert(0, Probe { name: name.into(), window, folders_left: window });
    names.truncate(MAX_NAMES);
}

/// The caller has opened `node`, which `at` names.
pub fn fill_in_probes(to: &Publisher, vfs: &Vfs, call: &PendingCall, at: &At, node: &Node) {
    if node.kind() != Kind::Directory || node.foreign().is_some() {
        return;
    }
    let Probes { last_opened, names } = &mut *probes(call.task);
    *last_opened = node.serial();
    let mut due = names.iter_mut().filter(|probe| probe.folders_left > 0).peekable();
    if due.peek().is_some() {
        vfs.publish_again(to, &call.caller(), at, Follow::Yes);
    }
    for probe in due {
        probe.folders_left -= 1;
        vfs.publish_name(to, call.caller().credentials, node, &probe.name);
    }
}
