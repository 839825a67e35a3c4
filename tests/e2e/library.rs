//! The `usrun` crate, as a backend would use it.

use std::io::{self, Write};

use usrun::{ChangeKind, Command, CommitOptions, Error, Exit, Sandbox, State};

use crate::harness::{Host, User};

#[tokio::test]
async fn commands_share_a_sandbox_whose_changes_can_be_committed() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    host.native("git init -q").ok();
    let state = State::open(&host.state)?;
    let builder = Sandbox::builder().sentry(host.usrun_binary()).state(state.clone());
    let sandbox = builder.working_folder(&host.project).env("NAME", "file").start().await?;

    let (input, mut feed) = io::pipe().unwrap();
    let mut writer = sandbox.spawn(Command::new(["sh", "-c", "cat > $NAME"]).stdin(input))?;
    let mut sleeper = sandbox.spawn(Command::new(["sleep", "1000"]))?;
    feed.write_all(b"text").unwrap();
    drop(feed);
    assert_eq!(writer.wait().await?, Exit::Code(0));

    let (printed, output) = io::pipe().unwrap();
    sandbox.spawn(Command::new(["cat", "file"]).stdout(output))?.wait().await?;
    assert_eq!(io::read_to_string(printed).unwrap(), "text");
    sleeper.signal(libc::SIGTERM)?;
    assert_eq!(sleeper.wait().await?, Exit::Signal(15));
    let missing = sandbox.spawn(Command::new(["no-such-program"]))?.wait().await;
    assert!(matches!(missing, Err(Error::NotStarted { .. })));

    let stopped = sandbox.stop().await;
    assert!(stopped.failure.is_none() && host.read("file").is_none());
    assert_eq!(stopped.overlay.changes()?.all()[0].kind, ChangeKind::Added);
    stopped.overlay.commit(&CommitOptions::default(), |_| {})?;
    assert_eq!(host.read("file").unwrap(), "text");
    stopped.overlay.discard()?;
    assert!(state.overlays()?.is_empty());
    Ok(())
}
