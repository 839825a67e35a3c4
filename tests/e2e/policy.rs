//! Policy files: their layers, their faults, and a guest's attempts on them.

use crate::harness::{Execute, FileServer, Host, User};

scenarios!(
    layers_stack_and_show_their_origins,
    a_file_says_what_flags_say,
    a_projects_file_counts_only_as_trusted,
    a_guest_cannot_loosen_a_later_run,
    faults_stop_the_run_and_name_their_line,
    a_policy_can_require_landlock,
    a_stray_space_in_a_hidden_path_is_pointed_out,
);

/// The result of `policy show --json`, as lines of `key value origin`.
fn shown(host: &Host, options: &[&str]) -> String {
    let json = host.usrun(&[&["policy", "show", "--json"], options].concat()).ok();
    let rules: Vec<serde_json::Value> = serde_json::from_str(&json).unwrap();
    let line = |rule: &serde_json::Value| {
        ["key", "value", "origin"].map(|field| rule[field].as_str().unwrap()).join(" ") + "\n"
    };
    rules.iter().map(line).collect::<String>().replace(host.root.to_str().unwrap(), "")
}

fn layers_stack_and_show_their_origins(host: &Host) {
    host.write(host.home.join(".config/usrun/policy.toml"), "env.set = { A = 'user', B = 'user' }");
    host.write("rules/base.toml", "[env.set]\nB = 'base'\nC = 'base'\n");
    host.write("rules/ci.toml", "extends = 'base.toml'\n[env.set]\nC = 'ci'\nD = 'ci'\n");
    let options = ["--policy", "rules/ci.toml", "--env", "D=flag"];
    assert_eq!(host.sandboxed(&options, "echo $A $B $C $D").ok(), "user base ci flag\n");
    assert_eq!(
        shown(host, &options),
        "env.set A=user /home/.config/usrun/policy.toml:1\n\
         env.set B=base /project/rules/base.toml:2\n\
         env.set C=ci /project/rules/ci.toml:3\n\
         env.set D=flag --env\n"
    );
    host.write("sum.toml", host.usrun(&[&["policy", "show"], &options[..]].concat()).ok());
    assert_eq!(host.sandboxed(&["--policy=sum.toml"], "echo $C $D").ok(), "ci flag\n");
}

fn a_file_says_what_flags_say(host: &Host) {
    host.write(host.home.join("notes/page"), "served\n");
    let server = FileServer::start(&host.home.join("notes"));
    host.native("git init -q; mkdir sub; touch top.txt sub/a.pem sub/own.txt sub/left").ok();
    let port = server.port;
    host.write(
        "p.toml",
        format!(
            "\u{feff}[run]\r\nafterwards = 'commit'\r\n\
             [files]\r\nshow = ['~/notes']\r\nhide = ['top.txt', '*.pem']\r\n\
             [network]\r\nallow = ['SITE.Test:{port}']\r\nadd_host = ['site.test:127.0.0.1']\r\n\
             [limits]\r\nmemory = '2 GiB'\r\n"
        ),
    );
    let script = format!(
        "cat ~/notes/page; test ! -e ../top.txt; ls; curl -sS site.test:{port}/page > ../got"
    );
    let mut command = host.sandboxed_command(&["--policy=../p.toml", "--hide=own.txt"], &script);
    assert_eq!(command.current_dir(host.project.join("sub")).run().ok(), "served\nleft\n");
    assert_eq!(host.read("got").unwrap(), "served\n");
}

fn a_projects_file_counts_only_as_trusted(host: &Host) {
    host.write("base.toml", "env.set.A = 'one'");
    let file = host.write("usrun.toml", "extends = ['base.toml']");
    let run = |options| host.sandboxed(options, "echo ${A-unset}");
    assert_eq!(run(&[]).says("usrun policy trust").ok(), "unset\n");
    assert_eq!(run(&["--policy", "usrun.toml"]).ok(), "one\n");
    host.usrun(&["policy", "trust"]).says("set.\"A\" = \"one\"").ok();
    assert_eq!(run(&[]).ok(), "one\n");

    host.write("base.toml", "env.set.A = 'two'");
    run(&[]).exits(125).says("has changed since you trusted it");
    std::fs::remove_file(file).unwrap();
    run(&[]).exits(125).says("is gone");
    host.usrun(&["policy", "trust", "--revoke"]).ok();
    assert_eq!(run(&[]).ok(), "unset\n");
}

