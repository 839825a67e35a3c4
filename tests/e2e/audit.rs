//! The audit log and `usrun log`.

use serde_json::{Value, json};

use crate::harness::{Execute, FileServer, Host, eventually};

scenarios!(
    programs_and_files_are_logged_and_outlive_the_overlay,
    hidden_files_are_named_with_their_rule,
    connections_are_logged_with_their_bytes,
    floods_are_folded_and_limits_logged,
    the_copy_is_out_of_the_guests_reach,
    a_running_sandbox_can_be_followed,
    the_guest_can_read_what_is_allowed,
    #[ignore = "run by scripts/test-applications"]
    the_page_shows_markup_as_text,
);

pub fn records(host: &Host, options: &[&str]) -> Vec<Value> {
    let text = host.usrun(&[&["log", "--json"], options].concat()).ok();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The records that have all the fields of `wanted`.
pub fn matching<'a>(records: &'a [Value], wanted: &Value) -> Vec<&'a Value> {
    let fields = wanted.as_object().unwrap();
    records.iter().filter(|record| fields.iter().all(|(key, is)| record[key] == *is)).collect()
}

#[track_caller]
pub fn one(records: &[Value], wanted: Value) -> &Value {
    match matching(records, &wanted)[..] {
        [record] => record,
        ref found => panic!("{} records match {wanted} in {records:#?}", found.len()),
    }
}

fn programs_and_files_are_logged_and_outlive_the_overlay(host: &Host) {
    let (input, project) = (host.write("input", "text"), &host.project);
    let script = "cp input copy; mkdir d; ln -s d link; mv copy link/moved; cat input input
        chmod 600 input; rm link/moved; sh -c 'exit 3' $'\\e[2J\\xff' || true";
    host.sandboxed(&["--commit", "--name", "job"], script).ok();
    let log = records(host, &[]);
    assert_eq!((&log[0]["version"], &log[log.len() - 1]["event"]), (&json!(1), &json!("end")));
    let shell = &one(&log, json!({"event": "exec", "parent": null}))["pid"];
    let copy = json!({"args": ["cp", "input", "copy"], "parent": shell, "cwd": project});
    let copier = &one(&log, copy)["pid"];
    one(&log, json!({"event": "read", "path": input}));
    one(&log, json!({"event": "write", "path": project.join("copy"), "pid": copier}));
    one(&log, json!({"event": "make", "path": project.join("d")}));
    one(
        &log,
        json!({"event": "rename", "from": project.join("copy"), "to": project.join("d/moved")}),
    );
    one(&log, json!({"event": "adjust", "path": input}));
    one(&log, json!({"event": "remove", "path": project.join("d/moved")}));
    let failed = &one(&log, json!({"args": ["sh", "-c", "exit 3", [27, 91, 50, 74, 255]]}))["pid"];
    one(&log, json!({"event": "exit", "pid": failed, "code": 3}));

    let timeline = host.usrun(&["log", "job"]).ok();
    assert!(timeline.contains(" cp input copy\n           write   copy\n"), "{timeline}");
    assert!(host.usrun(&["log", "job", "--all"]).ok().contains("run     cp input copy"));
    assert!(!timeline.contains('\x1b') && !timeline.contains("libc"), "{timeline}");
    let changes = host.usrun(&["log", "--only", "changes", "--pid", &copier.to_string()]).ok();
    assert_eq!(changes.lines().count(), 3, "{changes}");
    assert_eq!(records(host, &["--", "d"]).len(), 5);

    host.sandboxed(&["--discard"], "true").ok();
    assert_eq!(records(host, &["--back", "1"]), log);
    assert_eq!(host.usrun(&["log", "--list"]).ok().lines().count(), 3);
    host.usrun(&["gc", "--older-than", "0"]).says("removed 2 audit logs").ok();
    host.usrun(&["log"]).exits(125).says("there is no log");
}

fn hidden_files_are_named_with_their_rule(host: &Host) {
    let key = host.write(host.home.join(".ssh/id_rsa"), "dummy");
    let notes = host.write(host.home.join("notes/today.txt"), "");
    let (env, pem) = (host.write(".env", "A=1"), host.write("a.pem", ""));
    let script = "cat ~/.ssh/id_rsa ~/.ssh/none ~/notes/today.txt .env a.pem missing";
    host.sandboxed(&["--hide", "*.pem"], script)
        .exits(1)
        .says(&format!("{}, a credential that should stay outside", key.display()))
        .says(&format!("a .env file (to show it: --show {})", env.display()))
        .says(&format!("outside the view (to show it: --show {})", notes.display()))
        .says("a.pem (by --hide ");
    let log = records(host, &[]);
    one(&log, json!({"path": key, "rule": "credential", "pattern": host.home.join(".ssh")}));
    one(&log, json!({"path": notes, "rule": "not_shown"}));
    one(&log, json!({"path": env, "rule": "env_file"}));
    one(&log, json!({"path": pem, "rule": "hide", "pattern": host.project.join("**/*.pem")}));
    assert!(matching(&log, &json!({"path": host.home.join(".ssh/none")})).is_empty());
    assert_eq!(
        host.sandboxed(&["--show", key.to_str().unwrap()], "cat ~/.ssh/id_rsa").ok(),
        "dummy"
    );
}

