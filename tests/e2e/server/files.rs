//! Files in and out, and the changes that they make.

use serde_json::json;

use super::Server;
use super::client::BOX;
use crate::harness::Host;

scenarios!(
    files_are_those_that_the_guest_sees,
    files_work_on_an_image_without_programs,
    changes_come_as_a_list_a_patch_and_a_tar,
    commit_fork_and_discard,
    a_commit_stays_in_the_project,
    a_hidden_file_stays_out_of_the_changes,
    a_redacted_credential_stays_out_of_the_patch,
);

const TEMPLATE: &str = "defaults.templates.app = 'project'";

fn file(query: &str) -> String {
    format!("{BOX}/file?path={query}")
}

fn files_are_those_that_the_guest_sees(host: &Host) {
    let server = Server::with_policy(host, "limits.disk = '8M'");
    let ada = server.with_sandbox();
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    ada.send("PUT", &file("a/b%20c/data"), &bytes).is(204);
    ada.send("PUT", &file("/tmp/tool&mode=755"), b"#!/bin/sh\nstat -c %s,%a a/b*/data").is(204);
    assert_eq!(ada.shell("box", "/tmp/tool; ln -s 'b c' a/link; mkfifo a/pipe"), "3145728,644\n");
    ada.send("PUT", &file("a/link/data"), &vec![0; 9 << 20]).fails(413, "8.0 MiB");
    assert!(ada.get(&file("a/link/data")).body == bytes);
    ada.send("PUT", &file("a/empty"), b"").is(204);
    assert_eq!((ada.get(&file("a/empty")).status, ada.get(&file("a/empty")).body), (200, vec![]));

    let entries = [("b c", "directory"), ("empty", "file"), ("link", "symlink"), ("pipe", "other")];
    ada.shell("box", "echo 12345 > a/empty; chmod 640 a/empty; touch -d @86400.25 a/empty");
    let listed = ada.ask("GET", "folder?path=a").is(200)["entries"].take();
    let kinds = listed.as_array().unwrap().iter().map(|one| [&one["name"], &one["kind"]]);
    assert_eq!(json!(Vec::from_iter(kinds)), json!(entries));
    let details = ["size", "mode", "modified"].map(|field| &listed[1][field]);
    assert_eq!(json!(details), json!([6, "640", "1970-01-02T00:00:00.250Z"]));
    assert_eq!(listed[2]["target"], "b c");
    ada.shell("box", "touch -d @-5 /tmp/tool");
    ada.ask("GET", "folder?path=/tmp").is(200);
    ada.get(&file("missing")).fails(404, "No such file");
    ada.get(&file("a")).fails(409, "Is a directory");
    for special in ["a/pipe", "/dev/zero"] {
        ada.get(&file(special)).fails(409, "Not a regular file");
    }
    ada.delete(&file("a")).fails(409, "not empty");
    for path in ["a/b%20c/data", "a/b%20c", "a/link", "a/pipe"] {
        ada.delete(&file(path)).is(204);
    }
    assert_eq!(ada.changes("box"), ["added a/empty"]);
}

fn files_work_on_an_image_without_programs(host: &Host) {
    host.write("../image/etc/origin", "image");
    host.native("ln -s /etc/origin ../image/link");
    let server = Server::start(host, "defaults.images.default = 'image'");
    let ada = server.with_sandbox();
    assert_eq!(ada.get(BOX).is(200)["image"], "default");
    assert_eq!(ada.run("box", json!({ "args": ["sh"] }))["exit"]["code"], 127);
    assert_eq!(ada.get(&file("/link")).text(), "image");
    ada.get(&file("/usr/bin/env")).is(404);
    ada.send("PUT", &file("new/file"), b"text").is(204);
    ada.ask("POST", "stop").is(200);
    assert_eq!(ada.get(&file("new/file")).text(), "text");
    assert_eq!(ada.ask("GET", "folder?path=new").is(200)["entries"][0]["name"], "file");
    assert_eq!(ada.ask("POST", "commit").is(200)["applied"][0]["path"], "new/file");
    ada.post("/v1/sandboxes", json!({ "image": "/" })).fails(404, "no image");
}

fn changes_come_as_a_list_a_patch_and_a_tar(host: &Host) {
    for path in ["edited", "moved", "gone/file", "kept"] {
        host.write(path, format!("{path}\n"));
    }
    let server = Server::start(host, TEMPLATE);
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "template": "app" })).is(201);
    let script = "echo more >> edited; mv moved there; rm -r gone; ln -s kept link; mkdir new
        printf '\\0' > new/tool; chmod +x new/tool; echo outside > /tmp/file";
    ada.shell("box", script);
    let expected =
        ["modified edited", "deleted gone/file", "added link", "added new/tool", "renamed there"];
    assert_eq!(ada.changes("box"), expected);

    host.write("../changes.patch", ada.ask("GET", "changes.patch").body);
    host.write("../changes.tar", ada.ask("GET", "changes.tar").body);
    let survey = "find . -printf '%p %y %m %l\\n' | sort; cat edited there new/tool";
    assert_eq!(
        host.native(&format!("git apply ../changes.patch; {survey}")).ok(),
        ada.shell("box", survey)
    );
    let unpack =
        "mkdir ../layer; cd ../layer; tar xvf ../changes.tar; cat edited there; test -x new/tool";
    let listed = "edited\n.wh.gone\nlink\nnew\nnew/tool\n.wh.moved\nthere\nedited\nmore\nmoved\n";
    assert_eq!(host.native(unpack).ok(), listed);
}

