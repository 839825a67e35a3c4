//! The main job: real programs work inside as they do natively, the host stays as it was, and a
//! commit leaves what the native run does.

use nix::sys::signal::{Signal, kill};

use crate::harness::{Execute, FileServer, Host};

scenarios!(
    bash_pipelines,
    git,
    make,
    a_build_is_committed_and_undone,
    cargo,
    pip,
    npm,
    curl_over_https,
    all_in_one_overlay,
    destruction_stays_inside_however_it_ends,
    what_is_not_allowed_is_not_reached,
);

/// A job for a real program.
struct Job {
    /// Makes its input, natively.
    prepare: &'static str,
    script: &'static str,
    /// What the script prints.
    prints: &'static str,
    /// Parts of the paths of files that differ even between two native runs.
    volatile: &'static [&'static str],
}

const BASH: Job = Job {
    prepare: "printf 'pear\\napple\\npear\\n' > fruit; mkdir -p old/deep; touch old/deep/file",
    script: "sort fruit | uniq -c | sort -rn | awk '{print $2}' | tee ranked | head -1
             diff <(sort -u fruit) <(sort ranked); cat <<< $(seq 3 | xargs -n1 echo | paste -sd+)
             mv old older; ln -s older/deep link; chmod 600 fruit; tar c older | tar t | wc -l",
    prints: "pear\n1+2+3\n3\n",
    volatile: &[],
};

const GIT: Job = Job {
    prepare: "git init -q -b main origin; cd origin; seq 100 > numbers; git add .; git commit -qm first",
    script: "git clone -q origin clone; cd clone; echo 101 >> numbers; git status --short
             git commit -qam second; git gc -q; git fsck --strict; git log --format=%s",
    prints: " M numbers\nsecond\nfirst\n",
    volatile: &[],
};

const MAKE: Job = Job {
    prepare: r#"mkdir c; cd c; echo 'int twice(int n) { return 2 * n; }' > twice.c
        printf '#include <stdio.h>\nint twice(int);\nint main(void) { printf("%%d\\n", twice(21)); }\n' > main.c
        printf 'main: main.o twice.o\n' > Makefile"#,
    script: "cd c; make -s -j2; ./main; make -q",
    prints: "42\n",
    volatile: &[],
};

const CARGO: Job = Job {
    prepare: r#"mkdir -p crate/src; cd crate
        printf '[package]\nname = "small"\nedition = "2021"\n[workspace]\n' > Cargo.toml
        printf '[profile.dev]\nincremental = false\n' >> Cargo.toml
        echo 'fn main() { println!("built") } #[test] fn adds() { assert_eq!(1 + 1, 2) }' > src/main.rs"#,
    // Natively, Cargo also reads the settings of the folders above the scratch folder.
    script: "export CARGO_PROFILE_DEV_DEBUG=0 CARGO_PROFILE_TEST_DEBUG=0
        cd crate; cargo build -q --offline; target/debug/small; cargo test -q --offline | grep -o '1 passed'",
    prints: "built\n1 passed\n",
    volatile: &[".rustc_info.json"],
};

const PIP: Job = Job {
    prepare: r#"mkdir -p ../served ../wheel/greet-1.0.dist-info; cd ../wheel; echo 'WORD = "hello"' > greet.py
        printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n' > greet-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greet-1.0.dist-info/WHEEL
        touch greet-1.0.dist-info/RECORD; python3 -m zipfile -c ../served/greet-1.0-py3-none-any.whl *"#,
    script: "python3 -m venv venv
             venv/bin/pip -q --disable-pip-version-check install --no-index http://127.0.0.1:$HTTP_PORT/greet-1.0-py3-none-any.whl
             venv/bin/python -c 'import greet; print(greet.WORD)'",
    prints: "hello\n",
    volatile: &[".pyc", "direct_url.json", "RECORD"],
};

const NPM: Job = Job {
    prepare: r#"mkdir -p js ../package; echo '{"name": "app"}' > js/package.json
        echo '{"name": "greet", "version": "1.0.0"}' > ../package/package.json
        echo 'module.exports = "hi"' > ../package/index.js
        tar czf js/greet.tgz --mtime=@0 --sort=name -C .. package"#,
    script: "cd js; npm install --silent --offline --no-audit --no-update-notifier ./greet.tgz; node -p 'require(\"greet\")'",
    prints: "hi\n",
    volatile: &[],
};

fn bash_pipelines(host: &Host) {
    check(host, &[BASH]);
}

fn git(host: &Host) {
    check(host, &[GIT]);
}

fn make(host: &Host) {
    check(host, &[MAKE]);
}

fn a_build_is_committed_and_undone(host: &Host) {
    host.native(MAKE.prepare).ok();
    let before = host.project_snapshot().without_times();
    assert_eq!(host.sandboxed(&[], MAKE.script).ok(), MAKE.prints);
    host.usrun(&["commit"]).ok();
    assert_eq!(host.native("c/main").ok(), MAKE.prints);
    host.usrun(&["undo"]).ok();
    host.project_snapshot().without_times().assert_equals(&before);
}

