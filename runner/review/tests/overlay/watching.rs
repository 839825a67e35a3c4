//! inotify reports the guest's changes as Linux does, and the host's too.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify};
use proptest::collection::vec;
use vfs::{View, Watcher};

use crate::calls::{Call, call, check, open_folder};
use crate::fixture::{Guest, Scratch, User};
use crate::like_linux::twins;

/// A watch, a mask and a name.
type Event = (i32, Mask, String);

struct Listener {
    watcher: Watcher,
    events: File,
}

impl Listener {
    fn new(guest: &Guest) -> Listener {
        let (watcher, events) = guest.vfs.watcher(true).unwrap();
        Listener { watcher, events: events.into() }
    }

    fn watch(&self, guest: &Guest, path: &str, mask: Mask) -> i32 {
        self.watcher.add(&guest.caller(), &guest.node(path).unwrap(), mask.bits()).unwrap()
    }

    fn next(&mut self) -> Event {
        let ready = poll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)], 30_000u16);
        assert_eq!(ready, Ok(1), "no event came");
        self.pending().unwrap()
    }

    fn pending(&mut self) -> Option<Event> {
        let mut packet = [0; 512];
        let length = self.events.read(&mut packet).ok()?;
        let field = |at: usize| u32::from_ne_bytes(packet[at..at + 4].try_into().unwrap());
        assert_eq!(length, 16 + field(12) as usize);
        let name = String::from_utf8_lossy(&packet[16..length]).trim_end_matches('\0').to_owned();
        Some((field(0).cast_signed(), Mask::from_bits_retain(field(4)), name))
    }

    /// All events so far. Any call on the watcher first delivers those on their way.
    fn all(&mut self) -> Vec<Event> {
        assert_eq!(self.watcher.remove(i32::MAX), Err(Errno::EINVAL));
        std::iter::from_fn(|| self.pending()).collect()
    }
}

const CHANGES: Mask = Mask::IN_CREATE
    .union(Mask::IN_DELETE)
    .union(Mask::IN_MOVE)
    .union(Mask::IN_MODIFY)
    .union(Mask::IN_MOVE_SELF)
    .union(Mask::IN_DELETE_SELF);

#[test]
fn random_calls_give_the_events_that_linux_gives() {
    let calls = || vec(call(&[0o755]), 0..60);
    check(60, (calls(), calls()), |(mut setup, mut calls)| {
        // A write is reported under one name of a file, and the overlay cannot know which.
        for calls in [&mut setup, &mut calls] {
            calls.retain(|call| !matches!(call, Call::Link(..) | Call::Mkfifo(_)));
        }
        let [native, sandboxed] = twins(&setup);
        let (top, guest) = (open_folder(&native.project), sandboxed.guest());
        let real = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        let mut listener = Listener::new(&guest);
        let mut watches = HashMap::new();
        for path in [".", "a", "b", "a/a"].into_iter().filter(|path| guest.node(path).is_ok()) {
            let wd = real.add_watch(&native.project.join(path), CHANGES | Mask::IN_DONT_FOLLOW);
            watches.insert(wd.unwrap(), listener.watch(&guest, path, CHANGES));
        }
        for call in &calls {
            assert_eq!(call.on_overlay(&guest, User::current()), call.natively(&top));
            let events = real.read_events().unwrap_or_default().into_iter().map(|event| {
                let name = event.name.unwrap_or_default().to_string_lossy().into_owned();
                (watches[&event.wd], event.mask, name)
            });
            // Equal events may be merged, and kernels differ on the order within one call.
            let [expected, found] =
                [events.collect(), listener.all()].map(|mut events: Vec<Event>| {
                    events.sort();
                    events.dedup();
                    events
                });
            assert_eq!(found, expected, "{call:?}");
        }
    });
}

#[test]
fn a_write_is_reported_under_the_name_that_it_had() {
    let scratch = Scratch::with(&[("old", "text")]);
    let guest = scratch.guest();
    let mut listener = Listener::new(&guest);
    let wd = listener.watch(&guest, ".", CHANGES | Mask::IN_CLOSE_WRITE);
    guest.vfs.copy_up(&guest.caller(), &guest.node("old").unwrap()).unwrap();
    guest.write("draft", "text");
    guest.rename("draft", "old");
    let expected = [
        (Mask::IN_CREATE, "draft"),
        (Mask::IN_MODIFY, "draft"),
        (Mask::IN_CLOSE_WRITE, "draft"),
        (Mask::IN_MOVED_FROM, "draft"),
        (Mask::IN_MOVED_TO, "old"),
    ];
    assert_eq!(listener.all(), expected.map(|(mask, name)| (wd, mask, name.to_owned())));
}

#[test]
fn a_file_is_watched_across_its_copy_up_until_it_is_removed() {
    let scratch = Scratch::with(&[("log", "")]);
    let guest = scratch.guest();
    let mut listener = Listener::new(&guest);
    let wd = listener.watch(&guest, "log", CHANGES);
    guest.open("log", OFlag::O_WRONLY).unwrap().1.write_all(b"line").unwrap();
    assert_eq!(listener.next(), (wd, Mask::IN_MODIFY, String::new()));
    guest.remove("log");
    assert_eq!([listener.next().1, listener.next().1], [Mask::IN_DELETE_SELF, Mask::IN_IGNORED]);
}

#[test]
fn the_hosts_changes_are_reported_unless_hidden_or_overridden() {
    let scratch = Scratch::with(&[("mine", "old"), ("key", "old")]);
    let mut view = View::new(&scratch.project);
    view.hide(scratch.project.join("key"));
    let guest = scratch.guest_with(view);
    guest.write("mine", "guest");
    assert_eq!(guest.read("new"), Err(Errno::ENOENT));
    let mut listener = Listener::new(&guest);
    let wd = listener.watch(&guest, ".", Mask::IN_CLOSE_WRITE);
    for name in ["key", "mine", "new"] {
        fs::write(scratch.project.join(name), "host").unwrap();
    }
    assert_eq!(listener.next(), (wd, Mask::IN_CLOSE_WRITE, "new".to_owned()));
    assert_eq!(guest.read("new").unwrap(), "host");
}

#[test]
fn events_wait_for_a_slow_reader_and_then_overflow() {
    let scratch = Scratch::new();
    let guest = scratch.guest();
    let mut listener = Listener::new(&guest);
    listener.watch(&guest, ".", Mask::IN_CREATE);
    (0..40_000).for_each(|number| guest.mkdir(&number.to_string()));
    let events = std::iter::repeat_with(|| listener.next());
    let names: Vec<_> = events.take_while(|event| event.1 != Mask::IN_Q_OVERFLOW).collect();
    assert!((16_384..40_000).contains(&names.len()));
    assert!(names.iter().enumerate().all(|(number, event)| event.2 == number.to_string()));
}
