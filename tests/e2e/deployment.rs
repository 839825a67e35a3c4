//! The scripts that are shipped or that check a release, with the binary under test.

use std::process::Command;

use crate::harness::{Execute, Host};

scenarios!(the_ci_example_keeps_the_patch_and_the_log, the_main_job_of_a_release_passes);

/// A copy of `script`, which finds the binary under test as `usrun`.
fn script(host: &Host, text: &str) -> Command {
    let program = host.write_program(host.root.join("bin/script"), text);
    host.native(&format!("ln -sf '{}' ../bin/usrun", host.usrun_binary().display())).ok();
    let mut command = host.command("bash");
    command.arg(program).env("PATH", format!("{}/bin:/usr/bin:/bin", host.root.display()));
    command
}

fn the_ci_example_keeps_the_patch_and_the_log(host: &Host) {
    let run_agent = |args: &[&str]| {
        script(host, include_str!("../../deploy/ci/run-agent")).arg("../results").args(args).run()
    };
    host.write("file", "old\n");
    let agent = "echo new > file; echo ::warning::from the agent; exit 3";
    run_agent(&["--timeout", "1m", "--", "sh", "-c", agent]).exits(3);
    assert_eq!(host.read("file").unwrap(), "old\n");
    assert!(host.read("../results/output.txt").unwrap().starts_with("::warning::"));
    assert!(host.read("../results/audit.jsonl").unwrap().contains(r#""event":"write""#));
    assert_eq!(host.native("git apply ../results/changes.patch; cat file").ok(), "new\n");
    assert_eq!(host.usrun(&["list", "--json"]).ok().trim(), "[]");

    run_agent(&["--no-such-option", "--", "true"]).exits(125).says("did not start");
}

fn the_main_job_of_a_release_passes(host: &Host) {
    let printed = script(host, include_str!("../release/main-job.sh")).run().ok();
    assert!(printed.contains("ok: usrun"), "{printed}");
}
