//! The sentry's start. The order matters: it confines itself, then makes the first guest, whose
//! domain thus nests in its own, and only then starts threads.

use std::os::fd::AsFd;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use seccompiler::BpfProgram;
use vfs::Vfs;

use super::confine;
use super::error::{BootError, cannot};
use super::sandbox::{Parts, Sandbox, leak};
use crate::dispatch::FAILED;
use crate::exec::Stub;
use crate::fd::RemovedDirectory;
use crate::host::{self, Features};
use crate::limits::Limiter;
use crate::platform::{Listener, TracerHandle};
use crate::protocol::{Config, Event, Request, Runner, Strace};
use crate::task::{Platform, Task};
use crate::{arch, table};

pub fn main() -> ! {
    // Even in a program that unwinds, a panic on any thread must end the sentry and its guests.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::exit(FAILED)
    }));
    host::share_one_heap();
    host::close_inherited_descriptors();
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned() else {
        std::process::exit(FAILED)
    };
    let runner = leak(Runner::new(socket.into()));
    let early = EarlyInit::run();
    if runner.answer_hello().is_err() {
        std::process::exit(FAILED)
    }
    let Ok(Some((Request::Configure(config), _held))) = runner.receive() else {
        std::process::exit(FAILED)
    };
    match early.and_then(|early| prepare(early, &config, runner)) {
        Ok(parts) => Sandbox::new(parts, *config, runner).run(),
        Err(error) => {
            runner.report(&Event::Failed(error.to_string()));
            std::process::exit(FAILED)
        }
    }
}

/// What needs no settings, and so is done while the runner works them out.
struct EarlyInit {
    features: Features,
    tracer: TracerHandle<Task>,
    stub: Stub,
    guest_filter: BpfProgram,
    own_filters: [BpfProgram; 2],
}

impl EarlyInit {
    fn run() -> Result<Self, BootError> {
        let features = Features::detect();
        grow_descriptor_table();
        // Signals from the user's terminal are the runner's to pass on.
        _ = nix::unistd::setsid();
        // Under Yama, only an ancestor may read a process, so orphans must stay descendants.
        nix::sys::prctl::set_child_subreaper(true).map_err(cannot("become a subreaper"))?;
        host::own_descriptor_folder().map_err(cannot("open /proc, which must be mounted"))?;
        Ok(Self {
            tracer: TracerHandle::for_this_thread().map_err(cannot("set up signals"))?,
            stub: Stub::new(features.answers).map_err(BootError::Stub)?,
            guest_filter: table::filter::compile(table::rows())?,
            own_filters: confine::filter::programs()?,
            features,
        })
    }
}

/// Once threads share the table, the kernel waits for an RCU grace period, some 10 ms, each time
/// that it doubles.
fn grow_descriptor_table() {
    const SIZE: i32 = 4096;
    let (allowed, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    let last = i32::try_from(allowed).map_or(SIZE, |allowed| allowed.min(SIZE)) - 1;
    _ = fcntl(std::io::stdin(), FcntlArg::F_DUPFD_CLOEXEC(last)).and_then(nix::unistd::close);
}

fn prepare(early: EarlyInit, config: &Config, runner: &'static Runner) -> Result<Parts, BootError> {
    let EarlyInit { features, tracer, stub, mut guest_filter, own_filters } = early;
    if config.strace == Strace::All {
        guest_filter = table::filter::compile(&[])?;
    }
    let vfs = Vfs::load(Path::new(&config.store), config.view.clone())?
        .with_persisted(&config.persisted)
        .with_group(config.group.clone());
    let temporary = std::env::temp_dir();
    let removed = RemovedDirectory::new(&[config.store.as_ref(), "/dev/shm".as_ref(), &temporary])
        .map_err(cannot("make an empty folder in the overlay, /dev/shm or /tmp"))?;

    confine::drop_privileges().map_err(cannot("drop the sentry's privileges"))?;
    let landlock = features.landlock
        && confine::restrict_sentry(&config.view, &config.store, removed.as_fd())?;
    let ruleset = if landlock { confine::guest_ruleset()? } else { None };
    let ruleset = ruleset.as_ref().map(AsFd::as_fd);
    let flags = features.filter_flags();
    let child =
        host::start_first_child(stub.as_fd(), &guest_filter, flags, ruleset, arch::BREAKPOINT)
            .map_err(BootError::FirstChild)?;
    let init = child.pid;

    // Raised after the fork, so that the guest keeps the user's limit.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).map_err(cannot("read the limits"))?;
    _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    // It comes if the host opens a file in the moment that the sentry has a lease on it.
    SigSet::from(Signal::SIGIO).thread_block().map_err(cannot("set up signals"))?;
    let housekeeping = leak(host::Wakeup::default());
    let limiter = Limiter::new(config.limits, init, runner, housekeeping)
        .map_err(cannot("apply the limits"))?;
    let filtered = own_filters.iter().try_for_each(|program| seccompiler::apply_filter(program));
    // Where both fail, the child's error says more.
    let listener = child.into_listener().map_err(BootError::FirstChild)?;
    let listener = Listener::new(listener, &features).map_err(BootError::Listener)?;
    filtered?;
    let platform = Platform { listener, tracer };
    Ok(Parts { vfs, stub, removed, platform, features, limiter, housekeeping, landlock, init })
}
