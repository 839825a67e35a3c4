//! Real agents under their profiles, against a mock model. They are ignored unless
//! `scripts/test-agents`, which installs them, runs them.

use std::path::PathBuf;

use serde_json::json;

use crate::audit::{matching, one, records};
use crate::harness::{Execute, Host, Pty, Running, eventually};

scenarios!(
    #[ignore = "run by scripts/test-agents"]
    claude_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    claude_edits_a_file_on_a_terminal,
    #[ignore = "run by scripts/test-agents"]
    claude_goes_on_after_a_rewind,
    #[ignore = "run by scripts/test-agents"]
    codex_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    codex_edits_a_file_on_a_terminal,
    #[ignore = "run by scripts/test-agents"]
    two_claudes_run_while_their_settings_are_rewritten,
    #[ignore = "run by scripts/test-agents"]
    aider_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    copilot_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    gemini_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    goose_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    opencode_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    pi_edits_a_file,
    #[ignore = "run by scripts/test-agents"]
    qwen_edits_a_file,
);

const KEY: &str = "dummy-key-for-the-mock-model";
const EDIT: &str = "sed -i s/old/new/ notes.txt";
/// The same edit, as Aider takes it.
const LISTING: &str = "notes.txt\n```\nnew\n```\n";

/// A project, a mock model, and a script `../start` that starts the agent in a sandbox.
struct Session<'a> {
    host: &'a Host,
    model: Running,
    port: String,
}

