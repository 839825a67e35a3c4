//! Expiry, draining, and what is left after a kill.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::client::{BOX, Client, bash, with};
use super::{MONITOR, Server, TENANTS};
use crate::harness::{Host, child_of, eventually};

scenarios!(
    a_killed_server_leaves_no_guest_and_loses_no_change,
    a_dead_worker_or_sentry_is_replaced,
    sigterm_lets_commands_finish,
    the_drain_has_an_end,
    idle_sandboxes_stop_and_old_ones_go,
);

/// Starts a process that ignores signals and has left its session. A guest's pid is the host's.
fn daemon(client: &Client, sandbox: &str) -> String {
    let pid =
        client.shell(sandbox, "trap '' TERM HUP; setsid sleep 600 & echo $!").trim().to_owned();
    assert!(is_alive(&pid));
    pid
}

fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn a_killed_server_leaves_no_guest_and_loses_no_change(host: &Host) {
    let server = Server::start(host, "");
    let mut processes = Vec::new();
    for tenant in TENANTS {
        let client = server.client(tenant);
        for name in ["one", "two"] {
            client.post("/v1/sandboxes", json!({ "name": name, "env": { "KEPT": name } })).is(201);
            processes.push(daemon(&client, name));
            client.shell(name, &format!("echo text > {tenant}-{name}"));
        }
        processes.push(server.worker(tenant).to_string());
    }
    server.process.signal(Signal::SIGKILL);
    eventually("every process is gone", || !processes.iter().any(|pid| is_alive(pid)));
    drop(server);

    let server = Server::start(host, "");
    for tenant in TENANTS {
        let client = server.client(tenant);
        let listed = client.get("/v1/sandboxes").is(200);
        for (index, name) in ["one", "two"].into_iter().enumerate() {
            let sandbox = &listed["sandboxes"][index];
            assert!(sandbox["name"] == name && sandbox["state"] == "stopped", "{listed}");
            assert_eq!(client.changes(name), [format!("added {tenant}-{name}")]);
            assert_eq!(client.shell(name, "cat *; echo $KEPT"), format!("text\n{name}\n"));
        }
    }
}

fn a_dead_worker_or_sentry_is_replaced(host: &Host) {
    let server = Server::start(host, "");
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    bob.post("/v1/sandboxes", json!({ "name": "box" })).is(201);
    let bystander = daemon(&bob, "box");
    ada.shell("box", "echo kept > file");
    let victims: [&dyn Fn() -> Pid; 2] =
        [&|| child_of(server.worker("ada")), &|| server.worker("ada")];
    for victim in victims {
        let guest = daemon(&ada, "box");
        kill(victim(), Signal::SIGKILL).unwrap();
        eventually("its guest is gone", || !is_alive(&guest));
        eventually("it works again", || ada.ask("GET", "file?path=file").text() == "kept\n");
    }
    assert!(is_alive(&bystander));
    let metrics = server.client(MONITOR).get("/metrics").text();
    assert!(metrics.contains("usrun_worker_restarts_total{tenant=\"ada\"} 1\n"), "{metrics}");
}

fn sigterm_lets_commands_finish(host: &Host) {
    let server = Server::start(host, "drain = '10m'");
    let ada = server.with_sandbox();
    let guest = daemon(&ada, "box");
    let command = ada.start(with(bash("echo ready; cat > file; echo done"), "open_stdin", true));
    let follower = ada.follow(&format!("{command}/output"));
    follower.wait_for("ready");
    server.process.signal(Signal::SIGTERM);
    eventually("commands are refused", || ada.post(&format!("{BOX}/run"), bash("")).status == 503);
    ada.get("/healthz").fails(503, "shutting down");
    ada.post("/v1/sandboxes", json!({})).is(503);
    ada.send("POST", &format!("{command}/input?close=true"), b"last words").is(204);
    let output = follower.finish().ok();
    assert!(output.contains("done") && output.contains(r#""code":0"#), "{output}");
    server.process.finish().ok();
    assert!(!is_alive(&guest) && !host.root.join("socket").exists());

    let server = Server::start(host, "");
    assert_eq!(server.client("ada").ask("GET", "file?path=file").text(), "last words");
}

fn the_drain_has_an_end(host: &Host) {
    let server = Server::start(host, "drain = '1s'");
    let ada = server.with_sandbox();
    let follower = ada.follow(&format!("{}/output", ada.start(bash("echo ready; sleep 600"))));
    follower.wait_for("ready");
    server.process.signal(Signal::SIGTERM);
    server.process.finish().ok();
    assert!(follower.finish().ok().contains(r#""code":null"#));
}

fn idle_sandboxes_stop_and_old_ones_go(host: &Host) {
    let server = Server::start(host, "defaults.idle = '1s'");
    let ada = server.with_sandbox();
    let state = |client: &Client, name| {
        client.get(&format!("/v1/sandboxes/{name}")).is(200)["state"].take()
    };
    ada.start(bash("sleep 600"));
    ada.post("/v1/sandboxes", json!({ "name": "idle" })).is(201);
    let guest = ada.shell("idle", "echo kept > file; sleep 600 & echo $!");
    eventually("it stops", || state(&ada, "idle") == "stopped" && !is_alive(guest.trim()));
    assert_eq!(state(&ada, "box"), "running");
    assert_eq!(ada.shell("idle", "cat file"), "kept\n");
    drop(server);

    let server = Server::with_policy(host, "limits.timeout = '1s'");
    let ada = server.client("ada");
    assert!(ada.run("box", bash("sleep 600"))["exit"]["code"].is_null());
    drop(server);

    let server = Server::start(host, "defaults.keep = '1s'");
    let ada = server.client("ada");
    eventually("they are deleted", || ada.get("/v1/sandboxes").is(200)["sandboxes"] == json!([]));
}
