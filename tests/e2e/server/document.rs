//! The OpenAPI document is the one that is served, and says what the server does.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::client::{Client, Reply, bash, with};
use super::{MONITOR, Server};
use crate::harness::{Host, User};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json");

static DOCUMENT: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&std::fs::read(PAGE).unwrap()).unwrap());

scenarios!(every_route_wants_its_tenants_token, hostile_requests_get_clear_refusals);

/// The method, path and description of each.
fn operations() -> impl Iterator<Item = (String, &'static str, &'static Value)> {
    DOCUMENT["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
        let methods = methods.as_object().unwrap().iter();
        methods.map(|(method, operation)| (method.to_uppercase(), path.as_str(), operation))
    })
}

fn resolved(part: &Value) -> &Value {
    part["$ref"].as_str().map_or(part, |link| DOCUMENT.pointer(&link[1..]).unwrap())
}

/// Stricter than JSON Schema: a field that the document does not name is a fault.
fn fits(value: &Value, schema: &Value) -> bool {
    let schema = resolved(schema);
    if let Some(choices) = schema["oneOf"].as_array().or(schema["anyOf"].as_array()) {
        return choices.iter().any(|choice| fits(value, choice));
    }
    let is = |kind| {
        schema["type"] == kind
            || schema["type"].as_array().is_some_and(|all| all.contains(&json!(kind)))
    };
    let mut required = schema["required"].as_array().into_iter().flatten();
    schema.get("const").is_none_or(|only| only == value)
        && schema["enum"].as_array().is_none_or(|all| all.contains(value))
        && match value {
            _ if *schema == true => true,
            Value::Null => is("null"),
            Value::Bool(_) => is("boolean"),
            Value::Number(number) => is("number") || is("integer") && !number.is_f64(),
            Value::String(_) => is("string"),
            Value::Array(all) => is("array") && all.iter().all(|one| fits(one, &schema["items"])),
            Value::Object(fields) => {
                required.all(|name| fields.contains_key(name.as_str().unwrap()))
                    && fields.iter().all(|(name, field)| fits(field, &schema["properties"][name]))
            }
        }
}

pub(super) fn check(method: &str, path: &str, media: &str, reply: &Reply) {
    let names: Vec<&str> = path.split('?').next().unwrap().split('/').collect();
    let matches = |template: &str| {
        template.split('/').count() == names.len()
            && template
                .split('/')
                .zip(&names)
                .all(|(one, name)| one == *name || one.starts_with('{'))
    };
    let context = format!("{method} {path}: {} {media} {:.500}", reply.status, reply.text());
    let Some((.., operation)) = operations().find(|one| one.0 == method && matches(one.1)) else {
        return assert!([401, 404, 405].contains(&reply.status), "undocumented: {context}");
    };
    let responses = &operation["responses"];
    let class = &responses[format!("{}XX", reply.status / 100)];
    let response = resolved(responses.get(reply.status.to_string()).unwrap_or(class));
    assert!(response.is_object() && reply.status != 500, "{context}");
    let schema = &response["content"][media.split(';').next().unwrap()]["schema"];
    assert_eq!(schema.is_null(), reply.status == 204, "{context}");
    if schema["format"] != "binary" {
        for line in reply.text().lines() {
            assert!(fits(&serde_json::from_str(line).unwrap(), schema), "{context}");
        }
    }
}

