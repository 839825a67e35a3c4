//! Starts a web server in a sandbox that has nothing of the user's, tests it with a second command,
//! and prints the programs that ran from the audit log. It needs python3 and curl.
//!
//! `cargo run --example dev_server`

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use usrun::{Command, Limits, Sandbox};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This program is its own sandboxes' sentry, so this comes before any thread.
    usrun::init();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve_and_test())
}

async fn serve_and_test() -> Result<(), Box<dyn std::error::Error>> {
    let mut limits = Limits::default();
    limits.timeout = Some(Duration::from_secs(60));
    let sandbox = Sandbox::builder().anonymous().limits(limits).start().await?;
    let mut events = sandbox.events()?;

    // The loopback is the sandbox's own, so the port is always free.
    let server = Command::new(["python3", "-m", "http.server", "--bind", "127.0.0.1", "8000"]);
    let mut server = sandbox.spawn(server.env("PYTHONUNBUFFERED", "1").pipe_stdout())?;
    let mut lines = BufReader::new(server.stdout.take().ok_or("no pipe")?).lines();
    println!("server: {:?}", lines.next_line().await?.ok_or("the server has ended")?);

    let client = Command::new(["curl", "-sI", "http://localhost:8000/"]).pipe_stdout();
    let output = sandbox.spawn(client)?.output(4096).await?;
    println!("client: {:?}", String::from_utf8_lossy(&output.stdout));

    let stopped = sandbox.stop().await;
    while let Some(event) = events.next().await? {
        if event.kind == "exec" {
            println!("{}", event.json);
        }
    }
    Ok(stopped.overlay.discard()?)
}
