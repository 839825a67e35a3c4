//! One tenant's requests.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::document;
use crate::harness::{Execute, Host, Running, eventually};

pub const BOX: &str = "/v1/sandboxes/box";

pub struct Client<'a> {
    pub host: &'a Host,
    address: String,
    pub token: Option<String>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Checks the status, and returns the body if that is JSON.
    #[track_caller]
    pub fn is(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn fails(&self, status: u16, words: &str) {
        let problem = self.is(status);
        assert!(problem["message"].as_str().unwrap().contains(words), "{problem}");
    }

    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        self.is(200);
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl<'a> Client<'a> {
    pub fn new(host: &'a Host, address: &str, token: Option<String>) -> Client<'a> {
        Client { host, address: address.to_owned(), token }
    }

    pub fn curl(&self, method: &str, path: &str) -> Command {
        let mut curl = self.host.command("curl");
        curl.args(["--silent", "--show-error", "--no-buffer", "--max-time", "120", "-X", method]);
        match self.address.strip_prefix("unix:") {
            Some(socket) => curl.args(["--unix-socket", socket, &format!("http://server{path}")]),
            None => {
                curl.args(["--cacert", "../certificate.pem", &format!("{}{path}", self.address)])
            }
        };
        if let Some(token) = &self.token {
            curl.args(["--header", &format!("Authorization: Bearer {token}")]);
        }
        curl
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        let mut curl = self.curl(method, path);
        curl.args(["--write-out", "%{stderr}%{http_code} %{content_type}"]).stdin(Stdio::piped());
        if !body.is_empty() {
            curl.args(["--data-binary", "@-"]);
        }
        let mut child = curl.spawn().unwrap();
        child.stdin.take().unwrap().write_all(body).unwrap();
        let output = child.wait_with_output().unwrap();
        let head = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{method} {path}: {head}");
        let (status, media) = head.split_once(' ').unwrap();
        let reply = Reply { status: status.parse().unwrap(), body: output.stdout };
        document::check(method, path, media, &reply);
        reply
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"")
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, b"")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    /// A request without a body about the sandbox `box`.
    pub fn ask(&self, method: &str, rest: &str) -> Reply {
        self.send(method, &format!("{BOX}/{rest}"), b"")
    }

    #[track_caller]
    pub fn run(&self, sandbox: &str, command: Value) -> Value {
        self.post(&format!("/v1/sandboxes/{sandbox}/run"), command).is(200)
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn shell(&self, sandbox: &str, script: &str) -> String {
        let finished = self.run(sandbox, bash(script));
        assert_eq!(finished["exit"]["code"], 0, "{finished}");
        finished["stdout"].as_str().unwrap().to_owned()
    }

    /// Starts a command in `box`, and returns its path.
    #[track_caller]
    pub fn start(&self, command: Value) -> String {
        let started = self.post(&format!("{BOX}/commands"), command).is(201);
        format!("{BOX}/commands/{}", started["id"].as_str().unwrap())
    }

    pub fn follow(&self, path: &str) -> Running {
        self.curl("GET", path).start()
    }

    /// Waits for a command's end without reading its output.
    pub fn exit_of(&self, command: &str) -> Value {
        eventually("the command ends", || !self.get(command).is(200)["exit"].is_null());
        self.get(command).is(200)["exit"].take()
    }

    /// Each change as its status and path.
    #[track_caller]
    pub fn changes(&self, sandbox: &str) -> Vec<String> {
        let list = self.get(&format!("/v1/sandboxes/{sandbox}/changes")).is(200);
        let line = |one: &Value| format!("{} {}", one["status"], one["path"]).replace('"', "");
        list["changes"].as_array().unwrap().iter().map(line).collect()
    }
}

pub fn bash(script: &str) -> Value {
    json!({ "args": ["bash", "-ec", script] })
}

/// `object` with one more field.
pub fn with(mut object: Value, name: &str, value: impl Into<Value>) -> Value {
    object[name] = value.into();
    object
}
