//! Runs a command over the current project, prints its changes as a patch, and commits them if it
//! succeeded.
//!
//! `cargo run --example review -- sh -c 'echo hello > greeting'`

use usrun::{Command, CommitOptions, Sandbox};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This program is its own sandboxes' sentry, so this comes before any thread.
    usrun::init();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(review())
}

async fn review() -> Result<(), Box<dyn std::error::Error>> {
    let sandbox = Sandbox::builder().start().await?;
    let command = Command::new(std::env::args_os().skip(1)).pipe_stderr();
    let output = sandbox.spawn(command)?.output(1 << 20).await?;
    let stopped = sandbox.stop().await;
    if let Some(failure) = stopped.failure {
        return Err(failure.into());
    }

    stopped.overlay.changes()?.write_patch(std::io::stdout())?;
    if output.exit.is_success() {
        let committed = stopped.overlay.commit(&CommitOptions::default(), |_progress| {})?;
        println!("committed {}, held back {}", committed.applied.len(), committed.remaining.len());
    } else {
        println!("{:?}: {:?}", output.exit, String::from_utf8_lossy(&output.stderr));
    }
    Ok(stopped.overlay.discard()?)
}
