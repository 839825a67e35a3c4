//! Rules, DNS and the ways in and out. A test of a refusal also shows the same mock being reached
//! when it is allowed, so it can fail.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use super::mocks::{Recorder, Responder};
use crate::harness::{Execute, Host, Output, eventually};

scenarios!(
    a_refused_name_is_never_looked_up,
    a_direct_address_needs_an_address_rule,
    a_name_does_not_lead_to_the_loopback,
    ports_and_denials_limit_a_name,
    another_site_in_tls_ends_the_flow,
    another_site_in_http_ends_the_flow,
    a_server_may_speak_first,
    the_guests_listener_comes_before_the_hosts,
    a_dial_reports_its_true_outcome,
    the_last_data_leaves_before_the_run_ends,
    dns_serves_other_types_and_tcp,
    udp_follows_the_rules,
    the_hosts_proxy_is_used_and_hidden,
    all_proxy_carries_websockets_and_may_be_socks,
    a_published_port_leads_inside,
    only_the_allowed_unix_socket_is_reached,
    packets_are_captured,
    interfaces_are_listed_and_answer_pings,
    bad_settings_are_explained,
    nonsense_from_the_guest_harms_nothing,
);

/// Runs a script with options that are separated by spaces.
fn run(host: &Host, options: &str, script: &str) -> Output {
    host.sandboxed(&options.split_whitespace().collect::<Vec<_>>(), script)
}

/// The options that let `site.test` lead to a mock.
fn site(port: u16) -> String {
    format!("--allow-net site.test:{port} --add-host site.test:127.0.0.1")
}

fn python(code: &str) -> String {
    format!("python3 -u - <<'EOF'\nimport socket\n{code}\nEOF")
}

const UNRESOLVED: i32 = 6;
const UNCONNECTED: i32 = 7;

fn a_refused_name_is_never_looked_up(host: &Host) {
    let dns = Responder::name_server();
    let options =
        format!("--dns 127.0.0.1:{} --allow-net *.open.test --deny-net shut.open.test", dns.port);
    let script = "getent hosts visible.open.test > /dev/null
        for type in A AAAA TXT SRV MX ANY; do for way in +notcp +tcp; do
            dig $way leak.test $type shut.open.test $type _leak._tcp.open.test.x $type | grep -c NXDOMAIN
        done; done";
    let output = run(host, &options, script).says(
        "leak.test (to allow it: --allow-net leak.test, or while it runs `usrun allow leak.test`)",
    );
    assert_eq!(output.says("shut.open.test (by --deny-net shut.open.test)").ok(), "3\n".repeat(12));
    let asked = dns.heard();
    assert!(
        asked.contains("visible") && !asked.contains("leak") && !asked.contains("shut"),
        "{asked:?}"
    );
}

fn a_direct_address_needs_an_address_rule(host: &Host) {
    let server = Recorder::start("");
    let port = server.port;
    for address in ["127.0.0.1", "0.0.0.0", "[::ffff:127.0.0.1]", "localhost"] {
        let refused = run(host, &site(port), &format!("curl -sS http://{address}:{port}/"));
        refused.exits(UNCONNECTED).says(&format!("(to allow it: --allow-net localhost:{port},"));
    }
    assert_eq!(server.heard().0, 0);
    for rule in ["localhost", "127.0.0.1", "127.0.0.0/8"] {
        let options = format!("--allow-net {rule}:{port}");
        assert_eq!(run(host, &options, &format!("curl -sS http://127.0.0.1:{port}/")).ok(), "ok\n");
    }
    assert_eq!(server.heard().0, 3);
}

fn a_name_does_not_lead_to_the_loopback(host: &Host) {
    let (dns, server) = (Responder::name_server(), Recorder::start(""));
    let port = server.port;
    let options = format!("--dns 127.0.0.1:{} --allow-net *.site.test:{port}", dns.port);
    for name in ["plain", "mapped"] {
        let fetch = format!("curl -sS http://{name}.site.test:{port}/");
        run(host, &options, &fetch)
            .exits(UNCONNECTED)
            .says(&format!("--allow-net 127.0.0.1:{port}"));
        assert_eq!(server.heard().0, 0);
        assert_eq!(
            run(host, &format!("{options} --allow-net 127.0.0.1:{port}"), &fetch).ok(),
            "ok\n"
        );
        assert_ne!(server.heard().0, 0);
    }
}

