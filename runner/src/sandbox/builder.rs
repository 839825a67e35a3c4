//! A sandbox's settings, and how they become a view and an overlay.

mod explain;
mod image;
mod isolation;
mod tracked;
mod view;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use nix::unistd::{getegid, geteuid};
use sentry::protocol::{Config, NOTICE_PATH, Strace, UserIds};
use vfs::view::resolve;

pub use self::explain::Explanation;
use self::view::Built;
use super::Unasked;
use super::checkpoints::Checkpoints;
use super::environment::Environment;
use super::join::Parts;
use super::join::{CommandDefaults, JoinListener};
use super::link::{Link, Observers, TraceSink};
use super::{Sandbox, accounts, notice};
use crate::ask::{self, Question, Questions};
use crate::audit::record::{self, Routes, Start};
use crate::audit::{Inspector, Recorder};
use crate::error::{Error, Result};
use crate::image::{Image, User};
use crate::limits::Limits;
use crate::network::{Asking, Network, Uplink};
use crate::overlay::{Bytes, LockedOverlay, Metadata, Overlay, Run};
use crate::persist::Copier;
use crate::policy::{self, Place, Policy};
use crate::secrets::SshAgent;
use crate::spec::{Assignment, Key, Pattern, Setting, Spec, Value};
use crate::state::State;
use crate::text::display;

/// An image's own `/etc/hosts` is missing, or is that of the machine that built it.
const IMAGE_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const NO_LANDLOCK: &str = "the policy requires Landlock, which this kernel lacks or has switched off; `usrun doctor` says how to get it";

/// The origin of a setting that one of the builder's methods made.
const ORIGIN: &str = "the program";

/// The settings of a [`Sandbox`]. The defaults are those of the command line without a policy.
#[derive(Default)]
#[must_use]
pub struct Builder {
    /// The settings. Until the start it lacks `overrides`, `network` and `limits`.
    spec: Spec,
    /// What the methods have set. Its relative paths start at the working folder.
    overrides: Spec,
    network: Network,
    limits: Limits,
    policy_files: Vec<PathBuf>,
    state: Option<State>,
    working_folder: Option<PathBuf>,
    command: Vec<OsString>,
    is_anonymous: bool,
    is_joinable: bool,
    takes_checkpoints: bool,
    project_link: Option<String>,
    strace: Option<(Strace, TraceSink)>,
    sentry: Option<PathBuf>,
    asker: Option<ask::Handler>,
    asks_only_public: bool,
    pull_progress: Option<image::ProgressSink>,
    /// The stored image whose files are the tree, once that is known.
    image: Option<Image>,
}

impl Builder {
    /// Starts from these settings. Those of the other methods go on top, in whatever order they
    /// are called. The keys that concern the caller, such as `run.afterwards`, have no effect.
    pub fn spec(mut self, spec: Spec) -> Self {
        self.spec = spec;
        self
    }

    /// Starts from the settings and the working folder of the user's policy. Commits will hold
    /// its files back, so that no command can loosen a later run.
    pub fn policy(mut self, policy: &Policy) -> Self {
        self.policy_files.clone_from(&policy.files);
        self.spec(policy.spec.clone()).working_folder(&policy.place.folder)
    }

    fn with(mut self, setting: Setting) -> Self {
        self.overrides.add(setting, ORIGIN);
        self
    }

    /// Keeps the overlay in `state` rather than in [`State::from_env`].
    pub fn state(mut self, state: State) -> Self {
        self.state = Some(state);
        self
    }

