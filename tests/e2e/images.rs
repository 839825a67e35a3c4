//! `--image` and `usrun image`. `scripts/test-images` does the same with a real registry.

use serde_json::{Value, json};

use crate::harness::image::{ENCODED_LOGIN, LOGIN, Registry, layer, make_layout, tools_layer};
use crate::harness::{Execute, Host, User};

scenarios!(an_images_files_and_settings_apply, an_images_user_owns_the_project,);

const IMAGE: [&str; 2] = ["--image", "oci:../layout"];

fn stored(host: &Host) -> Vec<Value> {
    serde_json::from_str(&host.usrun(&["image", "list", "--json"]).ok()).unwrap()
}

fn an_images_files_and_settings_apply(host: &Host) {
    // 65534 is also the real user of a run that is locked down.
    let files = layer(&[
        ("etc/passwd", 0o644, 0, "root:x:0:0::/root:/bin/bash\n"),
        ("data/", 0o2550, 65534, ""),
        ("data/theirs", 0o4755, 65534, "theirs\n"),
        ("data/roots", 0, 0, "roots\n"),
        ("data/twin", 0o644, 0, "=data/theirs"),
    ]);
    let config = json!({ "Env": ["PATH=/bin", "A_KEY=its", "B=its"], "WorkingDir": "/app" });
    make_layout(host, "../layout", config, &[tools_layer(host), files]);
    let script = format!(
        "echo $PWD $HOME $PATH $A_KEY $B $UID; cd /data; stat -c '%n %a %u:%g %h' . *; cat roots
        stat -c '%a %u %h' - < theirs; echo more >> twin; chown 0 .; echo made > {}/made",
        host.project.display()
    );
    let options = [&IMAGE[..], &["--name", "work", "--env", "B=mine"]].concat();
    assert_eq!(
        host.sandboxed(&options, &script).says("unpacking layer 2 of 2").ok(),
        "/app /root /bin its mine 0\n. 2550 65534:65534 2\nroots 0 0:0 1\n\
         theirs 4755 65534:65534 2\ntwin 4755 65534:65534 2\nroots\n4755 65534 2\n"
    );

    // The overlay keeps its image with the settings, and the image stays as it was.
    let script = "echo $A_KEY; cd /data; stat -c %u . theirs; cat theirs";
    assert_eq!(host.sandboxed(&["--name", "work"], script).ok(), "its\n0\n65534\ntheirs\nmore\n");
    let by_id = ["--discard", "--image", stored(host)[0]["id"].as_str().unwrap()].map(String::from);
    let by_id = by_id.each_ref().map(String::as_str);
    assert_eq!(host.sandboxed(&by_id, script).ok(), "its\n65534\n65534\ntheirs\n");

    host.usrun(&["image", "rm", IMAGE[1]]).exits(125).says("overlay work lies over");
    assert_eq!(host.usrun(&["status"]).ok(), "A\tmade\n");
    host.usrun(&["commit"]).ok();
    assert_eq!(host.native("[ -O made ]; cat made").ok(), "made\n");
    host.usrun(&["image", "rm", IMAGE[1]]).ok();
    assert_eq!(host.native("cd $USRUN_HOME/images; find layers names trees -mindepth 1").ok(), "");
}

fn an_images_user_owns_the_project(host: &Host) {
    let files = layer(&[
        (
            "etc/passwd",
            0o644,
            0,
            "root:x:0:0::/root:/bin/bash\napp:x:101:102::/home/app:/bin/bash\n",
        ),
        ("etc/group", 0o644, 0, "staff:x:50:other,app\n"),
        ("etc/private", 0o600, 0, "private\n"),
        ("home/app/", 0o700, 101, ""),
    ]);
    make_layout(host, "../layout", json!({ "User": "app" }), &[tools_layer(host), files]);
    host.write("file", "old\n");
    let script = "echo $HOME $(id -u) $(id -G) $(stat -c %u file /etc/private)
        cat /etc/private || echo refused; echo new > file; echo made > made; : > ~/note";
    let options = [&IMAGE[..], &["--commit"]].concat();
    assert_eq!(host.sandboxed(&options, script).ok(), "/home/app 101 102 50 101 0\nrefused\n");
    assert_eq!(host.native("[ -O file ]; [ -O made ]; cat file made").ok(), "new\nmade\n");

    let options = [&IMAGE[..], &["--root"]].concat();
    assert_eq!(
        host.sandboxed(&options, "echo $HOME $UID; cat /etc/private").ok(),
        "/root 0\nprivate\n"
    );
}

