//! The sentry's start. The order matters: it confines itself, then makes the first guest, whose
//! domain thus nests in its own, and only then starts threads.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use seccompiler::BpfProgram;
use vfs::Vfs;

use crate::exec::{Image, PendingExec, Stub};
use crate::features::Features;
use crate::files::OpenFiles;
use crate::host::{self, FirstChildError};
use crate::limits::{self, Limiter};
use crate::protocol::{Config, Event, Request, Strace};
use crate::sandbox::{FAILED, Sandbox};
use crate::tasks::{FsState, Identity, Process, Role, Task};
use crate::tracer::{Tracer, TracerHandle};
use crate::{
    Channel, audit, confine, control, devfs, housekeeping, procfs, receiver, stand_ins, table,
};

#[derive(Debug, thiserror::Error)]
enum BootError {
    #[error(transparent)]
    Store(#[from] vfs::StoreError),
    #[error("cannot confine the sentry with Landlock: {0}")]
    Landlock(#[from] landlock::RulesetError),
    #[error("cannot compile the syscall filter: {0}")]
    Filter(#[from] seccompiler::BackendError),
    #[error("cannot put the sentry under its own syscall filter: {0}")]
    OwnFilter(#[from] seccompiler::Error),
    #[error("{}", explain(.0))]
    FirstChild(FirstChildError),
    #[error(
        "cannot make an executable memory file ({0}). usrun starts every program from one: \
         the sysctl vm.memfd_noexec must be 0 or 1"
    )]
    Stub(Errno),
    #[error("cannot {0}: {1}")]
    Host(&'static str, Errno),
}

fn explain(error: &FirstChildError) -> String {
    match error {
        FirstChildError::Fork(errno) => format!("cannot start a process: {errno}"),
        FirstChildError::Confine(errno) => format!("cannot drop the guest's privileges: {errno}"),
        FirstChildError::Trace(errno) => format!(
            "this host forbids ptrace ({errno}), which usrun needs to follow the guest's \
             processes. The sysctl kernel.yama.ptrace_scope must be 0 or 1, a container's seccomp \
             profile must allow ptrace, and usrun cannot run under strace -f, a debugger or usrun"
        ),
        FirstChildError::Filter(Errno::EBUSY) => "another seccomp listener already supervises \
            this process, and Linux allows only one. Run usrun outside that sandbox or container"
            .into(),
        FirstChildError::Filter(Errno::EMFILE) => {
            "too few descriptors are allowed to start a sandbox; raise `ulimit -n`".into()
        }
        FirstChildError::Filter(errno) => format!(
            "this kernel refused usrun's seccomp listener ({errno}). usrun needs Linux 5.19 or \
             later, built with seccomp filters, and a container that allows the seccomp call"
        ),
    }
}

fn doing(what: &'static str) -> impl Fn(Errno) -> BootError {
    move |errno| BootError::Host(what, errno)
}

pub fn main() -> ! {
    // Even in a program that unwinds, a panic on any thread must end the sentry and its guests.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(FAILED)
    }));
    host::close_inherited_descriptors();
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned() else {
        std::process::exit(FAILED)
    };
    let control = Channel::new(socket.into());
    let groundwork = Groundwork::lay();
    if control.answer_hello().is_err() {
        std::process::exit(FAILED)
    }
    let Ok(Some((Request::Configure(config), _held))) = control.receive() else {
        std::process::exit(FAILED)
    };
    let (parts, init) = match groundwork.and_then(|groundwork| prepare(groundwork, &config)) {
        Ok(prepared) => prepared,
        Err(error) => {
            _ = control.send(&Event::Failed(error.to_string()), &[]);
            std::process::exit(FAILED)
        }
    };
    let landlock = parts.landlock;
    let sandbox = assemble(parts, &config, control);
    sandbox.report(&Event::Ready { landlock, init: init.as_raw() });
    match start(sandbox, init, &config) {
        Ok(()) => Tracer::new(sandbox).run(),
        Err(error) => sandbox.fail(error.to_string()),
    }
}

struct Parts {
    vfs: Vfs,
    files: OpenFiles,
    stub: Stub,
    listener: host::Listener,
    tracer: TracerHandle,
    features: Features,
    limiter: Limiter,
    landlock: bool,
}

/// What needs no settings, and so is done while the runner works them out.
struct Groundwork {
    features: Features,
    tracer: TracerHandle,
    files: OpenFiles,
    stub: Stub,
    guest_filter: BpfProgram,
    own_filters: [BpfProgram; 2],
}

