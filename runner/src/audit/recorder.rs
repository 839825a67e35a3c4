//! Turns what the sentry and the gateway report into the records of one run's log.
//!
//! It has no thread: whoever reports also writes, a batch at a time. Its lock is a leaf.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gateway::{Activity, Reason, Refusal};
use netstack::{Traffic, Transport};
use parking_lot::Mutex;
use sentry::protocol::{AuditEvent, Exit, FileUse, Note, Refused};

use super::record::{
    Event, FileRefusal, FileRule, NetRefusal, NetRule, Record, Start, microseconds,
};
use super::writer::Writer;
use super::{Inspector, Log};
use crate::error::{Context, Error, Result};
use crate::history::Commands;
use crate::limits::Limit;
use crate::lock::Lock;
use crate::overlay::Bytes;
use crate::state::State;

/// The most files of each kind that the closing summary names.
const MAX_NAMED: usize = 10;

pub(crate) struct Recorder {
    pub(crate) log: Log,
    /// Hears of the sentry's records, if checkpoints follow commands.
    pub(crate) commands: OnceLock<Arc<Commands>>,
    inspector: Inspector,
    state: Mutex<RecorderState>,
}

struct RecorderState {
    writer: Writer,
    /// Held while the run lasts, which tells readers that more may come.
    lock: Option<Lock>,
    parents: HashMap<i32, i32>,
    /// The host, port and process of each open connection.
    flows: HashMap<u64, (String, Option<u16>, Option<i32>)>,
    limits: Vec<Limit>,
    /// The first files that a rule hid, and the first that merely lay outside the view.
    refused: [Vec<FileRefusal>; 2],
    was_ptrace_refused: bool,
    /// The first request that the ssh agent refused.
    agent_refusal: Option<String>,
}