fn commit_fork_and_discard(host: &Host) {
    host.write("file", "template\n");
    let server = Server::start(host, TEMPLATE);
    let ada = server.client("ada");
    let create = |name| {
        ada.post("/v1/sandboxes", json!({ "name": name, "project": "app", "template": "app" }))
    };
    create("box").is(201);
    create("box").fails(409, "taken");
    ada.shell("box", "echo first > file; echo x > .envrc");
    let sleeper = ada.start(json!({ "args": ["sleep", "600"] }));
    ada.ask("POST", "commit").fails(409, "commands are running");
    ada.ask("POST", "stop").is(200);
    assert_ne!(ada.exit_of(&sleeper)["code"], 0);
    assert_eq!(
        ada.post(&format!("{BOX}/fork"), json!({ "name": "copy" })).is(201)["state"],
        "stopped"
    );
    assert_eq!(ada.shell("copy", "cat file; echo second > file"), "first\n");

    let committed = ada.ask("POST", "commit").is(200);
    assert!(
        committed["applied"][0]["path"] == "file" && committed["remaining"][0]["hold"] == "envrc"
    );
    assert_eq!(
        ada.post(&format!("{BOX}/commit"), json!({ "held": true })).is(200)["remaining"],
        json!([])
    );
    create("later").is(201);
    assert_eq!(ada.shell("later", "cat file .envrc"), "first\nx\n");
    ada.post("/v1/sandboxes/copy/commit", json!({})).fails(409, "changed on the host");
    ada.post("/v1/sandboxes/copy/commit", json!({ "force": true })).is(200);

    ada.shell("box", "echo third > file");
    ada.ask("POST", "discard").is(204);
    assert!(ada.changes("box").is_empty());
    assert_eq!(ada.shell("box", "cat file"), "second\n");
    assert_eq!(host.read("file").unwrap(), "template\n");

    ada.delete("/v1/projects/app").fails(409, "delete them first");
    for name in ["box", "copy", "later"] {
        ada.delete(&format!("/v1/sandboxes/{name}")).is(204);
    }
    assert_eq!(ada.get("/v1/projects").is(200)["projects"], json!(["app"]));
    ada.delete("/v1/projects/app").is(204);
    assert_eq!(
        host.native("cd ../served/tenants/ada; find projects sandboxes state/overlays -mindepth 1")
            .ok(),
        ""
    );
}

fn a_commit_stays_in_the_project(host: &Host) {
    let shared =
        host.write("../offered/file", "operator's").parent().unwrap().canonicalize().unwrap();
    host.native("chmod -R a+rwX ../offered");
    let shared = shared.to_str().unwrap();
    let server = Server::with_policy(host, &format!("files.show = ['{shared}']"));
    let ada = server.with_sandbox();
    let commit = || ada.post(&format!("{BOX}/commit"), json!({ "held": true, "force": true }));
    ada.shell("box", &format!("echo new > {shared}/new; ln -s {shared} link; echo up > ../up"));
    assert_eq!(commit().is(200)["applied"].as_array().unwrap().len(), 1);
    ada.shell("box", "rm link; mkdir link; echo own > link/new");
    commit().is(200);
    ada.shell("box", "mkdir -m 0 closed");
    commit().fails(409, "cannot list");
    ada.shell("box", &format!("rmdir closed; mv {shared}/file stolen"));
    commit().fails(409, "outside the project");
    assert_eq!(host.native("ls ../offered; find ../served -name up").ok(), "file\n");
}

fn a_hidden_file_stays_out_of_the_changes(host: &Host) {
    host.write(".env", "KEY=dummy-of-the-template\n");
    let server = Server::start(host, TEMPLATE);
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "template": "app" })).is(201);
    ada.get(&file(".env")).is(404);
    ada.shell("box", "echo own > .env");
    for form in ["changes.patch", "changes.tar"] {
        let text = ada.ask("GET", form).text();
        assert!(text.contains("own\n") && !text.contains("dummy"), "{text}");
    }
}

fn a_redacted_credential_stays_out_of_the_patch(host: &Host) {
    for name in [".npmrc", "sub/.npmrc"] {
        host.write(name, "//registry.test/:_authToken=dummy-token\n");
    }
    let server = Server::start(host, TEMPLATE);
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "template": "app" })).is(201);
    ada.shell("box", "echo a=b >> .npmrc; mv sub/.npmrc moved; echo other > new");
    for form in ["patch", "tar"] {
        let text = ada.ask("GET", &format!("changes.{form}")).body;
        let text = String::from_utf8_lossy(&text);
        assert!(text.contains("other") && !text.contains("dummy-token"), "{text}");
    }
}
