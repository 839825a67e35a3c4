//! Commands: output, input, signals, timeouts and slow readers.

use serde_json::{Value, json};

use super::client::{BOX, bash, with};
use super::{Server, TENANTS};
use crate::harness::{Execute, Host, eventually};

scenarios!(
    a_command_gets_its_settings_and_reports_its_end,
    a_command_runs_as_the_user_that_it_names,
    output_and_input_are_streamed,
    signals_and_timeouts_end_a_command,
    unread_output_waits_or_is_dropped,
    commands_share_a_sandbox,
    many_sandboxes_run_at_once,
);

fn joined(events: &[Value], stream: &str) -> String {
    let own = events.iter().filter(|event| event["type"] == stream);
    own.map(|event| event["data"].as_str().unwrap()).collect()
}

fn a_command_gets_its_settings_and_reports_its_end(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "env": { "A": "1", "B": "1" } })).is(201);
    let script = "echo $A$B $PWD; cat >&2; exit 3";
    let command =
        json!({ "args": ["sh", "-c", script], "env": { "B": "2" }, "cwd": "/usr", "stdin": "in" });
    let exit =
        json!({ "code": 3, "signal": null, "timed_out": false, "error": null, "killed_by": null });
    let expected = json!({
        "exit": exit, "stdout": "12 /usr\n", "stderr": "in",
        "truncated": false, "stdout_cut": 0, "stderr_cut": 0,
    });
    assert_eq!(ada.run("box", command), expected);

    assert_eq!(ada.run("box", json!({ "args": ["no-such-program"] }))["exit"]["code"], 127);
    assert_eq!(ada.run("box", json!({ "args": ["/etc"] }))["exit"]["code"], 126);
    let lost = ada.run("box", with(bash(""), "cwd", "missing"));
    assert!(lost["exit"]["error"].as_str().unwrap().contains("working folder"), "{lost}");
    let exact = ada.post(&format!("{BOX}/run?encoding=base64"), bash(r"printf '\377\0'"));
    assert_eq!(exact.is(200)["stdout"], "/wA=");
    let flood = ada.run("box", bash("yes | head -c 3M"));
    assert!(flood["truncated"] == true && flood["stdout"].as_str().unwrap().len() == 1 << 20);

    let ends = |query| ada.post(&format!("{BOX}/run?{query}"), bash("seq 1000000; echo ok >&2"));
    let cut = ends("head=4&tail=15").is(200);
    assert_eq!(cut["stdout"], "1\n2\n[usrun: 6888877 bytes cut]\n999999\n1000000\n");
    assert_eq!([&cut["stdout_cut"], &cut["stderr"]], [&json!(6_888_877), &json!("ok\n")]);
    ends("head=1048576&tail=1").fails(400, "stream the output");
    assert_eq!(ada.shell("box", "touch /workspace/made; pwd; ls"), "/workspace\nmade\n");
    assert_eq!(ada.changes("box"), ["added made"]);
}

fn a_command_runs_as_the_user_that_it_names(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    let accounts = "echo eve:x:4000:4001::/tmp:/bin/sh >> /etc/passwd
        echo crew:x:4002:eve >> /etc/group; echo text > private; chmod 600 private";
    ada.shell("box", accounts);
    let run = |user, script| ada.post(&format!("{BOX}/run"), with(bash(script), "user", user));
    let eve = run("eve", "id -u; id -G; echo $HOME $USER; ls /workspace/; cat private").is(200);
    assert_eq!(eve["stdout"], "4000\n4001 4002\n/tmp eve\nprivate\n");
    assert!(eve["stderr"].as_str().unwrap().contains("Permission denied"), "{eve}");
    assert_eq!(run("7:8", "id -u; id -G").is(200)["stdout"], "7\n8\n");
    run("mallory", "").fails(400, "has no 'mallory'");
    assert_eq!(ada.ask("GET", "file?path=private&user=eve").is(403)["errno"], "EACCES");
    ada.send("PUT", &format!("{BOX}/file?path=/tmp/hers&user=eve"), b"x").is(204);
    assert_eq!(ada.shell("box", "id -u; stat -c %U /tmp/hers"), "0\neve\n");
    drop(server);

    let server = Server::with_policy(host, "run.root = false");
    let root = with(bash(""), "user", "root");
    server.client("ada").post(&format!("{BOX}/run"), root).fails(403, "operator's policy");
}

