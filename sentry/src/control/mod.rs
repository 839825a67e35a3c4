//! The thread that reads the runner's requests.

mod pause;

use std::sync::mpsc;

use crate::dispatch::Abort;
use crate::protocol::{Broker, Request, Runner};
use crate::syscalls::Services;
use crate::task::Platform;

pub fn run(
    runner: &'static Runner,
    services: &'static Services,
    platform: &Platform,
    broker: &Broker,
    abort: Abort,
) {
    let Services { commands, limiter, network, .. } = services;
    let mut pauser = None;
    let start_pauser = || {
        let (sender, requests) = mpsc::channel();
        let thread = std::thread::Builder::new().name("pause".into());
        let spawned = thread.spawn(move || pause::run(&requests, runner, services));
        spawned.map_or_else(
            |error| abort.because(format!("cannot start a thread: {error}")),
            |_| sender,
        )
    };
    // The socket's end, or anything unreadable on it, ends the sandbox.
    while let Ok(Some((request, descriptors))) = runner.receive() {
        match request {
            Request::Spawn(id, command) => {
                limiter.wait_for_kills();
                commands.start(id, command, descriptors);
                limiter.wake();
            }
            Request::Signal { command, signal, group } => commands.signal(command, signal, group),
            Request::Net(message) => network.from_gateway(message, descriptors.into_iter().next()),
            Request::Opened => broker.opened(descriptors.into_iter().next()),
            Request::Pause(_) | Request::Steps(_) | Request::Resume | Request::AskWritten(_) => {
                _ = pauser.get_or_insert_with(start_pauser).send(request);
            }
            Request::Configure(_) => abort.because("the sentry was configured twice".into()),
            // The gateway's answers are still needed while the guest's last data leaves.
            Request::Shutdown => platform.tracer.shut_down(),
        }
    }
    network.abandon();
    platform.tracer.shut_down();
}
