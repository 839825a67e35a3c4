//! Profiles, with scripts in place of the agents. No script here uses the network, unless to reach
//! a mock.

use std::io::Write;
use std::process::Stdio;

use crate::harness::{Execute, FileServer, Host};

scenarios!(
    an_agent_keeps_its_login_and_history_but_no_settings,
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
