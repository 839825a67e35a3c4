//! Credentials stay out wherever they lie, and the settings around them still work.

use crate::harness::{Execute, Host};

scenarios!(
    settings_are_shown_without_their_credentials,
    a_commit_never_writes_the_redacted_text,
    redacted_text_stays_out_of_the_hosts_git,
    a_remote_keeps_its_token_when_work_lands,
    a_tracked_file_is_whole_with_a_warning,
    no_second_name_shows_a_credential,
    files_named_like_secrets_are_hidden,
    policy_explains_what_is_hidden,
    no_summary_suggests_showing_a_private_key,
    an_env_file_is_read_as_docker_reads_it,
);

const NPMRC: &str = "registry=https://r.test/\n//r.test/:_authToken=DUMMY\n";

fn settings_are_shown_without_their_credentials(host: &Host) {
    let files = [host.home.join(".npmrc"), ".npmrc".into(), "deep/er/.npmrc".into()];
    for file in files.map(|file| host.write(file, NPMRC)) {
        let script =
            format!("cat {0}; wc -c < {0}; cp {0} /tmp/copy; cat /tmp/copy", file.display());
        for options in [&[][..], &["--isolate"]] {
            let seen = host.sandboxed(options, &script).ok();
            assert!(
                seen.starts_with("registry=https://r.test/\n") && !seen.contains("DUMMY"),
                "{seen}"
            );
        }
        let shown = host.sandboxed(&["--show", file.to_str().unwrap()], &script).ok();
        assert!(shown.starts_with(NPMRC));
    }
    host.native("! grep -r DUMMY $USRUN_HOME").ok();

    host.write(host.home.join(".npmrc"), "//r.test/:_authToken=${NPM_TOKEN}\n");
    let mut command = host.sandboxed_command(&[], "cat ~/.npmrc; echo [${NPM_TOKEN-unset}]");
    assert_eq!(
        command.env("NPM_TOKEN", "DUMMY").run().ok(),
        "//r.test/:_authToken=${NPM_TOKEN}\n[]\n"
    );
}

fn a_commit_never_writes_the_redacted_text(host: &Host) {
    for script in [
        "echo fund=false >> .npmrc",
        "sed -i s/r.test/s.test/ .npmrc",
        "mv .npmrc other",
        "cp .npmrc other; rm .npmrc",
        "ln .npmrc other",
        "mv sub moved",
        "echo fund=false >> ~/.npmrc",
    ] {
        let host = Host::new(host.user);
        let files = [".npmrc".into(), "sub/.npmrc".into(), host.home.join(".npmrc")];
        let files = files.map(|file| host.write(file, NPMRC));
        host.sandboxed(&["--name", "a"], script).ok();
        host.usrun(&["commit", "a", "--all", "--force"]);
        for file in files {
            assert_eq!(host.read(file).as_deref(), Some(NPMRC), "{script}");
        }
        host.sandboxed(&[], "! grep -r DUMMY . ~").ok();
    }
}

fn redacted_text_stays_out_of_the_hosts_git(host: &Host) {
    host.native("git init -q; git commit -q --allow-empty -m one").ok();
    host.write(".npmrc", NPMRC);
    host.sandboxed(&["--name", "a"], "git add -A; git commit -qm two").ok();
    host.usrun(&["commit", "a", "--all"]).exits(1).says("lose a credential");
    assert_eq!(host.native("git reset -q --hard; cat .npmrc").ok(), NPMRC);
    let persisting = host.sandboxed(&["--discard", "--persist", "."], "echo a=b >> .npmrc");
    persisting.says("is not persisted").ok();
}

fn a_remote_keeps_its_token_when_work_lands(host: &Host) {
    const URL: &str = "https://me:DUMMY@git.test/r.git";
    for options in [&["--name", "a"][..], &["--name", "a", "--isolate"]] {
        let host = Host::new(host.user);
        host.native(&format!(
            "git init -qb main; git commit -q --allow-empty -m one; git remote add origin {URL}
             git config http.extraHeader 'Authorization: DUMMY'"
        ))
        .ok();
        let script = "git remote get-url origin; git commit -q --allow-empty -m two
            git config branch.main.remote origin; git config alias.a status; ! grep -r DUMMY .git";
        assert_eq!(host.sandboxed(options, script).ok(), "https://git.test/r.git\n");
        let output = host.usrun(&["commit", "a"]).exits(1).says("alias.a");
        assert!(!output.stderr.contains("origin.url"), "{}", output.stderr);
        host.sandboxed(&["--name", "a"], "! grep -r DUMMY .git").ok();
        host.usrun(&["commit", "a", "--all"]).ok();
        let settings = "for key in remote.origin.url http.extraHeader branch.main.remote alias.a
            do git config $key; done; git log -1 --format=%s";
        assert_eq!(
            host.native(settings).ok(),
            format!("{URL}\nAuthorization: DUMMY\norigin\nstatus\ntwo\n")
        );
    }
}

