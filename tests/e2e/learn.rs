//! `usrun policy learn`.

use crate::harness::{Execute, FileServer, Host};

scenarios!(
    a_refused_run_passes_under_what_was_learned,
    a_second_round_finds_the_port,
    what_was_hidden_stays_hidden
);

fn rules(host: &Host) -> Vec<String> {
    let json = host.usrun(&["policy", "show", "--json", "--policy", "../learned.toml"]).ok();
    let rules: Vec<serde_json::Value> = serde_json::from_str(&json).unwrap();
    let line = |rule: &serde_json::Value| format!("{} {}", rule["key"], rule["value"]);
    rules.iter().map(|rule| line(rule).replace('"', "")).collect()
}

fn learn(host: &Host) -> String {
    let policy = host.usrun(&["policy", "learn"]).ok();
    host.write("../learned.toml", &policy);
    policy
}

fn a_refused_run_passes_under_what_was_learned(host: &Host) {
    host.write("page", "page\n");
    host.write(host.home.join("notes/needed"), "needed\n");
    host.write(host.home.join("notes/other"), "other\n");
    host.write(host.home.join(".ssh/id_rsa"), "dummy\n");
    let elsewhere = host.write(host.home.join("elsewhere/file"), "").with_file_name("");
    let (server, other) = (FileServer::start(&host.project), FileServer::start(&host.project));
    let port = server.port;
    let script = format!(
        "cat ~/.ssh/id_rsa || true
         cat ~/notes/needed || failed=1; curl -s http://site.test:{port}/page || failed=1
         exit ${{failed-0}}"
    );
    let hosts = ["--add-host=site.test:127.0.0.1", "--add-host=other.test:127.0.0.1"];
    host.sandboxed_command(&hosts, &script).env("OLDPWD", elsewhere).run().exits(1);
    assert!(learn(host).contains(".ssh/id_rsa, a credential"));
    assert_eq!(
        rules(host),
        [
            "files.show ~/notes/needed".to_owned(),
            "network.add_host site.test:127.0.0.1".to_owned(),
            format!("network.allow site.test:{port}"),
        ]
    );
    assert_eq!(host.sandboxed(&["--policy=../learned.toml"], &script).ok(), "needed\npage\n");

    let beyond = format!(
        "cat ~/notes/other || curl -s site.test:{} || curl -s other.test:{port} || echo refused",
        other.port
    );
    assert_eq!(host.sandboxed(&["--policy=../learned.toml", hosts[1]], &beyond).ok(), "refused\n");
    assert_eq!((server.connections(), other.connections()), (1, 0));
}

fn a_second_round_finds_the_port(host: &Host) {
    host.write("page", "page\n");
    let server = FileServer::start(&host.project);
    let rule = format!("site.test:{}", server.port);
    host.write("request", format!("url = {rule}/page"));
    host.sandboxed(&["--add-host=site.test:127.0.0.1"], "curl -sK request").exits(6);
    assert!(learn(host).contains("learn again"));
    host.sandboxed(&["--policy=../learned.toml"], "curl -sK request").exits(7);
    learn(host);
    assert_eq!(rules(host)[1..], [format!("network.allow {rule}")]);
    assert_eq!(host.sandboxed(&["--policy=../learned.toml"], "curl -sK request").ok(), "page\n");
}

fn what_was_hidden_stays_hidden(host: &Host) {
    host.write("keys/a.pem", "dummy");
    host.sandboxed(&["--hide", "*.pem"], "cat keys/a.pem").exits(1);
    learn(host);
    host.sandboxed(&["--policy=../learned.toml"], "cat keys/a.pem").exits(1);
}
