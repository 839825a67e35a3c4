//! `usrun mcp`: one sandbox as a Model Context Protocol server on standard input and output.

mod answer;
mod files;
mod review;
mod shell;
mod tools;

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{RwLock, watch};
use usrun::text::display;
use usrun::{Context, Error, Policy, Result, Sandbox, State};

use super::args::RunOptions;
use super::{after_run, flags, run};

/// How soon it notices that `usrun stop` or a limit has ended the sandbox.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(
    override_usage = "usrun mcp [OPTIONS]",
    mut_arg("command", |arg| arg.required(false).hide(true)),
    mut_arg("commit", |arg| arg.hide(true)),
    mut_arg("discard", |arg| arg.hide(true)),
    mut_arg("ask", |arg| arg.hide(true))
)]
pub(super) struct McpOptions {
    #[command(flatten)]
    run: RunOptions,
}

struct Server {
    /// Each call holds it for reading. It is taken out to be stopped.
    sandbox: RwLock<Option<Sandbox>>,
    /// Set to end the calls that are under way.
    is_closing: watch::Sender<bool>,
    instructions: String,
}

pub(super) fn mcp(state: State, McpOptions { run: options }: McpOptions) -> Result<u8> {
    let refusal = if !options.command.is_empty() {
        Some("takes no command: its client sends them")
    } else if options.afterwards.commit || options.afterwards.discard {
        Some("keeps its overlay; run `usrun commit` or `usrun discard` when you have seen it")
    } else {
        options.network.ask.then_some("has no terminal to ask on; use `usrun allow` while it runs")
    };
    if let Some(refusal) = refusal {
        return Err(Error::BadOption(format!("usrun mcp {refusal}")));
    }
    let (mut policy, _) = flags::load(&state, options)?;
    run::keep_overlay(&mut policy);
    run::tell_notices(&policy);
    let runtime = run::event_loop(&policy)?;
    let served = runtime.block_on(serve(state, &policy));
    // A thread may still wait for standard input.
    runtime.shutdown_background();
    let (finished, status) = served?;
    after_run::finish(finished, &policy).map(|_| status)
}

async fn serve(state: State, policy: &Policy) -> Result<(run::Finished, u8)> {
    let sandbox = run::start(run::builder(state, policy), policy).await?;
    let (is_resumed, withheld) = (sandbox.is_resumed(), run::withheld(&sandbox));
    let server = Arc::new(Server {
        instructions: instructions(&sandbox),
        sandbox: RwLock::new(Some(sandbox)),
        is_closing: watch::Sender::new(false),
    });
    let outcome = tokio::select! {
        outcome = talk(Arc::clone(&server)) => outcome,
        outcome = termination() => outcome,
        () = server.sandbox_ended() => Ok(()),
    };
    server.is_closing.send_replace(true);
    let sandbox = server.sandbox.write().await.take().expect("it is taken only here");
    let mut stopped = sandbox.stop().await;
    let outcome = outcome.map(|()| usrun::Exit::Code(0));
    let status = run::status(policy, outcome, &mut stopped);
    Ok((run::Finished { stopped, is_resumed, succeeded: status == 0, withheld }, status))
}

/// Serves until the client leaves.
async fn talk(server: Arc<Server>) -> Result<()> {
    match server.serve(rmcp::transport::stdio()).await {
        Ok(service) => service.waiting().await.map(drop).to("serve the client"),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Error::Sandbox(format!("the client does not speak MCP: {error}"))),
    }
}

/// Waits for a signal by which a client ends its server.
async fn termination() -> Result<()> {
    let catch = |kind| signal(kind).to("catch signals");
    let mut terminate = catch(SignalKind::terminate())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut hangup = catch(SignalKind::hangup())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    }
}

fn instructions(sandbox: &Sandbox) -> String {
    let overlay = sandbox.overlay();
    format!(
        "These tools work in a sandbox over the project {}. Its changes go to the overlay {name}, \
         and reach the real files only when the user runs `usrun commit {name}`. Other tools do not \
         see them until then. The file that $USRUN_SANDBOX names says what the sandbox may reach; \
         only the user can allow more.",
        display(overlay.project()),
        name = overlay.name()
    )
}

impl Server {
    async fn sandbox_ended(&self) {
        while self.sandbox.read().await.as_ref().is_some_and(|sandbox| !sandbox.has_ended()) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("usrun", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        _context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let ended = || ErrorData::internal_error("the call was ended", None);
        let sandbox = self.sandbox.read().await;
        let call = tools::call(sandbox.as_ref().ok_or_else(ended)?, request);
        let mut is_closing = self.is_closing.subscribe();
        let answer = tokio::select! {
            answer = call => answer?,
            () = context.ct.cancelled() => return Err(ended()),
            _ = is_closing.wait_for(|is_closing| *is_closing) => return Err(ended()),
        };
        Ok(match answer {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(answer::Failure(text)) => CallToolResult::error(vec![ContentBlock::text(text)]),
        }
        .into())
    }
}
