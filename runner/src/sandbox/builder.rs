//! A sandbox's settings, and how they become a view and an overlay.

mod view;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use nix::unistd::{getegid, geteuid};
use sentry::protocol::{Config, NOTICE_PATH, Strace};
use vfs::view::resolve;

use super::environment::Environment;
use super::join::{Door, Welcome};
use super::link::{Link, Observers, TraceSink};
use super::{Sandbox, notice};
use crate::ask::{self, Question, Questions};
use crate::audit::record::{self, Start};
use crate::audit::{Inspector, Recorder};
use crate::error::{Context, Error, Result};
use crate::limits::Limits;
use crate::network::{Network, Uplink};
use crate::overlay::{Bytes, LockedOverlay, Metadata, Overlay, Run};
use crate::persist::Copier;
use crate::state::{self, State};
use crate::text::display;

/// An image's own `/etc/hosts` is missing, or is that of the machine that built it.
const IMAGE_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const NO_LANDLOCK: &str = "the policy requires Landlock, which this kernel lacks or has switched off; `usrun doctor` says how to get it";

/// The settings of a [`Sandbox`]. The defaults are those of the command line.
#[derive(Default)]
#[must_use]
pub struct Builder {
    state: Option<State>,
    name: Option<String>,
    working_folder: Option<PathBuf>,
    command: Vec<OsString>,
    rootfs: Option<PathBuf>,
    shown: Vec<PathBuf>,
    persisted: Vec<PathBuf>,
    hidden: Vec<OsString>,
    variables: Vec<(OsString, Option<OsString>)>,
    is_anonymous: bool,
    is_joinable: bool,
    network: Network,
    root: Option<bool>,
    limits: Limits,
    requires_landlock: bool,
    strace: Option<(Strace, TraceSink)>,
    sentry: Option<PathBuf>,
    log_copy: Option<PathBuf>,
    asker: Option<ask::Handler>,
}

impl Builder {
    /// Keeps the overlay in `state` rather than in [`State::from_env`].
    pub fn state(mut self, state: State) -> Self {
        self.state = Some(state);
        self
    }

