//! Images from registries: whose they are, and what they count for.

use serde_json::json;

use super::Server;
use super::client::{BOX, bash, with};
use crate::harness::Host;
use crate::harness::image::{LOGIN, Registry, layer, make_layout, tools_layer};

scenarios!(a_tenant_runs_its_own_private_image, images_count_against_the_quota);

fn a_tenant_runs_its_own_private_image(host: &Host) {
    let accounts = layer(&[
        ("etc/passwd", 0o644, 0, "app:x:70:70::/app:\n"),
        ("app/", 0o755, 70, ""),
        ("workspace/", 0o755, 70, ""),
    ]);
    let settings = json!({ "Env": ["FLAVOUR=own"], "User": "app", "WorkingDir": "/app" });
    let id = make_layout(host, "../layouts/app", settings, &[tools_layer(host), accounts]);
    let registry = Registry::start(&host.root.join("layouts"), true);
    let settings = format!("defaults.registries = ['{}']", registry.address);
    let server = Server::start(host, &settings);
    let (ada, bob) = (server.client("ada"), server.client("bob"));
    let reference = format!("{}/app:1", registry.address);
    let request = |image: &str| json!({ "name": "box", "image": image });
    let bob_sees = || {
        let tries = [&reference, &id].map(|image| bob.post("/v1/sandboxes", request(image)));
        (tries.map(|reply| (reply.status, reply.text())), bob.get("/v1/images").text())
    };
    let before = bob_sees();
    assert_eq!([before.0[0].0, before.0[1].0], [403, 404]);

    let login = json!({ "username": LOGIN.0, "password": LOGIN.1 });
    ada.post("/v1/sandboxes", with(request(&reference), "registry_auth", login)).is(201);
    let script = "echo $FLAVOUR $PWD; id -u; echo x > /workspace/made";
    assert_eq!(ada.shell("box", script), "own /app\n70\n");
    assert_eq!(ada.run("box", with(bash("id -u"), "user", "root"))["stdout"], "0\n");
    assert_eq!(ada.changes("box"), ["added made"]);
    assert_eq!(bob_sees(), before);
    assert_eq!(
        host.native(&format!("grep -rlw {} ../served/tenants/*/sandboxes || true", LOGIN.1)).ok(),
        ""
    );
    let layout = format!("oci:{}", host.root.join("layouts/app").display());
    ada.post("/v1/images", json!({ "image": layout })).fails(404, "no image");
    let unlisted = Registry::start(&host.root.join("layouts"), false);
    ada.post("/v1/images", json!({ "image": format!("{}/app", unlisted.address) }))
        .fails(403, "permitted registry");

    ada.ask("POST", "discard").is(204);
    ada.delete(&format!("/v1/images/{id}")).fails(409, "delete them first");
    drop(server);
    let server = Server::start(host, &settings);
    let ada = server.client("ada");
    assert_eq!(ada.shell("box", script), "own /app\n70\n");
    ada.delete(BOX).is(204);
    ada.delete(&format!("/v1/images/{id}")).is(204);
    assert_eq!(ada.get("/v1/images").is(200)["images"], json!([]));
}

fn images_count_against_the_quota(host: &Host) {
    for name in ["a", "b"] {
        let content = layer(&[("file", 0o644, 0, &name.repeat(600_000))]);
        make_layout(host, &format!("../layouts/{name}"), json!({}), &[content]);
    }
    let registry = Registry::start(&host.root.join("layouts"), false);
    let settings =
        format!("defaults = {{ max_storage = '1M', registries = ['{}'] }}", registry.address);
    let server = Server::start(host, &settings);
    let (ada, bob) = (server.client("ada"), server.client("bob"));
    let image = |name| json!({ "image": format!("{}/{name}", registry.address) });
    registry.cut_downloads(true);
    ada.post("/v1/images", image("a")).is(424);
    registry.cut_downloads(false);
    let first = ada.post("/v1/images", image("a")).is(200);
    assert!(ada.get("/v1/tenant").is(200)["usage"]["storage"].as_u64() > Some(600_000));
    ada.post("/v1/images", image("b")).is(429);
    bob.post("/v1/images", image("b")).is(200);
    ada.delete(&format!("/v1/images/{}", first["id"].as_str().unwrap())).is(204);
    ada.post("/v1/images", image("b")).is(200);
}
