//! Requests to `usrun serve` on a unix socket, each on a new connection.
//!
//! This program is also the server, its workers and their sentries.

use std::error::Error;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

const TOKEN: &str = "dummy-token-of-the-benchmark";
const TOKEN_SHA256: &str = "98f383f04851db32ff5091f4e8b465aa9ee4f7b3ba637c058f67f575c5f4d6c0";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<ExitCode> {
    usrun::init();
    if std::env::args().nth(1).is_some_and(|first| first == "serve") {
        return Ok(usrun::cli::main());
    }
    // Under root the tenant has a uid of its own, which may not reach the checkout.
    let scratch = tempfile::tempdir_in("/var/tmp")?;
    fs::set_permissions(&scratch, Permissions::from_mode(0o711))?;
    let config =
        format!("version = 1\nstate = 'state'\ntenants.one.token_sha256 = ['{TOKEN_SHA256}']");
    fs::write(scratch.path().join("server.toml"), config)?;
    let mut server = Command::new(std::env::current_exe()?)
        .args(["serve", "--config", "server.toml", "--listen", "unix:socket"])
        .current_dir(&scratch)
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut messages, mut first) =
        (BufReader::new(server.stderr.take().ok_or("no pipe")?), String::new());
    messages.read_line(&mut first)?;
    std::thread::spawn(move || io::copy(&mut messages, &mut io::stderr()));
    let measured = match first.contains("listening") {
        true => measure(&Client(&scratch.path().join("socket"))),
        false => Err(first.into()),
    };
    kill(Pid::from_raw(server.id().try_into()?), Signal::SIGTERM)?;
    server.wait()?;
    measured.map(|()| ExitCode::SUCCESS)
}

fn measure(client: &Client) -> Result<()> {
    let mut criterion = Criterion::default().sample_size(50).configure_from_args();
    report(&mut criterion, "create a sandbox and run true", || {
        let start = Instant::now();
        let sandbox = client.create()?;
        client.run_true(&sandbox)?;
        let elapsed = start.elapsed();
        client.request("DELETE", &sandbox, json!({})).map(|_| elapsed)
    });
    let sandbox = client.create()?;
    report(&mut criterion, "run true in a running sandbox", || {
        let start = Instant::now();
        client.run_true(&sandbox).map(|()| start.elapsed())
    });
    Ok(())
}

/// criterion's samples are means of several rounds, so this adds the median of single ones.
fn report(criterion: &mut Criterion, name: &str, round: impl Fn() -> Result<Duration>) {
    let (mut group, mut times) = (criterion.benchmark_group("server"), Vec::new());
    group.sampling_mode(SamplingMode::Flat).bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            let earlier = times.len();
            times.extend((0..count).map(|_| round().expect("a request failed")));
            times[earlier..].iter().sum()
        });
    });
    group.finish();
    times.sort();
    if let Some(median) = times.get(times.len() / 2) {
        let (count, slow) = (times.len(), times[times.len() * 99 / 100]);
        println!("{name}: median {median:.1?}, 99th percentile {slow:.1?}, of {count}\n");
    }
}

struct Client<'a>(&'a Path);

impl Client<'_> {
    fn request(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let (mut stream, body) = (UnixStream::connect(self.0)?, body.to_string());
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: usrun\r\nAuthorization: Bearer {TOKEN}\r\n\
             Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let response = io::read_to_string(stream)?;
        match response.split_once("\r\n\r\n").filter(|_| response.starts_with("HTTP/1.1 2")) {
            Some((_, body)) => Ok(serde_json::from_str(body).unwrap_or_default()),
            None => Err(response.into()),
        }
    }

    /// Returns the sandbox's path.
    fn create(&self) -> Result<String> {
        let sandbox = self.request("POST", "/v1/sandboxes", json!({}))?;
        Ok(sandbox["url"].as_str().ok_or("no url")?.to_owned())
    }

    fn run_true(&self, sandbox: &str) -> Result<()> {
        let result =
            self.request("POST", &format!("{sandbox}/run"), json!({ "args": ["true"] }))?;
        if result["exit"]["code"] == 0 { Ok(()) } else { Err(result.to_string().into()) }
    }
}