    /// Creates or resumes the overlay of this name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Where commands start, which decides the project. Relative paths in other settings start
    /// here too.
    pub fn working_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.working_folder = Some(folder.into());
        self
    }

    /// Names the command that the sandbox is for: its program is visible wherever it lies, and
    /// listings show it.
    pub fn intended_for(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.command = args.into_iter().map(Into::into).collect();
        self
    }

    /// Takes the unpacked image in `folder` as the tree, in place of the host's. It is only read,
    /// so any number of sandboxes can share it. The project and shown paths are mounted in it at
    /// their own paths, and only the project's changes are listed and committed.
    ///
    /// An overlay keeps its image, and needs none named when it is resumed.
    pub fn rootfs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.rootfs = Some(folder.into());
        self
    }

    /// Shows a host path. Credentials below it stay hidden unless they are named themselves.
    pub fn show(mut self, path: impl Into<PathBuf>) -> Self {
        self.shown.push(path.into());
        self
    }

    /// Hides a path, or what a glob matches; one without a slash matches throughout the project.
    pub fn hide(mut self, path_or_glob: impl Into<OsString>) -> Self {
        self.hidden.push(path_or_glob.into());
        self
    }

    /// Shows a path, even a credential, and copies the guest's changes to it to the host as they
    /// happen, without a commit.
    pub fn persist(mut self, path: impl Into<PathBuf>) -> Self {
        self.persisted.push(path.into());
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), Some(value.into())));
        self
    }

    /// Passes one of this process's variables, even if it looks like a credential.
    pub fn pass_env(mut self, name: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), None));
        self
    }

    /// Gives commands nothing of the user who runs this process, as a service wants for its
    /// clients. They see the system's folders, the working folder, which is the project, and what
    /// is shown by name; no variable, program or git folder adds to that. Their variables are
    /// those set here, a standard `PATH`, and a `HOME` that starts empty and is never committed.
    pub fn anonymous(mut self) -> Self {
        self.is_anonymous = true;
        self
    }

    /// Lets this user's other processes start commands in the sandbox, by `usrun exec` or
    /// [`Overlay::join`].
    pub fn joinable(mut self) -> Self {
        self.is_joinable = true;
        self
    }

    /// Sets what commands may reach.
    pub fn network(mut self, network: Network) -> Self {
        self.network = network;
        self
    }

    /// Whether commands run as uid 0, with no real privilege. By default they do if root starts
    /// the sandbox.
    pub fn root(mut self, root: bool) -> Self {
        self.root = Some(root);
        self
    }

    /// Bounds what commands may use.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Refuses to start on a kernel without Landlock.
    pub fn require_landlock(mut self) -> Self {
        self.requires_landlock = true;
        self
    }

    /// Passes `sink` a line for each syscall that the sentry serves, or with `all` for every one.
    pub fn strace(mut self, all: bool, sink: impl FnMut(&str) + Send + 'static) -> Self {
        self.strace = Some((if all { Strace::All } else { Strace::Served }, Box::new(sink)));
        self
    }

    /// Also writes the audit log to this file, which commands do not see.
    pub fn copy_log(mut self, path: impl Into<PathBuf>) -> Self {
        self.log_copy = Some(path.into());
        self
    }

    /// Makes a TCP connection that no rule allows or denies wait for an answer. `handler` must
    /// not block: it should pass the question on, as through a channel.
    pub fn ask(mut self, handler: impl Fn(Question) + Send + Sync + 'static) -> Self {
        self.asker = Some(Box::new(handler));
        self
    }

    /// The `usrun` binary to run as the sentry. Without it this program is run again, and must
    /// call [`init`](crate::init) first in `main`.
    pub fn sentry(mut self, program: impl Into<PathBuf>) -> Self {
        self.sentry = Some(program.into());
        self
    }

    /// Starts the sandbox, with no command in it yet.
    pub async fn start(mut self) -> Result<Sandbox> {
        let (cgroup, limits) = self.limits.divide()?;
        let (strace, trace) = self.strace.take().unzip();
        let folder = self.working_folder.as_deref().unwrap_or(Path::new("."));
        let folder = folder.canonicalize().at("enter", folder)?;
        let questions = self.asker.take().map(Questions::new);
        let uplink = Arc::new(Uplink::open(&self.network, &folder, questions.is_some())?);
        // The sentry loads while the rest is prepared.
        let program = self.sentry.as_deref().unwrap_or(Path::new("/proc/self/exe"));
        let mut link = Link::launch(program, Observers { trace, uplink: Arc::clone(&uplink) })?;

        let state = self.state.take().map_or_else(State::from_env, Ok)?;
        self.variables.insert(0, (notice::VARIABLE.into(), Some(NOTICE_PATH.into())));
        self.settle_rootfs(&state, &folder)?;
        let mut environment = self.environment();
        if let Some(vault) = &uplink.vault {
            vault.disguise(&mut environment.variables);
            self.command.iter_mut().for_each(|argument| vault.conceal(argument));
            link.control.vault.get_or_init(|| Arc::clone(vault));
            environment.withheld.retain(|name| !environment.variables.contains_key(name));
        }
        let root = self.root.unwrap_or_else(|| geteuid().is_root());
        let persisted: Vec<PathBuf> =
            self.persisted.iter().map(|path| resolve(&expand(path, &folder))).collect();
        let (mut view, users_rules) = self.view(&state, &folder, &environment, &persisted)?;
        // Shells look for it as they start, which the log would take for a need to see that folder.
        let is_elsewhere = |folder: &OsString| !Path::new(folder).starts_with(&view.project);
        environment.variables.retain(|name, value| name != "OLDPWD" || !is_elsewhere(value));
        let copy = self.log_copy.as_ref().map(|path| Recorder::open_copy(&expand(path, &folder)));
        let copy = copy.transpose()?;
        if let Some((path, _)) = copy.as_ref().filter(|(path, _)| path.is_file()) {
            view.hide(path);
        }
        if root {
            view.appear_as_root(geteuid().as_raw(), getegid().as_raw());
        }
        let (mut overlay, is_resumed) = self.overlay(&state, &view)?;
        tracing::debug!(overlay = overlay.name(), is_resumed, project = ?view.project, "starting");
        tracing::debug!(shown = ?view.readable_roots(), withheld = ?environment.withheld);
        let shown = self.shown.iter().map(|path| resolve(&expand(path, &folder)));
        let shown: Vec<PathBuf> = shown.chain(persisted.iter().cloned()).collect();
        let (first_line, inspector) =
            (self.first_line(&overlay, &shown), Inspector::new(view.clone(), users_rules));
        let mut net = uplink.config();
        if self.rootfs.is_some() {
            net.hosts_file = Some(IMAGE_HOSTS.to_owned());
        }
        let config = Config {
            notice: notice::text(&view, &shown, &self.network, questions.is_some()),
            store: overlay.store().into(),
            view,
            persisted: persisted.iter().map(Into::into).collect(),
            net,
            root,
            strace: strace.unwrap_or_default(),
            limits,
        };
        let ready = link.configure(config, &overlay.lock).await.and_then(|(has_landlock, init)| {
            if self.requires_landlock && !has_landlock {
                return Err(Error::BadOption(NO_LANDLOCK.to_owned()));
            }
            cgroup.iter().try_for_each(|cgroup| cgroup.admit(init))?;
            Ok((has_landlock, Arc::new(Recorder::start(&state, first_line, inspector, copy)?)))
        });
        match ready {
            Ok((has_landlock, recorder)) => {
                link.control.recorder.get_or_init(|| Arc::clone(&recorder));
                uplink.oversee(Arc::clone(&recorder), questions);
                uplink.attach(&link.control);
                let copier = Copier::start(&mut overlay, &persisted)?;
                if self.is_anonymous {
                    // No user is there to confirm the project of an overlay that lost them.
                    overlay.sync_records();
                }
                let door =
                    self.is_joinable.then(|| open_door(&overlay, &link, &environment, &folder));
                Ok(Sandbox {
                    door: door.flatten(),
                    link,
                    copier,
                    uplink,
                    recorder,
                    overlay,
                    is_resumed,
                    folder,
                    environment,
                    has_landlock,
                    cgroup,
                })
            }
            Err(error) => {
                let _ = link.close().await;
                if !is_resumed {
                    overlay.discard()?;
                }
                Err(error)
            }
        }
    }

    fn first_line(&self, overlay: &Overlay, shown: &[PathBuf]) -> Start {
        Start {
            version: record::VERSION,
            overlay: overlay.name().to_owned(),
            project: Bytes::new(overlay.project()),
            rootfs: overlay.rootfs().map(Bytes::new),
            command: self.command.iter().map(Bytes::new).collect(),
            show: shown.iter().map(Bytes::new).collect(),
            routes: self.network.routes(),
        }
    }

    /// The locked overlay, and whether it existed before.
    fn overlay(&self, state: &State, view: &vfs::View) -> Result<(LockedOverlay, bool)> {
        let project = &*view.project;
        let run = Run::new(state, view.clone(), self.is_anonymous, self.sentry.as_deref());
        let record_run = |metadata: &mut Metadata| {
            metadata.run = Some(Arc::new(run));
            metadata.command = self.command.iter().map(Bytes::new).collect();
            metadata.last_used = SystemTime::now();
        };
        let name = self.name.as_deref();
        let Some(existing) = name.map_or(Ok(None), |name| Overlay::read(state, name))? else {
            let mut metadata = Metadata::new(project, self.rootfs.as_deref());
            record_run(&mut metadata);
            return Ok((LockedOverlay::create(state, name, metadata)?, false));
        };
        let mut overlay = existing.lock()?;
        if overlay.project() != project {
            overlay.check_project(true)?;
            let (name, project) = (overlay.name().into(), overlay.project().into());
            return Err(Error::OtherProject { name, project });
        } else if overlay.rootfs() != self.rootfs.as_deref() {
            let tree = overlay.rootfs().map_or("the host's own tree".to_owned(), display);
            return Err(Error::BadOption(format!(
                "overlay {} lies over {tree}; leave --rootfs out, or choose another name",
                overlay.name()
            )));
        }
        if overlay.check_project(false).is_err() {
            let project = display(project);
            tracing::warn!("{project} has been replaced; the overlay now lies over the new folder");
        }
        overlay.update(record_run)?;
        // A killed run had no chance to, and the host's later edits show only after it.
        overlay.compact().unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok((overlay, true))
    }
}

/// A filesystem that cannot hold a socket is no reason not to run.
fn open_door(
    overlay: &Overlay,
    link: &Link,
    environment: &Environment,
    folder: &Path,
) -> Option<Door> {
    let welcome = Welcome { variables: environment.variables.clone(), folder: folder.into() };
    Door::open(&overlay.folder(), Arc::clone(&link.control), welcome)
        .inspect_err(|error| tracing::warn!("no command can join this sandbox: {error}"))
        .ok()
}

/// `path` made absolute: from the home folder after a `~`, which a shell leaves in `--show=~/x`,
/// and otherwise from `folder`.
fn expand(path: &Path, folder: &Path) -> PathBuf {
    match (path.strip_prefix("~"), state::home()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}
