//! The sandboxes in which review and commit run git.
//!
//! They have no network, no log and no record in the state folder. Their callers block, so they
//! are driven without a runtime.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_executor::block_on;
use nix::unistd::{getegid, geteuid};
use review::repository::host_git;
use sentry::protocol::{self, Config, Event, Strace};
use tokio::task::coop::unconstrained;
use vfs::View;

use super::link::{Link, Observers};
use crate::error::{Error, Result};
use crate::network::{Asking, Uplink};
use crate::overlay::Overlay;
use crate::policy::Place;
use crate::spec::Spec;
use crate::view::{ViewInputs, anonymous_view, show_git_folder};

/// The limits of one sandbox: for the user's own repositories, and for a service's clients'.
const MEMORY: [u64; 2] = [8 << 30, 1 << 30];
const TIMEOUT: [Duration; 2] = [Duration::from_secs(1800), Duration::from_secs(120)];
const TASKS: u32 = 256;

/// The user's variables that say where git's settings are, and who commits.
const VARIABLES: [&str; 10] = [
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];

#[derive(Debug)]
struct GitLauncher {
    overlay: Overlay,
}

impl Overlay {
    pub(crate) fn git_launcher(&self) -> Arc<dyn review::Launcher> {
        Arc::new(GitLauncher { overlay: self.clone() })
    }
}

fn missing(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, what.into())
}

impl GitLauncher {
    /// What the guest saw, but with the host's programs even if that was an image.
    fn view(&self) -> Result<View> {
        let (overlay, home) = (&self.overlay, crate::state::home());
        let mut view = overlay.view()?;
        if view.image().is_some() {
            let inputs = ViewInputs::bare(overlay.project(), home.as_deref(), &[]);
            view = anonymous_view(&inputs, Path::new("/home/sandbox"));
            if !overlay.is_anonymous().unwrap_or_default() {
                show_git_folder(&mut view, overlay.state());
            }
            view.hide(overlay.state().path());
        }
        // Git rewrites the repository's settings here, and the result goes to the host.
        view.stop_redacting();
        if geteuid().is_root() {
            view.appear_as_root(0, getegid().as_raw());
        }
        Ok(view)
    }

    fn start(&self, sentry: &Path, store: &Path, view: View) -> Result<Link> {
        let project = self.overlay.project().to_owned();
        let place = Place { folder: project.clone(), project, home: None };
        let uplink = Arc::new(Uplink::open(&Spec::default(), &place, Asking::Never)?);
        let mut link =
            Link::launch(sentry, Observers { trace: None, uplink: Arc::clone(&uplink) })?;
        let whose = usize::from(!review::Launcher::trusts_repositories(self));
        let limits = protocol::Limits {
            memory: Some(MEMORY[whose]),
            tasks: TASKS,
            processors: None,
            disk: Some(MEMORY[whose] * 4),
            time: Some(TIMEOUT[whose]),
        };
        let config = Config {
            store: store.into(),
            root: view.is_as_root(),
            view,
            persisted: Vec::new(),
            group: vfs::Group::default(),
            net: uplink.config(),
            notice: String::new(),
            files: Vec::new(),
            links: Vec::new(),
            strace: Strace::Off,
            limits,
        };
        block_on(unconstrained(link.configure(config, None)))?;
        uplink.attach(&link.control);
        Ok(link)
    }
}

impl review::Launcher for GitLauncher {
    fn launch(
        &self,
        store: &Path,
        adjust: &mut dyn FnMut(&mut View),
    ) -> io::Result<Box<dyn review::Sandbox>> {
        let git =
            host_git(self.overlay.project()).ok_or_else(|| missing("git is not installed"))?;
        let program = PathBuf::from(git.get_program());
        let own = crate::is_initialised().then_some(Path::new("/proc/self/exe"));
        let sentry = own.or(self.overlay.sentry());
        let sentry = sentry
            .ok_or_else(|| missing("there is no sentry to run git in; use the usrun command"))?;
        let mut view = self.view().map_err(io::Error::other)?;
        adjust(view.show(&program));
        let link = self.start(sentry, store, view).map_err(|error| missing(error.to_string()))?;

        let inherited = VARIABLES.iter().filter(|_| self.trusts_repositories());
        let variables = inherited.filter_map(|&name| {
            Some([name.into(), std::env::var_os(name)?].join(std::ffi::OsStr::new("=")))
        });
        Ok(Box::new(GitSandbox {
            link,
            program,
            variables: variables.collect(),
            umask: crate::host::umask(),
        }))
    }

    fn trusts_repositories(&self) -> bool {
        self.overlay.is_anonymous() != Some(true)
    }
}

struct GitSandbox {
    link: Link,
    program: PathBuf,
    variables: Vec<OsString>,
    umask: u32,
}

impl review::Sandbox for GitSandbox {
    fn git(
        &mut self,
        mut args: Vec<OsString>,
        mut env: Vec<OsString>,
        folder: &Path,
        stdio: [&File; 3],
    ) -> io::Result<i32> {
        args.insert(0, self.program.clone().into());
        // Of two values, programs take the first.
        env.extend_from_slice(&self.variables);
        let command = protocol::Command {
            args,
            env,
            cwd: folder.into(),
            umask: self.umask,
            ignored_signals: 0,
            terminal: None,
            file_op: None,
            user: None,
        };
        let control = &self.link.control;
        let (id, mut events) = control.add_command().map_err(io::Error::other)?;
        control.spawn(id, command, &stdio.map(AsFd::as_fd)).map_err(io::Error::other)?;
        let problem = match block_on(unconstrained(events.recv())) {
            Some(Event::Exited(_, protocol::Exit::Code(code))) => return Ok(code),
            Some(Event::NotStarted(_, failure)) => format!("git did not start: {failure:?}"),
            Some(_) => match control.reached.lock().last() {
                Some(limit) => format!("git has reached its limit: {limit:?}"),
                None => "git was killed".to_owned(),
            },
            None => control.ending().to_string(),
        };
        Err(io::Error::other(problem))
    }

    fn stop(&mut self) -> io::Result<()> {
        block_on(unconstrained(self.link.close())).map_err(|error: Error| io::Error::other(error))
    }
}

impl Drop for GitSandbox {
    /// Its folder is about to be removed, so it must have stopped writing there.
    fn drop(&mut self) {
        if !self.link.control.has_ended() {
            _ = review::Sandbox::stop(self);
        }
    }
}