impl Recorder {
    /// Opens the file that takes a copy of a log.
    pub(crate) fn open_copy(path: &Path) -> Result<(PathBuf, File)> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        Ok((path.to_owned(), file.at("write the audit log", path)?))
    }

    pub(crate) fn start(
        state: &State,
        start: Start,
        inspector: Inspector,
        copy: Option<(PathBuf, File)>,
    ) -> Result<Recorder> {
        let (log, lock) = Log::create(state, &start.overlay)?;
        let file = lock.as_fd().try_clone_to_owned().at("write the audit log", log.path())?;
        let own = (log.path().to_owned(), file.into());
        let mut writer = Writer::new([own].into_iter().chain(copy).collect());
        writer.add(Record::now(Event::Start(Box::new(start))));
        writer.flush();
        writer.failure.take().map_or(Ok(()), Err)?;
        let (parents, flows, limits, refused, was_ptrace_refused) = Default::default();
        let state = Mutex::new(RecorderState {
            writer,
            lock: Some(lock),
            parents,
            flows,
            limits,
            refused,
            was_ptrace_refused,
            agent_refusal: None,
        });
        Ok(Recorder { log, commands: OnceLock::new(), inspector, state })
    }

    pub(crate) fn record(&self, event: Event) {
        self.record_by(None, event);
    }

    fn record_by(&self, pid: Option<i32>, event: Event) {
        let mut state = self.state.lock();
        if let Event::RefuseSshAgent { request } = &event {
            state.agent_refusal.get_or_insert_with(|| request.clone());
        }
        state.writer.add(Record { pid, ..Record::now(event) });
        state.writer.flush();
    }

    /// Takes a batch from the sentry.
    pub(crate) fn take_notes(&self, notes: Vec<Note>) {
        let records: Vec<Record> = notes.into_iter().filter_map(|note| self.read(note)).collect();
        self.commands.get().inspect(|commands| commands.follow(&records));
        let mut state = self.state.lock();
        for mut record in records {
            state.follow(&mut record);
            state.writer.add(record);
        }
        state.writer.flush();
    }

    fn read(&self, Note { time, pid, event }: Note) -> Option<Record> {
        let bytes = |bytes| Bytes(OsString::from_vec(bytes));
        let repeats =
            if let AuditEvent::Refused(_, count @ 2..) = event { Some(count) } else { None };
        let event = match event {
            AuditEvent::Forked { parent } => Event::Fork { parent },
            AuditEvent::Executed { program, args, are_args_cut, folder } => Event::Exec {
                parent: None,
                program: bytes(program),
                args: args.into_iter().map(bytes).collect(),
                args_cut: are_args_cut,
                cwd: bytes(folder),
            },
            AuditEvent::Exited(Exit::Code(code)) => Event::Exit { code: Some(code), signal: None },
            AuditEvent::Exited(Exit::Signal(signal)) => {
                Event::Exit { code: None, signal: Some(signal) }
            }
            AuditEvent::Used(FileUse::Read, path) => Event::Read { path: bytes(path) },
            AuditEvent::Used(FileUse::Written, path) => Event::Write { path: bytes(path) },
            AuditEvent::Used(FileUse::Made, path) => Event::Make { path: bytes(path) },
            AuditEvent::Used(FileUse::Removed, path) => Event::Remove { path: bytes(path) },
            AuditEvent::Used(FileUse::Adjusted, path) => Event::Adjust { path: bytes(path) },
            AuditEvent::Moved { from, to } => Event::Rename { from: bytes(from), to: bytes(to) },
            AuditEvent::Refused(Refused::Path { folder, rest }, _) => {
                Event::RefuseFile(self.inspector.inspect(&folder, &rest)?)
            }
            AuditEvent::Refused(Refused::Syscall(number), _) => refused_syscall(number),
        };
        Some(Record { time_us: microseconds(time), pid: Some(pid), event, repeats })
    }

    /// Takes a report from the gateway.
    pub(crate) fn take_activity(&self, activity: Activity<'_>, mut pid: Option<i32>) {
        let event = match activity {
            Activity::LookedUp(name) => Event::Lookup { name: name.to_owned() },
            Activity::Dialled { id, transport, host, port, outcome } => {
                if outcome.is_ok() {
                    self.state.lock().flows.insert(id, (host.to_owned(), port, pid));
                }
                let transport = match transport {
                    Transport::Tcp => "tcp",
                    Transport::Udp => "udp",
                    Transport::Ping => "ping",
                };
                let error = outcome.err().map(crate::error::reason);
                let transport = transport.into();
                let address = outcome.unwrap_or_default();
                Event::Connect { id, transport, host: host.into(), port, address, error }
            }
            Activity::Ended(Traffic { dial: None, port, sent, received }) => {
                Event::Inbound { port, sent, received }
            }
            Activity::Ended(Traffic { dial: Some(id), sent, received, .. }) => {
                // A flow that is not in the table led to the sandbox's own name server.
                let Some((host, port, by)) = self.state.lock().flows.remove(&id) else { return };
                pid = by;
                Event::Close { id, host, port, sent, received }
            }
            // The agent logs what it is asked.
            Activity::Bridged(path) if path.ends_with(crate::secrets::SSH_AGENT_SOCKET) => return,
            Activity::Bridged(path) => Event::HostSocket { path: Bytes::new(path) },
            Activity::Refused(refusal) => Event::RefuseNet(refused_net(refusal)),
        };
        self.record_by(pid, event);
    }

    /// Records that a limit was reached, once.
    pub(crate) fn take_limit(&self, limit: Limit) {
        let mut state = self.state.lock();
        if !state.limits.contains(&limit) {
            state.limits.push(limit);
            drop(state);
            self.record(Event::Limit { limit: format!("{limit:?}").to_lowercase() });
        }
    }

    /// For the closing summary, a line each: files that a rule hid, and files outside the view.
    pub(crate) fn refused_files(&self) -> [Vec<String>; 2] {
        self.state.lock().refused.each_ref().map(|refusals| {
            let mut lines: Vec<_> = refusals.iter().map(FileRefusal::to_string).collect();
            if let Some(last) = lines.get_mut(MAX_NAMED) {
                *last = "more files, which `usrun log --only refusals` lists".to_owned();
            }
            lines
        })
    }

    /// For the closing summary, a line for each refused call that programs cannot do without.
    pub(crate) fn refused_calls(&self) -> Vec<String> {
        const PTRACE: &str = "ptrace, so debuggers and strace must run outside the sandbox, and a \
            program built with AddressSanitizer needs --env ASAN_OPTIONS=detect_leaks=0";
        let state = self.state.lock();
        let agent = state.agent_refusal.iter().map(|request| format!("by --ssh-agent, {request}"));
        state.was_ptrace_refused.then(|| PTRACE.to_owned()).into_iter().chain(agent).collect()
    }

    /// Ends the log, and says why it is incomplete, if it is.
    pub(crate) fn finish(&self) -> Option<Error> {
        let mut state = self.state.lock();
        state.writer.finish();
        state.lock = None;
        state.writer.failure.take()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.finish();
    }
}

