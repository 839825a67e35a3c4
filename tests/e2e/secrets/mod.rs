//! Secrets and request rules, against a mock HTTPS server with an authority of its own.

mod git;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use nix::unistd::Pid;

use crate::harness::{Execute, Host, Running};

scenarios!(
    only_its_host_receives_the_key_and_only_in_headers,
    #[ignore = "run by scripts/test-applications"]
    go_and_cargo_trust_the_runs_authority,
    the_key_goes_only_where_its_service_takes_it,
    the_users_own_authorities_still_count,
    the_key_is_nowhere_inside,
    replies_stream_and_websockets_pass,
    an_unverified_server_or_another_site_gets_nothing,
    plain_http_gets_the_key_only_if_named,
    rules_limit_methods_and_paths,
);

const KEY: &str = "dummy-7f3a91c4e5b8d2604a";
const PLACEHOLDER: &str = "usrun-placeholder-API_KEY-only";
const SECRET: &[&str] = &["--secret", "API_KEY@api.test"];

const MAKE_CERTIFICATES: &str = "cd ..
new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \"$@\"; }
new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
new -subj /CN=mock -keyout mock.key -out mock.pem -CA ca.pem -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:api.test,DNS:other.test";

/// A server that is both `api.test` and `other.test`.
struct Mock<'a> {
    host: &'a Host,
    port: String,
    scheme: &'static str,
    _server: Running,
}

impl<'a> Mock<'a> {
    fn start(host: &'a Host, scheme: &'static str) -> Mock<'a> {
        host.native(MAKE_CERTIFICATES).ok();
        let mut command = host.command("python3");
        command.current_dir(&host.root).args(["-c", include_str!("server.py"), "heard"]);
        let server =
            command.args(["mock.pem", "mock.key"].iter().filter(|_| scheme == "https")).start();
        Mock { host, port: server.wait_for("\n").trim().to_owned(), scheme, _server: server }
    }

    /// In the script, `$API` and `$OTHER` are the two URLs, and `get` is curl with the key.
    fn command(&self, options: &[&str], script: &str) -> Command {
        let Mock { host, port, scheme, .. } = self;
        let network = ["api.test", "other.test"].map(|name| {
            [format!("--add-host={name}:127.0.0.1"), format!("--allow-net={name}:{port}")]
        });
        let options: Vec<&str> =
            network.iter().flatten().map(|flag| &**flag).chain(options.to_vec()).collect();
        let get = "get() { curl -sSN -H \"Authorization: Bearer $API_KEY\" \"$@\"; }";
        let mut command = host.sandboxed_command(&options, &format!("{get}\n{script}"));
        command.env("API_KEY", KEY).env("SSL_CERT_FILE", host.root.join("ca.pem"));
        command.env("API", format!("{scheme}://api.test:{port}"));
        command.env("OTHER", format!("{scheme}://other.test:{port}")).env("PORT", port);
        command
    }

    fn heard(&self) -> Vec<String> {
        let log = self.host.read(self.host.root.join("heard")).unwrap_or_default();
        log.lines()
            .map(|line| line.replace(KEY, "KEY").replace(PLACEHOLDER, "PLACEHOLDER"))
            .collect()
    }
}

fn only_its_host_receives_the_key_and_only_in_headers(host: &Host) {
    let mock = Mock::start(host, "https");
    let script = r#"
        for url in $API $OTHER; do
            get $url/curl $url/again
            python3 -c 'import os, sys, urllib.request as u
u.urlopen(u.Request(sys.argv[1], headers={"Authorization": os.environ["API_KEY"]})).read()' $url/python
            node -e 'fetch(process.argv[1], {headers: {authorization: process.env.API_KEY}})
                .then(reply => reply.text())' $url/node
        done
        grep -q API_KEY@api.test $USRUN_SANDBOX
        wget -qO- --header "Authorization: $API_KEY" $API/wget
        get -d $API_KEY $API/$API_KEY
        curl -sS -u me:$API_KEY $API/basic"#;
    mock.command(SECRET, script).run().ok();
    let basic = host.native(&format!("printf me:{KEY} | base64 -w0")).ok();
    assert_eq!(
        mock.heard(),
        [
            "GET api.test/curl Bearer KEY",
            "GET api.test/again Bearer KEY",
            "GET api.test/python KEY",
            "GET api.test/node KEY",
            "GET other.test/curl Bearer PLACEHOLDER",
            "GET other.test/again Bearer PLACEHOLDER",
            "GET other.test/python PLACEHOLDER",
            "GET other.test/node PLACEHOLDER",
            "GET api.test/wget KEY",
            "POST api.test/PLACEHOLDER Bearer KEY PLACEHOLDER",
            &format!("GET api.test/basic Basic {basic}"),
        ]
    );
}

