//! `usrun serve`: sandboxes for several tenants, over HTTP.
//!
//! ```text
//! client ── TLS or unix socket ──► front ── private socket ──► a tenant's worker ──► sentries
//! ```
//!
//! The [`front`] knows the tokens and touches no tenant's file. It passes each request to that
//! tenant's worker: this program again, with a clean environment and, under root, a uid of its own.
//! A worker knows one [`tenant`] and its [`tenant_config`], and answers the [`api`] with the
//! library. So no handler can name another tenant's sandbox, and a worker's crash is one tenant's.

#![cfg(feature = "server")]

mod api;
mod config;
mod connection;
mod front;
mod private;
mod problem;
mod tenant;
mod tenant_config;

use usrun::{Context, Result};

pub(crate) use self::front::{Address, Server};
pub(crate) use self::private::serve_privately;
pub(crate) use self::tenant::run_worker;

/// Runs `work` without waiting afterwards for what it left on other threads.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.to("start the event loop")?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