// This and the next run only locked down, since a debug build is slow to start each pull.
#[test]
fn a_private_image_needs_dockers_login() {
    let host = &Host::new(User::LockedDown);
    let id = make_layout(host, "../served/app", json!({}), &[layer(&[("file", 0o644, 0, "")])]);
    let registry = Registry::start(&host.root.join("served"), true);
    let (address, name) = (&registry.address, format!("{}/app", registry.address));
    let pull = || {
        let mut pull = host.usrun_command(&["image", "pull", &name]);
        pull.env("PATH", format!("{}:/bin", host.home.display())).run()
    };
    pull().exits(125).says(&format!("docker login {address}"));

    let config = host.home.join(".docker/config.json");
    host.write(&config, json!({ "auths": { address: { "auth": ENCODED_LOGIN } } }).to_string());
    assert_eq!(pull().ok().trim_end(), id);

    host.write(&config, json!({ "credHelpers": { address: "test" } }).to_string());
    let answer = json!({ "Username": LOGIN.0, "Secret": LOGIN.1 });
    let helper = format!("#!/bin/sh\n[ \"$(cat)\" = {address} ] && echo '{answer}'");
    host.write_program(host.home.join("docker-credential-test"), helper);
    assert_eq!(pull().ok().trim_end(), id);

    registry.disguise_token_service();
    pull().exits(125).says("plain HTTP");
}

#[test]
fn a_cut_pull_goes_on_and_a_moved_tag_is_followed() {
    let host = &Host::new(User::LockedDown);
    let base = layer(&[("base", 0o644, 0, &"x".repeat(30_000))]);
    let first = make_layout(host, "../served/app", json!({}), std::slice::from_ref(&base));
    let registry = Registry::start(&host.root.join("served"), false);
    let name = format!("{}/app:1", registry.address);
    host.usrun(&["image", "pull", &name, "--max-size", "16K"]).exits(125).says("its limit");
    host.usrun(&["--image", &name.replace("app", "no"), "--", "true"]).exits(125).says("has no");
    registry.take_downloads();

    // Each pull starts with the configuration.
    registry.cut_downloads(true);
    host.usrun(&["image", "pull", &name]).exits(125).says("another pull goes on");
    assert_eq!(registry.take_downloads(), [0, 0, 4096, 8192, 12288]);
    registry.cut_downloads(false);
    assert_eq!(host.usrun(&["image", "pull", &name]).ok().trim_end(), first);
    assert_eq!(registry.take_downloads(), [0, 16384]);

    let second =
        make_layout(host, "../served/app", json!({}), &[base, layer(&[("top", 0, 0, "")])]);
    host.usrun(&["--image", &name, "--", "/base"]).exits(126);
    assert_eq!(registry.take_downloads(), [0; 0]);
    host.usrun(&["image", "pull", &name]).ok();
    assert_eq!(registry.take_downloads(), [0, 0]);
    let listed = Vec::from_iter(stored(host).iter().map(|it| json!([it["id"], it["names"]])));
    assert_eq!(listed, [json!([second, [name]]), json!([first, []])]);
    assert_eq!(host.native("stat -c %h $USRUN_HOME/images/trees/*/rootfs/base").ok(), "3\n3\n");
    host.usrun(&["gc"]).says("removed 1 image");
    assert!(host.usrun(&["image", "list"]).ok().contains(&format!("{name}  {}", &second[7..19])));
}
