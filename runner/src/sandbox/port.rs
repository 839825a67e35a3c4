//! Connecting to a port inside a sandbox, with no port of the host.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use netstack::FromGateway;
use sentry::protocol::Request;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::Sandbox;
use crate::error::{Context, Result};

const ACTION: &str = "connect to the port in the sandbox";

impl Sandbox {
    /// Connects to a TCP port on which a command listens, at any of the sandbox's addresses. If
    /// none does, it fails with ECONNREFUSED.
    pub fn connect(&self, port: u16) -> impl Future<Output = Result<UnixStream>> + use<> {
        let control = Arc::clone(&self.link.control);
        async move {
            let (mut ours, theirs) = UnixStream::pair().to(ACTION)?;
            control.send(&Request::Net(FromGateway::Connect { port }), &[theirs.as_fd()])?;
            drop(theirs);
            let refused = |_| io::Error::from_raw_os_error(libc::ECONNREFUSED);
            ours.read_u8().await.map_err(refused).to(ACTION)?;
            Ok(ours)
        }
    }
}
