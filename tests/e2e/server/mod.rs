//! `usrun serve`, through curl. Every response is checked against the OpenAPI document.

mod archives;
mod client;
mod commands;
mod document;
mod files;
mod history;
mod images;
mod isolation;
mod lifecycle;
mod operating;
mod websockets;

use std::path::PathBuf;

use serde_json::json;

use self::client::Client;
use crate::harness::{Execute, Host, Running};

const TENANTS: [&str; 2] = ["ada", "bob"];
const MONITOR: &str = "monitor";
/// In the server's environment.
const OPERATORS_SECRET: &str = "dummy-secret-of-the-operator";

fn token_of(name: &str) -> String {
    format!("dummy-token-of-{name}")
}

fn digest_of(host: &Host, name: &str) -> String {
    host.native(&format!("printf %s {} | sha256sum", token_of(name))).ok()[..64].to_owned()
}

/// Writes a configuration for [`TENANTS`], beside the project. `settings` go on its top level.
fn configure(host: &Host, settings: &str) -> PathBuf {
    let monitor = digest_of(host, MONITOR);
    let mut text = format!(
        "version = 1\nstate = 'served'\nmetrics_token_sha256 = ['{monitor}']\n{settings}\n"
    );
    for name in TENANTS {
        text += &format!("[tenants.{name}]\ntoken_sha256 = ['{}']\n", digest_of(host, name));
    }
    host.write("../server.toml", text)
}

struct Server<'a> {
    host: &'a Host,
    process: Running,
    /// As the server announces it.
    address: String,
}

impl<'a> Server<'a> {
    fn start(host: &'a Host, settings: &str) -> Server<'a> {
        configure(host, settings);
        Server::launch(host, "--listen unix:../socket")
    }

    /// With this policy for every tenant.
    fn with_policy(host: &'a Host, policy: &str) -> Server<'a> {
        host.write("../policy.toml", policy);
        Server::start(host, "defaults.policy = 'policy.toml'")
    }

    fn launch(host: &'a Host, options: &str) -> Server<'a> {
        let script = format!(r#"exec "$USRUN" serve --config ../server.toml {options} 2>&1"#);
        let mut command = host.native_command(&script);
        command.env("USRUN", host.usrun_binary()).env("OPERATORS_KEY", OPERATORS_SECRET);
        if std::env::var_os("USRUN_LOG").is_none() {
            command.env("USRUN_LOG", "info");
        }
        let process = command.env("PLAIN_SETTING", OPERATORS_SECRET).start();
        let said = process.wait_for("listening on ");
        let address = said.split("listening on ").nth(1).unwrap().lines().next().unwrap().into();
        Server { host, process, address }
    }

    fn client(&self, name: &str) -> Client<'a> {
        Client::new(self.host, &self.address, Some(token_of(name)))
    }

    /// The first tenant's client, who has a sandbox named `box`.
    fn with_sandbox(&self) -> Client<'a> {
        let client = self.client("ada");
        client.post("/v1/sandboxes", json!({ "name": "box" })).is(201);
        client
    }

    /// The worker of a tenant.
    fn worker(&self, name: &str) -> nix::unistd::Pid {
        let script = format!("pgrep -P {} -f 'worker {name}$'", self.process.pid());
        nix::unistd::Pid::from_raw(self.host.native(&script).ok().trim().parse().unwrap())
    }
}