impl Groundwork {
    fn lay() -> Result<Self, BootError> {
        let features = Features::detect();
        // Signals from the user's terminal are the runner's to pass on.
        _ = nix::unistd::setsid();
        // Under Yama, only an ancestor may read a process, so orphans must stay descendants.
        nix::sys::prctl::set_child_subreaper(true).map_err(doing("become a subreaper"))?;
        Ok(Self {
            tracer: TracerHandle::for_this_thread().map_err(doing("set up signals"))?,
            files: OpenFiles::new(&features).map_err(doing("open /proc, which must be mounted"))?,
            stub: Stub::new().map_err(BootError::Stub)?,
            guest_filter: table::filter::compile(table::rows())?,
            own_filters: confine::filter::programs()?,
            features,
        })
    }
}

fn prepare(groundwork: Groundwork, config: &Config) -> Result<(Parts, Pid), BootError> {
    let Groundwork { features, tracer, files, stub, mut guest_filter, own_filters } = groundwork;
    if config.strace == Strace::All {
        guest_filter = table::filter::compile(&[])?;
    }
    let vfs =
        Vfs::load(Path::new(&config.store), config.view.clone())?.with_persisted(&config.persisted);

    confine::drop_privileges().map_err(doing("drop the sentry's privileges"))?;
    let landlock = features.landlock && confine::restrict_sentry(&config.view, &config.store)?;
    let ruleset = if landlock { confine::guest_ruleset()? } else { None };
    let child =
        host::start_first_child(stub.as_fd(), &guest_filter, ruleset.as_ref().map(AsFd::as_fd))
            .map_err(BootError::FirstChild)?;
    let init = child.pid;

    // Raised after the fork, so that the guest keeps the user's limit.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).map_err(doing("read the limits"))?;
    _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    let limiter = Limiter::new(config.limits, init).map_err(doing("apply the limits"))?;
    let filtered = own_filters.iter().try_for_each(|program| seccompiler::apply_filter(program));
    // Where both fail, the child's error says more.
    let listener = child.into_listener().map_err(BootError::FirstChild)?;
    filtered?;
    if features.sync_wake_up && listener.wake_synchronously(true).is_err() {
        tracing::debug!("no synchronous wake-up before Linux 6.6: served calls are slower");
    }
    Ok((Parts { vfs, files, stub, listener, tracer, features, limiter, landlock }, init))
}

fn assemble(parts: Parts, config: &Config, control: Channel<Event, Request>) -> &'static Sandbox {
    let control = Arc::new(control);
    let to_gateway = Arc::clone(&control);
    // If the runner is gone the message is lost, and the control thread ends the sandbox.
    let network = netstack::Network::new(config.net.clone(), move |message, fd| {
        _ = to_gateway.send(&Event::Net(message), fd.as_ref().map(AsFd::as_fd).as_slice());
    });
    Box::leak(Box::new(Sandbox {
        vfs: Arc::new(parts.vfs),
        files: parts.files,
        locks: Default::default(),
        terminals: Default::default(),
        ipc: Default::default(),
        network,
        tasks: Default::default(),
        limiter: parts.limiter,
        commands: Default::default(),
        stub: parts.stub,
        listener: parts.listener,
        receivers: Default::default(),
        stand_ins: Default::default(),
        tether: Default::default(),
        tracer: parts.tracer,
        housekeeping: Default::default(),
        audit: Default::default(),
        control,
        features: parts.features,
        strace: config.strace,
    }))
}

fn start(sandbox: &'static Sandbox, init: Pid, config: &Config) -> Result<(), BootError> {
    let process = Process::new(init, Role::Init, Arc::new(Image::default()));
    let fs = FsState { cwd: sandbox.vfs.root(), umask: 0o022 };
    let task = Task::first(process, fs, Identity::initial(config.root));
    task.flow().exec = Some(PendingExec::of_init(&sandbox.stub));
    sandbox.tasks.insert(task);

    spawn("receiver", move || receiver::run(sandbox))?;
    procfs::mount(sandbox).map_err(doing("set up /proc and /sys"))?;
    devfs::mount(sandbox, config.notice.clone().leak()).map_err(doing("set up /dev"))?;
    audit::watch_view(sandbox);
    if sandbox.limiter.needs_sampling() {
        sandbox.limiter.measure_disk(sandbox, config.store.clone().into());
        spawn("limits", move || limits::run(sandbox))?;
    }
    spawn("stand-ins", move || stand_ins::watch(sandbox))?;
    spawn("control", move || control::run(sandbox))?;
    spawn("housekeeping", move || housekeeping::run(sandbox))
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), BootError> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    spawned.map(drop).map_err(|_| BootError::Host("start a thread", Errno::EAGAIN))
}