fn ports_and_denials_limit_a_name(host: &Host) {
    let server = Recorder::start("");
    let port = server.port;
    let fetch = format!("curl -sS http://Site.Test.:{port}/");
    let added = "--add-host site.test:127.0.0.1";
    run(host, added, &fetch).exits(UNRESOLVED);
    let other_ports = run(host, &format!("{added} --allow-net site.test"), &fetch);
    other_ports.exits(UNCONNECTED).says(&format!("--allow-net site.test:{port},"));
    run(host, &format!("{} --deny-net 127.0.0.0/8", site(port)), &fetch).exits(UNCONNECTED);
    assert_eq!(server.heard().0, 0);
    for version in ["-4", "-6"] {
        let pasted =
            format!("{added} --add-host site.test:::1 --allow-net http://SITE.test:{port}/");
        assert_eq!(run(host, &pasted, &format!("{fetch} {version}")).ok(), "ok\n");
    }
}

fn another_site_in_tls_ends_the_flow(host: &Host) {
    let server = Recorder::start("");
    let port = server.port;
    let hello = |name| format!("! curl -sS --connect-to ::site.test:{port} https://{name}/");
    run(host, &site(port), &hello("other.test")).says("asked for the site other.test").ok();
    assert_eq!(server.heard().1, "");
    run(host, &site(port), &hello("site.test")).ok();
    assert!(server.heard().1.contains("site.test"));
}

fn another_site_in_http_ends_the_flow(host: &Host) {
    let server = Recorder::start("");
    let url = format!("http://site.test:{}", server.port);
    let script = format!("! curl -sS -H 'Host: other.test' {url}/secret");
    run(host, &site(server.port), &script).says("asked for the site other.test").ok();
    assert_eq!(server.heard().1, "");
    let script = format!("! curl -sS {url}/first --next -H 'Host: other.test' {url}/secret");
    assert_eq!(run(host, &site(server.port), &script).ok(), "ok\n");
    let heard = server.heard().1;
    assert!(heard.contains("/first") && !heard.contains("secret"), "{heard}");
}

fn a_server_may_speak_first(host: &Host) {
    let server = Recorder::start("220 ready\n");
    let script = format!("exec 3<>/dev/tcp/site.test/{}; head -1 <&3; echo EHLO >&3", server.port);
    assert_eq!(run(host, &site(server.port), &script).ok(), "220 ready\n");
    assert_eq!(server.heard(), (1, "EHLO\n".into()));
}

fn the_guests_listener_comes_before_the_hosts(host: &Host) {
    let server = Recorder::start("host");
    let script = python(&format!(
        "place = ('127.0.0.1', {})
with socket.create_server(place) as own:
    client = socket.create_connection(place)
    own.accept()[0].send(b'guest')
print(client.recv(9).decode(), socket.create_connection(place).recv(9).decode())",
        server.port
    ));
    assert_eq!(
        run(host, &format!("--allow-net localhost:{}", server.port), &script).ok(),
        "guest host\n"
    );
}

fn a_dial_reports_its_true_outcome(host: &Host) {
    // A connected socket holds a port on which nobody listens.
    let server = Recorder::start("");
    let holder = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port)).unwrap();
    let closed = holder.local_addr().unwrap().port();
    let script = python(&format!(
        "import select
for port in {closed}, {}:
    client = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    started = client.connect_ex(('site.test', port))
    select.select([], [client], [])
    print(started, client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))",
        server.port
    ));
    let output = run(host, &format!("{} {}", site(closed), site(server.port)), &script);
    assert!(!output.stderr.contains("refused"), "{}", output.stderr);
    assert_eq!(output.ok(), "115 111\n115 0\n");
}

fn the_last_data_leaves_before_the_run_ends(host: &Host) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (port, datagrams) =
        (listener.local_addr().unwrap().port(), Responder::start(<[u8]>::to_vec));
    // The guest fills every buffer on the way, and has exited before the first byte is read.
    let script = python(&format!(
        "import os, select
client, sent = socket.create_connection(('site.test', {port})), 0
while select.select([], [client], [], 0.3)[1]:
    sent += client.send(bytes(1 << 16), socket.MSG_DONTWAIT)
socket.socket(type=socket.SOCK_DGRAM).sendto(b'farewell', ('site.test', {}))
print(sent, 'sent')
os._exit(0)",
        datagrams.port
    ));
    let options = ["--allow-net", "site.test:*", "--add-host", "site.test:127.0.0.1"];
    let running = host.sandboxed_command(&options, &format!("exec {script}")).start();
    let report = running.wait_for(" sent\n");
    std::thread::sleep(std::time::Duration::from_millis(300));
    let received = std::io::copy(&mut listener.accept().unwrap().0, &mut std::io::sink()).unwrap();
    assert_eq!(format!("{received} sent\n"), report);
    running.finish().ok();
    eventually("the datagram has come", || datagrams.heard() == "farewell");
}