fn the_key_goes_only_where_its_service_takes_it(host: &Host) {
    let mock = Mock::start(host, "https");
    let headers =
        ["X-Api-Key", "Private-Token", "User-Agent", "X-Request-Id", "Idempotency-Key", "X-Own"];
    let options = headers.map(|name| format!("-H \"{name}: $API_KEY\"")).join(" ");
    let script = format!("curl -sS {options} \"$API/headers?key=$API_KEY&q=$API_KEY\"");
    let output = mock.command(SECRET, &script).run().says("--secret 'API_KEY@api.test#");
    assert!(!output.ok().contains(KEY));
    mock.command(&["--secret", "API_KEY@api.test#x-own?key"], &script).run().ok();
    assert_eq!(
        mock.heard(),
        [
            "GET api.test/headers?key=PLACEHOLDER&q=PLACEHOLDER  X-Api-Key Private-Token",
            "GET api.test/headers?key=KEY&q=PLACEHOLDER  X-Own",
        ]
    );
}

fn the_users_own_authorities_still_count(host: &Host) {
    let mock = Mock::start(host, "https");
    let count = mock.command(SECRET, "grep -c BEGIN $SSL_CERT_FILE").run().ok();
    assert!(count.trim().parse::<u32>().unwrap() > 10, "the system's are gone");
    host.write(
        host.home.join(".pip/pip.conf"),
        format!("[global]\ncert = {}/ca.pem\n", host.root.display()),
    );
    mock.command(SECRET, "get $OTHER/ $API/").env_remove("SSL_CERT_FILE").run().ok();
}

fn go_and_cargo_trust_the_runs_authority(host: &Host) {
    let mock = Mock::start(host, "https");
    let program = r#"package main
        import ("net/http"; "os")
        func main() {
            request, _ := http.NewRequest("GET", os.Getenv("API")+"/go", nil)
            request.Header.Set("Authorization", os.Getenv("API_KEY"))
            if _, failure := http.DefaultClient.Do(request); failure != nil { panic(failure) }
        }"#;
    host.write("main.go", program);
    // The mock is no registry, so cargo fails after its first request.
    let script = "go run main.go; ! cargo search --index sparse+$API/ any";
    mock.command(SECRET, script).env("PATH", host.path_with_rust()).run().ok();
    assert_eq!(mock.heard(), ["GET api.test/go KEY", "GET api.test/config.json"]);
}

fn memory_holds(process: Pid, text: &str) -> bool {
    let memory = File::open(format!("/proc/{process}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        let _ = memory.read_at(&mut bytes, start);
        memchr::memmem::find(&bytes, text.as_bytes()).is_some()
    })
}

