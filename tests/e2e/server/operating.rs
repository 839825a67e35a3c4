//! The operator's side: the configuration, TLS and metrics.

use serde_json::json;

use super::{MONITOR, Server, configure, digest_of, token_of};
use crate::harness::{Execute, Host};

scenarios!(
    tcp_comes_with_tls,
    a_connection_is_kept_or_said_to_close,
    metrics_count_each_tenant,
    a_faulty_configuration_is_explained,
    the_kubernetes_configuration_serves
);

fn tcp_comes_with_tls(host: &Host) {
    host.native(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server \
         -addext subjectAltName=IP:127.0.0.1 -keyout ../key.pem -out ../certificate.pem",
    )
    .ok();
    configure(host, "tls = { certificate = 'certificate.pem', key = 'key.pem' }");
    let server = Server::launch(host, "--listen 127.0.0.1:0 --url https://pod-1.example:8443/");
    let ada = server.with_sandbox();
    assert_eq!(ada.shell("box", "echo encrypted"), "encrypted\n");
    let url = "https://pod-1.example:8443/v1/sandboxes/box";
    assert_eq!(ada.get("/v1/sandboxes/box").is(200)["url"], url);
    let plain = format!("curl -s {}/healthz", server.address.replace("https", "http"));
    assert_ne!(host.native(&plain).code, 0);
}

fn a_connection_is_kept_or_said_to_close(host: &Host) {
    let server = Server::start(host, "");
    let head = |path, options: &[&str]| {
        server
            .client("ada")
            .curl("POST", path)
            .args(["--include", "--data", "{}"])
            .args(options)
            .run()
            .ok()
    };
    assert!(!head("/v1/sandboxes", &[]).contains("connection: close"));
    let early = head("/v1/sandboxes/missing/run", &["--header", "Content-Length: 9"]);
    assert!(early.contains("404") && early.contains("connection: close"), "{early}");
}

fn metrics_count_each_tenant(host: &Host) {
    let server = Server::start(host, "defaults.max_running = 7");
    let ada = server.with_sandbox();
    ada.post("/v1/sandboxes", json!({ "name": "box" })).is(409);
    server.client("nobody").get("/metrics").is(401);
    let all = server.client(MONITOR).get("/metrics").text();
    for line in [
        "# TYPE usrun_requests_total counter",
        r#"usrun_requests_total{tenant="ada",status="409"} 1"#,
        r#"usrun_requests_total{tenant="",status="401"} 1"#,
        r#"usrun_request_seconds_bucket{tenant="ada",le="+Inf"} 2"#,
        r#"usrun_usage{tenant="ada",resource="running"} 1"#,
        r#"usrun_quota{tenant="bob",resource="running"} 7"#,
    ] {
        assert!(all.lines().any(|found| found == line), "{line} is missing from {all}");
    }
    let own = ada.get("/metrics").text();
    assert!(own.contains("\"ada\"") && !own.contains("\"bob\""), "{own}");
}

fn a_faulty_configuration_is_explained(host: &Host) {
    let serve = |listen| {
        let mut command = host.usrun_command(&["serve", "--config", "../server.toml"]);
        command.args(["--listen", listen]).run().exits(125)
    };
    let token = token_of("eve");
    let tenant = format!("[tenants.eve]\ntoken_sha256 = ['{}']", digest_of(host, "eve"));
    let start = "version = 1\nstate = 'served'";
    host.write("../persist.toml", "files.persist = ['/etc']");
    for (text, words) in [
        (start.to_owned(), "never listens without authentication"),
        (format!("{start}\n[tenants.eve]"), "token_sha256 is missing"),
        (format!("{start}\n[tenants.eve]\ntoken_sha256 = ['{token}']"), "toml:4: expected the 64"),
        (format!("{start}\n[tenants.eve]\ntoken_sha256 = '{token}'"), "expected a list"),
        (format!("{start}\n{tenant}\n{}", tenant.replace("eve", "twin")), "listed twice"),
        (format!("{start}\n{tenant}\nmax_runing = 1"), "unknown field `max_runing`"),
        (format!("{start}\n{tenant}\npolicy = 'persist.toml'"), "files.persist: a server's policy"),
        (format!("{start}\n{tenant}\ntemplates.all = '.'"), "would see the state folder"),
        (format!("version = 1\nstate = '/usr/lib/usrun-test'\n{tenant}"), "through /usr"),
        ("version = 2".to_owned(), "newer usrun"),
    ] {
        host.write("../server.toml", text);
        assert!(!serve("unix:../socket").says(words).stderr.contains(&token));
    }
    configure(host, "");
    serve("127.0.0.1:0").says("[tls]");
    let server = Server::start(host, "");
    serve("unix:../socket").says("another server");
    server.client("ada").get("/healthz").is(200);
}

fn the_kubernetes_configuration_serves(host: &Host) {
    let config = include_str!("../../../deploy/kubernetes/server.toml");
    let config = config.replace("/var/lib/usrun", "served");
    host.write("../server.toml", config.replace("REPLACE", &digest_of(host, "ada")));
    host.write("../policy.toml", include_str!("../../../deploy/kubernetes/policy.toml"));
    let server = Server::launch(host, "--listen unix:../socket");
    let tenant = server.client("ada").get("/v1/tenant").is(200);
    assert!(tenant["quota"]["running"] == 8 && tenant["limits"]["memory"] == 1 << 30, "{tenant}");
}
