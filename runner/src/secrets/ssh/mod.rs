//! `--ssh-agent`: an agent for the guest, which passes on to the user's only what [`wire`] allows.
//!
//! It has a thread that accepts, and one for each client.

mod wire;

use std::fs::DirBuilder;
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use review::repository::{bounded_output, host_program};

use self::wire::{Action, Connection, KnownHost};
use crate::audit::Recorder;
use crate::audit::record::Event;
use crate::error::{Context, Error, Result};
use crate::policy::Place;
use crate::spec::Spec;
use crate::threads;

/// The name of the socket, by which a log's reader knows it.
pub(crate) const SOCKET_NAME: &str = "usrun-ssh-agent";
/// Every ssh reads this file, wherever it takes the home folder to be.
const SYSTEM_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
const MAX_CLIENTS: usize = 64;
/// OpenSSH's own limit.
const MAX_MESSAGE: u32 = 256 << 10;

pub(crate) struct SshAgent {
    pub(crate) socket: PathBuf,
    listener: UnixListener,
    shared: Arc<Shared>,
    /// The user's lines for the hosts that the rules name.
    known_hosts: String,
}

struct Shared {
    users_agent: PathBuf,
    hosts: Vec<KnownHost>,
    recorder: OnceLock<Arc<Recorder>>,
}

impl SshAgent {
    pub(crate) fn start(spec: &Spec, place: &Place) -> Result<SshAgent> {
        let users_agent = std::env::var_os("SSH_AUTH_SOCK").filter(|path| !path.is_empty());
        let users_agent = PathBuf::from(users_agent.ok_or_else(|| {
            let problem = "--ssh-agent needs your agent, but SSH_AUTH_SOCK is not set; \
                start one with `eval $(ssh-agent)` and `ssh-add`";
            Error::BadOption(problem.to_owned())
        })?);
        UnixStream::connect(&users_agent).at("reach your ssh agent at", &users_agent)?;
        let (hosts, known_hosts) = known_hosts(spec, place);
        let shared = Arc::new(Shared { users_agent, hosts, recorder: OnceLock::new() });

        // The state folder is hidden, and its path may be too long for a socket.
        let folder = PathBuf::from(format!("/tmp/usrun-{:016x}", fastrand::u64(..)));
        DirBuilder::new().mode(0o700).create(&folder).at("create", &folder)?;
        let socket = folder.join(SOCKET_NAME);
        let listener = UnixListener::bind(&socket).at("listen on", &socket)?;
        let agent = SshAgent { socket, listener, shared: Arc::clone(&shared), known_hosts };
        let listener = agent.listener.try_clone().to("start the ssh agent")?;
        threads::spawn("ssh agent", move || accept(&listener, &shared)).to("start a thread")?;
        Ok(agent)
    }

    /// The file through which the guest's ssh knows the same hosts.
    pub(crate) fn hosts_file(&self) -> (String, String) {
        (SYSTEM_HOSTS.to_owned(), self.known_hosts.clone())
    }

    pub(crate) fn log_to(&self, recorder: Arc<Recorder>) {
        self.shared.recorder.get_or_init(|| recorder);
    }
}

impl Drop for SshAgent {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        _ = std::fs::remove_file(&self.socket);
        _ = self.socket.parent().map(std::fs::remove_dir);
    }
}

/// The keys that the user has accepted for each host that a rule names, and the lines that say so.
fn known_hosts(spec: &Spec, place: &Place) -> (Vec<KnownHost>, String) {
    let own = place.home.iter().map(|home| home.join(".ssh/known_hosts"));
    let files: Vec<PathBuf> = own.chain([SYSTEM_HOSTS.into()]).filter(|it| it.exists()).collect();
    let look_up = |name: &str| -> String {
        files.iter().filter_map(|file| ask_keygen(&place.project, name, file)).collect()
    };
    let denied: Vec<_> = spec.denied().filter_map(|rule| rule.parsed.one_host()).collect();
    let (mut hosts, mut all_lines) = (Vec::new(), String::new());
    for (name, port) in spec.allowed().filter_map(|rule| rule.parsed.one_host()) {
        if denied.iter().any(|(host, at)| *host == name && at.is_none_or(|at| Some(at) == port)) {
            continue;
        }
        let mut lines = port.map(|port| look_up(&format!("[{name}]:{port}"))).unwrap_or_default();
        // So does ssh. A rule for a web server says nothing about the host's ssh.
        if lines.is_empty() && !matches!(port, Some(80 | 443)) {
            lines = look_up(&name);
        }
        let key_in = |line: &str| {
            STANDARD.decode(line.split_whitespace().find(|it| it.starts_with("AAAA"))?).ok()
        };
        let revoked: Vec<_> =
            lines.lines().filter(|it| it.starts_with("@revoked")).filter_map(key_in).collect();
        let keys = lines.lines().filter(|line| !line.starts_with(['#', '@'])).filter_map(key_in);
        let keys = keys.filter(|key| !revoked.contains(key));
        hosts.extend(keys.map(|key| KnownHost { name: name.clone(), key }));
        all_lines.extend(lines.split_inclusive('\n').filter(|line| !line.starts_with('#')));
    }
    (hosts, all_lines)
}

/// Names in that file may be hashed, or be patterns.
fn ask_keygen(project: &Path, name: &str, file: &Path) -> Option<String> {
    let mut keygen = Command::new(host_program(project, "ssh-keygen")?);
    let (_, lines) = bounded_output(keygen.args(["-F", name, "-f"]).arg(file), 1 << 20).ok()?;
    String::from_utf8(lines).ok()
}

fn accept(listener: &UnixListener, shared: &Arc<Shared>) {
    while let Ok((client, _)) = listener.accept() {
        if Arc::strong_count(shared) <= MAX_CLIENTS {
            let shared = Arc::clone(shared);
            _ = threads::spawn("ssh client", move || serve(client, &shared));
        }
    }
}

fn serve(mut client: UnixStream, shared: &Shared) -> io::Result<()> {
    let mut users_agent = UnixStream::connect(&shared.users_agent)?;
    let mut connection = Connection::new(&shared.hosts);
    loop {
        let message = receive(&mut client)?;
        let verdict = connection.judge(&message);
        if let Some((recorder, event)) = shared.recorder.get().zip(event_of(&verdict, &message)) {
            recorder.record(event);
        }
        let mut answer = vec![wire::FAILURE];
        if let Ok(action) = verdict {
            send(&mut users_agent, &message)?;
            answer = receive(&mut users_agent)?;
            // Not every agent knows this message, and those that do limit keys by it.
            if matches!(action, Action::Bind(_)) {
                answer = vec![wire::SUCCESS];
            }
        }
        send(&mut client, &answer)?;
    }
}

fn event_of(verdict: &std::result::Result<Action, &str>, message: &[u8]) -> Option<Event> {
    let (action, host) = match verdict {
        Ok(Action::Bind(_)) => return None,
        Ok(Action::List) => ("list", None),
        Ok(Action::SignCommit) => ("sign", None),
        Ok(Action::Login(host)) => ("login", Some(host.clone())),
        Err(request) => return Some(Event::RefuseSshAgent { request: (*request).to_owned() }),
    };
    Some(Event::SshAgent { action: action.to_owned(), key: wire::signing_key(message), host })
}

fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = Some(u32::from_be_bytes(length)).filter(|&length| length <= MAX_MESSAGE);
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
    stream.read_exact(&mut message).map(|()| message)
}

fn send(stream: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    let length = u32::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat())
}
