//! The `usrun` crate, as a backend would use it.

use std::io::{self, Write};

use tokio::io::AsyncWriteExt;
use usrun::files::EntryKind;
use usrun::{Builder, ChangeKind, Command, CommitOptions, Error, Exit, Sandbox, State};

use crate::harness::{Execute, Host, User};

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

fn builder(host: &Host) -> usrun::Result<Builder> {
    let builder = Sandbox::builder().sentry(host.usrun_binary()).state(State::open(&host.state)?);
    Ok(builder.working_folder(&host.project))
}

fn shell(script: &str) -> Command {
    Command::new(["sh", "-c", script]).pipe_stdout().pipe_stderr()
}

#[tokio::test]
async fn each_command_has_its_own_variables_folder_and_pipes() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    host.write("below/file", "text");
    let sandbox = builder(&host)?.env("A", "1").env("B", "2").env("C", "3").start().await?;

    let command = shell("cat - file; echo $A$B$C >&2").pipe_stdin().working_folder("below");
    let mut process = sandbox.spawn(command.env("B", "own").env_remove("C"))?;
    process.stdin.as_mut().unwrap().write_all(b"input ").await.unwrap();
    let output = process.output(100).await?;
    assert_eq!((&*output.stdout, &*output.stderr), (&b"input text"[..], &b"1own\n"[..]));
    assert!(output.exit.is_success() && !output.is_cut);

    let flood = sandbox.spawn(shell("head -c 1000000 /dev/zero"))?.output(10).await?;
    assert!(flood.exit.is_success() && flood.is_cut && flood.stdout == [0; 10]);
    let lost = sandbox.spawn(shell("true").working_folder("missing"))?.output(0).await;
    assert!(lost.unwrap_err().to_string().contains("cannot enter the working folder"));
    for bad in [shell("true").env("A=B", ""), shell("tr\0ue"), Command::new([""; 0])] {
        assert!(matches!(sandbox.spawn(bad), Err(Error::BadOption(_))));
    }
    Ok(())
}

#[tokio::test]
async fn an_anonymous_sandbox_has_nothing_of_the_user() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    host.native("git init -q && mkdir inner tools").ok();
    let tools = host.project.join("tools");
    let builder = builder(&host)?.working_folder(host.project.join("inner")).anonymous();
    let sandbox = builder.env("CARGO_HOME", &tools).env("SSL_CERT_DIR", &tools).start().await?;
    let script = "ls -A .. ~; touch ~/mine; env | cut -d= -f1 | sort | xargs";
    let output = sandbox.spawn(shell(script))?.output(1000).await?;
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "..:\ninner\n\n/home/sandbox:\nCARGO_HOME HOME LANG PATH PWD SSL_CERT_DIR USRUN_SANDBOX\n"
    );
    assert!(output.exit.is_success() && sandbox.stop().await.overlay.changes()?.all().is_empty());
    Ok(())
}

#[tokio::test]
async fn events_arrive_while_the_sandbox_runs_and_end_with_it() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    let sandbox = builder(&host)?.start().await?;
    let mut events = sandbox.events()?;
    assert_eq!(events.next().await?.unwrap().kind, "start");
    let _running = sandbox.spawn(shell("mkdir made; sleep 1000"))?;
    let made = loop {
        match events.next().await?.unwrap() {
            event if event.kind == "make" => break event,
            _ => {}
        }
    };
    assert!(made.json.contains("/made\""), "{made:?}");
    let _stopped = sandbox.stop().await;
    let mut last = made;
    while let Some(event) = events.next().await? {
        last = event;
    }
    assert_eq!(last.kind, "end");
    Ok(())
}

#[tokio::test]
async fn only_a_joinable_sandbox_can_be_joined() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    let closed = builder(&host)?.start().await?;
    assert!(matches!(closed.overlay().join(shell("")), Err(Error::NotJoinable { .. })));

    let _open = builder(&host)?.name("open").env("A", "1").joinable().start().await?;
    let overlay = State::open(&host.state)?.overlay("open")?;
    let output = overlay.join(shell("echo $A$B | tee file").env("B", "2"))?.output(10).await?;
    assert_eq!(output.stdout, b"12\n");
    assert_eq!(host.usrun(&["exec", "open", "--", "cat", "file"]).ok(), "12\n");
    Ok(())
}