    /// Creates or resumes the overlay of this name. A resumed one keeps its
    /// [restrictions](Overlay::restrictions).
    pub fn name(self, name: impl Into<String>) -> Self {
        self.with(Setting::Name(name.into()))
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
    pub fn rootfs(self, folder: impl Into<PathBuf>) -> Self {
        self.with(Setting::Rootfs(folder.into()))
    }

    /// Gives commands the project and its repository as they are at the start: the host's later
    /// edits and commits do not show. The overlay gets a copy of both, by reflink where the
    /// filesystem has them, and stays isolated when it is resumed.
    pub fn isolate(self) -> Self {
        self.with(Setting::Isolate(true))
    }

    /// Shows a host path. Credentials below it stay hidden unless they are named themselves.
    pub fn show(self, path: impl Into<PathBuf>) -> Self {
        self.with(Setting::Show(path.into()))
    }

    /// Hides a path, or what a glob matches; one without a slash matches throughout the project.
    pub fn hide(self, path_or_glob: impl Into<OsString>) -> Self {
        self.with(Setting::Hide(Pattern::new(path_or_glob)))
    }

    /// Shows a path, even a credential, and copies the guest's changes to it to the host as they
    /// happen, without a commit.
    pub fn persist(self, path: impl Into<PathBuf>) -> Self {
        self.with(Setting::Persist(path.into()))
    }

    /// Sets an environment variable.
    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.with(Setting::SetEnv(Assignment::new(name, value)))
    }

    /// Passes one of this process's variables, even if it looks like a credential.
    pub fn pass_env(self, name: impl Into<OsString>) -> Self {
        self.with(Setting::PassEnv(name.into()))
    }

    /// Gives commands nothing of the user who runs this process, as a service wants for its
    /// clients. They see the system's folders, the working folder, which is the project, and what
    /// is shown by name; no variable, program or git folder adds to that. Their variables are
    /// those set here, a standard `PATH`, and a `HOME` that starts empty and is never committed.
    pub fn anonymous(mut self) -> Self {
        self.is_anonymous = true;
        self
    }

