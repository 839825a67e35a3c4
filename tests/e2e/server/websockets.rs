//! Terminals and ports.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

use super::Server;
use super::client::{BOX, Client, bash, with};
use crate::harness::{Host, eventually};

scenarios!(a_terminal_is_typed_on_resized_and_found_again, a_port_is_reached_within_the_quota);

/// The example of RFC 6455.
const KEY: &str = "dGhlIHNhbXBsZSBub25jZQ==";
const ACCEPT: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

struct Socket(WebSocket<UnixStream>);

impl Socket {
    /// Fails with the status of a refusal.
    fn open(client: &Client, path: &str) -> Result<Socket, String> {
        // The socket's whole path may be too long for an address.
        let folder = File::open(&client.host.root).unwrap();
        let address = format!("/proc/self/fd/{}/socket", folder.as_raw_fd());
        let mut stream = UnixStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: usrun\r\nAuthorization: Bearer {}\r\nUpgrade: websocket\r\n\
             Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {KEY}\r\n\r\n",
            client.token.as_ref().unwrap()
        );
        stream.write_all(request.as_bytes()).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let mut byte = [0];
            stream.read_exact(&mut byte).unwrap();
            head.push(byte[0].into());
        }
        match head.split(' ').nth(1).unwrap() {
            "101" => assert!(head.contains(ACCEPT), "{head}"),
            status => return Err(status.to_owned()),
        }
        Ok(Socket(WebSocket::from_raw_socket(stream, Role::Client, None)))
    }

    fn send(&mut self, data: &str) {
        self.0.send(Message::binary(data.to_owned())).unwrap();
    }

    fn send_event(&mut self, event: Value) {
        self.0.send(Message::text(event.to_string())).unwrap();
    }

    /// The data until it holds `wanted`, or else until the next event, which is returned too.
    fn read_until(&mut self, wanted: Option<&str>) -> (String, Value) {
        let mut data = String::new();
        while !wanted.is_some_and(|wanted| data.contains(wanted)) {
            match self.0.read().unwrap() {
                Message::Binary(bytes) => data += &String::from_utf8_lossy(&bytes),
                Message::Text(event) => return (data, serde_json::from_str(&event).unwrap()),
                _ => {}
            }
        }
        (data, Value::Null)
    }

    #[track_caller]
    fn expect(&mut self, wanted: &str) {
        let (data, event) = self.read_until(Some(wanted));
        assert!(event.is_null(), "{event} after {data}");
    }
}

fn a_terminal_is_typed_on_resized_and_found_again(host: &Host) {
    let server = Server::start(host, "");
    let ada = server.with_sandbox();
    let shell = json!({ "args": ["bash", "--norc"], "terminal": { "rows": 24, "columns": 80 } });
    let command = ada.start(shell);
    let path = format!("{command}/attach");
    ada.get(&path).fails(400, "WebSocket");
    assert_eq!(Socket::open(&server.client("bob"), &path).err().unwrap(), "404");
    let mut terminal = Socket::open(&ada, &path).unwrap();
    terminal.send("stty size\n");
    terminal.expect("24 80");
    terminal.send_event(json!({ "type": "resize", "rows": 50, "columns": 132 }));
    terminal.send("stty size; sh -c 'echo $((6 * 7))nd; exec sleep 600'\n");
    terminal.expect("50 132\r\n42nd");
    terminal.send("\x03");
    terminal.expect("^C");
    terminal.send_event(json!({ "type": "unheard of" }));
    assert_eq!(terminal.read_until(None).1["code"], "invalid");

    ada.post(&format!("{command}/resize"), json!({ "rows": 9, "columns": 99 })).is(204);
    let mut terminal = Socket::open(&ada, &path).unwrap();
    terminal.expect("42nd");
    terminal.send("stty size; seq 20000; exit 5\n");
    let (screen, event) = terminal.read_until(None);
    assert!(screen.contains("9 99\r\n") && screen.contains("\r\n20000\r\n"), "{screen:.999}");
    assert_eq!(event["exit"]["code"], 5);

    let plain = ada.start(with(bash("rev"), "open_stdin", true));
    ada.post(&format!("{plain}/resize"), json!({ "rows": 1, "columns": 1 })).is(409);
    let mut pipe = Socket::open(&ada, &format!("{plain}/attach")).unwrap();
    pipe.send("live\n");
    pipe.send_event(json!({ "type": "eof" }));
    assert_eq!(pipe.read_until(None).0, "evil\n");
}

fn a_port_is_reached_within_the_quota(host: &Host) {
    let server = Server::start(host, "defaults.max_commands = 2");
    let (ada, bob) = (server.with_sandbox(), server.client("bob"));
    let path = format!("{BOX}/ports/7000");
    assert_eq!(Socket::open(&ada, &path).err().unwrap(), "409");
    assert_eq!(Socket::open(&ada, &format!("{BOX}/ports/65536")).err().unwrap(), "400");
    let script = "import socket\nserver = socket.create_server(('127.0.0.1', 7000))
print('ready', flush=True)
while True:
    with server.accept()[0] as peer, peer.makefile('rb') as file: peer.sendall(file.read().upper())";
    let command = ada.start(json!({ "args": ["python3", "-c", script] }));
    ada.follow(&format!("{command}/output")).wait_for("ready");
    bob.post("/v1/sandboxes", json!({ "name": "box" })).is(201);
    assert_eq!(Socket::open(&bob, &path).err().unwrap(), "409");

    let mut socket = Socket::open(&ada, &path).unwrap();
    assert_eq!(Socket::open(&ada, &path).err().unwrap(), "429");
    (0..3).for_each(|_| socket.send(&"abc".repeat(300_000)));
    socket.send_event(json!({ "type": "eof" }));
    assert!(socket.read_until(None) == ("ABC".repeat(900_000), json!({ "type": "eof" })));
    let is_counted = || ada.get("/v1/tenant").is(200)["usage"]["commands"] == 2;
    eventually("a connection that has ended frees its place", || !is_counted());
    drop(Socket::open(&ada, &path).unwrap());
    eventually("so does one that was dropped", || !is_counted());
}
