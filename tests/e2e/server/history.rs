//! Checkpoints, rewinds, forks and commits, while a command lives on.

use serde_json::json;

use super::Server;
use super::client::{BOX, bash, with};
use crate::harness::Host;

scenarios!(a_running_sandbox_is_rewound_forked_and_committed);

fn a_running_sandbox_is_rewound_forked_and_committed(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.client("ada");
    let post = |route, body| ada.post(&format!("{BOX}/{route}"), body);
    let create = |name| ada.post("/v1/sandboxes", json!({ "name": name, "project": "p" })).is(201);
    create("box");
    let survivor = ada.start(with(bash("read -r; cat one two"), "open_stdin", true));
    ada.shell("box", "echo good | tee one two");
    let good = post("checkpoints", json!({ "name": "good" })).is(201);
    assert_eq!(good["added"], 2);
    post("checkpoints", json!({ "name": "7" })).fails(400, "cannot name");

    ada.shell("box", "echo bad | tee one two three");
    let rewound = post("rewind", json!({ "to": "good" })).is(200);
    assert_eq!([&rewound["to"], &rewound["files"]], [&good["id"], &json!(3)]);
    assert_eq!(ada.shell("box", "cat *"), "good\ngood\n");
    post("rewind", json!({ "to": rewound["undo"], "paths": ["/workspace/two"] })).is(200);
    post("rewind", json!({ "to": "never" })).fails(404, "no checkpoint");
    post("rewind", json!({ "to": "good", "paths": ["../p"] })).fails(400, "only the project");

    post("fork", json!({ "name": "copy", "keep_running": true })).is(201);
    assert_eq!(ada.shell("copy", "cat *"), "good\nbad\n");
    ada.shell("box", "mkdir -m 0 closed");
    post("commit", json!({ "keep_running": true })).fails(409, "cannot list");
    ada.shell("box", "rmdir closed");
    let committed = post("commit", json!({ "keep_running": true })).is(200);
    assert_eq!(committed["applied"].as_array().unwrap().len(), 2);
    assert!(ada.changes("box").is_empty());
    create("later");
    assert_eq!(ada.shell("later", "cat *"), "good\nbad\n");
    ada.send("POST", &format!("{survivor}/input"), b"\n").is(204);
    assert_eq!(
        ada.get(&format!("{survivor}/output")).lines()[0]["data"].as_str().unwrap()[..4],
        *"good"
    );

    // Earlier checkpoints leaned on the files that the commit has replaced.
    post("rewind", json!({ "to": "good" })).is(404);
    let last = post("checkpoints", json!({})).is(201);
    ada.shell("box", "rm one");
    ada.ask("POST", "stop").is(200);
    let listed = ada.ask("GET", "checkpoints").is(200);
    assert!(listed["checkpoints"].as_array().unwrap().contains(&last), "{listed}");
    post("rewind", json!({ "to": last["id"] })).is(200);
    assert_eq!(ada.shell("box", "cat *"), "good\nbad\n");
    ada.ask("POST", "discard").is(204);
    post("checkpoints", json!({})).fails(409, "run a command first");
}