    /// Gives commands a symlink to the project at this absolute `path`, unless a file or a folder
    /// that is not empty is there.
    pub fn link_project(mut self, path: impl Into<String>) -> Self {
        self.project_link = Some(path.into());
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
    pub fn root(self, root: bool) -> Self {
        self.with(Setting::Root(root))
    }

    /// Bounds what commands may use.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Refuses to start on a kernel without Landlock.
    pub fn require_landlock(self) -> Self {
        self.with(Setting::RequireLandlock(true))
    }

    /// Passes `sink` a line for each syscall that the sentry serves, or with `all` for every one.
    pub fn strace(mut self, all: bool, sink: impl FnMut(&str) + Send + 'static) -> Self {
        self.strace = Some((if all { Strace::All } else { Strace::Served }, Box::new(sink)));
        self
    }

    /// Also writes the audit log to this file, which commands do not see.
    pub fn copy_log(self, path: impl Into<PathBuf>) -> Self {
        self.with(Setting::Audit(path.into()))
    }

    /// Makes a TCP connection that no rule allows or denies wait for an answer. `handler` must
    /// not block: it should pass the question on, as through a channel.
    pub fn ask(mut self, handler: impl Fn(Question) + Send + Sync + 'static) -> Self {
        self.asker = Some(Box::new(handler));
        self
    }

    /// Refuses the host's own addresses and private ones without [asking](Self::ask), for a service
    /// whose clients answer and do not own the host.
    pub fn ask_only_public(mut self) -> Self {
        self.asks_only_public = true;
        self
    }

    /// Takes a checkpoint soon after each command that changed the project. It implies
    /// [`Self::joinable`], through which a running sandbox is rewound.
    pub fn checkpoints(mut self) -> Self {
        self.takes_checkpoints = true;
        self.joinable()
    }

    /// The `usrun` binary to run as the sentry. Without it this program is run again, and must
    /// call [`init`](crate::init) first in `main`.
    pub fn sentry(mut self, program: impl Into<PathBuf>) -> Self {
        self.sentry = Some(program.into());
        self
    }

    /// Starts the sandbox, with no command in it yet.
    pub async fn start(mut self) -> Result<Sandbox> {
        if self.is_anonymous {
            let state = self.state.take().map_or_else(State::from_env, Ok)?;
            let project = self.place()?.project;
            if let Err(error) = tracked::refresh(&state, &project, self.sentry.as_deref()).await {
                tracing::debug!(%error, "git does not say which files it tracks");
            }
            self.state = Some(state);
        }
        self.launch().await
    }

    async fn launch(mut self) -> Result<Sandbox> {
        let place = self.place()?;
        self.merge_overrides(&place)?;
        let state = self.state.take().map_or_else(State::from_env, Ok)?;
        let resumed = self.spec.name().map_or(Ok(None), |name| Overlay::read(&state, name))?;
        // A service applies its own policy at each start, and may have loosened it.
        if let Some(resumed) = resumed.as_ref().filter(|_| !self.is_anonymous) {
            self.spec.narrow(&resumed.restrictions()?);
        }
        self.check_named_paths(&state, &place)?;
        self.fetch_image(&state, &place).await?;
        // The agent's socket is this run's alone, so it is left out of the settings that are kept.
        let mut lasting = None;
        let ssh_agent = self.spec.is_on(Key::SshAgent).then(|| SshAgent::start(&self.spec, &place));
        let ssh_agent = ssh_agent.transpose()?;
        if let Some(SshAgent { socket, .. }) = &ssh_agent {
            lasting = Some(self.spec.clone());
            self.spec.add(Setting::AllowSocket(socket.clone()), ORIGIN);
            self.spec.add(Setting::SetEnv(Assignment::new("SSH_AUTH_SOCK", socket)), ORIGIN);
        }
        let (cgroup, limits) = self.spec.limits().divide()?;
        let (strace, trace) = self.strace.take().unzip();
        let uplink = Arc::new(Uplink::open(&self.spec, &place, self.asking())?);
        let questions = self.asker.take().map(Questions::new);
        // The sentry loads while the rest is prepared.
        let program = self.sentry.as_deref().unwrap_or(Path::new("/proc/self/exe"));
        let mut link = Link::launch(program, Observers { trace, uplink: Arc::clone(&uplink) })?;

        policy::note_in_use(&state, &self.policy_files)?;
        self.settle_image(&state, resumed.as_ref(), &place)?;
        let mut environment = self.environment();
        if let Some(vault) = &uplink.vault {
            vault.disguise(&mut environment.variables);
            self.command.iter_mut().for_each(|argument| vault.conceal(argument));
            link.control.vault.get_or_init(|| Arc::clone(vault));
            environment.withheld.retain(|name| !environment.variables.contains_key(name));
        }
        let user = self.image_user().cloned();
        let is_root_by_default = self.image.is_some() || geteuid().is_root();
        // An image's user is one that root starts commands as.
        let root = user.is_some() || self.spec.root().copied().unwrap_or(is_root_by_default);
        let persisted = self.persisted(&place);
        let Built { mut view, users_rules, needed, mut warnings } =
            self.view(&state, &place, &environment, &persisted)?;
        warnings.extend_from_slice(&uplink.warnings);
        environment.variables.extend(needed.into_iter().map(|name| (name, OsString::new())));
        // Shells stat OLDPWD as they start. Outside the project that would be logged as a refusal.
        let is_elsewhere = |folder: &OsString| !Path::new(folder).starts_with(&view.project);
        environment.variables.retain(|name, value| name != "OLDPWD" || !is_elsewhere(value));
        let copy = self.spec.audit().map(|path| Recorder::open_copy(&place.absolute(path)));
        let copy = copy.transpose()?;
        if let Some((path, _)) = copy.as_ref().filter(|(path, _)| path.is_file()) {
            view.hide(path);
        }
        if let Some(User { uid, gid, groups, .. }) = user {
            link.control.user.get_or_init(|| UserIds { uid, gid, groups });
        } else if root {
            view.appear_as_root(geteuid().as_raw(), getegid().as_raw());
        }
        let (overlay, is_resumed) = self.overlay(&state, &view, &persisted, &place.folder)?;
        let mut overlay = isolation::copy_project(overlay, is_resumed).await?;
        if let Some(home) = place
            .home
            .as_ref()
            .filter(|_| self.spec.is_on(Key::KeepCaches) && !is_resumed && !self.is_anonymous)
        {
            overlay.add_downloads(&resolve(home)).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        tracing::debug!(overlay = overlay.name(), is_resumed, project = ?view.project, "starting");
        tracing::debug!(shown = ?view.readable_roots(), withheld = ?environment.withheld);
        let shown = self.spec.shown().map(|path| resolve(&place.absolute(path)));
        let shown: Vec<PathBuf> = shown.chain(persisted.iter().cloned()).collect();
        let first_line = self.first_line(&overlay, &shown);
        let inspector = Inspector::new(view.clone(), users_rules);
        let mut net = uplink.config();
        if self.spec.rootfs().is_some() {
            net.hosts_file = Some(IMAGE_HOSTS.to_owned());
        }
        let mut files = accounts::files(&view, root);
        files.extend(ssh_agent.as_ref().map(SshAgent::hosts_file));
        let config = Config {
            files,
            links: Vec::from_iter(
                self.project_link.take().zip(view.project.to_str().map(Into::into)),
            ),
            notice: notice::text(&view, &shown, &self.spec, questions.is_some()),
            store: overlay.store().into(),
            view,
            persisted: persisted.iter().map(Into::into).collect(),
            group: review::frozen_group(),
            net,
            root,
            strace: strace.unwrap_or_default(),
            limits,
        };
        let ready = link.configure(config, Some(&overlay.lock)).await;
        let ready = ready.and_then(|(has_landlock, init)| {
            if self.spec.is_on(Key::RequireLandlock) && !has_landlock {
                return Err(Error::BadOption(NO_LANDLOCK.to_owned()));
            }
            if let (Some(cgroup), Some(&sentry)) = (&cgroup, link.control.sentry.get()) {
                cgroup.admit(sentry, init)?;
            }
            // Not earlier: a requirement that this host fails must not stay with the overlay.
            if !(self.is_anonymous && is_resumed) {
                overlay.record_spec(lasting.as_ref().unwrap_or(&self.spec))?;
            }
            Ok((has_landlock, Arc::new(Recorder::start(&state, first_line, inspector, copy)?)))
        });
        match ready {
            Ok((has_landlock, recorder)) => {
                link.control.recorder.get_or_init(|| Arc::clone(&recorder));
                uplink.set_observer(Arc::clone(&recorder), questions);
                uplink.attach(&link.control);
                ssh_agent.iter().for_each(|agent| agent.log_to(Arc::clone(&recorder)));
                let screened = self.spec.screened().map(|path| resolve(&place.absolute(path)));
                let copier = Copier::start(&mut overlay, &persisted, &Vec::from_iter(screened))?;
                if self.is_anonymous {
                    // If a power cut lost the records, no user would be there to confirm the
                    // overlay's project.
                    overlay.sync_records();
                }
                let folder = self.image_folder().unwrap_or(place.folder);
                let (mut join_listener, mut unasked) = (None, None);
                if self.is_joinable {
                    let checkpoints =
                        Checkpoints::new(&overlay, &link.control, self.spec.limits().disk)?;
                    if self.takes_checkpoints {
                        recorder.commands.get_or_init(|| Arc::clone(&checkpoints.commands));
                        let thread = Arc::clone(&checkpoints).take_unasked()?;
                        unasked = Some(Unasked(Arc::clone(&checkpoints), Some(thread)));
                    }
                    let (control, uplink, recorder) =
                        (link.control.clone(), uplink.clone(), recorder.clone());
                    let parts = Parts { control, checkpoints, uplink, recorder };
                    join_listener = listen_for_joins(&overlay, parts, &environment, &folder);
                }
                Ok(Sandbox {
                    join_listener,
                    checkpoints: unasked,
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
                    warnings,
                    image: self.image,
                    _ssh_agent: ssh_agent,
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

    fn place(&self) -> Result<Place> {
        let mut place = Place::at(self.working_folder.as_deref().unwrap_or(Path::new(".")))?;
        if self.is_anonymous {
            place.project.clone_from(&place.folder);
        }
        Ok(place)
    }

    /// Puts all that the methods have set on top of `spec`.
    fn merge_overrides(&mut self, place: &Place) -> Result<()> {
        let mut overrides = std::mem::take(&mut self.overrides);
        overrides.add_limits(self.limits, ORIGIN);
        self.network.add_to(&mut overrides, ORIGIN)?;
        self.spec.extend(overrides.written_in(place.depth()));
        Ok(())
    }

    fn asking(&self) -> Asking {
        match self.asker {
            None => Asking::Never,
            Some(_) if self.asks_only_public => Asking::PublicOnly,
            Some(_) => Asking::Always,
        }
    }

    /// The variables that are named: each with a value to set, or with none to pass the user's.
    fn variables(&self) -> Vec<(OsString, Option<OsString>)> {
        let notice = (notice::VARIABLE.into(), Some(NOTICE_PATH.into()));
        let passed = self.spec.passed_variables().map(|name| (name.clone(), None));
        let set = self.spec.set_variables().filter(|assignment| assignment.value.is_some());
        let set = set.map(|Assignment { name, value }| (name.clone(), value.clone()));
        // The vault puts placeholders in these, and wherever their values are repeated.
        let secrets = self.spec.secrets().map(|binding| (binding.variable().into(), None));
        [notice].into_iter().chain(secrets).chain(passed).chain(set).collect()
    }

    fn first_line(&self, overlay: &Overlay, shown: &[PathBuf]) -> Start {
        Start {
            version: record::VERSION,
            overlay: overlay.name().to_owned(),
            project: Bytes::new(overlay.project()),
            rootfs: overlay.rootfs().map(Bytes::new),
            command: self.command.iter().map(Bytes::new).collect(),
            show: shown.iter().map(Bytes::new).collect(),
            routes: Routes {
                add_host: self.spec.added_hosts().map(ToString::to_string).collect(),
                dns: self.spec.name_server().and_then(|server| server.text().into_string().ok()),
                secrets: self.spec.secrets().map(ToString::to_string).collect(),
                allow_http: self.spec.http_rules().map(ToString::to_string).collect(),
            },
        }
    }

    /// The locked overlay, and whether it existed before.
    fn overlay(
        &self,
        state: &State,
        view: &vfs::View,
        persisted: &[PathBuf],
        folder: &Path,
    ) -> Result<(LockedOverlay, bool)> {
        let project = &*view.project;
        let run = Run::new(state, view.clone(), self.is_anonymous, self.sentry.as_deref());
        let record_run = |metadata: &mut Metadata, is_isolated| {
            metadata.run = Some(Arc::new(run.isolated_if(is_isolated)));
            metadata.command = self.command.iter().map(Bytes::new).collect();
            metadata.folder = Some(Bytes::new(folder));
            metadata.last_used = SystemTime::now();
        };
        let name = self.spec.name().map(String::as_str);
        let rootfs = self.spec.rootfs().map(PathBuf::as_path);
        let Some(existing) = name.map_or(Ok(None), |name| Overlay::read(state, name))? else {
            let mut metadata = Metadata::new(project, rootfs);
            metadata.note_branch(!self.is_anonymous);
            record_run(&mut metadata, self.is_isolated(None, view, persisted)?);
            return Ok((LockedOverlay::create(state, name, metadata)?, false));
        };
        let mut overlay = existing.lock()?;
        if overlay.project() != project {
            overlay.check_project(true)?;
            let name = overlay.name().into();
            let project = overlay.project().into();
            return Err(Error::OtherProject { name, project });
        } else if overlay.rootfs() != rootfs {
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
        let is_isolated = self.is_isolated(Some(&overlay), view, persisted)?;
        overlay.update(|metadata| record_run(metadata, is_isolated))?;
        // A killed run did not compact, and the host's later edits show only after a compaction.
        match overlay.compact() {
            // The sentry could not open it either.
            Err(error @ Error::Review(review::Error::Store(_))) => return Err(error),
            compacted => compacted.unwrap_or_else(|error| tracing::warn!("{error}")),
        }
        Ok((overlay, true))
    }
}

/// Lets commands join. If the filesystem cannot hold a socket, the run goes on without that.
fn listen_for_joins(
    overlay: &Overlay,
    parts: Parts,
    environment: &Environment,
    folder: &Path,
) -> Option<JoinListener> {
    let defaults =
        CommandDefaults { variables: environment.variables.clone(), folder: folder.into() };
    JoinListener::open(&overlay.folder(), parts, defaults)
        .inspect_err(|error| tracing::warn!("no command can join this sandbox: {error}"))
        .ok()
}
