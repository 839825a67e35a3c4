//! Cloning, signing and pushing with no key or token inside, against servers on the loopback.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;

use serde_json::json;

use super::{KEY, MAKE_CERTIFICATES};
use crate::audit::{matching, records};
use crate::harness::{Execute, Host, Running, eventually};

scenarios!(git_pushes_over_https, git_signs_and_pushes_over_ssh, the_agent_refuses_all_else);

const ORIGIN: &str = "git init -q --bare -b main ../served/r.git";
const PUSH: &str = "git commit -q --allow-empty -m pushed; git push -q origin HEAD:main";

fn git_pushes_over_https(host: &Host) {
    host.native(&format!("{ORIGIN}; {MAKE_CERTIFICATES}")).ok();
    for (value, login) in [(KEY.to_owned(), "x-access-token"), (format!("me:{KEY}"), "me")] {
        let mut server = host.command("python3");
        server.current_dir(&host.root).args(["-c", include_str!("git_server.py")]);
        server.arg(host.root.join("served")).args([
            &format!("{login}:{KEY}"),
            "mock.pem",
            "mock.key",
        ]);
        let server = server.start();
        let site = format!("api.test:{}", server.wait_for("\n").trim());
        let script = format!(
            "git clone -q https://{site}/r.git; cd r; {PUSH}; echo ${{FORGE-unset}}
             curl -so /dev/null -w '%{{http_code}}' https://{site}/r.git/HEAD
             ! grep -rsf <(echo {}-{}) . /proc/self/environ /run /etc/usrun-sandbox.txt",
            &KEY[..5],
            format_args!("{}''{}", &KEY[6..9], &KEY[9..])
        );
        let binding = format!("FORGE@{site}");
        let options = ["--discard", "--add-host=api.test:127.0.0.1", "--git-credential", &binding];
        let mut command = host.sandboxed_command(&options, &script);
        command.env("FORGE", value).env("SSL_CERT_FILE", host.root.join("ca.pem"));
        assert_eq!(command.run().ok(), "unset\n401");
    }
    assert_eq!(host.native("git -C ../served/r.git log --format=%s").ok(), "pushed\npushed\n");
}

/// The user's agent with one key, and a server that takes that key from this user.
struct Ssh<'a> {
    host: &'a Host,
    port: u16,
    _agent: Running,
}

impl<'a> Ssh<'a> {
    fn start(host: &'a Host, host_key: &str) -> Ssh<'a> {
        let agent = host.command("ssh-agent").arg("-Da").arg(host.root.join("agent")).start();
        eventually("the agent listens", || host.root.join("agent").exists());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        host.native(&format!(
            "{ORIGIN}; cd ..; mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id_ed25519
             SSH_AUTH_SOCK=$PWD/agent ssh-add -q ~/.ssh/id_ed25519; ssh-keygen -qt {host_key} -N '' -f host
             echo \"[git.test]:{port} $(cat host.pub)\" > ~/.ssh/known_hosts; ssh-keygen -qH -f ~/.ssh/known_hosts
             echo \"test@example.org $(cat ~/.ssh/id_ed25519.pub)\" > ~/.ssh/signers
             git config --global gpg.format ssh; git config --global user.signingKey '~/.ssh/id_ed25519'
             git config --global gpg.ssh.allowedSignersFile '~/.ssh/signers'
             git config --global commit.gpgSign true"
        ))
        .ok();
        let root = host.root.display();
        // sshd runs a command with the user's shell, which for some users refuses all.
        let script = format!(
            "echo \"$(id -un):x:$(id -u):$(id -g)::$HOME:/bin/sh\" > {root}/passwd
             grep ^sshd: /etc/passwd >> {root}/passwd
             [ $(id -u) != 0 ] || mkdir -p /run/sshd
             LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD={root}/passwd NSS_WRAPPER_GROUP=/etc/group \
             exec /usr/sbin/sshd -ie -f /dev/null -h {root}/host -o StrictModes=no -o UsePAM=no \
                 -o AuthorizedKeysFile=$HOME/.ssh/id_ed25519.pub"
        );
        let servers: Vec<Command> = (0..4).map(|_| host.native_command(&script)).collect();
        std::thread::spawn(move || {
            for (mut server, stream) in servers.into_iter().zip(listener.incoming().flatten()) {
                let stream = OwnedFd::from(stream);
                server
                    .stdin(stream.try_clone().unwrap())
                    .stdout(stream)
                    .stderr(std::process::Stdio::null());
                server.status().unwrap();
            }
        });
        Ssh { host, port, _agent: agent }
    }

    fn run(&self, rule: &str, script: &str) -> crate::harness::Output {
        let rule = format!("--allow-net={rule}:{}", self.port);
        let options = ["--ssh-agent", "--name=a", "--add-host=git.test:127.0.0.1", &rule];
        let mut command = self.host.sandboxed_command(&options, script);
        let url = format!("ssh://git.test:{}{}/served/r.git", self.port, self.host.root.display());
        command.env("SSH_AUTH_SOCK", self.host.root.join("agent")).env("URL", url).run()
    }
}

fn git_signs_and_pushes_over_ssh(host: &Host) {
    for host_key in ["ed25519", "ecdsa", "ecdsa -b 384", "rsa -b 2048"] {
        let host = &Host::new(host.user);
        let script = format!(
            "git clone -q $URL; cd r; {PUSH}; git log --format=%G?; ! grep -rs 'PRIVATE KEY' ~ /tmp"
        );
        assert_eq!(Ssh::start(host, host_key).run("git.test", &script).ok(), "G\n");
        assert_eq!(host.native("git -C ../served/r.git log --format='%s %G?'").ok(), "pushed G\n");
        let log = records(host, &[]);
        let count = |wanted| matching(&log, &wanted).len();
        assert_eq!(count(json!({"event": "ssh_agent", "action": "login", "host": "git.test"})), 2);
        assert_eq!(count(json!({"event": "ssh_agent", "action": "sign"})), 1);
    }
}

fn the_agent_refuses_all_else(host: &Host) {
    let ssh = Ssh::start(host, "ed25519");
    let script = "ssh-add -l | wc -l; ssh-add -D || echo kept
        echo text | ssh-keygen -Y sign -n file -f ~/.ssh/id_ed25519.pub || echo unsigned
        GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no -o BatchMode=yes' git ls-remote $URL || echo refused";
    let output =
        ssh.run("*.test", script).says("refused: by --ssh-agent").says("Permission denied");
    assert_eq!(output.ok(), "1\nkept\nunsigned\nrefused\n");
    host.native("SSH_AUTH_SOCK=../agent ssh-add -l").ok();
    host.sandboxed(&["--ssh-agent"], "true").exits(125).says("SSH_AUTH_SOCK");
}
