//! The handle to the stack: its lock and its thread, both made at the first socket.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use parking_lot::{Mutex, MutexGuard};

use super::Stack;
use super::poller::Poller;
use super::socket::SocketId;
use crate::protocol::{Config, DRAIN_TIMEOUT, FromGateway, ToGateway};

/// Called with the stack unlocked.
struct Hooks {
    send: Box<dyn Fn(ToGateway, Option<OwnedFd>) + Send + Sync>,
    on_error: Box<dyn Fn(i32, SocketId) + Send + Sync>,
}

/// The network of one sandbox. Its thread lasts as long as the process.
pub struct Network {
    config: Config,
    hooks: Arc<Hooks>,
    stack: OnceLock<Arc<Mutex<Stack>>>,
    starting: Mutex<()>,
    is_abandoned: AtomicBool,
}

impl Network {
    /// Makes a network that reaches its gateway through `sender`. Nothing is started yet.
    ///
    /// `on_error` gets a datagram socket that now has an error, which its descriptor cannot show,
    /// and the process that used it last.
    pub fn new(
        config: Config,
        sender: impl Fn(ToGateway, Option<OwnedFd>) + Send + Sync + 'static,
        on_error: impl Fn(i32, SocketId) + Send + Sync + 'static,
    ) -> Network {
        Network {
            config,
            hooks: Arc::new(Hooks { send: Box::new(sender), on_error: Box::new(on_error) }),
            stack: OnceLock::new(),
            starting: Mutex::new(()),
            is_abandoned: AtomicBool::new(false),
        }
    }

    /// What the network was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Locks the stack, starting it if need be.
    pub fn lock(&self) -> Result<StackGuard<'_>> {
        let stack = match self.stack.get() {
            Some(stack) => stack,
            None => self.start()?,
        };
        Ok(StackGuard { stack: stack.lock(), hooks: &self.hooks, is_other_thread: true })
    }

    /// Takes in a message from the gateway.
    pub fn from_gateway(&self, message: FromGateway, fd: Option<OwnedFd>) {
        match self.lock() {
            Ok(mut stack) => stack.on_gateway_message(message, fd),
            Err(error) => tracing::warn!(%error, "cannot start the network"),
        }
    }

    /// Waits until what the guest has sent has left for the host, once every guest process is
    /// dead. Gives up on peers that take nothing for a while.
    pub fn drain(&self) {
        let Some(stack) = self.stack.get() else { return };
        let mut mark = 0;
        let mut since = Instant::now();
        while !self.is_abandoned.load(Relaxed) && since.elapsed() < DRAIN_TIMEOUT {
            let Some(progress) = stack.lock().outbound_progress() else { break };
            if mem::replace(&mut mark, progress) != progress {
                since = Instant::now();
            }
            std::thread::sleep((since.elapsed() / 4).max(Duration::from_micros(100)));
        }
        if let Ok(mut stack) = self.lock() {
            stack.report_open_flows();
        }
        // The report of a flow that has just ended may still be on its way.
        while stack.lock().senders > 0 && since.elapsed() < DRAIN_TIMEOUT {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Cuts [`Network::drain`] short, since the gateway is gone.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    fn start(&self) -> Result<&Arc<Mutex<Stack>>> {
        let _starting = self.starting.lock();
        if let Some(stack) = self.stack.get() {
            return Ok(stack);
        }
        let poller = Poller::new()?;
        let stack = Arc::new(Mutex::new(Stack::new(&self.config, poller.clone())?));
        let shared = stack.clone();
        let hooks = self.hooks.clone();
        std::thread::Builder::new()
            .name("network".into())
            .spawn(move || run(&shared, &poller, &hooks))
            .map_err(|_| Errno::ENOBUFS)?;
        Ok(self.stack.get_or_init(|| stack))
    }
}

fn run(stack: &Mutex<Stack>, poller: &Poller, hooks: &Hooks) {
    let lock = || StackGuard { stack: stack.lock(), hooks, is_other_thread: false };
    let mut events = [EpollEvent::empty(); 64];
    let mut unfinished = Vec::new();
    loop {
        for (token, events) in poller.wait(&mut events, unfinished.is_empty()) {
            lock().on_event(token, events);
        }
        for token in unfinished.drain(..) {
            lock().on_event(token, EpollFlags::empty());
        }
        unfinished.extend(stack.lock().unfinished.drain(..));
        unfinished.sort_unstable();
        unfinished.dedup();
    }
}

/// The locked stack.
pub struct StackGuard<'a> {
    stack: MutexGuard<'a, Stack>,
    hooks: &'a Hooks,
    /// The holder is not the stack's thread, which may be asleep.
    is_other_thread: bool,
}

impl Deref for StackGuard<'_> {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl DerefMut for StackGuard<'_> {
    fn deref_mut(&mut self) -> &mut Stack {
        &mut self.stack
    }
}

impl Drop for StackGuard<'_> {
    fn drop(&mut self) {
        let stack = &mut *self.stack;
        let mut deferred = mem::take(&mut stack.deferred);
        let packets = stack.wire.take_captured().map(|packet| (ToGateway::Packet(packet), None));
        deferred.messages.extend(packets);
        if self.is_other_thread && !stack.unfinished.is_empty() {
            stack.poller.interrupt();
        }
        if deferred.messages.is_empty() && deferred.woken.is_empty() && deferred.failed.is_empty() {
            return;
        }
        stack.senders += 1;
        MutexGuard::unlocked(&mut self.stack, || {
            deferred.messages.into_iter().for_each(|(message, fd)| (self.hooks.send)(message, fd));
            deferred.failed.into_iter().for_each(|(pid, id)| (self.hooks.on_error)(pid, id));
            deferred.woken.into_iter().for_each(|waiter| waiter.waker.wake());
        });
        self.stack.senders -= 1;
    }
}
