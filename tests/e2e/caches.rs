//! `--keep-caches`, and overlays that hold only caches.

use crate::harness::Host;

scenarios!(
    verified_downloads_of_committed_runs_are_kept,
    an_install_leaves_no_overlay_and_no_warning
);

/// Stores a good and a forged download as npm and as cargo would, and an unpacked crate.
const DOWNLOAD: &str = r#"
    npm() { sum=$(echo $1 | sha512sum | sed -E 's/(..)(..)([^ ]*).*/\1\/\2\/\3/'); echo $2 | install -D /dev/stdin ~/.npm/_cacache/content-v2/sha512/$sum; }
    npm good good; npm other forged
    echo crate | install -D /dev/stdin ~/.cargo/registry/cache/r/a-1.crate
    echo forged | install -D /dev/stdin ~/.cargo/registry/cache/r/b-1.crate
    echo unpacked | install -D /dev/stdin ~/.cargo/registry/src/r/a-1/build.rs
    for name in a b; do
        printf '[[package]]\nname = "%s"\nversion = "1"\nchecksum = "%.64s"\n' $name "$(echo crate | sha256sum)"
    done > Cargo.lock"#;

fn verified_downloads_of_committed_runs_are_kept(host: &Host) {
    let cached = |options: &[&str]| {
        host.sandboxed(
            &[options, &["--discard"]].concat(),
            "grep -rhs '' ~/.npm ~/.cargo/registry | sort || true",
        )
        .ok()
    };
    host.sandboxed(&["--keep-caches", "--discard"], DOWNLOAD).ok();
    assert_eq!(cached(&["--keep-caches"]), "");
    host.sandboxed(&["--keep-caches", "--commit"], DOWNLOAD).ok();
    assert_eq!((cached(&["--keep-caches"]), cached(&[])), ("crate\ngood\n".into(), "".into()));
    assert_eq!(host.usrun(&["list"]).says("kept downloads").ok(), "");
    host.native("test ! -e ~/.npm").ok();
    host.usrun(&["undo"]).ok();
    assert_eq!(cached(&["--keep-caches"]), "");
}

fn an_install_leaves_no_overlay_and_no_warning(host: &Host) {
    host.sandboxed(&[], "mkdir -p ~/.cache/tool; touch ~/.cache/tool/a")
        .says("caches, which are dropped")
        .ok();
    let install = r#"mkdir -p node_modules/a/.github/workflows .venv/bin; ln -s /usr/bin/python3 .venv/bin/python
        cd node_modules/a; touch binding.gyp .github/workflows/ci.yml; echo '{"scripts": {"prepare": "x"}}' > package.json"#;
    let output = host.sandboxed(&["--commit"], install);
    assert!(!output.stderr.contains("worth a look"), "{}", output.stderr);
    assert_eq!(host.usrun(&["list", "--json"]).ok(), "[]\n");
    host.sandboxed(&["--commit"], "echo 1 > node_modules/a/binding.gyp").says("worth a look").ok();
}
