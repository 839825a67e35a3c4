//! Acting on a sandbox while it runs: `commit`, `fork`, `review`, `allow`, `stop` and `resume`.

use std::io::Write;
use std::process::{ChildStdin, Stdio};

use crate::harness::{Execute, FileServer, Host, Output, Pty, Running};

scenarios!(
    work_is_committed_as_it_goes,
    moved_files_outlive_a_commit,
    git_commits_land_one_after_another,
    the_users_edits_are_merged_twice,
    a_running_sandbox_is_forked_and_reviewed,
    a_host_is_allowed_at_once,
    a_stopped_run_is_kept_and_resumed,
);

/// A shell that stays alive in the overlay `job`.
pub struct Shell {
    pub running: Running,
    input: ChildStdin,
    lines: usize,
}

impl Shell {
    pub fn start(host: &Host, options: &[&str]) -> Shell {
        let options = [&["--name", "job"], options].concat();
        let mut running =
            host.sandboxed_command(&options, "exec bash 2>&1").stdin(Stdio::piped()).start();
        let mut shell = Shell { input: running.take_stdin(), running, lines: 0 };
        shell.run("true");
        shell
    }

    /// Returns what it printed.
    pub fn run(&mut self, script: &str) -> String {
        self.lines += 1;
        let (start, end) = (format!("<{}>", self.lines), format!("</{}>", self.lines));
        writeln!(self.input, "printf '{start}'\n{script}\necho '{end}'").unwrap();
        let printed = self.running.wait_for(&end);
        printed.split_once(&start).unwrap().1.split_once(&end).unwrap().0.to_owned()
    }

    pub fn finish(self) -> Output {
        drop(self.input);
        self.running.finish()
    }
}

/// Each file's type, mode, target and text.
pub const TREE: &str =
    "find . -name .git -prune -o -printf '%p %y %m %l\\n' -type f -exec cksum {} \\; | sort";

fn work_is_committed_as_it_goes(host: &Host) {
    for options in [&[][..], &["--isolate"]] {
        let host = Host::new(host.user);
        host.native("mkdir old; echo 0 | tee edited removed reverted old/file").ok();
        let mut shell = Shell::start(&host, options);
        shell.run("echo 1 | tee edited reverted added brief; rm -r removed old; mkdir new; touch new/a new/b; cd new; exec 3>>../log; echo 1 >&3");
        let seen = shell.run(&format!("(cd ..; {TREE})"));
        host.usrun(&["commit", "job", "--", "edited"]).ok();
        assert_eq!((host.read("edited").unwrap(), host.read("added")), ("1\n".into(), None));
        host.usrun(&["commit", "job"]).ok();
        assert_eq!(host.native(TREE).ok(), seen);
        assert_eq!(shell.run(&format!("(cd ..; {TREE})")), seen);
        assert_eq!(host.usrun(&["status", "job"]).ok(), "");

        shell.run("echo 2 >&3; rm a; cd ..; echo 2 | tee edited added removed; echo 0 > reverted; rm brief");
        let seen = shell.run(TREE);
        assert!(!seen.contains("brief") && !seen.contains("new/a"), "{seen}");
        shell.finish().ok();
        host.usrun(&["commit", "job"]).ok();
        assert_eq!(host.native(TREE).ok(), seen);
        assert_eq!(host.read("log").unwrap(), "1\n2\n");
    }
}

fn moved_files_outlive_a_commit(host: &Host) {
    host.native("mkdir -p a/deep; echo 1 > a/deep/file; echo 2 > one; ln -s one a/link").ok();
    let mut shell = Shell::start(host, &[]);
    let seen = shell.run(&format!("mv a b; mkdir a; touch a/other; mv one two; {TREE}"));
    host.usrun(&["commit", "job"]).ok();
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert_eq!((shell.run(TREE), host.native(TREE).ok()), (seen.clone(), seen));
    let seen = shell.run(&format!("mv b c; echo 3 >> two; {TREE}"));
    host.usrun(&["commit", "job"]).ok();
    assert_eq!((shell.run(TREE), host.native(TREE).ok()), (seen.clone(), seen));
}

