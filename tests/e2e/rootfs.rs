//! `--rootfs`: small images, made of this machine's programs, in place of the host's tree.

use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{Execute, Host, Snapshot};

scenarios!(
    the_image_takes_the_place_of_the_host,
    a_musl_image_runs,
    only_the_project_is_listed_and_committed,
    an_overlay_keeps_its_image,
    host_paths_are_mounted_in_the_image,
    an_image_in_the_project_is_out_of_reach,
    sandboxes_share_an_image,
    unfit_images_are_refused,
);

/// Makes a glibc image at `path`, from the project, and returns its absolute path. Its `/bin` is an
/// absolute symlink, and its `/etc/resolv.conf` a dangling one.
fn make_image(host: &Host, path: &str) -> PathBuf {
    let script = r#"
        mkdir -p "$IMAGE" && cd "$IMAGE" && mkdir -p etc/app programs tmp
        ln -s /programs bin
        for name in bash cat env ln ls mkdir mv readlink rm; do
            cp "$(type -P $name)" programs
            cp -L --parents $(ldd programs/$name | grep -o '/[^ ]*') .
        done
        echo image > etc/origin; echo settings > etc/app/settings; echo its-own > etc/shadow
        ln -s /etc/origin absolute; ln -s ../../../../../../../../etc/origin relative
        ln -s /etc/passwd host-only; ln -s /run/resolver/resolv.conf etc/resolv.conf
        echo leftover > tmp/leftover; pwd -P"#;
    host.native_command(script).env("IMAGE", path).run().ok().trim_end().into()
}

const IMAGE: [&str; 2] = ["--rootfs", "../image"];

fn in_image(host: &Host, options: &[&str], script: &str) -> String {
    host.sandboxed(&[&IMAGE, options].concat(), script).ok()
}

fn the_image_takes_the_place_of_the_host(host: &Host) {
    let image = make_image(host, "../image");
    host.write("file", "project\n");
    host.write(".env", "KEY=dummy");
    let script = "cat /etc/origin /absolute /relative /etc/shadow file; ls -A; ls -A /tmp; ls -A ~
        for gone in /host-only /usr/bin /etc/passwd ../image ../state; do [ ! -e $gone ] || echo $gone; done";
    assert_eq!(in_image(host, &[], script), "image\nimage\nimage\nits-own\nproject\nfile\n");

    let script = "cat /etc/resolv.conf /etc/hosts $USRUN_SANDBOX /proc/self/maps; env
        readlink /proc/self/exe";
    let seen = in_image(host, &["--env", "NAMED=yes"], script);
    for expected in ["nameserver ", "\tlocalhost\n", "root image", "\nNAMED=yes\n", "\nTERM="] {
        assert!(seen.contains(expected), "{expected} is missing from {seen}");
    }
    assert!(seen.contains("PATH=/usr/local/sbin:") && seen.ends_with("\n/programs/readlink\n"));
    assert!(!seen.contains("GIT_AUTHOR") && !seen.contains(image.to_str().unwrap()), "{seen}");

    let options = [&IMAGE[..], &["--secret", "KEY@localhost:8443"]].concat();
    let bundle = host.sandboxed_command(&options, "cat $SSL_CERT_FILE").env("KEY", "dummy").run();
    assert!(bundle.ok().starts_with("-----BEGIN CERTIFICATE-----"));
    host.usrun(&[&IMAGE[..], &["--", "git"]].concat()).exits(127);
}

fn a_musl_image_runs(host: &Host) {
    let source = r#"#include <netdb.h>
        #include <stdio.h>
        int main(void) {
            struct addrinfo *found;
            return getaddrinfo("localhost", 0, 0, &found) || fputs("musl", fopen("made", "w")) < 0;
        }"#;
    host.write("../main.c", source);
    let script = "mkdir -p ../image/{bin,lib}; cd ../image; musl-gcc ../main.c -o bin/main
        loader=lib/ld-musl-$(uname -m).so.1; cp -L /$loader lib/libc.so; ln -s /lib/libc.so $loader";
    host.native(script).ok();
    host.usrun(&[&IMAGE[..], &["--commit", "--", "main"]].concat()).ok();
    assert_eq!(host.read("made").unwrap(), "musl");
}