fn output_and_input_are_streamed(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    // The character is split between two writes.
    let script = r"printf 'ready\303'; read -r line; printf '\251%s' $line; cat >&2";
    let command = ada.start(with(bash(script), "open_stdin", true));
    let follower = ada.follow(&format!("{command}/output"));
    follower.wait_for("ready");
    ada.send("POST", &format!("{command}/input"), b"first\n").is(204);
    follower.wait_for("éfirst");
    ada.send("POST", &format!("{command}/input?close=true"), b"last").is(204);
    assert!(follower.finish().ok().lines().last().unwrap().contains(r#""type":"exit""#));

    let events = ada.get(&format!("{command}/output")).lines();
    assert_eq!([joined(&events, "stdout"), joined(&events, "stderr")], ["readyéfirst", "last"]);
    let rest = ada.get(&format!("{command}/output?from={}", events[1]["next"])).lines();
    assert_eq!(rest, events[2..]);
    ada.send("POST", &format!("{command}/input"), b"late").fails(409, "closed");
}

fn signals_and_timeouts_end_a_command(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    let command = ada.start(bash("trap 'exit 7' INT; echo ready; while :; do sleep 0.1; done"));
    ada.follow(&format!("{command}/output")).wait_for("ready");
    let signal = |name| ada.post(&format!("{command}/signal"), json!({ "signal": name }));
    signal("loud").fails(400, "SIGTERM");
    signal("SIGINT").is(204);
    assert_eq!(ada.exit_of(&command)["code"], 7);
    signal("KILL").fails(409, "ended");

    let exit = &ada.run("box", with(bash("sleep 600 & wait"), "timeout_seconds", 0.2))["exit"];
    assert!(exit["timed_out"] == true && exit["signal"] == 9, "{exit}");
    assert_eq!(exit["killed_by"], "timeout");
    assert!(ada.run("box", bash("kill -9 $$"))["exit"]["killed_by"].is_null());
    let [signalled, stopped] = [0; 2].map(|_| ada.start(bash("sleep 600")));
    ada.post(&format!("{signalled}/signal"), json!({ "signal": "KILL" })).is(204);
    assert_eq!(ada.exit_of(&signalled)["killed_by"], "request");
    ada.ask("POST", "stop").is(200);
    assert_eq!(ada.exit_of(&stopped)["killed_by"], "stop");
    let has_sleeper = || ada.run("box", bash("pgrep sleep"))["exit"]["code"] == 0;
    eventually("the whole group is killed", || !has_sleeper());

    let mut curl = ada.curl("POST", &format!("{BOX}/run"));
    let waiting = curl.args(["--data", &bash("sleep 600").to_string()]).start();
    eventually("the command runs", has_sleeper);
    drop(waiting);
    eventually("it ends with its request", || !has_sleeper());
}

fn unread_output_waits_or_is_dropped(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    let expected: String = (1..=600_000).map(|number| format!("{number}\n")).collect();
    let waiting = ada.start(bash("seq 600000"));
    let dropping = ada.start(with(bash("seq 600000"), "overflow", "drop"));
    assert_eq!(ada.exit_of(&dropping)["code"], 0);
    let events = ada.get(&format!("{dropping}/output")).lines();
    let kept = joined(&events, "stdout");
    assert!(events[0]["type"] == "gap" && kept.len() <= 1 << 20 && expected.ends_with(&kept));

    assert!(ada.get(&waiting).is(200)["exit"].is_null());
    assert!(joined(&ada.get(&format!("{waiting}/output")).lines(), "stdout") == expected);
}

fn commands_share_a_sandbox(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    // The web server keeps the command's pipes open, and logs each request to one of them.
    ada.shell("box", "echo served > page; python3 -m http.server -b 127.0.0.1 8000 &");
    let fetch = "curl -s --retry 100 --retry-delay 1 --retry-connrefused localhost:8000/page";
    assert_eq!(ada.shell("box", &format!("{fetch}; {fetch}")), "served\nserved\n");
}

fn many_sandboxes_run_at_once(host: &Host) {
    let server = Server::start(host, "");
    std::thread::scope(|threads| {
        for (tenant, number) in TENANTS.iter().flat_map(|one| (0..4).map(move |n| (one, n))) {
            let (client, name) = (server.client(tenant), format!("box{number}"));
            threads.spawn(move || {
                client.post("/v1/sandboxes", json!({ "name": name })).is(201);
                let line = format!("{tenant}{number}\n");
                for round in 1..=5 {
                    let script = format!("echo {tenant}{number} >> log; cat log");
                    assert_eq!(client.shell(&name, &script), line.repeat(round));
                }
            });
        }
    });
    assert_eq!(server.client("bob").get("/v1/tenant").is(200)["usage"]["running"], 4);
}