fn a_tracked_file_is_whole_with_a_warning(host: &Host) {
    for (name, set_up) in [(".npmrc", "true"), ("npmrc", "ln -s $PWD/npmrc ~/.npmrc")] {
        let host = Host::new(host.user);
        host.write(name, NPMRC);
        host.native(&format!("git init -q; git add .; git commit -qm one; {set_up}")).ok();
        let output = host.sandboxed(&[], &format!("git status --short; cat {name}"));
        assert_eq!(output.says("because git tracks it").ok(), NPMRC);
    }
}

fn no_second_name_shows_a_credential(host: &Host) {
    for layout in [
        "mkdir ~/.ssh; ln -s $PWD/second ~/.ssh/work",
        "mkdir -p ~/.aws/sso/cache; ln -s $PWD/second ~/.aws/sso/cache/a.json",
        "ln second ~/.pgpass",
        "mkdir ~/.ssh; ln second ~/.ssh/key",
        "ln -s second .env",
        "ln second .env",
        "export GOOGLE_APPLICATION_CREDENTIALS=second",
        "export KUBECONFIG=~/none:$PWD/second",
        "mkdir ~/gh; ln -s $PWD/second ~/gh/hosts.yml; export GH_CONFIG_DIR=~/gh",
    ] {
        let host = Host::new(host.user);
        host.write("second", "DUMMY\n");
        host.write("other", "");
        let script =
            format!("{layout}; {} -- sh -c 'ls; ! cat second'", host.usrun_binary().display());
        assert_eq!(host.native(&script).ok(), "other\n", "{layout}");
    }
}

fn files_named_like_secrets_are_hidden(host: &Host) {
    for name in [".env~", "prod.env", "a/.dev.vars", ".netrc", "a/id_rsa", "../lib/.env", ".envrc"]
    {
        host.write(name, "API_TOKEN=DUMMY\n");
    }
    for name in ["example.env", "go.env", "a/id_rsa.pub", "../lib/code"] {
        host.write(name, "public\n");
    }
    let script = "! grep -r DUMMY . ../lib; grep -r public . ../lib | wc -l";
    assert_eq!(host.sandboxed(&["--show", "../lib"], script).ok(), "4\n");
}

fn policy_explains_what_is_hidden(host: &Host) {
    host.write(".npmrc", NPMRC);
    host.native("touch .env a.pem plain ~/notes ~/.pgpass; ln ~/.pgpass linked").ok();
    for (subject, why) in [
        (".env", "named like a .env file"),
        (".npmrc", "without the credentials"),
        ("a.pem", "is named by --hide"),
        ("~/notes", "not shown"),
        ("~/.aws/credentials", "is a credential"),
        ("linked", "a hard link of"),
        ("plain", "plain: shown\n"),
        ("SSHPASS", "its name is that of a credential; --env SSHPASS"),
        ("$ODBC", "its value"),
        ("LANG", "passed"),
    ] {
        let mut command = host.usrun_command(&["policy", "explain", "--hide", "*.pem", subject]);
        let answer = command.env("SSHPASS", "DUMMY").env("ODBC", "Pwd=DUMMY").run().ok();
        assert!(answer.contains(why) && !answer.contains("DUMMY"), "{answer}");
    }
    let policy = host.usrun_command(&["policy", "show"]).env("SSHPASS", "DUMMY").run().ok();
    assert!(policy.contains("# $SSHPASS: withheld"), "{policy}");
}

fn no_summary_suggests_showing_a_private_key(host: &Host) {
    host.write(host.home.join(".ssh/work"), "");
    host.write(host.home.join("deploy.pem"), "-----BEGIN EC PRIVATE KEY-----\n");
    let output = host.sandboxed(&[], "cat ~/.ssh/work ~/deploy.pem").exits(1).says("--ssh-agent");
    assert!(!output.stderr.contains("--show"), "{}", output.stderr);
}

fn an_env_file_is_read_as_docker_reads_it(host: &Host) {
    host.write(
        "vars",
        "\u{feff}# note\r\n\r\n  A=\"a\" # b \r\nB=file\r\nPASSED_KEY\r\nEMPTY=\r\nUNSET",
    );
    let script = "echo \"[$A] $B $PASSED_KEY [${EMPTY-no}] ${UNSET-no}\"";
    let mut command = host.sandboxed_command(&["--env", "B=flag", "--env-file", "vars"], script);
    assert_eq!(command.env("PASSED_KEY", "own").run().ok(), "[\"a\" # b ] flag own [] no\n");

    host.sandboxed(&["--commit"], "echo OTHER_KEY >> vars").exits(125).says("vars");
    host.write("vars", "A=1\nexport B=DUMMY\n");
    let output = host.sandboxed(&["--env-file", "vars"], "true").exits(125).says("vars:2: ");
    assert!(!output.stderr.contains("DUMMY"));
}