fn dns_serves_other_types_and_tcp(host: &Host) {
    let dns = Responder::name_server();
    let options =
        format!("--dns 127.0.0.1:{} --allow-net site.test --allow-net absent.test", dns.port);
    let script = r#"
        dig +short AAAA site.test
        dig +short SRV _db._tcp.site.test
        dig +short TXT site.test | tr -cd t | wc -c
        dig +short -x "$(dig +short +tcp site.test)"
        dig site.test TYPE65 absent.test A | grep -o 'status: [A-Z]*'
        node -e 'require("dns").resolve4("site.test", (error, found) => console.log(found.length))'"#;
    let expected = "1 2 3 db.test.\n600\nsite.test.\nstatus: NOERROR\nstatus: NXDOMAIN\n1\n";
    assert_eq!(run(host, &options, script).ok(), expected);
}

fn udp_follows_the_rules(host: &Host) {
    let server = Responder::start(<[u8]>::to_ascii_uppercase);
    let script = python(&format!(
        "client = socket.socket(type=socket.SOCK_DGRAM)
client.connect(('site.test', {}))
client.send(b'hello')
data, source = client.recvfrom(9)
print(data.decode(), source == client.getpeername())",
        server.port
    ));
    run(host, &site(1), &script).exits(1).says("ConnectionRefusedError");
    assert_eq!(server.heard(), "");
    assert_eq!(run(host, &site(server.port), &script).ok(), "HELLO True\n");
}

fn the_hosts_proxy_is_used_and_hidden(host: &Host) {
    let (proxy, direct, dns) = (Recorder::start(""), Recorder::start(""), Responder::name_server());
    let script = format!(
        "! env | grep -i _proxy; curl -sS http://far.test/page; head -1 < /dev/tcp/far.test/443
         curl -sS http://near.test:{}/; ! curl -s http://other.test/",
        direct.port
    );
    let options = format!(
        "--dns 127.0.0.1:{} --allow-net far.test --allow-net near.test:* --allow-net localhost:{}",
        dns.port, direct.port
    );
    let url = format!("http://me:p%40ss@127.0.0.1:{}", proxy.port);
    let mut command = host.sandboxed_command(&options.split(' ').collect::<Vec<_>>(), &script);
    command.env("HTTP_PROXY", &url).env("https_proxy", &url).env("NO_PROXY", "near.test");
    assert_eq!(command.run().ok(), "ok\ntunnelled\nok\n");
    let heard = proxy.heard().1;
    assert!(heard.contains(
        "GET http://far.test/page HTTP/1.1\r\nProxy-Authorization: Basic bWU6cEBzcw==\r\n"
    ));
    assert!(heard.contains("CONNECT far.test:443 HTTP/1.1\r\n"));
    assert!(
        !heard.contains("near") && !heard.contains("other") && !dns.heard().contains("far"),
        "{heard}"
    );
}

fn all_proxy_carries_websockets_and_may_be_socks(host: &Host) {
    let through = |url: String, script: &str| {
        host.sandboxed_command(&["--allow-net", "far.test"], script)
            .env("all_proxy", url)
            .run()
            .ok()
    };
    let proxy = Recorder::start("");
    let script = r"exec 3<> /dev/tcp/far.test/80
        printf 'GET /a HTTP/1.1\r\nHost: far.test\r\nUpgrade: websocket\r\n\r\n' >&3; head -5 <&3 | tail -1";
    assert_eq!(through(format!("http://127.0.0.1:{}", proxy.port), script), "ok\n");
    let heard = proxy.heard().1;
    assert!(heard.starts_with("CONNECT far.test:80 ") && heard.contains("GET /a HTTP"), "{heard}");

    // It asks for a password, accepts that, and connects.
    let proxy = Recorder::start("\x05\x02\x01\x00\x05\x00\x00\x01\0\0\0\0\0\0");
    let url = format!("socks5h://me:pw@127.0.0.1:{}", proxy.port);
    assert_eq!(through(url, "curl -sS http://far.test/page"), "ok\n");
    let opening = "\x05\x02\0\x02\x01\x02me\x02pw\x05\x01\0\x03\x08far.test\0PGET /page ";
    assert!(proxy.heard().1.starts_with(opening));
}

