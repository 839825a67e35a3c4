//! Lets the gateway's owner stand between the guest and chosen hosts.

use std::fmt::Debug;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;

use tokio::net::UnixStream;

use super::observer::for_same_caller;
use super::{Reason, Refusal, Shared, dial};

/// Relays the TCP connections to some hosts. UDP to them is refused, since it would bypass the
/// relay.
pub trait Interceptor: Debug + Send + Sync {
    /// Whether it takes connections to this name or address.
    fn wants(&self, host: &str, port: u16) -> bool;

    /// Serves one connection, on the gateway's thread.
    fn serve(self: Arc<Self>, flow: Flow) -> Pin<Box<dyn Future<Output = ()> + Send>>;
}

/// A connection that the policy has allowed and the gateway has dialled.
#[non_exhaustive]
pub struct Flow {
    /// The name or address that the guest dialled.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// The guest's side.
    pub guest: UnixStream,
    /// The server's side: a stream socket of any family, to be read and written only.
    pub server: UnixStream,
    /// Where refusals go.
    pub refusals: RefusalSink,
}

/// Records refusals on one connection.
pub struct RefusalSink {
    shared: Arc<Shared>,
    host: String,
    port: u16,
}

impl RefusalSink {
    /// Records one, and returns it.
    pub fn refuse(&self, reason: Reason) -> Refusal {
        self.shared.refuse(&self.host, Some(self.port), reason.clone());
        Refusal { host: self.host.clone(), port: Some(self.port), reason }
    }
}

impl Shared {
    pub(super) fn interceptor(&self, host: &str, port: u16) -> Option<&Arc<dyn Interceptor>> {
        self.interceptor.as_ref().filter(|interceptor| interceptor.wants(host, port))
    }

    /// What the stack gets for the connection `server`: itself, unless it is intercepted.
    pub(super) fn intercept(
        self: &Arc<Self>,
        host: &str,
        port: u16,
        server: OwnedFd,
    ) -> io::Result<OwnedFd> {
        let Some(interceptor) = self.interceptor(host, port) else { return Ok(server) };
        let (guest, other) = dial::local_stream()?;
        let server = UnixStream::from_std(server.into())?;
        let refusals = RefusalSink { shared: Arc::clone(self), host: host.to_owned(), port };
        let flow = Flow { host: host.to_owned(), port, guest, server, refusals };
        tokio::spawn(for_same_caller(Arc::clone(interceptor).serve(flow)));
        Ok(other)
    }
}
