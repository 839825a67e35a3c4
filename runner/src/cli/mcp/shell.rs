//! The tool that runs a command.

use std::io::{self, ErrorKind};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use usrun::{Command, Context, Error, Exit, Process, Result, Sandbox};

use super::answer::{Answer, Excerpt, Failure};

const DEFAULT_TIMEOUT: u32 = 120;

/// Run a shell command in the sandbox, with bash if there is one and without input. Returns its
/// output and errors together; the middle of a long output is left out. Each call has a new shell,
/// but files and background processes last.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    /// The command line.
    command: String,
    /// Seconds after which it is killed, by default 120.
    timeout: Option<u32>,
}

/// Kills a command with its process group, unless it has ended. A cancelled call drops it.
struct Running(Option<Process>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter().for_each(|process| _ = process.signal_group(libc::SIGKILL));
    }
}

impl Run {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        let seconds = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let mut output = Excerpt::default();
        let run = async {
            match self.run("bash", sandbox, &mut output).await {
                Err(Error::NotStarted { source, .. }) if source.kind() == ErrorKind::NotFound => {
                    self.run("sh", sandbox, &mut output).await
                }
                ended => ended,
            }
        };
        let ending = match tokio::time::timeout(Duration::from_secs(seconds.into()), run).await {
            Ok(Ok(Exit::Code(0))) => return Ok(output.into_text()),
            Ok(Ok(Exit::Code(code))) => format!("exit status {code}"),
            Ok(Ok(Exit::Signal(signal))) => format!("killed by signal {signal}"),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("killed after its timeout of {seconds} s"),
        };
        let output = output.into_text();
        let gap = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
        Err(Failure(format!("{output}{gap}[{ending}]")))
    }

    async fn run(&self, shell: &str, sandbox: &Sandbox, output: &mut Excerpt) -> Result<Exit> {
        let (reader, writer) = io::pipe().to("make a pipe")?;
        let mut reader = pipe::Receiver::from_owned_fd(reader.into()).to("make a pipe")?;
        let command = Command::new([shell, "-c", &self.command]);
        let command = command.stderr(writer.try_clone().to("make a pipe")?).stdout(writer);
        let mut running = Running(None);
        let process = running.0.insert(sandbox.spawn(command)?);
        let (mut buffer, mut is_open) = (vec![0; 1 << 16], true);
        let exit = loop {
            tokio::select! {
                exit = process.wait() => break exit?,
                length = reader.read(&mut buffer), if is_open => {
                    let length = length.to("read a command's output")?;
                    output.push(&buffer[..length]);
                    is_open = length > 0;
                }
            }
        };
        running.0 = None;
        // What it left in the background may hold the pipe for good, so only what is there is read.
        let waiting = rustix::io::ioctl_fionread(&reader).to("read a command's output")?;
        let mut rest = Vec::new();
        (&mut reader).take(waiting).read_to_end(&mut rest).await.to("read a command's output")?;
        output.push(&rest);
        // Those processes would die of SIGPIPE if nothing read on.
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await });
        Ok(exit)
    }
}