fn a_published_port_leads_inside(host: &Host) {
    // An address of its own keeps other tests from taking the port meanwhile.
    let address = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(2..255));
    let place = TcpListener::bind((address, 0)).unwrap().local_addr().unwrap();
    let script = python(
        "server = socket.create_server(('127.0.0.1', 80))
print('listening')
peer = server.accept()[0]
peer.sendall(peer.makefile('rb').read().upper())",
    );
    let running = host.sandboxed_command(&["--publish", &format!("{place}:80")], &script).start();
    running.wait_for("listening");
    let mut stream = TcpStream::connect(place).unwrap();
    stream.write_all(b"hello").and(stream.shutdown(std::net::Shutdown::Write)).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), "HELLO");
    running.finish().ok();
}

fn only_the_allowed_unix_socket_is_reached(host: &Host) {
    let [allowed, other] =
        [host.root.join("docker.sock"), host.project.join("other.sock")].map(|path| {
            let listener = UnixListener::bind(&path).unwrap();
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o777)).unwrap();
            listener
        });
    let server = std::thread::spawn(move || {
        let (mut stream, mut request) = (allowed.accept().unwrap().0, [0; 5]);
        stream
            .read_exact(&mut request)
            .and(stream.write_all(&request.to_ascii_uppercase()))
            .unwrap();
    });
    let script = python(
        "print(socket.socket(socket.AF_UNIX).connect_ex('other.sock'))
client = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
client.connect('../docker.sock')
client.send(b'hello')
print(client.makefile().read())",
    );
    let output =
        run(host, "--allow-socket ../docker.sock", &script).says("can run anything on the host");
    assert_eq!(output.ok(), "111\nHELLO\n");
    server.join().unwrap();
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err());
}

fn packets_are_captured(host: &Host) {
    let server = Recorder::start("");
    let options = format!("{} --pcap run.pcap", site(server.port));
    run(host, &options, &format!("curl -sS -4 http://site.test:{}/page", server.port)).ok();
    let listing = host.native("tcpdump -nvvA -r - < run.pcap").ok();
    for expected in [
        "A? site.test.",
        "udp sum ok",
        "Flags [S]",
        "(correct)",
        "GET /page",
        "200 OK",
        "Flags [F.]",
    ] {
        assert!(listing.contains(expected), "{expected} is not in:\n{listing}");
    }
}

fn interfaces_are_listed_and_answer_pings(host: &Host) {
    let script = "ip -o addr | awk '{print $2, $4}'; ip route; ip -br link show lo | wc -l
        for address in 127.0.0.1 ::1; do ping -c1 $address | grep -o '1 received'; done";
    let expected = "lo 127.0.0.1/8\nlo ::1/128\neth0 198.18.0.2/24\neth0 fd75:7372:756e::2/64\n\
        default via 198.18.0.1 dev eth0 proto static \n1\n1 received\n1 received\n";
    assert_eq!(run(host, "", &format!("PATH=$PATH:/usr/sbin; {script}")).ok(), expected);
}

fn bad_settings_are_explained(host: &Host) {
    let taken = Recorder::start("");
    for (options, explanation) in [
        ("--allow-net a..b".to_owned(), "--allow-net a..b: \"a..b\" is not a host name"),
        ("--deny-net a.test:0".to_owned(), "from 1 to 65535"),
        ("--add-host a.test".to_owned(), "write a name and an address"),
        ("--allow-socket .".to_owned(), "is not a socket"),
        ("--pcap missing/file".to_owned(), "cannot write the packet capture"),
        (format!("--publish {}:80", taken.port), "choose another port"),
    ] {
        assert_eq!(run(host, &options, "echo ran").exits(125).says(explanation).stdout, "");
    }
    run(host, "--allow-net *.github.io", "true").says("allows anyone's site").ok();
}

fn nonsense_from_the_guest_harms_nothing(host: &Host) {
    let server = Recorder::start("");
    host.write("nonsense.py", include_str!("nonsense.py"));
    let script = format!("python3 nonsense.py {0}; curl -sS http://site.test:{0}/", server.port);
    assert_eq!(run(host, &site(server.port), &script).ok(), "ok\n");
}