fn git_commits_land_one_after_another(host: &Host) {
    for options in [&[][..], &["--isolate"]] {
        let host = Host::new(host.user);
        host.native("git init -qb main; echo 0 > file; git add .; git commit -qm 0").ok();
        let mut shell = Shell::start(&host, options);
        for number in 1..=2 {
            shell.run(&format!("echo {number} > file; git commit -qam {number}"));
            host.usrun(&["commit", "job"]).ok();
            assert_eq!(shell.run("git status --short"), "");
        }
        host.native("touch mine; git add mine; git commit -qm mine").ok();
        shell.run("echo 3 > file; git commit -qam 3");
        shell.finish().ok();
        host.usrun(&["commit", "job"]).ok();
        assert_eq!(
            host.native("git status --short; git log --format=%s; cat file").ok(),
            "3\nmine\n2\n1\n0\n3\n"
        );
    }
}

fn the_users_edits_are_merged_twice(host: &Host) {
    host.native("seq 30 > file").ok();
    let mut shell = Shell::start(host, &[]);
    shell.run("sed -i 1s/$/a/ file");
    host.native("sleep .02; sed -i 15s/$/mine/ file").ok();
    host.usrun(&["commit", "job"]).says("merged").ok();
    shell.run("sed -i 1s/$/b/ file");
    host.usrun(&["commit", "job"]).ok();
    assert_eq!(host.native("grep [a-z] file").ok(), "1ab\n15mine\n");

    shell.run("sed -i 15s/$/theirs/ file");
    host.usrun(&["commit", "job"]).exits(1).says("conflict");
    assert_eq!(shell.run("grep [a-z] file"), "1ab\n15theirs\n");
    assert_eq!(host.usrun(&["list"]).ok().lines().count(), 2);
}

fn a_running_sandbox_is_forked_and_reviewed(host: &Host) {
    let mut shell = Shell::start(host, &[]);
    shell.run("exec 3> file; echo 1 >&3");
    host.usrun(&["fork", "job", "copy"]).ok();
    shell.run("echo 2 >&3");
    assert_eq!(host.sandboxed(&["--name", "copy"], "cat file").ok(), "1\n");

    host.usrun(&["checkpoint", "job", "-m", "a moment"]).ok();
    let mut pty = Pty::shell(host);
    for (meanwhile, outcome) in
        [("echo 3 >&3", "changed while you read"), ("true", "committed 1 change")]
    {
        pty.enter("usrun review job");
        assert!(pty.expect_on_screen("1 of 1 picked").contains("a moment"));
        shell.run(meanwhile);
        pty.press("cy");
        pty.expect(outcome);
        pty.prompt();
    }
    assert_eq!(host.read("file").unwrap(), "1\n2\n3\n");
}

fn a_host_is_allowed_at_once(host: &Host) {
    host.write("page", "served\n");
    let server = FileServer::start(&host.project);
    let options =
        ["--add-host=a.test:127.0.0.1", "--add-host=b.test:127.0.0.1", "--deny-net=b.test"];
    let mut shell = Shell::start(host, &options);
    let fetch = |name| format!("curl -s {name}:{}/page", server.port);
    assert_eq!(shell.run(&fetch("a.test")), "");
    host.usrun(&["allow", "job", "no rule"]).exits(125);
    host.usrun(&["allow", &format!("a.test:{}", server.port), &format!("b.test:{}", server.port)])
        .ok();
    assert_eq!(
        (shell.run(&fetch("a.test")), shell.run(&fetch("b.test"))),
        ("served\n".into(), "".into())
    );
    assert!(host.usrun(&["log"]).ok().contains("allow   a.test"));
    shell.finish().says("`usrun allow a.test");
    host.usrun(&["allow", "job", "a.test"]).exits(125).says("not running");
}

fn a_stopped_run_is_kept_and_resumed(host: &Host) {
    host.native("git init -q; mkdir sub; touch sub/secret").ok();
    let script = "ls; test ! -e once || exit 0; touch once; trap '' TERM; echo ready; sleep 100";
    let mut command = host.sandboxed_command(&["--discard", "--hide", "secret"], script);
    let running = command.current_dir(host.project.join("sub")).start();
    running.wait_for("ready");
    host.usrun(&["stop"]).ok();
    running.finish().exits(143);
    assert_eq!(host.usrun(&["status"]).ok(), "A\tsub/once\n");
    assert_eq!(host.usrun(&["resume"]).ok(), "once\n");
    host.usrun(&["stop"]).exits(125).says("nothing is running");
}
