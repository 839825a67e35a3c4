//! The guest's pseudo-terminal, and the thread that joins it to the user's terminal.
//!
//! With input and output both on the terminal, usrun has it to itself: the user's terminal is raw
//! and the guest's does the line editing and sends the signals. Otherwise usrun may be part of a
//! pipeline that shares it, so the user's terminal keeps doing that work (the guest's is put in
//! EXTPROC mode) and changes only when the guest asks, as for a password.
//!
//! Lock order: the relay, then `SAVED`.

mod replies;
mod takeover;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{getpgrp, read, tcgetpgrp, write};
use parking_lot::Mutex;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{
    InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, tcgetattr,
    tcgetsid, tcgetwinsize, tcsetattr, tcsetwinsize,
};

pub(in crate::cli) use self::takeover::Screen;
use super::filter::Filter;
use super::modes::Modes;
use super::relay::write_all;
use crate::cli::host;
use crate::cli::interrupt::Interrupt;
use crate::threads;

/// How often to poll for what sends no event: a return to the foreground, another program giving
/// the terminal back, the guest reading a line.
const RECHECK_MILLIS: u8 = 50;

/// Enough reads to empty a pseudo-terminal. The limit matters if the guest is still writing.
const DRAIN_READS: usize = 256;

/// The modes that a guest may set on a terminal that it shares. Others, such as `tostop` and
/// `brkint`, would signal the user's programs.
const SHARED_LOCAL_MODES: LocalModes = LocalModes::ICANON
    .union(LocalModes::IEXTEN)
    .union(LocalModes::ECHO)
    .union(LocalModes::ECHOE)
    .union(LocalModes::ECHOK)
    .union(LocalModes::ECHONL)
    .union(LocalModes::ECHOCTL);
const SHARED_INPUT_MODES: InputModes =
    InputModes::ICRNL.union(InputModes::INLCR).union(InputModes::IGNCR);

/// The user's terminal while usrun has changed its settings.
struct SavedSettings {
    devices: Arc<Devices>,
    original: Termios,
    is_raw: bool,
}

static SAVED: Mutex<Option<SavedSettings>> = Mutex::new(None);

/// Whether a line written to the user's terminal now needs its own carriage return.
pub(in crate::cli) fn is_raw() -> bool {
    SAVED.lock().as_ref().is_some_and(|saved| saved.is_raw)
}

/// Gives the terminal back on the way to an abort.
pub(in crate::cli) fn restore_after_panic() {
    if !SAVED.is_locked() {
        restore_settings();
    }
}

fn restore_settings() {
    if let Some(SavedSettings { devices, original, .. }) = SAVED.lock().take() {
        let _ = tcsetattr(&devices.input, OptionalActions::Now, &original);
    }
}

/// Whether this process may read `terminal` and change its settings.
pub(in crate::cli) fn is_foreground(terminal: impl AsFd) -> bool {
    // Job control applies only to the controlling terminal, and for another the call fails.
    tcgetpgrp(terminal).map_or(true, |group| group == getpgrp())
}

struct Devices {
    input: OwnedFd,
    output: OwnedFd,
    /// Held so that the master stays usable while the guest has the slave closed.
    slave: OwnedFd,
}