fn a_guest_cannot_loosen_a_later_run(host: &Host) {
    const POLICY: &str = "files.show = ['data']\n";
    host.write("data/file", "");
    host.write("ci/rules.toml", POLICY);
    host.write(host.home.join("private/file"), "");
    let policy = ["--policy", "ci/rules.toml"];
    host.sandboxed(&policy, "true").ok();

    // The file is known as a policy also to a run that does not use it.
    let script = "echo 'env.pass = [\"KEY\"]' >> ci/rules.toml; rm -r data; ln -s ~/private data";
    host.sandboxed(&["--commit"], script).exits(125).says("ci/rules.toml");
    assert_eq!(host.read("ci/rules.toml").unwrap(), POLICY);
    host.sandboxed(&policy, "true").exits(125).says("data leads through a symlink");
    host.sandboxed(&["--persist", "~/.config"], "true").exits(125).says("rewrite usrun's policy");
}

fn faults_stop_the_run_and_name_their_line(host: &Host) {
    host.write("bad.toml", "[network]\n\nalow = ['a.test']\n[limits]\nmemory = 'lots'\n");
    host.usrun(&["policy", "check", "bad.toml"])
        .exits(1)
        .says("bad.toml:3: unknown key `alow` under [network]; did you mean `allow`?")
        .says("bad.toml:5: limits.memory: expected a size");
    host.sandboxed(&["--policy", "bad.toml"], "true").exits(125).says("bad.toml:3");
    host.write("loop.toml", "extends = './loop.toml'");
    host.usrun(&["policy", "check", "loop.toml"]).exits(1).says("extends itself");
    host.write("profile.toml", "profiles = ['nmp']");
    host.usrun(&["policy", "check", "profile.toml"]).exits(1).says(":1: there is no profile nmp");
    host.write("good.toml", "profiles = ['npm']");
    host.usrun(&["policy", "check", "good.toml"]).ok();
}

fn a_policy_can_require_landlock(host: &Host) {
    host.write("strict.toml", "require.landlock = true");
    let run =
        |options| host.sandboxed_command(options, "true").env("USRUN_WITHOUT", "landlock").run();
    run(&[]).ok();
    run(&["--policy", "strict.toml"]).exits(125).says("requires Landlock");
}

fn a_stray_space_in_a_hidden_path_is_pointed_out(host: &Host) {
    host.write("Doe, J", "");
    host.write("p.toml", "files.hide = [\n' *.pem',\n'a, b',\n'Doe, J',\n'my notes',\n]");
    let output = host.sandboxed(&["--policy", "p.toml"], "test ! -e 'Doe, J'").exits(0);
    let output = output.says("p.toml:2: files.hide").says("p.toml:3: files.hide");
    assert_eq!(output.stderr.matches("files.hide").count(), 2);
}

#[test]
fn the_manual_lists_each_key_once() {
    let host = Host::new(User::Invoking);
    host.write(host.home.join(".config/usrun/profiles/own.toml"), "profile.zzz = 1");
    let fault = host.usrun(&["policy", "show", "--profile", "own"]).exits(125).stderr;
    let of_profiles = fault.split_once("expected one of ").unwrap().1.trim_end().split(", ");
    let mut keys: Vec<String> = usrun::spec::Key::ALL.iter().map(|key| key.full_name()).collect();
    keys.extend(of_profiles.map(|name| format!("profile.{name}")));
    keys.extend(["version", "extends"].map(String::from));

    let tables = include_str!("../../docs/policy.md").split("\n| Key |").skip(1);
    let rows = tables.flat_map(|table| table.lines().skip(2).take_while(|row| !row.is_empty()));
    let mut listed: Vec<&str> = rows.map(|row| row.split('`').nth(1).unwrap()).collect();
    keys.sort_unstable();
    listed.sort_unstable();
    assert_eq!(listed, keys);
}
