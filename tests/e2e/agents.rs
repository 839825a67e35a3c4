//! Claude Code and Codex under their profiles, against a mock model. They are ignored unless
//! `scripts/test-agents`, which installs both, runs them.

use std::path::PathBuf;

use serde_json::json;

use crate::audit::{matching, one, records};
use crate::harness::{Execute, Host, Pty, Running};

scenarios!(
    #[ignore = "run by scripts/test-agents"]
    claude_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    claude_edits_a_file_on_a_terminal,
    #[ignore = "run by scripts/test-agents"]
    codex_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    codex_edits_a_file_on_a_terminal,
);

const KEY: &str = "dummy-key-for-the-mock-model";
const EDIT: &str = "sed -i s/old/new/ notes.txt";

/// A project, a mock model, and a script `../start` that starts the agent in a sandbox.
struct Session<'a> {
    host: &'a Host,
    model: Running,
    port: String,
}

impl<'a> Session<'a> {
    fn prepare(host: &'a Host, agent: &str, variables: &str) -> Session<'a> {
        host.write("notes.txt", "old\n");
        host.native("git init -q; git add .; git commit -qm start").ok();
        let mock = include_str!("../agents/mock_model.py");
        let model = host.command("python3").args(["-c", mock, EDIT]).start();
        let port = model.wait_for("\n").trim().to_owned();
        let agents = PathBuf::from(std::env::var_os("USRUN_AGENTS").expect("$USRUN_AGENTS"));
        // The profile allows the real providers too, and no test may reach those.
        let denied = ["*.com", "*.ai"].map(|rule| format!("--deny-net '{rule}'")).join(" ");
        let script = format!(
            "#!/bin/sh\nURL=http://model.test:{port}\nexport PATH={}:$PATH {variables}\n\
             exec {} --name job --keep --add-host model.test:127.0.0.1 {denied} -- {agent} \"$@\"\n",
            agents.join("node_modules/.bin").display(),
            host.usrun_binary().display(),
        );
        host.write_program("../start", script);
        Session { host, model, port }
    }

    fn claude(host: &'a Host) -> Session<'a> {
        let variables = format!(
            "ANTHROPIC_BASE_URL=$URL ANTHROPIC_API_KEY={KEY} CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"
        );
        Session::prepare(host, "claude", &variables)
    }

    fn codex(host: &'a Host) -> Session<'a> {
        let variables = format!("OPENAI_BASE_URL=$URL/v1 OPENAI_API_KEY={KEY}");
        let session = Session::prepare(host, "codex", &variables);
        let settings = format!(
            "model = 'mock'\nmodel_provider = 'mock'\nanalytics.enabled = false\n\
             features.plugins = false\nprojects.'{}'.trust_level = 'trusted'\n\
             [model_providers.mock]\nname = 'mock'\nbase_url = 'http://model.test:{}/v1'\n\
             env_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n",
            host.project.display(),
            session.port
        );
        host.write(host.home.join(".codex/config.toml"), settings);
        session
    }

    fn check(&self) {
        let host = self.host;
        assert_eq!(host.usrun(&["status"]).ok(), "M\tnotes.txt\n");
        assert_eq!(host.read("notes.txt").unwrap(), "old\n");
        assert!(host.usrun(&["diff"]).ok().ends_with("-old\n+new\n"));
        assert!(host.usrun(&["log"]).ok().contains(EDIT));
        let log = records(host, &[]);
        let sed = &one(&log, json!({"args": EDIT.split(' ').collect::<Vec<_>>()}))["pid"];
        one(&log, json!({"event": "rename", "pid": sed, "to": host.project.join("notes.txt")}));
        assert!(!matching(&log, &json!({"event": "connect", "host": "model.test"})).is_empty());
        self.model.wait_for(KEY);
        host.native(&format!("grep -rq {KEY} $USRUN_HOME ~ .")).exits(1);
    }
}

fn claude_edits_a_file(host: &Host) {
    let session = Session::claude(host);
    let output = host.native("../start -p 'edit the file' --allowedTools Bash");
    assert_eq!(output.says("using the claude profile").ok(), "DONE\n");
    session.check();
    host.native("ls ~/.claude/projects/*/*.jsonl").ok();
}

fn claude_edits_a_file_on_a_terminal(host: &Host) {
    let session = Session::claude(host);
    let settings = json!({
        "hasCompletedOnboarding": true,
        "projects": {host.project.to_str().unwrap(): {"hasTrustDialogAccepted": true}},
    });
    host.write(host.home.join(".claude.json"), settings.to_string());
    let mut pty = Pty::shell(host);
    pty.enter("../start --allowedTools Bash");
    pty.expect_on_screen("use this API key");
    pty.press_until("\x1b[A", "❯ Yes");
    pty.press("\r");
    pty.expect_on_screen("Claude Code v");
    converse(&mut pty, "/exit");
    session.check();
}

fn codex_edits_a_file(host: &Host) {
    let session = Session::codex(host);
    host.native("../start exec 'edit the file'").says("using the codex profile").ok();
    session.check();
    host.native("ls ~/.codex/sessions/*/*/*/*.jsonl").ok();
}

fn codex_edits_a_file_on_a_terminal(host: &Host) {
    let session = Session::codex(host);
    let mut pty = Pty::shell(host);
    pty.enter("../start");
    pty.expect_on_screen("mock");
    converse(&mut pty, "/quit");
    session.check();
}

fn converse(pty: &mut Pty, leave: &str) {
    pty.press("edit the file");
    pty.expect_on_screen("edit the file");
    pty.press_until("\r", "DONE");
    pty.press(leave);
    pty.expect_on_screen(leave);
    pty.press_until("\r", "usrun diff job");
}
