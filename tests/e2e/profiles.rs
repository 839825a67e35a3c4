//! Profiles, with scripts in place of the agents. No script here uses the network, unless to reach
//! a mock.

use std::io::Write;
use std::process::Stdio;

use crate::harness::{Execute, FileServer, Host};

scenarios!(
    an_agent_keeps_its_login_and_history_but_no_settings,
    nothing_that_an_agent_obeys_is_persisted,
    no_placeholder_is_persisted,
    an_agents_settings_may_name_its_server,
    a_login_elsewhere_becomes_a_secret,
    gemini_finds_its_chats_and_public_addresses,
    cargo_and_pip_know_their_defaults,
    only_the_refused_programs_profile_is_offered,
    other_projects_conversations_stay_hidden,
    a_registry_comes_from_the_user_not_the_project,
    a_missing_host_is_offered_and_remembered,
    none_drops_the_profiles_before_it,
    a_wrapped_server_gets_its_bytes_unchanged,
);

/// Runs `script` as the program `name`.
fn agent(host: &Host, name: &str, options: &[&str], script: &str) -> std::process::Command {
    let program =
        host.write_program(host.home.join("bin").join(name), format!("#!/bin/sh -e\n{script}"));
    let mut command = host.usrun_command(options);
    command.args(["--deny-net", "*", "--"]).arg(program);
    command
}

fn an_agent_keeps_its_login_and_history_but_no_settings(host: &Host) {
    let settings = host.write(host.home.join(".claude/settings.json"), "settings\n");
    let login = host.write(host.home.join(".claude/.credentials.json"), "old\n");
    host.write(host.home.join(".claude/projects/-other/talk.jsonl"), "");
    let slug = host.project.to_str().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let script = format!(
        "cd ~/.claude; echo $1 $ANTHROPIC_API_KEY; cat settings.json; test ! -e projects/-other
         echo hook > settings.json; echo new > .credentials.json
         mkdir -p projects/{slug}; echo said > projects/{slug}/talk.jsonl"
    );
    let output =
        agent(host, "claude", &["--discard"], &script).env("ANTHROPIC_API_KEY", "dummy").run();
    assert_eq!(
        output.says("using the claude profile").ok(),
        "--settings usrun-placeholder-ANTHROPIC_API_KEY-only\nsettings\n"
    );
    assert_eq!(host.read(settings).unwrap(), "settings\n");
    assert_eq!(host.read(login).unwrap(), "new\n");
    let history = host.home.join(format!(".claude/projects/{slug}/talk.jsonl"));
    assert_eq!(host.read(history).unwrap(), "said\n");

    agent(host, "claude", &["--profile", "none"], "test ! -e ~/.claude; test $# = 0").run().ok();
    let mut passed =
        agent(host, "claude", &["--env", "ANTHROPIC_API_KEY"], "echo $ANTHROPIC_API_KEY");
    assert_eq!(passed.env("ANTHROPIC_API_KEY", "dummy").run().ok(), "dummy\n");
}