fn connections_are_logged_with_their_bytes(host: &Host) {
    host.write("page", "x".repeat(100_000));
    let server = FileServer::start(&host.project);
    let (port, rule) = (server.port, format!("site.test:{}", server.port));
    let script = format!(
        "curl -so /dev/null -w '%{{size_request}} %{{size_header}}' http://{rule}/page
        curl -s http://other.test || true"
    );
    let sizes =
        host.sandboxed(&["--allow-net", &rule, "--add-host", "site.test:127.0.0.1"], &script).ok();
    let sizes: Vec<u64> = sizes.split(' ').map(|size| size.parse().unwrap()).collect();
    let log = records(host, &[]);
    one(&log, json!({"event": "lookup", "name": "site.test", "repeats": null}));
    let id = &one(&log, json!({"event": "connect", "host": "site.test", "port": port}))["id"];
    one(
        &log,
        json!({"event": "close", "id": id, "sent": sizes[0], "received": sizes[1] + 100_000}),
    );
    let curl = &one(&log, json!({"args": ["curl", "-s", "http://other.test"]}))["pid"];
    assert!(one(&log, json!({"event": "close", "id": id}))["pid"].is_number());
    one(&log, json!({"pid": curl, "host": "other.test", "rule": "not_allowed", "repeats": null}));
}

fn floods_are_folded_and_limits_logged(host: &Host) {
    let env = host.write(".env", "");
    let script = "for n in {1..1000}; do [ -e .env ] || echo >> out; done
        python3 -c 'import ctypes; [ctypes.CDLL(None).mlockall(0) for _ in range(50)]'
        printf '%s\\0' many{1..3000} | xargs -0 touch";
    host.sandboxed(&["--discard"], script).ok();
    let log = records(host, &[]);
    assert_eq!(matching(&log, &json!({"path": env})).len(), 2);
    one(&log, json!({"path": env, "repeats": 999}));
    one(&log, json!({"event": "refuse_syscall", "name": "mlockall", "repeats": 49}));
    one(&log, json!({"event": "write", "path": host.project.join("out")}));
    assert_eq!(matching(&log, &json!({"event": "write"})).len(), 3001);

    host.sandboxed(&["--timeout", "1"], "sleep 60").exits(124);
    one(&records(host, &[]), json!({"event": "limit", "limit": "timeout"}));
}

fn the_copy_is_out_of_the_guests_reach(host: &Host) {
    let script = "! cat run.jsonl; ! ls $USRUN_HOME/logs; echo forged > run.jsonl";
    host.sandboxed(&["--audit", "run.jsonl", "--name", "job"], script).ok();
    host.usrun(&["commit", "job", "--all", "--force"]);
    assert_eq!(records(host, &["--file", "run.jsonl"]), records(host, &[]));
    one(&records(host, &[]), json!({"path": host.project.join("run.jsonl"), "rule": "usrun"}));

    host.sandboxed(&["--audit", "no/folder"], "true").exits(125).says("cannot write the audit log");
    host.write("newer.jsonl", "{\"version\":2}\n");
    host.usrun(&["log", "--file", "newer.jsonl"]).exits(125).says("newer usrun");
}

fn a_running_sandbox_can_be_followed(host: &Host) {
    let mut command = host.sandboxed_command(&[], "touch first; read; touch second");
    let mut run = command.stdin(std::process::Stdio::piped()).start();
    eventually("the log", || host.usrun(&["log", "--list"]).ok().contains("running"));
    let follower = host.usrun_command(&["log", "--follow"]).start();
    follower.wait_for("write   first");
    std::io::Write::write_all(&mut run.take_stdin(), b"\n").unwrap();
    run.finish().ok();
    let followed = follower.finish().ok();
    assert!(followed.contains("write   second") && followed.ends_with("end\n"), "{followed}");
}

fn the_guest_can_read_what_is_allowed(host: &Host) {
    let script = "cat $USRUN_SANDBOX; ! echo > $USRUN_SANDBOX && ! rm -f $USRUN_SANDBOX";
    let text = host.sandboxed(&["--allow-net", "site.test"], script).ok();
    assert!(text.contains("deliberate") && text.contains("\n- site.test\n"), "{text}");
}

fn the_page_shows_markup_as_text(host: &Host) {
    let markup = [
        "<img src=x onerror=\"document.title='taken'\">",
        "\"><svg onload=document.body.remove()>",
        "<!-- &lt; <plaintext>",
        "<script>document.write(1)<",
    ];
    for name in markup {
        host.write(format!("{name}.pem"), "");
    }
    let script = "for name; do /bin/echo \"$name\" '</code></script>' > \"$name\"
        cat \"$name\" \"$name.pem\" || true; done";
    let mut command = host.sandboxed_command(&["--hide", "*.pem", "--keep"], script);
    command.arg("bash").args(markup).run().ok();
    host.usrun(&["log", "--html", "log.html"]).ok();

    let mut browser = std::process::Command::new("chromium");
    browser.env("HOME", host.root.join("browser")).args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--dump-dom",
    ]);
    browser.arg(format!("--user-data-dir={}", host.root.join("browser").display()));
    browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    let dom = browser.arg(host.project.join("log.html")).output().expect("chromium on PATH").stdout;
    let dom = String::from_utf8(dom).unwrap();

    // As the browser writes its tree back, text has no bare `<`, so each is an element.
    let own = "!DOCTYPE html head meta title style body h1 h2 p code nav a b table tbody tr th td \
        details summary ul li small span pre";
    for tag in dom.split('<').skip(1) {
        let name = tag.trim_start_matches('/').split([' ', '>']).next().unwrap();
        assert!(own.split_whitespace().any(|own| own == name), "<{tag}");
    }
    for name in markup {
        let text = name.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        assert!(dom.contains(&format!("<td><code>{text}</code></td><td>write")), "{name}: {dom}");
        assert!(dom.contains(&format!("{text}.pem (by --hide")), "{name}: {dom}");
    }
    assert!(dom.find("class=\"added\"").unwrap() < dom.find("<table>").unwrap(), "{dom}");
    assert!(dom.contains("&lt;/code&gt;&lt;/script&gt;") && dom.contains("<title>usrun log"));
}
