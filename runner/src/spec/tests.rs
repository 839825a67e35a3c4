use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::*;

const VERSION_1: &str = include_str!("version-1.json").trim_ascii_end();

fn spec_of(settings: &[(Key, &[u8])]) -> Spec {
    let mut spec = Spec::default();
    for (key, text) in settings {
        spec.add(key.parse(OsStr::from_bytes(text)).unwrap(), "flag");
    }
    spec
}

fn texts(spec: &Spec) -> Vec<std::ffi::OsString> {
    spec.settings().map(Setting::text).collect()
}

#[test]
fn a_later_layer_wins_but_takes_no_requirement_back() {
    let mut spec = Spec::default();
    for (pids, is_on, value) in [(5, true, "1"), (9, false, "2")] {
        spec.add(Setting::Pids(pids), "");
        spec.add(Setting::Quiet(is_on), "");
        spec.add(Setting::RequireLandlock(is_on), "");
        spec.add(Setting::SetEnv(Assignment::new("A", value)), "");
    }
    assert_eq!(texts(&spec), ["true", "9", "false", "A=2"]);
}

#[test]
fn narrowing_takes_only_restrictions() {
    let mut spec = spec_of(&[(Key::Memory, b"1G"), (Key::Pids, b"50")]);
    spec.narrow(&spec_of(&[
        (Key::Memory, b"2G"),
        (Key::Pids, b"20"),
        (Key::Disk, b"3G"),
        (Key::Show, b"/srv"),
        (Key::Hide, b"*.pem"),
        (Key::AllowNet, b"a.test"),
        (Key::DenyNet, b"b.test"),
        (Key::Root, b"true"),
        (Key::RequireCgroups, b"false"),
    ]));
    assert_eq!(texts(&spec), ["1G", "20", "3G", "*.pem", "b.test"]);
}

#[test]
fn paths_written_in_a_subfolder_start_at_the_top() {
    let written = spec_of(&[
        (Key::Show, b"a"),
        (Key::Show, b"~/b"),
        (Key::Show, b"/c"),
        (Key::Hide, b"*.pem"),
        (Key::Hide, b"d/*.pem"),
    ]);
    let from = |folder: &str| texts(&written.clone().written_in(Path::new(folder)));
    assert_eq!(from("sub"), ["sub/a", "~/b", "/c", "*.pem", "sub/d/*.pem"]);
    assert_eq!(from("~"), ["./~/a", "~/b", "/c", "*.pem", "./~/d/*.pem"]);
}

#[test]
fn version_1_holds_all_but_the_values_of_variables() {
    let mut spec = spec_of(&[
        (Key::Show, b"notes"),
        (Key::Show, b"/\xff"),
        (Key::Hide, b"keys/*.pem"),
        (Key::SetEnv, b"TOKEN=dummy"),
        (Key::AllowNet, b"Example.test:8443"),
        (Key::Memory, b"2048m"),
    ])
    .written_in(Path::new("app/[id]"));
    assert_eq!(serde_json::to_string(&spec).unwrap(), VERSION_1);

    spec.entries[3].setting = Setting::SetEnv(Assignment { name: "TOKEN".into(), value: None });
    assert_eq!(serde_json::from_str::<Spec>(VERSION_1).unwrap(), spec);
}

#[test]
fn what_a_newer_usrun_stored_is_refused() {
    for text in [r#"{"version":2,"settings":{}}"#, &VERSION_1.replace("files.hide", "files.new")] {
        let error = serde_json::from_str::<Spec>(text).unwrap_err().to_string();
        assert!(error.contains("a newer usrun"), "{error}");
    }
}