fn nothing_that_an_agent_obeys_is_persisted(host: &Host) {
    let slug = host.project.to_str().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let folder = host.home.join(".claude/projects").join(slug);
    let script = format!(
        "mkdir -p {0}/memory; cd {0}; echo obey | tee memory/MEMORY.md memory/more summary.md talk.jsonl",
        folder.display()
    );
    host.sandboxed(&["--discard", "--profile", "claude"], &script).ok();
    assert_eq!(host.native("find ~/.claude -type f -printf %f").ok(), "talk.jsonl");

    let login =
        host.write(host.home.join(".local/share/opencode/auth.json"), r#"{"a": {"refresh": "1"}}"#);
    let script = r#"cd ~/.local/share/opencode
        echo '{"a": {"refresh": "2"}, "https://b.test": {"type": "wellknown"}}' > auth.json"#;
    host.sandboxed(&["--discard", "--profile", "opencode"], script).says("more than a login").ok();
    let kept: serde_json::Value = serde_json::from_str(&host.read(login).unwrap()).unwrap();
    assert_eq!(kept, serde_json::json!({"a": {"refresh": "2"}}));
}

fn no_placeholder_is_persisted(host: &Host) {
    let files = [".codex/auth.json", "own"].map(|name| host.write(host.home.join(name), "{}"));
    let script = r#"mkdir -p ~/.codex/sessions; cd
        echo "{\"KEY\": \"$OPENAI_API_KEY\"}" | tee .codex/auth.json own .codex/sessions/a.jsonl"#;
    let mut command = agent(host, "codex", &["--discard", "--persist", "~/own"], script);
    command.env("OPENAI_API_KEY", "dummy").run().says("placeholder").ok();
    assert_eq!(files.map(|file| host.read(file).unwrap()), ["{}", "{}"]);
    host.native(
        "grep -q removed-credential ~/.codex/sessions/a.jsonl; ! grep -r usrun-placeholder ~",
    )
    .ok();
}

fn an_agents_settings_may_name_its_server(host: &Host) {
    for (name, file, settings, key) in [
        (
            "claude",
            ".claude/settings.json",
            r#"{"env": {"ANTHROPIC_BASE_URL": "OWN"}}"#,
            "ANTHROPIC",
        ),
        ("codex", ".codex/config.toml", "openai_base_url = 'OWN'", "OPENAI"),
        ("goose", ".config/goose/config.yaml", "A: b\nOPENAI_HOST: OWN\n", "OPENAI"),
    ] {
        host.write(host.home.join(file), settings.replace("OWN", "https://own.test/v1"));
        let mut show = host.usrun_command(&["policy", "show", "--profile", name]);
        let policy = show.env(format!("{key}_API_KEY"), "dummy").run().ok();
        assert!(policy.contains(&format!("{key}_API_KEY@own.test:443#")), "{policy}");
        assert!(!policy.contains("_KEY@api."), "{policy}");
    }
}

fn a_login_elsewhere_becomes_a_secret(host: &Host) {
    host.write_program(host.home.join("bin/gh"), "#!/bin/sh\necho dummy-of-gh");
    host.write(host.home.join(".aider/oauth-keys.env"), "OPENROUTER_API_KEY=\"dummy-of-aider\"\n");
    let script = "echo $GH_TOKEN $OPENROUTER_API_KEY; ls -A ~/.aider";
    let mut command = host.sandboxed_command(&["--profile", "github,aider"], script);
    let output = command.env("PATH", format!("{}/bin:/usr/bin:/bin", host.home.display())).run();
    assert_eq!(
        output.ok(),
        "usrun-placeholder-GH_TOKEN-only usrun-placeholder-OPENROUTER_API_KEY-only\n"
    );
    host.native("! grep -r dummy-of $USRUN_HOME").ok();
}

fn gemini_finds_its_chats_and_public_addresses(host: &Host) {
    let names =
        serde_json::json!({"projects": {host.project.to_str().unwrap(): "own", "/other": "b"}});
    host.write(host.home.join("moved/.gemini/projects.json"), names.to_string());
    let script =
        "cd $GEMINI_CLI_HOME/.gemini; grep -c '\": \"' projects.json; mkdir -p tmp/own/chats
        echo said > tmp/own/chats/a.jsonl; getent ahostsv4 a.test | cut -d. -f1 | uniq";
    let program =
        host.write_program(host.home.join("bin/gemini"), format!("#!/bin/sh -e\n{script}"));
    let options = ["--discard", "--add-host=a.test:127.0.0.1", "--allow-net=a.test", "--"];
    let mut command = host.usrun_command(&options);
    assert_eq!(
        command.arg(program).env("GEMINI_CLI_HOME", host.home.join("moved")).run().ok(),
        "1\n28\n"
    );
    assert!(host.read(host.home.join("moved/.gemini/tmp/own/chats/a.jsonl")).is_some());
}

fn cargo_and_pip_know_their_defaults(host: &Host) {
    for profile in ["cargo", "pip"] {
        let mut show = host.usrun_command(&["policy", "show", "--json", "--profile", profile]);
        let policy = show.env("PATH", host.path_with_rust()).run().ok();
        assert!(policy.matches("network.allow").count() >= 2, "an index and its files: {policy}");
    }
}

fn only_the_refused_programs_profile_is_offered(host: &Host) {
    host.write_program("npm", "#!/bin/bash\n: < /dev/tcp/files.test/81");
    let options =
        ["--profile=cargo,npm", "--add-host=files.test:127.0.0.1", "--allow-net=files.test:1"];
    let output = host.sandboxed(&options, "./npm").says("if npm needs them");
    assert!(!output.stderr.contains("if cargo"), "{}", output.stderr);
}

fn other_projects_conversations_stay_hidden(host: &Host) {
    let moved = host.home.join("elsewhere");
    for (name, suffix) in [("own", ""), ("below", "/src"), ("other", "-2")] {
        let head = format!("{{\"cwd\":\"{}{suffix}\"}}", host.project.display());
        host.write(moved.join("sessions/01").join(name), head);
    }
    let mut command = agent(host, "codex", &[], "cd $CODEX_HOME/sessions/01; ls; echo said > new");
    assert_eq!(command.env("CODEX_HOME", &moved).run().ok(), "below\nown\n");
    assert_eq!(host.read(moved.join("sessions/01/new")).unwrap(), "said\n");
}

fn a_registry_comes_from_the_user_not_the_project(host: &Host) {
    host.write(host.home.join(".npmrc"), "registry=https://me:dummy@npm.test/path/\n");
    host.write(host.home.join(".cargo/config.toml"), "registry = 'sparse+http://crates.test:81/'");
    host.write_program(
        host.home.join("bin/pip3"),
        "#!/bin/sh\necho \"index-url='https://pip.test'\"",
    );
    host.write(".npmrc", "registry=https://planted.test/\n");
    host.write(".cargo/config.toml", "registry = 'https://planted.test/'");
    host.write_program("bin/pip3", "#!/bin/sh\necho index-url=https://planted.test");
    let path =
        format!("bin:{}/bin:{}/bin:/usr/bin:/bin", host.project.display(), host.home.display());
    let mut show = host.usrun_command(&["policy", "show", "--profile", "npm,pip,cargo"]);
    let hook = host.write("hook.js", "console.log('registry=https://planted.test/')");
    show.env("NODE_OPTIONS", format!("--require={}", hook.display()));
    let policy = show.env("PATH", path).run().ok();
    for rule in ["\"npm.test:443\"", "\"crates.test:81\"", "\"pip.test:443\""] {
        assert!(policy.contains(rule), "{policy}");
    }
    assert!(!policy.contains("planted") && !policy.contains("dummy"), "{policy}");
}

fn a_missing_host_is_offered_and_remembered(host: &Host) {
    host.write("crate", "fetched");
    let server = FileServer::start(&host.project);
    let rule = format!("files.test:{}", server.port);
    let fetch = |profile| {
        let options =
            ["--profile", profile, "--add-host=files.test:127.0.0.1", "--allow-net=files.test:1"];
        host.sandboxed(&options, &format!("curl -sS {rule}/crate"))
    };
    fetch("cargo").exits(7).says(&format!("usrun policy allow --profile cargo {rule}\n"));
    host.usrun(&["policy", "allow", "--profile", "cargo", &rule]).ok();
    assert_eq!(fetch("cargo").ok(), "fetched");
    fetch("none").exits(7);
    host.usrun(&["policy", "allow", &rule]).ok();
    assert_eq!(fetch("none").ok(), "fetched");
}

fn none_drops_the_profiles_before_it(host: &Host) {
    for (profiles, is_allowed) in [("none,github,none", false), ("github,none,github", true)] {
        let policy = host.usrun(&["policy", "show", "--profile", profiles]).ok();
        assert_eq!(policy.contains("github.com"), is_allowed, "{policy}");
    }
}

fn a_wrapped_server_gets_its_bytes_unchanged(host: &Host) {
    let mut command = agent(host, "claude", &[], "echo changed > file; exec cat");
    let mut server = command.stdin(Stdio::piped()).start();
    let mut input = server.take_stdin();
    let messages = ["{\"id\":1}\r\n", "\0\x03\x04\x1a\x1b[6n é\n"];
    for message in messages {
        input.write_all(message.as_bytes()).unwrap();
        server.wait_for(message);
    }
    drop(input);
    assert_eq!(server.finish().ok(), messages.concat());
}
