//! System V message queues.

use std::collections::VecDeque;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

use super::waiters::Waiters;

/// Linux's defaults for `msgmax` and `msgmnb`.
pub const MAX_MESSAGE: usize = 8192;
pub const MAX_CAPACITY: usize = 16384;

pub struct Message {
    pub kind: i64,
    pub text: Vec<u8>,
}

/// Who last sent or received, and when.
#[derive(Clone, Copy, Default)]
pub struct LastUse {
    pub pid: i32,
    pub time: i64,
}

impl LastUse {
    fn by(process: Pid) -> Self {
        Self { pid: process.as_raw(), time: vfs::Time::now().seconds }
    }
}

#[derive(Default)]
pub struct MessageQueue {
    pub messages: VecDeque<Message>,
    pub bytes: usize,
    /// The most bytes, and also the most messages.
    pub capacity: usize,
    pub last_send: LastUse,
    pub last_receive: LastUse,
    pub waiters: Waiters,
}

impl MessageQueue {
    pub fn new() -> Self {
        Self { capacity: MAX_CAPACITY, ..Self::default() }
    }

    /// False if there is no room.
    pub fn send(&mut self, sender: Pid, message: Message) -> bool {
        if self.bytes + message.text.len() > self.capacity || self.messages.len() >= self.capacity {
            return false;
        }
        self.bytes += message.text.len();
        self.messages.push_back(message);
        self.last_send = LastUse::by(sender);
        self.waiters.wake_all();
        true
    }

    /// Takes the message that `kind` and the `flags` of `msgrcv` ask for, cut to `room` bytes.
    pub fn receive(
        &mut self,
        receiver: Pid,
        kind: i64,
        room: usize,
        flags: i32,
    ) -> Result<Option<Message>> {
        let mut kinds = self.messages.iter().map(|message| message.kind);
        let found = match kind {
            0 => kinds.position(|_| true),
            1.. => kinds.position(|other| (other == kind) == (flags & libc::MSG_EXCEPT == 0)),
            _ => {
                let lowest = kinds.clone().min().filter(|&lowest| lowest <= kind.saturating_neg());
                kinds.position(|other| Some(other) == lowest)
            }
        };
        let Some(index) = found else { return Ok(None) };
        if self.messages[index].text.len() > room && flags & libc::MSG_NOERROR == 0 {
            return Err(Errno::E2BIG);
        }
        Ok(self.messages.remove(index).map(|mut message| {
            self.bytes -= message.text.len();
            self.last_receive = LastUse::by(receiver);
            self.waiters.wake_all();
            message.text.truncate(room);
            message
        }))
    }
}