fn only_the_project_is_listed_and_committed(host: &Host) {
    let image = make_image(host, "../image");
    host.write("edited", "old\n");
    host.write("exported", "gone\n");
    let before = Snapshot::of(&host.root, &[&image, &host.home]);
    let script = "echo new > edited; mv /etc/app /etc/origin .; mv exported /etc; rm /absolute
        echo more >> /etc/shadow; echo note > ~/note; mkdir /made; ln -sfn /made /relative";
    in_image(host, &["--name", "work"], script);

    let listed = "A\tapp/settings\nM\tedited\nD\texported\nA\torigin\n";
    assert_eq!(host.usrun(&["status"]).ok(), listed);
    assert!(!host.usrun(&["status", "--all"]).ok().contains("\t/"));
    assert!(host.usrun(&["diff"]).ok().contains("+++ b/origin\n@@ -0,0 +1 @@\n+image\n"));
    host.usrun(&["commit", "work", "--", "/made"]).says("no change");

    // What a part leaves behind is still there for the next run.
    host.usrun(&["commit", "work", "--", "origin"]).ok();
    let script = "cat /etc/shadow /etc/exported ~/note app/settings; readlink /relative; ls /etc";
    assert_eq!(
        host.sandboxed(&["--name", "work"], script).ok(),
        "its-own\nmore\ngone\nnote\nsettings\n/made\nexported\nhosts\nresolv.conf\nshadow\nusrun-sandbox.txt\n"
    );
    host.usrun(&["commit", "work", "--all"]).ok();
    let committed = ["origin", "app/settings", "edited", "exported"].map(|name| host.read(name));
    assert_eq!(committed.map(Option::unwrap_or_default), ["image\n", "settings\n", "new\n", ""]);
    Snapshot::of(&host.root, &[&image, &host.home]).assert_equals(&before);
    host.usrun(&["undo"]).ok();
    assert_eq!(host.sandboxed(&["--name", "work"], "cat ~/note edited").ok(), "note\nnew\n");
}

fn an_overlay_keeps_its_image(host: &Host) {
    let image = make_image(host, "../image");
    in_image(host, &["--name", "one"], "echo one >> /etc/origin");
    host.usrun(&["fork", "one", "two"]).ok();
    host.sandboxed(&["--name", "two"], "echo two >> /etc/origin").ok();
    assert_eq!(in_image(host, &["--name", "one"], "cat /absolute"), "image\none\n");
    assert_eq!(host.sandboxed(&["--name", "two"], "cat /absolute").ok(), "image\none\ntwo\n");

    let log = host.usrun(&["log", "two", "--json"]).ok();
    let start: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_eq!(start["rootfs"], image.to_str().unwrap());
    assert!(log.contains(r#""event":"read","path":"/etc/origin""#), "{log}");
    host.write("../learned.toml", host.usrun(&["policy", "learn", "two"]).ok());
    assert_eq!(host.sandboxed(&["--policy", "../learned.toml"], "cat /absolute").ok(), "image\n");

    host.native("mkdir ../other").ok();
    host.sandboxed(&["--name", "one", "--rootfs", "../other"], "").exits(125).says("lies over");
    host.sandboxed(&["--name", "plain"], "").ok();
    host.sandboxed(&["--name", "plain", IMAGE[0], IMAGE[1]], "").exits(125).says("host's own");
}

fn host_paths_are_mounted_in_the_image(host: &Host) {
    make_image(host, "../image");
    host.write(host.home.join(".ssh/id"), "dummy");
    host.write(host.home.join("notes"), "notes\n");
    let before = host.snapshot();
    let options = ["--name", "work", "--show", "~", "--hide", "/bin/rm"];
    let script = "ls -A ~; cat ~/notes; echo more >> ~/notes; echo new > new; type -t rm || true";
    assert_eq!(in_image(host, &options, script), "notes\nnotes\n");
    host.usrun(&["commit", "work", "--all"]).ok();
    host.native("rm new").ok();
    host.snapshot().without_times().assert_equals(&before.without_times());

    let script = "echo token > ~/.agent/draft; mv ~/.agent/{draft,login}; echo no > ~/.agent/other";
    in_image(host, &["--discard", "--persist", "~/.agent/login"], script);
    assert_eq!(host.native("cat ~/.agent/*").ok(), "token\n");
}

fn an_image_in_the_project_is_out_of_reach(host: &Host) {
    let image = make_image(host, "image");
    let before = Snapshot::of(&host.root, &[&image]);
    let script = "ls; mkdir -p image/etc; echo changed > image/etc/origin; cat /etc/origin";
    assert_eq!(host.sandboxed(&["--name", "work", "--rootfs", "image"], script).ok(), "image\n");
    host.usrun(&["commit", "work", "--all", "--force"]).exits(1);
    Snapshot::of(&host.root, &[&image]).assert_equals(&before);
}

fn sandboxes_share_an_image(host: &Host) {
    make_image(host, "../image");
    let script = "echo first > /etc/origin; echo written; read -r || cat /etc/origin";
    let mut first =
        host.sandboxed_command(&IMAGE, script).stdin(std::process::Stdio::piped()).start();
    first.wait_for("written");
    assert_eq!(in_image(host, &[], "cat /etc/origin; rm -r /etc/origin"), "image\n");
    drop(first.take_stdin());
    assert_eq!(first.finish().ok(), "written\nfirst\n");
}

fn unfit_images_are_refused(host: &Host) {
    host.write("image.tar", "");
    host.native("mkdir ../image").ok();
    for (options, reason) in [
        (&["--rootfs", "missing"][..], "cannot read the root image"),
        (&["--rootfs", "image.tar"], "unpack it"),
        (&["--rootfs", "/"], "the project lies inside it"),
        (&["--rootfs", "../image", "--show", "/"], "would cover it"),
    ] {
        host.sandboxed(options, "").exits(125).says(reason);
    }
    assert_eq!(host.usrun(&["list", "--json"]).ok().trim(), "[]");
}
