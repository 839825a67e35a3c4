//! TCP workloads: on the worker's own loopback, and to a server of the host's, which a sandboxed
//! worker reaches through the gateway.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use crate::common::{Workload, check, time};

const MIB: usize = 1 << 20;
const HOST_PORT_FILE: &str = "host-port";
// A connection's first byte says what the server is to do.
const CLOSE: u8 = 0;
const ECHO: u8 = 1;
const STREAM: u8 = 2;

pub const ALL: [(&str, Workload); 6] = [
    ("tcp-connect", |count| connect(own_port()?, count)),
    ("tcp-round-trip", |count| round_trip(own_port()?, count)),
    ("tcp-stream-1m", |count| download(own_port()?, count)),
    ("gateway-connect", |count| connect(host_port()?, count)),
    ("gateway-round-trip", |count| round_trip(host_port()?, count)),
    ("gateway-download-1m", |count| download(host_port()?, count)),
];

/// Starts the server outside the workers, and leaves them its port in `project`.
pub fn start_host_server(project: &Path) -> io::Result<u16> {
    let port = start_server()?;
    fs::write(project.join(HOST_PORT_FILE), port.to_string()).map(|()| port)
}

fn host_port() -> io::Result<u16> {
    fs::read_to_string(HOST_PORT_FILE)?.parse().map_err(io::Error::other)
}

fn own_port() -> io::Result<u16> {
    static PORT: LazyLock<Option<u16>> = LazyLock::new(|| start_server().ok());
    PORT.ok_or_else(|| io::Error::other("cannot listen"))
}

fn start_server() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    // A client that has had enough just leaves, so errors are the usual end.
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(client)));
    Ok(port)
}

fn serve(mut client: TcpStream) -> io::Result<()> {
    let mut byte = [0];
    client.read_exact(&mut byte)?;
    match byte {
        [ECHO] => loop {
            client.write_all(&byte)?;
            client.read_exact(&mut byte)?;
        },
        [STREAM] => {
            let block = vec![1; MIB];
            loop {
                client.write_all(&block)?;
            }
        }
        _ => Ok(()),
    }
}

fn open(port: u16, request: u8) -> io::Result<TcpStream> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.write_all(&[request]).map(|()| server)
}

/// The server closes first, so the clients do not use up the ports.
fn connect(port: u16, count: u64) -> io::Result<Duration> {
    time(count, || check(open(port, CLOSE)?.read(&mut [0])? == 0))
}

fn round_trip(port: u16, count: u64) -> io::Result<Duration> {
    let (mut server, mut byte) = (open(port, ECHO)?, [0]);
    server.read_exact(&mut byte)?;
    time(count, || server.write_all(&byte).and_then(|()| server.read_exact(&mut byte)))
}

fn download(port: u16, count: u64) -> io::Result<Duration> {
    let (mut server, mut block) = (open(port, STREAM)?, vec![0; MIB]);
    time(count, || server.read_exact(&mut block).and_then(|()| check(block[MIB - 1] == 1)))
}
