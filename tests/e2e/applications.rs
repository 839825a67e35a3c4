//! Large programs doing real work in a sandbox. Each script in `tests/applications` checks its own
//! results. They need many packages, so they are ignored unless `scripts/test-applications` runs them.

use crate::harness::{Host, User};

macro_rules! applications {
    ($($name:ident: $script:literal, $options:expr;)*) => {$(
        mod $name {
            use super::*;

            const SCRIPT: &str = include_str!(concat!("../applications/", $script, ".sh"));

            #[test]
            #[ignore = "run by scripts/test-applications"]
            fn invoking_user() {
                works(User::Invoking, $options, SCRIPT);
            }

            #[test]
            #[ignore = "run by scripts/test-applications"]
            fn locked_down() {
                works(User::LockedDown, $options, SCRIPT);
            }
        }
    )*};
}

applications! {
    apt: "apt", &["--root"];
    chromium: "chromium", &[];
    debian_package: "debian-package", &[];
    go: "go", &["--memory", "1G"];
    java: "java", &["--memory", "1G"];
    lsof: "lsof", &[];
    nginx: "nginx", &[];
    postgresql: "postgresql", &[];
    psutil: "psutil", &[];
    redis: "redis", &[];
    ripgrep: "ripgrep", &[];
    sqlite: "sqlite", &[];
    ssh_agent: "ssh-agent", &[];
    tmux_and_vim: "tmux-and-vim", &[];
}

fn works(user: User, options: &[&str], script: &str) {
    assert!(!script.trim().is_empty(), "an empty script checks nothing");
    let host = Host::new(user);
    let before = host.snapshot();
    let output =
        host.sandboxed(&[options, &["--discard"]].concat(), &format!("{script}\necho done"));
    assert!(output.ok().ends_with("done\n"));
    host.snapshot().assert_equals(&before);
}
