//! Lets the program that runs a gateway see what passes through it, and be asked about what no
//! rule decides.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;

use super::{Reason, Refusal, Shared};
use netstack::{Traffic, Transport};

/// Something that the gateway did for the guest.
#[derive(Debug)]
pub enum Activity<'a> {
    /// The guest looked up this name, and was not refused.
    LookedUp(&'a str),
    /// An allowed destination was dialled.
    Dialled {
        /// What [`Traffic::dial`] will name.
        id: u64,
        /// The kind of socket.
        transport: Transport,
        /// The name or address.
        host: &'a str,
        /// Its port, unless this is a ping.
        port: Option<u16>,
        /// The address that was reached, unless through a proxy, or why none was.
        outcome: Result<Option<IpAddr>, &'a io::Error>,
    },
    /// The guest was joined to this unix socket of the host.
    Bridged(&'a std::path::Path),
    /// A flow ended.
    Ended(Traffic),
    /// Something was refused.
    Refused(&'a Refusal),
}

/// An answer that may take a while: whether to allow a connection.
pub type Verdict = Pin<Box<dyn Future<Output = bool> + Send>>;

/// Watches a gateway. It is called on the gateway's thread, so it must not wait.
pub trait Observer: Send + Sync {
    /// Receives an activity, with the guest's process that caused it if that is known.
    fn note(&self, activity: Activity<'_>, pid: Option<i32>);

    /// Decides on a TCP connection that no rule allows or denies, under [`Policy::asks`].
    ///
    /// [`Policy::asks`]: crate::Policy::asks
    fn ask(&self, host: &str, port: u16) -> Verdict;
}

tokio::task_local! {
    static CALLER: Option<i32>;
}

fn caller() -> Option<i32> {
    CALLER.try_get().ok().flatten()
}

/// Attributes every activity that `work` reports to the process `pid`.
pub(super) fn on_behalf_of<F: Future>(
    pid: Option<i32>,
    work: F,
) -> impl Future<Output = F::Output> {
    CALLER.scope(pid, work)
}

/// Attributes the activities of `work` to the same process as the current task's.
pub(super) fn for_same_caller<F: Future>(work: F) -> impl Future<Output = F::Output> {
    on_behalf_of(caller(), work)
}

impl Shared {
    pub(super) fn note(&self, activity: Activity<'_>) {
        self.observer.get().inspect(|observer| observer.note(activity, caller()));
    }

    /// The policy's `verdict` on a destination, unless the observer is asked and allows it.
    pub(super) async fn ask_if_undecided(
        &self,
        verdict: Result<(), Reason>,
        transport: Transport,
        host: &str,
        port: Option<u16>,
    ) -> Result<(), Reason> {
        match (&verdict, transport, port, self.observer.get().filter(|_| self.policy().asks)) {
            (Err(Reason::NotAllowed), Transport::Tcp, Some(port), Some(observer))
                if observer.ask(host, port).await =>
            {
                Ok(())
            }
            _ => verdict,
        }
    }
}