fn the_key_is_nowhere_inside(host: &Host) {
    let mock = Mock::start(host, "https");
    let script = "get -i $API/echo > reply; env > variables; cat /proc/[0-9]*/environ > all
                  cat reply variables /run/usrun*.pem; echo finished; read || true";
    let options = [SECRET, &["--keep", "--pcap", "../packets", "--strace=all"]].concat();
    let mut command = mock.command(&options, script);
    command
        .arg(format!("expanded by mistake: {KEY}"))
        .env("COPY", format!("key {KEY}"))
        .env("USRUN_LOG", "trace");
    let mut run = command.stdin(Stdio::piped()).start();
    run.wait_for("finished\n");
    assert!(memory_holds(run.pid(), KEY), "the search finds the key where it is");
    assert!(!memory_holds(run.sentry(), KEY));
    drop(run.take_stdin());
    let output = run.finish().exits(0);

    assert_eq!(mock.heard(), ["GET api.test/echo Bearer KEY"]);
    assert!(!output.stdout.contains(KEY) && !output.stderr.contains(KEY));
    assert!(output.stdout.contains(&format!("\nBearer {}\n", "*".repeat(KEY.len()))));
    assert!(output.stdout.contains(&format!("COPY=key {PLACEHOLDER}\n")));
    let search = |text| host.native(&format!("grep -rq {text} $USRUN_HOME ~ . ../packets"));
    search(PLACEHOLDER).ok();
    search(KEY).exits(1);
}

fn replies_stream_and_websockets_pass(host: &Host) {
    let mock = Mock::start(host, "https");
    // The server ends the stream only after the client has seen its first line.
    let script = r#"get $API/stream | { read line; echo $line; get $API/release; cat; }
        python3 - <<'END'
import os, socket, ssl
plain = socket.create_connection(("api.test", os.environ["PORT"]))
stream = ssl.create_default_context().wrap_socket(plain, server_hostname="api.test").makefile("rw")
stream.write("GET /socket HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\n"
             f"Upgrade: websocket\r\nAuthorization: {os.environ['API_KEY']}\r\n\r\n")
stream.flush()
assert "Connection: upgrade\n" in list(iter(stream.readline, "\n"))
stream.write("frame\n")
stream.flush()
print(stream.readline(), stream.readline(), sep="", end="")
END"#;
    assert_eq!(
        mock.command(SECRET, script).run().ok(),
        format!("first\nok\nok\nFRAME\n{}\n", "*".repeat(KEY.len()))
    );
    assert_eq!(mock.heard().last().unwrap(), "GET api.test/socket KEY");
}

fn an_unverified_server_or_another_site_gets_nothing(host: &Host) {
    let mock = Mock::start(host, "https");
    let mut untrusting = mock.command(SECRET, "! get --insecure $API/");
    untrusting.env_remove("SSL_CERT_FILE").run().says("the server could not be verified").ok();
    let fronted = mock.command(SECRET, "get -H 'Host: other.test' $API/").run();
    assert!(fronted.says("asked for the site other.test").ok().starts_with("usrun refused"));
    assert_eq!(mock.heard(), [""; 0]);
    mock.command(SECRET, "true").env_remove("API_KEY").run().exits(125).says("API_KEY is not set");
}

fn plain_http_gets_the_key_only_if_named(host: &Host) {
    let mock = Mock::start(host, "http");
    mock.command(SECRET, "get $API/").run().ok();
    let named = format!("--secret=API_KEY@http://api.test:{}", mock.port);
    mock.command(&[&named], "get $API/").run().ok();
    assert_eq!(mock.heard(), ["GET api.test/ Bearer PLACEHOLDER", "GET api.test/ Bearer KEY"]);
}

fn rules_limit_methods_and_paths(host: &Host) {
    for scheme in ["https", "http"] {
        let _ = fs::remove_file(host.root.join("heard"));
        let mock = Mock::start(host, scheme);
        let script = "code() { curl -sS --path-as-is -o /dev/null -w '%{http_code} ' \"$@\"; }
            code \"$API/v1/a?b\"; code -X DELETE $API/v1/a; code $API/admin; code $API/v1/../admin
            code -H 'X-HTTP-Method-Override: DELETE' $API/v1/a; code -X DELETE $OTHER/admin";
        let output = mock.command(&["--allow-http", "GET api.test/v1/*"], script).run();
        let offer = format!("--allow-http 'DELETE api.test:{}/v1/a'", mock.port);
        let output = output.says("/v1/../admin, whose method or path no --allow-http rule");
        assert_eq!(output.says(&offer).ok(), "200 403 403 403 403 200 ");
        assert_eq!(mock.heard(), ["GET api.test/v1/a?b", "DELETE other.test/admin"]);
    }
}