/// `USRUN_UPDATE_DOCS=1` rewrites the file.
#[test]
fn the_file_is_what_is_served() {
    let host = Host::new(User::Invoking);
    let server = Server::start(&host, "");
    let text = server.client("ada").curl("GET", "/v1/openapi.json").output().unwrap().stdout;
    let served: Value = serde_json::from_slice(&text).unwrap();
    if std::env::var_os("USRUN_UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, format!("{served:#}\n")).unwrap();
    }
    assert!(served == *DOCUMENT, "run this test with USRUN_UPDATE_DOCS=1");
}

/// Every operation with a path that names what `ada` has, and a body that suits it.
fn requests(ada: &Client) -> Vec<(String, String, &'static Value, String)> {
    ada.post("/v1/sandboxes", json!({ "name": "box", "project": "app" })).is(201);
    ada.shell("box", "echo private > file");
    let command = ada.start(with(bash("cat"), "open_stdin", true));
    let request = |(method, path, operation): (String, &str, &'static Value)| {
        let path = (path.replace("{sandbox}", "box").replace("{project}", "app"))
            .replace("{command}", command.rsplit('/').next().unwrap())
            .replace("{question}", "1")
            .replace("{port}", "1")
            .replace("{image}", "app");
        let body = match operation["operationId"].as_str().unwrap() {
            "runCommand" | "startCommand" => r#"{"args":["rm","file"]}"#,
            "sendSignal" => r#"{"signal":"KILL"}"#,
            "resizeTerminal" => r#"{"rows":1,"columns":1}"#,
            "pullImage" => r#"{"image":"0123456789ab"}"#,
            "rewindSandbox" => r#"{"to":"start"}"#,
            "answerQuestion" => r#"{"answer":"run"}"#,
            _ if operation["requestBody"].is_object() => "{}",
            _ => "",
        };
        (method, path, operation, body.to_owned())
    };
    operations().map(request).collect()
}

fn every_route_wants_its_tenants_token(host: &Host) {
    let server = Server::start(host, "");
    let (ada, bob, monitor) = (server.client("ada"), server.client("bob"), server.client(MONITOR));
    let strangers = [Client::new(host, &server.address, None), server.client("nobody")];
    for (method, path, operation, body) in requests(&ada) {
        let send =
            |client: &Client| client.send(&method, &format!("{path}?path=file"), body.as_bytes());
        let is_open = path == "/healthz";
        assert_eq!(is_open, operation["security"] == json!([]));
        strangers.iter().for_each(|one| _ = send(one).is(if is_open { 200 } else { 401 }));
        send(&monitor).is(if path.starts_with("/v1") { 403 } else { 200 });
        let reply = send(&bob);
        if path.contains("/box") || path.contains("/app") || body.contains("image") {
            reply.fails(404, "you have no");
        } else {
            let leaks =
                ["\"box\"", "\"app\"", "\"ada\""].iter().any(|name| reply.text().contains(name));
            assert!(reply.status < 300 && !leaks, "{path}: {}", reply.text());
        }
    }
    assert_eq!(ada.ask("GET", "file?path=file").text(), "private\n");
    assert!(ada.ask("GET", "commands").is(200)["commands"][0]["exit"].is_null());
}

fn hostile_requests_get_clear_refusals(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.client("ada");
    let (deep, long) = (format!(r#"{{"env":{}"#, "[".repeat(9999)), " ".repeat((1 << 20) + 1));
    for (method, path, operation, _) in requests(&ada) {
        if operation["requestBody"]["content"]["application/json"].is_object() {
            for body in
                [&b"[]"[..], b"{", b"{\"unknown\":1}", b"{\"name\":\"\xff\"}", deep.as_bytes()]
            {
                assert_eq!(ada.send(&method, &path, body).is(400)["code"], "invalid");
            }
            ada.send(&method, &path, long.as_bytes()).fails(413, "1.0 MiB");
        } else if operation["parameters"].to_string().contains("\"query\"") {
            let query = "?path=%00&from=-1&close=maybe&follow=2";
            ada.send(&method, &format!("{path}{query}"), b"").is(400);
        }
    }
    for command in [
        json!({ "args": [] }),
        json!({ "args": ["a\0"] }),
        with(bash(""), "env", json!({ "A=": "" })),
        with(bash(""), "timeout_seconds", 1e300),
    ] {
        ada.post("/v1/sandboxes/box/run", command).is(400);
    }
    for sandbox in [
        json!({ "name": "../box" }),
        json!({ "project": "/etc" }),
        json!({ "deny_net": ["no rule"] }),
        json!({ "limits": { "cpus": -1 } }),
    ] {
        ada.post("/v1/sandboxes", sandbox).is(400);
    }
    ada.get("/v1/sandboxes/%ff").is(400);
    ada.get("/v2").fails(404, "openapi.json");
    ada.send("PUT", "/v1/sandboxes", b"").is(405);
    assert_eq!(ada.shell("box", "cat file"), "private\n");
}
