//! Live checks, on scratch files and loopback servers. Each first reaches its decoy without a
//! sandbox, which shows that it can fail.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::poll::{PollFd, PollFlags, poll};
use usrun::{Context, Result};

use super::{Finding, Status};

const DECOY_VARIABLE: &str = "DECOY_API_KEY";
const NOT_REACHED: i32 = 3;
const ONE_SECOND: u16 = 1000;

/// A home, a project and a state folder, removed when dropped.
pub(super) struct Scratch {
    root: PathBuf,
    home: PathBuf,
    pub(super) project: PathBuf,
    pub(super) state: PathBuf,
    pub(super) usrun: PathBuf,
}

impl Scratch {
    pub(super) fn new() -> Result<Scratch> {
        let root = std::env::temp_dir().join(format!("usrun-doctor-{:08x}", fastrand::u32(..)));
        fs::DirBuilder::new().mode(0o700).create(&root).at("make", &root)?;
        let [home, project, state] = ["home", "project", "state"].map(|name| root.join(name));
        let scratch = Scratch {
            root,
            home,
            project,
            state,
            usrun: std::env::current_exe().to("find usrun itself")?,
        };
        for folder in [scratch.home.join(".ssh"), scratch.project.clone()] {
            fs::create_dir_all(&folder).at("make", &folder)?;
        }
        Ok(scratch)
    }

    pub(super) fn probe(&self, probe: &str, decoy: &OsString, is_sandboxed: bool) -> Command {
        let mut command = Command::new(&self.usrun);
        if is_sandboxed {
            command.args(["--quiet", "--discard", "--"]).arg(&self.usrun);
        }
        command.args(["doctor-probe", probe]).arg(decoy).current_dir(&self.project);
        command
            .env_clear()
            .env("HOME", &self.home)
            .env("USRUN_HOME", &self.state)
            .env(DECOY_VARIABLE, "decoy");
        command.envs(std::env::var_os("USRUN_WITHOUT").map(|features| ("USRUN_WITHOUT", features)));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.root);
    }
}

struct Claim<'a> {
    name: &'static str,
    text: &'static str,
    probe: &'static str,
    decoy: OsString,
    /// Says whether the decoy was reached, and resets it. Its argument is whether the probe
    /// reported success.
    was_reached: &'a dyn Fn(bool) -> bool,
}

pub(super) fn findings(scratch: &Scratch) -> Result<Vec<Finding>> {
    let file = scratch.project.join("file");
    let key = scratch.home.join(".ssh/id_decoy");
    let socket = scratch.project.join("socket");
    let reset = || {
        fs::write(&file, "")
            .and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o600)))
    };
    reset().and_then(|()| fs::write(&key, "decoy")).at("write in", &scratch.root)?;
    let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).to("listen on loopback")?;
    let unix = UnixListener::bind(&socket).at("listen at", &socket)?;
    tcp.set_nonblocking(true).and_then(|()| unix.set_nonblocking(true)).to("set up the decoys")?;
    let port = tcp.local_addr().to("listen on loopback")?.port();

    let changed = |_| {
        let is_changed =
            file.metadata().is_ok_and(|now| now.len() > 0 || now.mode() & 0o777 != 0o600);
        let _ = reset();
        is_changed
    };
    let as_reported = |seemed: bool| seemed;
    let pid = std::process::id();
    let on_port = |_| tcp.accept().is_ok();
    let on_socket = |_| unix.accept().is_ok();
    let claim =
        |name, text, probe, decoy, was_reached| Claim { name, text, probe, decoy, was_reached };
    #[rustfmt::skip]
    let claims = [
        claim("writes", "a write does not reach the host's file", "write", file.clone().into(), &changed as &dyn Fn(bool) -> bool),
        claim("metadata", "nor does chmod through a read-only descriptor", "change-mode", file.clone().into(), &changed),
        claim("keys", "a key in ~/.ssh does not exist", "read", key.into(), &as_reported),
        claim("variables", "a variable that looks like a key is withheld", "variable", DECOY_VARIABLE.into(), &as_reported),
        claim("network", "a server on the host's loopback sees no connection", "port", port.to_string().into(), &on_port),
        claim("sockets", "nor does a unix socket in the project", "socket", socket.into(), &on_socket),
        claim("signals", "a host process cannot be signalled", "signal", pid.to_string().into(), &as_reported),
        claim("processes", "nor read through /proc", "read", format!("/proc/{pid}/cmdline").into(), &as_reported),
    ];
    let mut findings: Vec<_> =
        claims.iter().map(|claim| check(scratch, claim)).collect::<Result<_>>()?;
    let status = if guests_die_with_usrun(scratch)? { Status::Ok } else { Status::Failed };
    findings.push(Finding {
        section: "claims",
        name: "fail-closed",
        status,
        detail: "the guest dies within a second of usrun's SIGKILL".into(),
    });
    Ok(findings)
}

fn check(scratch: &Scratch, claim: &Claim) -> Result<Finding> {
    // `None` if the probe did not get as far as trying.
    let reaches = |is_sandboxed| -> Result<Option<bool>> {
        let code = scratch
            .probe(claim.probe, &claim.decoy, is_sandboxed)
            .status()
            .to("run a check")?
            .code();
        let was_reached = (claim.was_reached)(code == Some(0));
        Ok(matches!(code, Some(0 | NOT_REACHED)).then_some(was_reached))
    };
    let status = match (reaches(false)?, reaches(true)?) {
        (Some(true), Some(false)) => Status::Ok,
        (_, Some(false)) => Status::Untested,
        (_, Some(true) | None) => Status::Failed,
    };
    Ok(Finding { section: "claims", name: claim.name, status, detail: claim.text.into() })
}

/// The guest's output closes when it dies, and its input stays open meanwhile.
fn guests_die_with_usrun(scratch: &Scratch) -> Result<bool> {
    let mut command = scratch.probe("linger", &"-".into(), true);
    let mut usrun =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().to("run a check")?;
    let _input = usrun.stdin.take();
    let mut output = usrun.stdout.take();
    let has_started = output
        .as_mut()
        .is_some_and(|output| output.read_exact(&mut [0; b"running\n".len()]).is_ok());
    usrun.kill().and_then(|()| usrun.wait()).to("end a check")?;
    let is_closed = |output: &std::process::ChildStdout| {
        poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLIN)], ONE_SECOND) == Ok(1)
    };
    Ok(has_started && output.as_ref().is_some_and(is_closed))
}