#[test]
fn the_review_example_commits_only_a_success() {
    let host = Host::new(User::Invoking);
    let review = |script| {
        host.command(env!("CARGO_BIN_EXE_example-review")).args(["sh", "-c", script]).run().ok()
    };
    assert!(
        review("echo hello > file; echo no >&2; false").ends_with("+hello\nCode(1): \"no\\n\"\n")
    );
    assert_eq!(host.read("file"), None);
    assert!(review("echo hello > file").ends_with("+hello\ncommitted 1, held back 0\n"));
    assert_eq!(host.read("file").unwrap(), "hello\n");
}

#[test]
fn the_dev_server_example_reaches_its_server() {
    let host = Host::new(User::Invoking);
    let printed = host.command(env!("CARGO_BIN_EXE_example-dev-server")).run().ok();
    for expected in ["client: \"HTTP/1.0 200 OK", r#""args":["curl","-sI""#] {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[tokio::test]
async fn a_sentry_that_speaks_another_protocol_is_named_in_the_error() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    // The first release exits at a message that it cannot read. A later one names its version.
    let sentries = [
        ("head -c 10 >/dev/null; exit 125", "did not answer in version"),
        (r"printf '\6\0\0\0usrun\143' >&0; cat >/dev/null", "speaks version 99 of"),
    ];
    for (index, (script, expected)) in sentries.into_iter().enumerate() {
        // Written by another process, so that no fork of this one holds it open for writing.
        let text = host.write("text", format!("#!/bin/sh\n{script}\n"));
        let program = host.project.join(format!("sentry-{index}"));
        host.command("install").arg(text).arg(&program).run().ok();
        let error = builder(&host)?.sentry(&program).start().await.err().unwrap().to_string();
        let parts = [program.to_str().unwrap(), expected, "this library's release"];
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn files_are_read_and_written_as_the_guest_sees_them() -> usrun::Result<()> {
    fn errno<T: std::fmt::Debug>(result: usrun::Result<T>) -> Option<i32> {
        match result {
            Err(Error::File { source, .. }) => source.raw_os_error(),
            other => panic!("{other:?}"),
        }
    }
    let host = Host::new(User::Invoking);
    host.write(".env", "dummy");
    let sandbox = builder(&host)?.start().await?;

    let content = vec![7; 300_000];
    sandbox.write_file("new/b", &content, Some(0o700)).await?;
    sandbox.spawn(shell("test -x new/b && ln -s b new/a"))?.wait().await?;
    assert!(sandbox.read_file("new/a", 300_000).await? == content);
    let listing = sandbox.list_folder("new", 2).await?;
    let entries: Vec<_> = listing.entries.iter().map(|it| (it.name.to_str(), it.kind)).collect();
    assert_eq!(entries, [(Some("a"), EntryKind::Symlink), (Some("b"), EntryKind::File)]);
    assert!(!listing.is_cut && sandbox.list_folder("new", 1).await?.is_cut);

    assert_eq!(errno(sandbox.read_file("new/b", 10).await), Some(libc::EFBIG));
    assert_eq!(errno(sandbox.read_file(".env", 10).await), Some(libc::ENOENT));
    assert_eq!(errno(sandbox.write_file("new", &content, None).await), Some(libc::EISDIR));
    assert_eq!(errno(sandbox.list_folder("new/b", 1).await), Some(libc::ENOTDIR));
    assert_eq!(errno(sandbox.remove_file("new").await), Some(libc::ENOTEMPTY));
    sandbox.remove_file("new/b").await?;
    assert_eq!(errno(sandbox.read_file("new/a", 10).await), Some(libc::ENOENT));
    assert!(sandbox.stop().await.failure.is_none() && !host.project.join("new").exists());
    Ok(())
}
