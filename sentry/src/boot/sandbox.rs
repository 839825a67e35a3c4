//! The whole sandbox: it gives each module what that uses, starts the threads, and ends them.
//!
//! Every module lives as long as the process, so they hold each other by `&'static`.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use netstack::Network;
use nix::errno::Errno;
use nix::unistd::Pid;
use vfs::Vfs;

use super::error::{BootError, cannot};
use super::housekeeping;
use crate::answers::{Answers, Patcher};
use crate::audit::Audit;
use crate::devfs::Terminals;
use crate::dispatch::{Abort, Dispatcher, Placement, Reporter, TracerHooks, socket_errors};
use crate::exec::{Commands, PendingExec, Stub};
use crate::fd::{FileParts, Files, Locks, RemovedDirectory};
use crate::host::{Features, Wakeup};
use crate::limits::{Limiter, Sampler};
use crate::platform::Tracer;
use crate::protocol::{Broker, Config, Event, Runner, Strace, Wanted};
use crate::syscalls::Services;
use crate::task::{FsState, Identity, Platform, Process, Role, Task, Tasks};
use crate::{control, devfs, procfs};

/// What the sentry has once it is confined and has made the first guest.
pub struct Parts {
    pub vfs: Vfs,
    pub stub: Stub,
    pub removed: RemovedDirectory,
    pub platform: Platform,
    pub features: Features,
    pub limiter: Limiter,
    pub housekeeping: &'static Wakeup,
    pub landlock: bool,
    pub init: Pid,
}

pub struct Sandbox {
    config: Config,
    landlock: bool,
    init: Pid,
    runner: &'static Runner,
    platform: &'static Platform,
    services: &'static Services,
    placement: &'static Placement,
    housekeeping: &'static Wakeup,
    abort: Abort,
}

pub fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

impl Sandbox {
    pub fn new(parts: Parts, config: Config, runner: &'static Runner) -> Self {
        let Parts { vfs, stub, removed, platform, features, limiter, housekeeping, landlock, init } =
            parts;
        let (vfs, platform) = (leak(Arc::new(vfs)), leak(platform));
        let tasks = leak(Tasks::default());
        let terminals = leak(Terminals::default());
        let table = stub.table.filter(|_| config.strace != Strace::All);
        let answers = leak(Answers::new(table, tasks, vfs.root()));
        let files = leak(Files::new(FileParts {
            answers,
            vfs,
            tasks,
            terminals,
            platform,
            housekeeping,
            features: &features,
            stub: stub.id(),
            removed,
        }));
        let audit = leak(Audit::new(vfs, runner, housekeeping));
        let network = leak(Network::new(
            config.net.clone(),
            |message, fd| {
                runner.report_with(&Event::Net(message), fd.as_ref().map(AsFd::as_fd).as_slice());
            },
            |pid, socket| socket_errors::watch(tasks, &platform.tracer, Pid::from_raw(pid), socket),
        ));
        let services = leak(Services {
            vfs,
            network,
            tasks,
            files,
            answers,
            patcher: leak(Patcher::new(answers, platform, stub.symbols, features.lazy_patching)),
            locks: leak(Locks::new(files)),
            terminals,
            commands: leak(Commands::new(files, platform, runner)),
            stub: leak(stub),
            ipc: leak(Default::default()),
            limiter: leak(limiter),
            audit,
            serving: leak(Default::default()),
        });
        let placement =
            leak(Placement::new(&platform.listener, features.sync_wake_up, housekeeping));
        let abort = Abort { vfs, audit, runner };
        Self { config, landlock, init, runner, platform, services, placement, housekeeping, abort }
    }

    /// Runs the tracer on this thread until the runner ends the sandbox.
    pub fn run(self) -> ! {
        self.runner.report(&Event::Ready { landlock: self.landlock, init: self.init.as_raw() });
        if let Err(error) = self.trace() {
            self.abort.because(error.to_string());
        }
        let Services { vfs, limiter, audit, network, .. } = self.services;
        vfs.remove_spares();
        limiter.sample_disk_at_last();
        limiter.send_reports();
        audit.finish();
        let flushed = vfs.flush();
        network.drain();
        match flushed {
            Ok(()) => std::process::exit(0),
            Err(errno) => {
                self.abort.because(format!("cannot write the overlay's journal: {errno}"))
            }
        }
    }

    /// Returns once every guest is gone, and all that the tracer saw is reported.
    fn trace(&self) -> Result<(), BootError> {
        let Self { services, housekeeping, abort, .. } = *self;
        let init = self.add_init();
        self.start_services()?;
        let Services { vfs, audit, commands, limiter, .. } = *services;
        let (sender, events) = mpsc::channel();
        let reporter = Reporter { vfs, audit, commands, limiter, abort };
        let reporter = spawn("reporter", move || reporter.run(events))?;

        let hooks = TracerHooks {
            tracer: &self.platform.tracer,
            services,
            housekeeping,
            strace: self.config.strace,
            is_root: self.config.root,
            reporter: sender,
        };
        Tracer::new(&self.platform.listener, &self.platform.tracer, &hooks, &hooks, init).run();
        drop(hooks);
        _ = reporter.join();
        Ok(())
    }

    fn add_init(&self) -> Arc<Task> {
        let process = Process::new(self.init, Role::Init, Arc::default());
        let fs = FsState { cwd: self.services.vfs.root(), umask: 0o022 };
        let task = Task::first(process, fs, Identity::initial(self.config.root));
        PendingExec::of_init(self.services.stub).attach_to(&task);
        self.services.tasks.insert(task.clone());
        task
    }

    fn start_services(&self) -> Result<(), BootError> {
        let Self { runner, platform, services, placement, housekeeping, abort, .. } = *self;
        let Services { vfs, network, tasks, files, terminals, limiter, .. } = *services;
        let dispatcher = leak(Dispatcher {
            platform,
            services,
            placement,
            housekeeping,
            runner,
            abort,
            strace: self.config.strace,
            pool: Default::default(),
            watchdog: Default::default(),
        });
        spawn("worker", || dispatcher.run_worker())?;

        let broker = leak(Broker::new(runner));
        let sources =
            procfs::Sources { vfs, tasks, files, network, broker, stub_mapping: Stub::MAPPED_AS };
        procfs::mount(leak(sources)).map_err(cannot("set up /proc and /sys"))?;
        let notice = self.config.notice.clone().leak();
        let files_given = self.config.files.clone().leak();
        devfs::mount(vfs, terminals, network.config(), notice, files_given)
            .map_err(cannot("set up /dev"))?;
        devfs::mount_links(vfs, self.config.links.clone().leak()).map_err(cannot("make links"))?;
        services.audit.watch_view();
        if limiter.needs_sampling() {
            limiter.measure_disk(files, tasks, self.config.store.clone().into());
            spawn("limits", move || {
                let segment_bytes = &|| services.ipc.segments.bytes();
                let has_commands = &|| !services.commands.have_all_ended();
                Sampler { limiter, tasks, files, platform, segment_bytes, has_commands }.run()
            })?;
        }
        spawn("watchdog", || dispatcher.run_watchdog())?;
        spawn("control", move || control::run(runner, services, platform, broker, abort))?;
        vfs.set_broker(Box::new(|path| broker.open(Wanted::Shown(path.to_vec()))));
        spawn("housekeeping", move || housekeeping::run(housekeeping, services, placement))?;
        Ok(())
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, BootError> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    spawned.map_err(|_| BootError::Host("start a thread", Errno::EAGAIN))
}
