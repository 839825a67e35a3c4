use super::*;
use crate::spec::Pattern;

const CLEAN: &str = r#"version = 1
profiles = ["npm"]
[files]
show = ["~/notes"]
[env]
set.CI = "1"
[network]
allow = ["example.test:8443", "*.b.test"]
[limits]
memory = "2G"
timeout = "2h"
cpus = 0.5
"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Setting>, String> {
    let policy = file::parse(bytes.as_ref(), "p.toml", false).map_err(|error| error.to_string())?;
    Ok(policy.spec.settings().cloned().collect())
}

#[test]
fn a_file_saved_in_another_way_reads_as_its_clean_twin() {
    let clean = read(CLEAN).unwrap();
    assert!(clean.contains(&Setting::Memory(2 << 30)) && clean.len() == 8);
    let utf16 = || "\u{feff}".encode_utf16().chain(CLEAN.encode_utf16());
    assert_eq!(read(utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), clean);
    assert_eq!(read(utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()).unwrap(), clean);
    for (usual, other) in [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("version", "\u{feff}version"),
        ("example.test", " EXAMPLE.Test."),
        ("2G", "2 GiB"),
        ("2G", "2048mb"),
        ("\"2G\"", "2_147_483_648"),
        ("2h", "120M"),
        ("0.5", "\"0.50\""),
        ("[\"npm\"]", "'npm'"),
        ("~/", "$HOME/"),
        ("\"1\"", "1"),
    ] {
        assert_eq!(read(CLEAN.replace(usual, other)).as_ref(), Ok(&clean), "{other:?}");
    }
}

#[test]
fn a_fault_is_named_with_its_line_and_its_remedy() {
    for (text, message) in [
        ("[network]\nalow = []", ":2: unknown key `alow` under [network]; did you mean `allow`?"),
        ("allow-net = []", ":1: unknown key `allow-net`; did you mean `allow` under [network]?"),
        ("\n[Limit]", ":2: unknown section [Limit]; did you mean [limits]?"),
        ("[files]\nprofiles = []", "did you mean `profiles` above the first section?"),
        ("[require]\nzzz = 1", "expected one of landlock, cgroups"),
        ("[network]\nallow = [\n'a.test',\n'b c']", ":4: network.allow: \"b c\" is not a host"),
        ("[limits]\nmemory = '1,5G'", ":2: limits.memory: expected a size"),
        ("[limits]\npids = [1]", "expected one value"),
        ("[run]\nname = “x”", "replace the curly quotes"),
        ("version = 2\nnew = 1", ":1: format 2 needs a newer usrun"),
        ("[profile]\narguments = []", "unknown section [profile]"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.starts_with("p.toml:") && error.contains(message), "{error}");
    }
    assert!(read(b"\n# caf\xe9").unwrap_err().starts_with("p.toml:2: this is not UTF-8"));
}

#[test]
fn what_is_printed_reads_back_and_is_inert() {
    let mut policy = file::parse(CLEAN.as_bytes(), "p.toml", false).unwrap().spec;
    policy.add(Setting::Hide(Pattern::new("a\"\\\n\u{1b}\u{202e}")), "b\n[network]");
    let text = policy.to_toml();
    assert!(!text.contains(['\u{1b}', '\u{202e}']));
    let again = read(text).unwrap();
    assert_eq!(again.len(), policy.entries().len());
    assert!(policy.settings().all(|setting| again.contains(setting)));
}

#[test]
fn profiles_are_valid_and_the_package_managers_name_no_host() {
    for (name, text) in profile::AGENTS.iter().chain(profile::TOOLS) {
        let policy = file::parse(text.as_bytes(), name, true).unwrap().spec;
        let names_hosts = policy.allowed().count() + policy.secrets().count() > 0;
        assert_eq!(names_hosts, profile::is_agent(name) || *name == "github", "{name}");
    }
}

#[test]
fn registries_are_read_from_settings_without_their_logins() {
    let text = "registry = \"sparse+https://me:dummy@A.test/index/\" # https://b.test\n\
                # registry = http://c.test\nproxy = http://d.test\n@x:registry=http://e.test:81/\n";
    let sites = registry::sites_in(text, &["registry"]);
    let rules: Vec<String> = sites.iter().map(|site| site.net_rule().to_string()).collect();
    assert_eq!(rules, ["a.test:443", "e.test:81"]);
}