impl<'a> Session<'a> {
    fn prepare(host: &'a Host, agent: &str, variables: &str) -> Session<'a> {
        // Qwen Code would do a plain `sed` itself.
        Session::running(host, agent, variables, &format!("env {EDIT}"))
    }

    fn running(host: &'a Host, agent: &str, variables: &str, commands: &str) -> Session<'a> {
        host.write("notes.txt", "old\n");
        host.native("git init -q; git add .; git commit -qm start").ok();
        let mock = include_str!("../agents/mock_model.py");
        let model = host.command("python3").args(["-c", mock, commands, LISTING]).start();
        let port = model.wait_for("\n").trim().to_owned();
        let agents = PathBuf::from(std::env::var_os("USRUN_AGENTS").expect("$USRUN_AGENTS"));
        // The profile allows the real providers too, and no test may reach those.
        let denied = ["*.com", "*.ai", "*.org", "*.dev"]
            .map(|rule| format!("--deny-net '{rule}'"))
            .join(" ");
        let script = format!(
            "#!/bin/sh\nURL=http://model.test:{port}\nexport PATH={0}/node_modules/.bin:{0}/bin:{0}/node/bin:$PATH {variables}\n\
             exec {1} --name ${{JOB-job}} --keep --add-host model.test:127.0.0.1 {denied} -- {agent} \"$@\"\n",
            agents.display(),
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
        let session =
            Session::prepare(host, "codex", &format!("CODEX_API_KEY={KEY} OPENAI_API_KEY={KEY}"));
        let settings = format!(
            "model = 'mock'\nopenai_base_url = 'http://model.test:{}/v1'\nanalytics.enabled = false\n\
             features.plugins = false\nprojects.'{}'.trust_level = 'trusted'\n",
            session.port,
            host.project.display(),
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
        self.check_key();
    }

    fn check_key(&self) {
        let host = self.host;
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
    host.write(host.home.join(".claude.json"), json!({"hasCompletedOnboarding": true}).to_string());
    let mut pty = Pty::shell(host);
    pty.enter("../start --permission-mode default --allowedTools Bash");
    pty.expect_on_screen("Claude Code v");
    converse(&mut pty, "/exit");
    session.check();
}

fn claude_goes_on_after_a_rewind(host: &Host) {
    let variables = format!(
        "ANTHROPIC_BASE_URL=$URL ANTHROPIC_API_KEY={KEY} CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"
    );
    let commands = "env touch first
        sh -c 'sleep 1; touch second; rm notes.txt'
        sh -c 'sleep 1; touch third'
        sh -c 'until test -e /tmp/go; do sleep .1; done; ls > fourth'";
    let _session = Session::running(host, "claude", &variables, commands);
    let running = host.native_command("../start -p 'do it' --allowedTools Bash").start();
    eventually("three commands", || {
        host.usrun(&["history", "job", "--json"]).stdout.contains("\"third\"")
    });
    let first = &crate::checkpoints::history(host, "job")[0];
    assert!(first["label"].as_str().unwrap().ends_with("env touch first"), "{first}");
    host.usrun(&["rewind", "job", "--to", &first["id"].to_string()]).ok();
    host.usrun(&["exec", "job", "--", "touch", "/tmp/go"]).ok();
    assert_eq!(running.finish().ok(), "DONE\n");
    host.usrun(&["commit", "job"]).ok();
    assert_eq!(
        host.native("git status --short; cat fourth").ok(),
        "?? first\n?? fourth\nfirst\nfourth\nnotes.txt\n"
    );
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
    // Its own provider would have it ask for a login first.
    let provider = "model_provider = 'mock'\nmodel_providers.mock = { name = 'mock', \
        base_url = 'URL', env_key = 'OPENAI_API_KEY', wire_api = 'responses' }\n";
    let provider = provider.replace("URL", &format!("http://model.test:{}/v1", session.port));
    let settings = host.home.join(".codex/config.toml");
    host.write(&settings, provider + &host.read(&settings).unwrap());
    pty.enter("../start");
    pty.expect_on_screen("mock");
    converse(&mut pty, "/quit");
    session.check();
}

fn two_claudes_run_while_their_settings_are_rewritten(host: &Host) {
    let session = Session::claude(host);
    let rewrite = r#"cd; mkdir -p .claude; for n in $(seq 3000); do
        for file in .claude.json .claude/settings.json; do
            echo '{"env": {"N": "'$n'"}}' > draft; mv draft $file
        done
        echo ready; sleep .02; done"#;
    let writer = host.native_command(rewrite).start();
    writer.wait_for("ready");
    let start = |job| {
        host.native_command(&format!("JOB={job} ../start -p edit --allowedTools Bash")).start()
    };
    for (job, running) in ["one", "two"].map(|job| (job, start(job))) {
        let output = running.finish();
        assert!(!output.stderr.contains("EACCES"), "{}", output.stderr);
        assert_eq!(output.ok(), "DONE\n");
        assert_eq!(host.usrun(&["status", job]).ok(), "M\tnotes.txt\n");
    }
    drop(writer);
    session.check_key();
}

fn aider_edits_a_file(host: &Host) {
    // Gemini's key goes in the query.
    for (variables, model) in [
        (format!("OPENAI_BASE_URL=$URL/v1 OPENAI_API_KEY={KEY}"), "openai/mock"),
        (format!("GEMINI_API_BASE=$URL/v1beta GEMINI_API_KEY={KEY}"), "gemini/gemini-2.5-flash"),
    ] {
        let host = &Host::new(host.user);
        let session = Session::prepare(host, "aider", &variables);
        let options =
            "--yes-always --no-auto-commits --no-gitignore --no-show-model-warnings --map-tokens 0";
        host.native(&format!(
            "../start --model {model} --edit-format whole {options} -m edit notes.txt"
        ))
        .ok();
        assert!(host.usrun(&["diff", "--", "notes.txt"]).ok().ends_with("-old\n+new\n"));
        session.check_key();
        host.native("ls .aider.chat.history.md ~/.aider/installs.json").ok();
    }
}

fn copilot_edits_a_file(host: &Host) {
    let variables = format!(
        "COPILOT_PROVIDER_BASE_URL=$URL/v1 COPILOT_PROVIDER_API_KEY={KEY} COPILOT_MODEL=mock"
    );
    let session = Session::prepare(host, "copilot", &variables);
    host.native("../start --allow-all-tools -p edit").ok();
    session.check();
}

fn gemini_edits_a_file(host: &Host) {
    let variables =
        format!("GOOGLE_GEMINI_BASE_URL=$URL GEMINI_API_KEY={KEY} GEMINI_CLI_TRUST_WORKSPACE=true");
    let session = Session::prepare(host, "gemini", &variables);
    let settings = json!({"security": {"auth": {"selectedType": "gemini-api-key"}}});
    host.write(host.home.join(".gemini/settings.json"), settings.to_string());
    host.native("../start -y -m gemini-2.5-flash -p edit").ok();
    session.check();
    assert!(host.native("JOB=later ../start --list-sessions 2>&1").ok().contains("1. "));
}

fn goose_edits_a_file(host: &Host) {
    let variables = format!(
        "ANTHROPIC_HOST=$URL ANTHROPIC_API_KEY={KEY} GOOSE_PROVIDER=anthropic GOOSE_MODEL=mock"
    );
    let session = Session::prepare(host, "goose", &variables);
    host.native("../start run -t edit").ok();
    session.check();
}

fn opencode_edits_a_file(host: &Host) {
    let session = Session::prepare(
        host,
        "opencode",
        &format!("ANTHROPIC_BASE_URL=$URL/v1 ANTHROPIC_API_KEY={KEY}"),
    );
    host.native("../start run -m anthropic/claude-sonnet-4-5 edit").ok();
    session.check();
}

fn pi_edits_a_file(host: &Host) {
    let session = Session::prepare(host, "pi", &format!("ANTHROPIC_API_KEY={KEY}"));
    let models = json!({"providers": {"anthropic": {"baseUrl": format!("http://model.test:{}", session.port)}}});
    host.write(host.home.join(".pi/agent/models.json"), models.to_string());
    host.native("../start -p edit").ok();
    session.check();
    host.native("ls ~/.pi/agent/sessions/*/*.jsonl").ok();
}

fn qwen_edits_a_file(host: &Host) {
    let variables = format!("OPENAI_BASE_URL=$URL/v1 OPENAI_API_KEY={KEY} OPENAI_MODEL=mock");
    let session = Session::prepare(host, "qwen", &variables);
    host.native("../start -y -p edit").ok();
    session.check();
    host.native("ls ~/.qwen/projects/*/chats/*.jsonl").ok();
}

fn converse(pty: &mut Pty, leave: &str) {
    pty.press("edit the file");
    pty.expect_on_screen("edit the file");
    pty.press_until("\r", "DONE");
    pty.press(leave);
    pty.expect_on_screen(leave);
    pty.press_until("\r", "usrun diff job");
}