impl RecorderState {
    /// Keeps track of parents and of what the summary names.
    fn follow(&mut self, record: &mut Record) {
        let Some(pid) = record.pid else { return };
        match &mut record.event {
            Event::Fork { parent: Some(parent) } => _ = self.parents.insert(pid, *parent),
            Event::Exec { parent, .. } => *parent = self.parents.get(&pid).copied(),
            Event::Exit { .. } => _ = self.parents.remove(&pid),
            Event::RefuseSyscall { name, .. } => self.was_ptrace_refused |= name == "ptrace",
            Event::RefuseFile(refusal) => {
                let known = &mut self.refused[usize::from(refusal.rule == FileRule::NotShown)];
                if known.len() <= MAX_NAMED && !known.contains(refusal) {
                    known.push(refusal.clone());
                }
            }
            _ => {}
        }
    }
}

impl std::fmt::Display for FileRefusal {
    /// Inert text, with the way out.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        use crate::text::{display, shell_quote};
        let path = display(&self.path.0);
        let is_key = || crate::view::is_private_key(self.path.0.as_ref());
        let what = match self.rule {
            FileRule::NotShown | FileRule::Credential | FileRule::EnvFile if is_key() => {
                return write!(
                    f,
                    "{path}, a credential that should stay outside (--ssh-agent lets git use your keys)"
                );
            }
            FileRule::NotShown => "outside the view",
            FileRule::Credential => "a credential",
            FileRule::EnvFile => "a .env file",
            FileRule::Usrun => return write!(f, "{path} (usrun's own)"),
            FileRule::Hide => {
                let pattern = self.pattern.as_ref().unwrap_or(&self.path);
                return write!(f, "{path} (by --hide {})", shell_quote(&pattern.0));
            }
        };
        write!(f, "{path}, {what} (to show it: --show {})", shell_quote(&self.path.0))
    }
}

fn refused_syscall(number: i32) -> Event {
    let (name, rule) = match sentry::table::rows().iter().find(|row| row.number() == number) {
        Some(row) => (row.name().to_owned(), row.reason),
        None => (number.to_string(), "It has no row in the table"),
    };
    Event::RefuseSyscall { name, rule: rule.to_owned() }
}

fn refused_net(refusal: &Refusal) -> NetRefusal {
    let (rule, detail) = match &refusal.reason {
        Reason::NotAllowed => (NetRule::NotAllowed, None),
        Reason::Denied(rule) => (NetRule::Deny, Some(rule.clone())),
        Reason::PrivateAddress(address) => (NetRule::PrivateAddress, Some(address.to_string())),
        Reason::WrongSite(named) => (NetRule::WrongSite, named.clone()),
        Reason::Proxy(failure) => (NetRule::Proxy, Some(failure.clone())),
        Reason::Request { method, path } => (NetRule::Request, Some(format!("{method} {path}"))),
        _ => (NetRule::Other, None),
    };
    let host = refusal.host.clone();
    let port = refusal.port;
    NetRefusal { host, port, rule, detail, message: refusal.to_string() }
}
