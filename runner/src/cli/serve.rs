//! `usrun serve`.

use std::path::PathBuf;

use clap::Args;
use usrun::Result;

use super::diagnostics::say;
use crate::server::{self, Address, Server};

#[derive(Args)]
pub(super) struct ServeOptions {
    /// The file that names the state folder, the tenants and their tokens
    #[arg(long, value_name = "FILE", required = true)]
    config: Option<PathBuf>,

    /// unix:PATH, or ADDRESS:PORT for TCP with TLS
    #[arg(long, value_name = "WHERE", required = true)]
    listen: Option<Address>,

    /// This server's own address among several, from which each sandbox's `url` is made
    #[arg(long)]
    url: Option<String>,

    /// Be the worker of this tenant, for the server that started this process
    #[arg(long, hide = true, exclusive = true)]
    worker: Option<String>,

    /// Serve only the SDK that started this process, until its input closes
    #[arg(long, hide = true, exclusive = true)]
    private: bool,
}

pub(super) fn serve(options: ServeOptions) -> Result<()> {
    match options.config.zip(options.listen) {
        Some((config, address)) => {
            let server = Server::configure(&config, options.url.as_deref())?;
            server.run(&address, |line| say!("{line}"), std::future::pending::<()>())
        }
        None if options.private => server::serve_privately(),
        None => server::run_worker(),
    }
}
