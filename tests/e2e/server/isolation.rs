//! What a tenant cannot see, widen or use up.

use serde_json::{Value, json};

use super::client::{BOX, bash};
use super::{OPERATORS_SECRET, Server, TENANTS, token_of};
use crate::harness::{Execute, FileServer, Host, User, eventually};

scenarios!(
    a_guest_sees_nothing_of_the_server_or_of_others,
    a_project_cannot_be_made_to_lead_elsewhere,
    a_tenant_narrows_the_policy_and_cannot_widen_it,
    a_policy_can_isolate_the_sandboxes_of_one_project,
    questions_are_listed_and_answered,
    a_runaway_stops_at_its_quota,
    storage_and_requests_have_quotas,
    no_file_of_a_tenants_is_read_whole,
    a_tenants_repository_is_read_only_in_a_sandbox,
);

fn a_guest_sees_nothing_of_the_server_or_of_others(host: &Host) {
    let (diary, config) = (host.write("../home/diary", "x"), host.root.join("server.toml"));
    let server = Server::start(host, "");
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    ada.shell("box", "echo private > file");
    ada.ask("POST", "commit").is(200);
    let theirs = format!("{}/file", ada.get(BOX).is(200)["workdir"].as_str().unwrap());
    // The command line shows what such variables name.
    let root = host.root.to_str().unwrap();
    let env = json!({ "SSL_CERT_FILE": theirs, "PATH": format!("/usr/bin:/bin:{root}/home") });
    bob.post("/v1/sandboxes", json!({ "name": "box", "env": env })).is(201);

    for path in [&theirs, diary.to_str().unwrap(), config.to_str().unwrap(), "../../lock"] {
        bob.shell("box", &format!("[ ! -e {path} ]; ln -sf {path} link"));
        bob.ask("GET", &format!("file?path={path}")).is(404);
        bob.ask("GET", "file?path=link").is(404);
    }
    assert_eq!(bob.shell("box", "ls ../../..; ls -A ~"), "bob\n");
    let seen = bob.shell("box", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true");
    assert!(seen.contains("LANG=") && !seen.contains(OPERATORS_SECRET) && !seen.contains("dummy"));
    let log = bob.ask("GET", "audit").lines();
    assert!(log.iter().all(|event| event["event"] != "refuse_file"), "the log says what exists");

    let worker = std::fs::read(format!("/proc/{}/environ", server.worker("bob"))).unwrap();
    assert!(!String::from_utf8_lossy(&worker).contains(OPERATORS_SECRET));
    let said = server.process.wait_for("/audit");
    assert!(TENANTS.iter().all(|name| !said.contains(&token_of(name))), "{said}");
}

fn a_project_cannot_be_made_to_lead_elsewhere(host: &Host) {
    let server = Server::start(host, "");
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    ada.shell("box", "echo private > file");
    ada.ask("POST", "commit").is(200);
    let theirs = ada.get(BOX).is(200)["workdir"].take();
    bob.post("/v1/sandboxes", json!({ "name": "box", "project": "own" })).is(201);
    for replace in [format!("ln -s {theirs} $p"), "touch $p".to_owned(), "true".to_owned()] {
        bob.shell("box", &format!("p=$(pwd -P); cd /; rmdir $p; {replace}"));
        bob.ask("POST", "commit").fails(409, "the project's own folder");
        bob.ask("POST", "discard").is(204);
    }
    assert_eq!(bob.shell("box", "ls -A"), "");

    bob.shell("box", "git init -q ../elsewhere; touch unreadable; chmod 0 unreadable");
    bob.ask("POST", "commit").fails(409, "cannot read");
    bob.shell("box", "chmod 600 unreadable");
    let committed = bob.post(&format!("{BOX}/commit"), json!({ "held": true })).is(200);
    assert_eq!(committed["applied"][0]["path"], "unreadable");
    assert_eq!(bob.shell("box", "ls .."), "elsewhere\nown\n");
}

fn a_policy_can_isolate_the_sandboxes_of_one_project(host: &Host) {
    let server = Server::with_policy(host, "files.isolate = true");
    let ada = server.client("ada");
    let create = |name| ada.post("/v1/sandboxes", json!({ "name": name, "project": "p" })).is(201);
    for name in ["box", "other"] {
        create(name);
        ada.shell(name, &format!("touch by-{name}"));
    }
    ada.ask("POST", "commit").is(200);
    ada.post("/v1/sandboxes/other/commit", json!({})).is(200);
    assert_eq!([ada.shell("box", "ls"), ada.shell("other", "ls")], ["by-box\n", "by-other\n"]);
    create("later");
    assert_eq!(ada.shell("later", "ls"), "by-box\nby-other\n");
}

/// Whoever is not root checks instead that the server makes no use of other uids.
#[test]
fn under_root_each_tenant_keeps_a_uid_of_its_own() {
    let host = &Host::new(User::Invoking);
    let identities = |server: &Server, order: [&str; 2]| {
        order.map(|name| {
            let client = server.client(name);
            let sandbox = client.post("/v1/sandboxes", json!({})).is(201)["name"].take();
            let pid = client.shell(sandbox.as_str().unwrap(), "sleep 600 & echo $!");
            let status = std::fs::read_to_string(format!("/proc/{}/status", pid.trim())).unwrap();
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            let uids: Vec<u32> = field("Uid:").split_whitespace().flat_map(str::parse).collect();
            assert_eq!(uids, [uids[0]; 4]);
            if host.is_root() {
                assert_eq!([field("Gid:"), field("Groups:").trim()], [field("Uid:"), ""]);
            }
            uids[0]
        })
    };
    let own = nix::unistd::geteuid().as_raw();
    let expected = if host.is_root() { [50_000, 50_001] } else { [own; 2] };
    let server = Server::start(host, "first_uid = 50000");
    assert_eq!(identities(&server, TENANTS), expected);
    drop(server);
    let newcomer = format!("tenants.aaron.token_sha256 = ['{}']", super::digest_of(host, "aaron"));
    let server = Server::start(host, &format!("first_uid = 50000\n{newcomer}"));
    let expected = if host.is_root() { [50_000, 50_002] } else { [own; 2] };
    assert_eq!(identities(&server, ["ada", "aaron"]), expected);
}

fn a_tenant_narrows_the_policy_and_cannot_widen_it(host: &Host) {
    host.write("page", "page\n");
    let site = FileServer::start(&host.project);
    let [one, two, other] =
        ["one", "two", "other"].map(|name| format!("{name}.test:{}", site.port));
    let policy = format!(
        "network.allow = ['{one}', '{two}']\nnetwork.secrets = ['OPERATORS_KEY@api.test']
        network.add_host = ['one.test:127.0.0.1', 'two.test:127.0.0.1', 'other.test:127.0.0.1']
        limits.memory = '1G'\nenv.set.GREETING = 'hello'"
    );
    let server = Server::with_policy(host, &policy);
    let ada = server.client("ada");
    let reach = |request: Value| {
        let sandbox = ada.post("/v1/sandboxes", request).is(201)["name"].take();
        let script =
            format!("for site in {one} {two} {other}; do curl -s $site/page || echo no; done");
        ada.shell(sandbox.as_str().unwrap(), &script)
    };
    assert_eq!(reach(json!({ "name": "box" })), "page\npage\nno\n");
    assert_eq!(reach(json!({ "allow_net": [two.to_uppercase()] })), "no\npage\nno\n");
    assert_eq!(reach(json!({ "deny_net": ["two.test"] })), "page\nno\nno\n");
    assert_eq!(
        ada.shell("box", "echo $GREETING $OPERATORS_KEY"),
        "hello usrun-placeholder-OPERATORS_KEY-only\n"
    );
    for wider in [
        json!({ "allow_net": [other] }),
        json!({ "allow_net": ["*.test:*"] }),
        json!({ "ask": true }),
        json!({ "limits": { "memory": (1 << 30) + 1 } }),
        json!({ "limits": { "pids": 1025 } }),
    ] {
        ada.post("/v1/sandboxes", wider).fails(403, "operator's policy");
    }
    ada.post("/v1/sandboxes", json!({ "template": "/etc" })).fails(404, "no template");

    // A sandbox from before gives way to a tighter policy.
    ada.post(
        "/v1/sandboxes",
        json!({ "name": "old", "allow_net": [one], "limits": { "pids": 99 } }),
    )
    .is(201);
    drop(server);
    let server =
        Server::with_policy(host, "network.add_host = ['one.test:127.0.0.1']\nlimits.pids = 9");
    let ada = server.client("ada");
    assert_eq!(ada.shell("old", &format!("curl -s {one}/page || echo no")), "no\n");
    assert_eq!(ada.get("/v1/sandboxes/old").is(200)["limits"]["pids"], 9);
}

fn questions_are_listed_and_answered(host: &Host) {
    host.write("page", "page\n");
    let site = FileServer::start(&host.project);
    let policy =
        "network.ask = true\nnetwork.add_host = ['yes.test:127.0.0.1', 'no.test:127.0.0.1']";
    let server = Server::with_policy(host, policy);
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "ask": true })).is(201);
    let log = ada.follow(&format!("{BOX}/audit?follow=true"));
    for (name, answer, code) in [("yes", "run", 0), ("no", "no", 7)] {
        let destination = format!("{name}.test:{}", site.port);
        let command = ada.start(json!({ "args": ["curl", "-s", format!("{destination}/page")] }));
        let first = || ada.ask("GET", "questions").is(200)["questions"][0].clone();
        eventually("a question comes", || first()["destination"] == destination);
        let question = format!("{BOX}/questions/{}", first()["id"].as_str().unwrap());
        ada.post(&question, json!({ "answer": answer })).is(204);
        ada.post(&question, json!({ "answer": answer })).is(404);
        assert_eq!(ada.exit_of(&command)["code"], code);
        log.wait_for(&format!(r#""answer":"{answer}""#));
    }
    // The server's own loopback is not the tenant's to open.
    let direct = ada.run("box", bash(&format!("curl -s -m 30 127.0.0.1:{}/page", site.port)));
    assert_eq!((&direct["exit"]["code"], site.connections()), (&json!(7), 1));
    ada.ask("POST", "stop").is(200);
    assert!(log.finish().ok().lines().last().unwrap().contains(r#""event":"end""#));

    let runs =
        || ada.ask("GET", "audit").lines().iter().filter(|one| one["event"] == "start").count();
    ada.shell("box", "");
    assert_eq!(runs(), 2);
    ada.delete(BOX).is(204);
    server.with_sandbox();
    assert_eq!(runs(), 1);
}

fn a_runaway_stops_at_its_quota(host: &Host) {
    host.write("../policy.toml", "limits = { pids = 12, memory = '64M', disk = '4M' }");
    let terms = "policy = 'policy.toml', max_sandboxes = 3, max_running = 2, max_commands = 2";
    let server = Server::start(host, &format!("defaults = {{ {terms} }}"));
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    let create = |name| ada.post("/v1/sandboxes", json!({ "name": name }));
    create("second").is(201);
    create("third").fails(429, "2 sandboxes at once");
    ada.post("/v1/sandboxes/second/stop", json!({})).is(200);
    create("third").is(201);
    create("fourth").fails(429, "3 sandboxes");
    ada.post("/v1/sandboxes/second/run", bash("")).fails(429, "at once");

    let hog = ("head -c 500M /dev/zero | tail", "memory");
    for (script, limit) in [hog, hog, ("head -c 6M /dev/zero > big; sleep 600", "disk")] {
        let exit = &ada.run("third", bash(script))["exit"];
        assert!(exit["code"] != 0 && exit["killed_by"] == limit, "{exit}");
    }
    ada.run("third", json!({ "args": ["sh", "-c", "for n in $(seq 40); do sleep 600 & done"] }));
    assert_eq!(
        ada.get("/v1/sandboxes/third").is(200)["limits_reached"],
        json!(["memory", "disk", "pids"])
    );
    let sleepers = [0; 2].map(|_| ada.start(bash("sleep 600")));
    ada.post(&format!("{BOX}/run"), bash("")).fails(429, "all 2 of your commands");

    bob.post("/v1/sandboxes", json!({ "name": "box" })).is(201);
    assert_eq!(bob.shell("box", "echo unharmed"), "unharmed\n");
    ada.post(&format!("{}/signal", sleepers[0]), json!({ "signal": "KILL" })).is(204);
    ada.exit_of(&sleepers[0]);
    ada.shell("box", "");
}

fn storage_and_requests_have_quotas(host: &Host) {
    let server = Server::start(host, "defaults = { max_storage = '2M', max_requests = 3 }");
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    ada.shell("box", "head -c 3M /dev/zero > big");
    ada.ask("POST", "fork").fails(429, "may store 2.0 MiB");
    ada.post("/v1/sandboxes", json!({})).is(429);
    ada.send("PUT", &format!("{BOX}/file?path=more"), b"x").is(429);
    ada.ask("POST", "discard").is(204);
    ada.shell("box", "");

    let mut followers = Vec::new();
    eventually("the quota is reached", || {
        followers.push(ada.curl("GET", &format!("{BOX}/audit?follow=true")).start());
        followers.last().unwrap().wait_for("{").contains("all 3 of your requests")
    });
    bob.get("/v1/tenant").is(200);
    drop(followers);
    eventually("clients that left free their places", || ada.get("/v1/tenant").status == 200);
}

fn no_file_of_a_tenants_is_read_whole(host: &Host) {
    let files = "config index HEAD commondir packed-refs logs/HEAD info/exclude refs/heads/main";
    let files =
        format!("$(printf '.git/%s ' {files}) .gitignore .gitmodules package.json .env sub/.git");
    host.native(&format!(
        "git init -q; mkdir -p sub .git/logs; touch old; git add old; echo old > .git/info/exclude
         rm -f {files}; touch {files}"
    ))
    .ok();
    let server = Server::start(host, "defaults.templates.app = 'project'");
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "template": "app", "project": "p" })).is(201);
    // As an earlier commit could have left them.
    host.native(&format!("cd \"$(find ../served -type d -name p)\"; truncate -s 400M {files}"))
        .ok();
    ada.ask("POST", "stop").is(200);
    ada.shell(
        "box",
        "echo x > old; touch new .git/hooks/pre-push sub/new; truncate -s 500M .git/index",
    );
    ada.ask("GET", "changes").is(200);
    ada.post(&format!("{BOX}/commit"), json!({ "held": true }));
    ada.shell("box", "test -e new");
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.worker("ada"))).unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(peak.parse::<u64>().unwrap() < 200 << 10, "the worker took {peak} KiB");
}

fn a_tenants_repository_is_read_only_in_a_sandbox(host: &Host) {
    // Git cannot read this repository wherever it can see the file that its settings include.
    let included = host.write("../faulty", "not a setting");
    host.native(&format!(
        "git init -q; echo A=1 | tee .env .env.local; git add .env; git config include.path {included:?}"
    ))
    .ok();
    let server = Server::start(host, "defaults.templates.app = 'project'");
    let ada = server.client("ada");
    ada.post("/v1/sandboxes", json!({ "name": "box", "template": "app" })).is(201);
    assert_eq!(ada.shell("box", "ls -d .env*"), ".env\n");
}
