//! The thread that reads the runner's requests.

use crate::protocol::Request;
use crate::sandbox::Sandbox;

pub fn run(sandbox: &'static Sandbox) {
    // The socket's end, or anything unreadable on it, ends the sandbox.
    while let Ok(Some((request, descriptors))) = sandbox.control.receive() {
        match request {
            Request::Spawn(id, command) => {
                sandbox.commands.start(sandbox, id, command, descriptors)
            }
            Request::Signal { command, signal, group } => {
                sandbox.commands.signal(command, signal, group);
            }
            Request::Net(message) => {
                sandbox.network.from_gateway(message, descriptors.into_iter().next())
            }
            Request::Configure(_) => sandbox.fail("the sentry was configured twice".into()),
            // The gateway's answers are still needed while the guest's last data leaves.
            Request::Shutdown => sandbox.tracer.shut_down(),
        }
    }
    sandbox.network.abandon();
    sandbox.tracer.shut_down();
}
