//! `usrun mcp`: over plain JSON-RPC, and with real clients for `scripts/test-agents`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{ChildStdin, Stdio};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Execute, Host, Output, Running, eventually};

scenarios!(
    a_client_works_in_the_overlay_and_leaves_it,
    commands_are_bounded_and_end_with_the_server,
    #[ignore = "run by scripts/test-agents"]
    the_official_client_edits_a_project,
    #[ignore = "run by scripts/test-agents"]
    claude_edits_a_project,
);

struct Client {
    server: Running,
    input: ChildStdin,
    last_id: u32,
}

impl Client {
    fn start(host: &Host, options: &[&str]) -> Client {
        let mut command = host.usrun_command(&[&["mcp", "--name", "job"], options].concat());
        let mut server = command.stdin(Stdio::piped()).start();
        let mut client = Client { input: server.take_stdin(), server, last_id: 0 };
        let about = json!({ "name": "test", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about });
        assert_eq!(client.ask("initialize", hello)["result"]["serverInfo"]["name"], "usrun");
        client.send(json!({ "method": "notifications/initialized" }));
        client
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        writeln!(self.input, "{message}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let id = format!("request-{}.", self.last_id);
        self.send(json!({ "id": id, "method": method, "params": params }));
        loop {
            // An answer may be seen before all of it has come.
            let printed = self.server.wait_for(&id);
            if let Some(line) =
                printed.split_inclusive('\n').find(|it| it.contains(&id) && it.ends_with('\n'))
            {
                return serde_json::from_str(line).unwrap();
            }
        }
    }

    fn call(&mut self, name: &str, arguments: Value) -> Result<String, String> {
        let answer = self.ask("tools/call", json!({ "name": name, "arguments": arguments }));
        let text = answer["result"]["content"][0]["text"].as_str().expect("a result").to_owned();
        if answer["result"]["isError"] == true { Err(text) } else { Ok(text) }
    }

    fn run(&mut self, command: &str) -> Result<String, String> {
        self.call("run", json!({ "command": command }))
    }

    fn leave(self) -> Output {
        drop(self.input);
        self.server.finish()
    }
}

fn a_client_works_in_the_overlay_and_leaves_it(host: &Host) {
    host.write("notes.txt", "one\nold\nold\n");
    host.write(".env", "KEY=hidden-dummy\n");
    host.write(".npmrc", "a=b\n//registry.test/:_authToken=hidden-dummy\n");
    host.write("../policy.toml", "run.afterwards = 'commit'");
    let before = host.snapshot();
    let mut client = Client::start(host, &["--policy", "../policy.toml"]);
    let tools = client.ask("tools/list", json!({}));
    let tools = tools["result"]["tools"].as_array().unwrap();
    let names = Vec::from_iter(tools.iter().map(|tool| tool["name"].as_str().unwrap())).join(" ");
    assert_eq!(names, "run read_file write_file edit_file diff checkpoint history rewind");
    assert!(tools[0]["description"].as_str().unwrap().starts_with("Run a shell command"));
    assert!(client.ask("tools/call", json!({ "name": "commit" }))["error"].is_object());
    assert!(client.call("run", json!({ "line": "ls" })).unwrap_err().contains("`command`"));

    let mut edit = json!({ "path": "notes.txt", "old_text": "old", "new_text": "new" });
    assert!(client.call("edit_file", edit.clone()).unwrap_err().contains("occurs 2 times"));
    edit["replace_all"] = true.into();
    client.call("edit_file", edit).unwrap();
    client.call("write_file", json!({ "path": "a/b", "content": "made\n" })).unwrap();
    let part = json!({ "path": "notes.txt", "offset": 2, "limit": 1 });
    assert_eq!(client.call("read_file", part).unwrap(), "new\n");
    assert!(client.call("read_file", json!({ "path": ".env" })).unwrap_err().contains("No such"));
    client.call("checkpoint", json!({ "label": "good" })).unwrap();
    assert!(client.call("history", json!({})).unwrap().contains("[good]"));

    client.run("rm -r a; echo mine > .env; mv .npmrc moved; echo mine > .npmrc").unwrap();
    // A patch shows nothing of the host's that the sandbox cannot read.
    for since in [Value::Null, "start".into(), "good".into()] {
        let patch = client.call("diff", json!({ "since": since })).unwrap();
        assert!(patch.contains("+mine\n") && !patch.contains("hidden-dummy"), "{since}: {patch}");
    }
    client.call("rewind", json!({ "to": "good" })).unwrap();
    assert_eq!(client.run("cat a/b; test ! -e moved").unwrap(), "made\n");
    let patch = client.call("diff", json!({ "paths": ["notes.txt"] })).unwrap();
    assert!(patch.ends_with("-old\n-old\n+new\n+new\n") && !patch.contains("made"), "{patch}");

    client.leave().says("usrun commit job").ok();
    host.snapshot().assert_equals(&before);
    host.usrun(&["commit", "job"]).ok();
    assert_eq!(host.native("cat notes.txt a/b").ok(), "one\nnew\nnew\nmade\n");
}

fn commands_are_bounded_and_end_with_the_server(host: &Host) {
    host.usrun(&["mcp", "--commit"]).exits(125).says("keeps its overlay");
    let mut client = Client::start(host, &[]);
    assert_eq!(client.run("echo a; printf b >&2; exit 3").unwrap_err(), "a\nb\n[exit status 3]");
    let long = client.run("seq 50000 | tee long").unwrap();
    assert!(long.starts_with("1\n") && long.ends_with("\n50000\n") && long.len() < 50_000);
    assert!(long.contains("[239742 bytes are left out here]"));
    let start = client.call("read_file", json!({ "path": "long" })).unwrap();
    assert!(start.ends_with("\n10043\n[the file has 50000 lines; go on with offset 10044]"));

    // A process in the background holds up no answer, and may go on writing.
    client.run("mkfifo /tmp/{a,b}; (cat /tmp/a; echo more; echo alive > /tmp/b) &").unwrap();
    assert_eq!(client.run("echo > /tmp/a; cat /tmp/b").unwrap(), "alive\n");
    let late = client.call("run", json!({ "command": "sleep 1000", "timeout": 0 }));
    assert_eq!(late.unwrap_err(), "[killed after its timeout of 0 s]");

    let wait = json!({ "name": "run", "arguments": { "command": "sleep 1000 > /tmp/a" } });
    client.send(json!({ "id": "wait", "method": "tools/call", "params": wait }));
    client.run("exec 3< /tmp/a; (cat <&3; echo ended > /tmp/b) &").unwrap();
    client.send(json!({ "method": "notifications/cancelled", "params": { "requestId": "wait" } }));
    assert_eq!(client.run("cat /tmp/b").unwrap(), "ended\n");

    client.send(json!({ "id": "again", "method": "tools/call", "params": wait }));
    client.server.signal(Signal::SIGTERM);
    client.server.finish().says("1 added").ok();
    let client = Client::start(host, &[]);
    host.usrun(&["stop"]).ok();
    client.server.finish().exits(143);
}

/// Has `client` make `notes.txt` say "new", and checks that only a commit shows it on the host.
fn check_edit(host: &Host, client: impl FnOnce(PathBuf)) {
    host.write("notes.txt", "old\n");
    host.native("git init -q; git add .; git commit -qm start").ok();
    let before = host.project_snapshot();
    client(std::env::var_os("USRUN_AGENTS").expect("$USRUN_AGENTS").into());
    host.project_snapshot().assert_equals(&before);
    eventually("the server's end", || {
        !host.usrun(&["list", "--json"]).ok().contains("\"running\": true")
    });
    assert_eq!(host.usrun(&["status", "job"]).ok(), "M\tnotes.txt\n");
    host.usrun(&["commit", "job"]).ok();
    assert_eq!(host.read("notes.txt").unwrap(), "new\n");
}

fn the_official_client_edits_a_project(host: &Host) {
    check_edit(host, |agents| {
        let mut python = host.command(agents.join("mcp/bin/python"));
        python.args(["-c", include_str!("../agents/mcp_client.py")]).arg(host.usrun_binary());
        assert_eq!(python.args(["mcp", "--name", "job"]).run().ok(), "DONE\n");
    });
}

fn claude_edits_a_project(host: &Host) {
    check_edit(host, |agents| {
        let mock = include_str!("../agents/mock_model.py");
        let model =
            host.command("python3").args(["-c", mock, "sed -i s/old/new/ notes.txt", ""]).start();
        let url = format!("http://127.0.0.1:{}", model.wait_for("\n").trim());
        let server = json!({ "command": host.usrun_binary(), "args": ["mcp", "--name", "job"] });
        let mut claude = host.command(agents.join("node_modules/.bin/claude"));
        claude.args(["-p", "edit the file", "--tools", "", "--allowedTools", "mcp__usrun"]);
        claude.arg("--mcp-config").arg(json!({ "mcpServers": { "usrun": server } }).to_string());
        claude.env("ANTHROPIC_BASE_URL", &url).env("ANTHROPIC_API_KEY", "dummy");
        // Claude Code runs outside any sandbox here, so all else that it dials goes to the mock too.
        claude.env("HTTPS_PROXY", &url).env("NO_PROXY", "127.0.0.1");
        assert_eq!(
            claude.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1").run().ok(),
            "DONE\n"
        );
    });
}