/// A running relay. Dropping it delivers the last output and restores the user's terminal.
pub(in crate::cli) struct Terminal {
    devices: Arc<Devices>,
    relay: Arc<Mutex<Relay>>,
    /// A byte wakes the thread; closing ends it.
    thread: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Terminal {
    /// Makes a pseudo-terminal for the guest. `streams` holds those of descriptors 0 to 2 that are
    /// on the user's terminal; if none is, there is nothing to make.
    pub(super) fn open(
        streams: [Option<BorrowedFd<'_>>; 3],
        filter: Filter,
    ) -> io::Result<Option<Terminal>> {
        let [stdin, stdout, stderr] = streams;
        let Some(output) = stdout.or(stderr).or(stdin) else { return Ok(None) };
        let (input, output) = match reopen_if_controlling(output) {
            Some(terminal) => (terminal.try_clone()?, terminal),
            None => (stdin.unwrap_or(output).try_clone_to_owned()?, output.try_clone_to_owned()?),
        };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        host::enable_packet_mode(master.as_fd())?;

        let is_exclusive = stdin.is_some() && stdout.is_some();
        let mut initial = tcgetattr(&input)?;
        if !is_foreground(&input)
            || !is_exclusive && !initial.local_modes.contains(LocalModes::ICANON)
        {
            // A shell or a pager has changed the terminal's settings for itself, so start from the
            // defaults.
            initial = tcgetattr(&slave)?;
        }
        initial.local_modes.set(LocalModes::EXTPROC, !is_exclusive);
        tcsetattr(&slave, OptionalActions::Now, &initial)?;

        let devices = Arc::new(Devices { input, output, slave });
        let relay = Arc::new(Mutex::new(Relay {
            devices: Arc::clone(&devices),
            master: Some(Arc::new(master)),
            is_exclusive,
            is_stdin: stdin.is_some(),
            initial,
            is_active: false,
            is_suspended: true,
            typed: Vec::new(),
            modes: Modes::default(),
            filter,
            asked_at: None,
        }));
        let (woken, wake) = io::pipe()?;
        let mut terminal = Terminal { devices, relay: Arc::clone(&relay), thread: None };
        terminal.resume();
        terminal.thread = Some((wake, threads::spawn("terminal", move || run(&relay, &woken))?));
        Ok(Some(terminal))
    }

    pub(super) fn slave(&self) -> io::Result<OwnedFd> {
        self.devices.slave.try_clone()
    }

    /// Gives the guest's terminal the size of the user's.
    pub(in crate::cli) fn resize(&self) {
        self.devices.copy_size();
    }

    /// Gives the user's terminal back before usrun stops.
    pub(in crate::cli) fn suspend(&self) {
        self.release(false);
    }

    fn release(&self, is_for_good: bool) {
        let mut relay = self.relay.lock();
        for _ in 0..DRAIN_READS {
            if !relay.show_output() {
                break;
            }
        }
        let reset = if is_for_good { relay.modes.reset() } else { String::new() };
        let ending = [relay.filter.finish(), reset.as_bytes()].concat();
        let _ = write_all(self.devices.output.as_fd(), &ending);
        if let Some(asked_at) = relay.asked_at.take()
            && is_foreground(&self.devices.input)
        {
            replies::discard(&self.devices, asked_at);
        }
        (relay.is_suspended, relay.is_active) = (true, false);
        restore_settings();
    }

    /// Takes the user's terminal again, as soon as usrun is in the foreground.
    pub(in crate::cli) fn resume(&self) {
        let mut relay = self.relay.lock();
        (relay.is_suspended, relay.is_active) = (false, false);
        relay.activate();
        drop(relay);
        self.resize();
        if let Some((wake, _)) = &self.thread {
            let _ = (&*wake).write(&[0]);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some((wake, thread)) = self.thread.take() {
            drop(wake);
            let _ = thread.join();
        }
        self.release(true);
    }
}

/// Opens the controlling terminal anew. That open file is readable and writable whatever the
/// stream's mode, and making it non-blocking does not affect the shell.
fn reopen_if_controlling(terminal: BorrowedFd<'_>) -> Option<OwnedFd> {
    tcgetsid(terminal).ok()?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    options.open("/dev/tty").ok().map(OwnedFd::from)
}

impl Devices {
    fn copy_size(&self) {
        let _ = tcgetwinsize(&self.output).and_then(|size| tcsetwinsize(&self.slave, size));
    }
}

fn is_readable(descriptor: impl AsFd) -> bool {
    poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

fn is_canonical(terminal: impl AsFd) -> bool {
    tcgetattr(terminal).is_ok_and(|settings| settings.local_modes.contains(LocalModes::ICANON))
}

/// The relay thread's main loop.
fn run(relay: &Mutex<Relay>, mut woken: &PipeReader) {
    let devices = Arc::clone(&relay.lock().devices);
    loop {
        let wait = relay.lock().step();
        let Some(master) = relay.lock().master.clone() else { return };
        let only_if =
            |wanted: Wait, events| if wait == wanted { events } else { PollFlags::empty() };
        let mut watched = [
            PollFd::new(woken.as_fd(), PollFlags::POLLIN),
            PollFd::new(
                master.as_fd(),
                PollFlags::POLLIN | only_if(Wait::Room, PollFlags::POLLOUT),
            ),
            PollFd::new(devices.input.as_fd(), only_if(Wait::Keys, PollFlags::POLLIN)),
        ];
        let _ = poll(&mut watched, (wait == Wait::Time).then_some(RECHECK_MILLIS));
        if watched[0].any() == Some(true) && !matches!(woken.read(&mut [0; 64]), Ok(1..)) {
            return;
        } else if watched[2].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
            relay.lock().master = None;
        }
    }
}

/// What input waits for. The guest's output is always awaited.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Nothing,
    Keys,
    Room,
    Time,
}

struct Relay {
    devices: Arc<Devices>,
    /// Closed when the user's terminal hangs up, which hangs up the guest's.
    master: Option<Arc<OwnedFd>>,
    /// Input and output are both on the terminal.
    is_exclusive: bool,
    is_stdin: bool,
    /// The settings that the guest's terminal began with.
    initial: Termios,
    /// usrun is in the foreground and the user's terminal is set up.
    is_active: bool,
    is_suspended: bool,
    /// Read from the user and not yet taken by the guest's terminal.
    typed: Vec<u8>,
    modes: Modes,
    filter: Filter,
    /// When the guest last asked the terminal something.
    asked_at: Option<Instant>,
}

impl Relay {
    fn step(&mut self) -> Wait {
        self.show_output();
        if self.is_suspended {
            return Wait::Nothing;
        }
        self.activate();
        if !self.is_active {
            return Wait::Time;
        }
        if self.typed.is_empty() {
            if !is_readable(&self.devices.input) {
                return Wait::Keys;
            } else if !self.wants_keys() || !self.may_read() {
                return Wait::Time;
            }
            self.read_keys();
        }
        let Some(master) = &self.master else { return Wait::Nothing };
        match write(master, &self.typed) {
            Ok(count) => drop(self.typed.drain(..count)),
            Err(Errno::EAGAIN) => {}
            Err(_) => self.typed.clear(),
        }
        if self.typed.is_empty() { Wait::Keys } else { Wait::Room }
    }

    fn activate(&mut self) {
        if !self.is_active && is_foreground(&self.devices.input) {
            self.is_active = true;
            self.devices.copy_size();
            self.adjust_settings();
        }
    }

    /// Sets the user's terminal as the guest needs it now.
    fn adjust_settings(&self) {
        let Devices { input, slave, .. } = &*self.devices;
        let (Ok(current), Ok(mut wanted)) = (tcgetattr(input), tcgetattr(slave)) else { return };
        if !self.is_exclusive && !wanted.local_modes.contains(LocalModes::EXTPROC) {
            wanted.local_modes.insert(LocalModes::EXTPROC);
            let _ = tcsetattr(slave, OptionalActions::Now, &wanted);
        }
        let flags = |of: &Termios| (of.local_modes, of.input_modes);
        if !self.is_exclusive && flags(&wanted) == flags(&self.initial) {
            return restore_settings();
        }
        let mut saved = SAVED.lock();
        let saved = saved.get_or_insert_with(|| SavedSettings {
            devices: Arc::clone(&self.devices),
            original: current,
            is_raw: self.is_exclusive,
        });
        let mut settings = saved.original.clone();
        if self.is_exclusive {
            settings.make_raw();
        } else {
            // Signals and flow control can only be switched off.
            let local = SHARED_LOCAL_MODES | settings.local_modes & LocalModes::ISIG;
            let input = SHARED_INPUT_MODES | settings.input_modes & InputModes::IXON;
            settings.local_modes = (settings.local_modes - local) | (wanted.local_modes & local);
            settings.input_modes = (settings.input_modes - input) | (wanted.input_modes & input);
            settings.special_codes[SpecialCodeIndex::VMIN] = 1;
        }
        let _ = tcsetattr(input, OptionalActions::Now, &settings);
    }

    /// Whether the guest wants the keyboard. If not, keys are left for another program of the
    /// pipeline.
    fn wants_keys(&self) -> bool {
        // A non-blocking read of zero bytes fails with EAGAIN only while another process is blocked
        // reading that terminal.
        let is_being_read = |master: &Arc<OwnedFd>| {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            pty::ioctl_tiocgptpeer(master, flags).is_ok_and(|own| {
                rustix::io::ioctl_fionbio(&own, true).is_ok()
                    && read(&own, &mut []) == Err(Errno::EAGAIN)
            })
        };
        self.is_stdin || SAVED.lock().is_some() || self.master.iter().any(is_being_read)
    }

    /// Whether what was typed is meant for the guest, and the guest ready for it.
    fn may_read(&self) -> bool {
        let Devices { input, slave, .. } = &*self.devices;
        if self.is_exclusive {
            true
        } else if is_canonical(input) {
            // In EXTPROC mode the kernel does not separate lines, so pass the next one only after
            // the guest has read the last.
            !is_readable(slave)
        } else {
            SAVED.lock().is_some()
        }
    }

    fn read_keys(&mut self) {
        let mut buffer = [0; 4096];
        match read(&self.devices.input, &mut buffer) {
            Ok(0) if is_canonical(&self.devices.input) => {
                self.typed.push(self.initial.special_codes[SpecialCodeIndex::VEOF]);
            }
            Ok(count @ 1..) => {
                let interrupt = self.initial.special_codes[SpecialCodeIndex::VINTR];
                if self.is_exclusive && buffer[..count].contains(&interrupt) {
                    Interrupt::Typed.note();
                }
                self.typed.extend(&buffer[..count]);
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(Errno::EIO) if !is_foreground(&self.devices.input) => self.is_active = false,
            Ok(0) | Err(_) => self.master = None,
        }
    }

    /// Handles one packet from the guest's terminal, and says whether there was one.
    fn show_output(&mut self) -> bool {
        let mut buffer = [0; 8192];
        let packet = self.master.as_ref().map(|master| read(master, &mut buffer));
        let Some(Ok(count @ 1..)) = packet else { return false };
        if buffer[0] != 0 {
            if self.is_active && !self.is_exclusive {
                self.adjust_settings();
            }
            return true;
        }
        self.filter.is_listening = self.is_active
            && (self.is_stdin || SAVED.lock().is_some())
            && is_foreground(&self.devices.input);
        let mut output = self.filter.feed(&buffer[1..count]);
        if std::mem::take(&mut self.filter.has_asked) {
            self.asked_at = Some(Instant::now());
        }
        self.modes.observe(&output);
        let adds_returns = OutputModes::OPOST | OutputModes::ONLCR;
        if !is_raw()
            && tcgetattr(&self.devices.output).is_ok_and(|s| s.output_modes.contains(adds_returns))
        {
            let mut next = output.clone().into_iter().skip(1);
            output.retain(|byte| (*byte, next.next()) != (b'\r', Some(b'\n')));
        }
        // A failure is a hang-up, which the thread learns of from poll.
        let _ = write_all(self.devices.output.as_fd(), &output);
        true
    }
}