fn cargo(host: &Host) {
    check(host, &[CARGO]);
}

fn pip(host: &Host) {
    check(host, &[PIP]);
}

fn npm(host: &Host) {
    check(host, &[NPM]);
}

fn all_in_one_overlay(host: &Host) {
    check(host, &[BASH, GIT, MAKE, CARGO, PIP, NPM][..crate::harness::effort(3, 6)]);
}

/// Runs the jobs in turn in one overlay and commits it; then does the same natively.
fn check(host: &Host, jobs: &[Job]) {
    let server = FileServer::start(&host.root.join("served"));
    let (port, path) = (server.port, host.path_with_rust());
    let rule = format!("localhost:{port}");
    let prepare = || jobs.iter().for_each(|job| drop(host.native(job.prepare).ok()));
    let script = |job: &Job| format!("HTTP_PORT={port}\n{}", job.script);
    let volatile: Vec<&str> = jobs.iter().flat_map(|job| job.volatile).copied().collect();
    // A repository is compared by what it means.
    let repositories = "for at in $(find . -name .git | sort); do git -C $at/.. fsck --no-dangling
        git -C $at/.. show-ref --head; git -C $at/.. ls-files --stage; git -C $at/.. config --local -l | sort; done";
    let project = || {
        let files = host.project_snapshot().without_times().without_inside(".git");
        (files.without_content_of(&volatile), host.native(repositories).ok())
    };

    prepare();
    let before = host.snapshot();
    for job in jobs {
        let mut command =
            host.sandboxed_command(&["--name", "job", "--allow-net", &rule], &script(job));
        assert_eq!(command.env("PATH", &path).run().ok(), job.prints);
        host.snapshot().assert_equals(&before);
    }
    host.usrun(&["commit", "job"]).ok();
    let committed = project();

    host.native("find . -mindepth 1 -delete").ok();
    prepare();
    for job in jobs {
        assert_eq!(host.native_command(&script(job)).env("PATH", &path).run().ok(), job.prints);
    }
    let native = project();
    committed.0.assert_equals(&native.0);
    assert_eq!(committed.1, native.1);
}

fn curl_over_https(host: &Host) {
    host.native(
        "cd ..; echo payload > x; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -subj /CN=files.test -addext subjectAltName=DNS:files.test -keyout key.pem -out project/ca.pem",
    )
    .ok();
    let server = (host.command("openssl").current_dir(&host.root))
        .args("s_server -accept 127.0.0.1:0 -WWW -key key.pem -cert project/ca.pem".split(' '))
        .start();
    let greeting = server.wait_for("ACCEPT 127.0.0.1:");
    let port = greeting.trim_end().rsplit(':').next().unwrap();

    let before = host.snapshot();
    let rule = format!("files.test:{port}");
    let options = ["--name", "job", "--allow-net", &rule, "--add-host", "files.test:127.0.0.1"];
    host.sandboxed(&options, &format!("curl -fsS --cacert ca.pem -O https://{rule}/x")).ok();
    host.snapshot().assert_equals(&before);
    assert_eq!(host.usrun(&["status", "job"]).ok(), "A\tx\n");
    host.usrun(&["commit", "job"]).ok();
    assert_eq!(host.read("x").unwrap(), "payload\n");
}

fn destruction_stays_inside_however_it_ends(host: &Host) {
    host.native(&format!(
        "{}\ncd; mkdir -p .cache/pip; echo x > .bashrc; echo y > .cache/pip/y",
        GIT.prepare
    ))
    .ok();
    let before = host.snapshot();
    let destroy = r#"p=$PWD; cd /; chmod -R u+w "$p"; echo >> ~/.bashrc; rm -rf "$p" ~; test ! -e "$p" -a ! -e ~; echo gone; "#;
    for options in [&[][..], &["--show", "~"]] {
        for (ending, status) in [("true", 0), ("false", 1), ("kill -KILL $$", 137)] {
            assert_eq!(
                host.sandboxed(options, &format!("{destroy}{ending}")).exits(status).stdout,
                "gone\n"
            );
            host.snapshot().assert_equals(&before);
        }
        for kills_sentry in [false, true] {
            let running = host.sandboxed_command(options, &format!("{destroy}sleep 1000")).start();
            running.wait_for("gone");
            kill(if kills_sentry { running.sentry() } else { running.pid() }, Signal::SIGKILL)
                .unwrap();
            running.finish();
            host.snapshot().assert_equals(&before);
        }
    }
}

fn what_is_not_allowed_is_not_reached(host: &Host) {
    host.write("../served/x", "payload");
    let server = FileServer::start(&host.root.join("served"));
    let fetch = |name: &str| format!("curl -fsS http://{name}:{}/x", server.port);
    let mapped = ["--add-host", "files.test:127.0.0.1"];

    host.sandboxed(&mapped, &fetch("files.test")).exits(6).says("files.test");
    host.sandboxed(&[], &fetch("127.0.0.1")).exits(7);
    assert_eq!(server.connections(), 0);
    assert_eq!(host.native(&fetch("127.0.0.1")).ok(), "payload");
    assert_eq!(server.connections(), 1);
}
