//! The version, shell completions and man pages.

use crate::harness::{Host, User};

#[test]
fn the_version_is_the_crates() {
    let version = Host::new(User::Invoking).usrun(&["--version"]).ok();
    assert_eq!(version, concat!("usrun ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn bash_completes_commands_and_options() {
    let host = Host::new(User::Invoking);
    host.write("completions", host.usrun(&["completions", "bash"]).ok());
    let complete = |word: &str| {
        let setup = format!("source completions; COMP_WORDS=(usrun {word}); COMP_CWORD=1");
        host.native(&format!("{setup}; _usrun usrun {word} usrun; echo ${{COMPREPLY[*]}}")).ok()
    };
    assert_eq!([complete("exe"), complete("--rootf")], ["exec\n", "--rootfs\n"]);
    for shell in ["zsh", "fish"] {
        assert!(host.usrun(&["completions", shell]).ok().contains("allow-net"));
    }
    assert!(!host.state.exists());
}

#[test]
fn each_command_has_a_man_page() {
    let host = Host::new(User::Invoking);
    host.usrun(&["man", "pages"]).ok();
    let main = host.read("pages/usrun.1").unwrap();
    assert!(main.contains(r"\-\-allow\-net") && main.contains("USRUN_HOME"), "{main}");
    assert!(host.read("pages/usrun-commit.1").unwrap().contains(r"\-\-force"));
    assert_eq!(host.read("pages/usrun-doctor-probe.1"), None);
}
