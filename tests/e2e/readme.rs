//! The README's examples, as they stand there.

use crate::harness::{Execute, Host};

scenarios!(the_session_goes_as_shown, the_tables_commands_run);

const README: &str = include_str!("../../README.md");

/// Runs a line with `usrun` on PATH. No example may reach a real host.
fn run(host: &Host, line: &str) -> crate::harness::Output {
    host.write(host.home.join(".config/usrun/policy.toml"), "network.deny = ['*']");
    let launcher = format!("#!/bin/sh\nexec '{}' \"$@\"\n", host.usrun_binary().display());
    host.write_program(host.home.join("bin/usrun"), launcher);
    host.native_command(&format!("PATH=~/bin:$PATH; {line}")).run()
}

fn the_session_goes_as_shown(host: &Host) {
    host.write("old/notes", "");
    host.write(host.home.join(".ssh/id_rsa"), "dummy");
    let session = README.split("```console").nth(1).unwrap().split("```").next().unwrap();
    let mut steps = session.split("\n$ ").skip(1);
    run(host, steps.next().unwrap()).exits(1).says("id_rsa, a credential");
    assert_eq!(host.read("greeting"), None);
    for step in steps {
        let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
        let printed = run(host, line).ok();
        assert!(shown.is_empty() || printed.trim_end() == shown.trim_end(), "{line}: {printed}");
    }
    assert_eq!((host.read("greeting"), host.read("old/notes")), (None, Some(String::new())));
}

fn the_tables_commands_run(host: &Host) {
    host.write_program(host.home.join("bin/claude"), "#!/bin/sh\n");
    host.write("Makefile", "all:\n");
    host.write("package.json", r#"{"scripts": {"test": "true"}}"#);
    let table = README.split("| To | Run |").nth(1).unwrap().split("\n\n").next().unwrap();
    let rows = table.lines().filter_map(|row| row.strip_suffix("` |")?.split_once("| `"));
    let with_agent = |line| format!("ssh-agent sh -c '{line}'");
    let outputs: Vec<String> = rows.map(|(_, line)| run(host, &with_agent(line)).ok()).collect();
    assert_eq!(outputs.len(), 6);
}
