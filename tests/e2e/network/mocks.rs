//! Servers on the host's loopback that record what reaches them.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::harness::eventually;

#[derive(Default)]
struct Record {
    heard: Mutex<Vec<u8>>,
    opened: AtomicUsize,
    closed: AtomicUsize,
    is_closing: AtomicBool,
}

/// A TCP server that sends a greeting, and answers each request head with `ok`.
pub struct Recorder {
    pub port: u16,
    record: Arc<Record>,
}

impl Recorder {
    pub fn start(greeting: &'static str) -> Recorder {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let recorder =
            Recorder { port: listener.local_addr().unwrap().port(), record: Arc::default() };
        let record = Arc::clone(&recorder.record);
        std::thread::spawn(move || {
            for stream in
                listener.incoming().flatten().take_while(|_| !record.is_closing.load(SeqCst))
            {
                record.opened.fetch_add(1, SeqCst);
                let record = Arc::clone(&record);
                std::thread::spawn(move || {
                    let _ = converse(stream, greeting, &record);
                    record.closed.fetch_add(1, SeqCst);
                });
            }
        });
        recorder
    }

    /// How many connections came and all that they sent, once they have ended.
    pub fn heard(&self) -> (usize, String) {
        // Connections are accepted in order, so when this one is served all others have been seen.
        let mut last = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        last.shutdown(std::net::Shutdown::Write).unwrap();
        last.read_to_end(&mut Vec::new()).unwrap();
        let Record { opened, closed, heard, .. } = &*self.record;
        eventually("every connection has ended", || opened.load(SeqCst) == closed.load(SeqCst));
        closed.store(0, SeqCst);
        let bytes = std::mem::take(&mut *heard.lock().unwrap());
        (opened.swap(0, SeqCst) - 1, String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn converse(mut stream: TcpStream, greeting: &str, record: &Record) -> std::io::Result<()> {
    stream.write_all(greeting.as_bytes())?;
    let mut buffer = [0; 4096];
    while let count @ 1.. = stream.read(&mut buffer)? {
        record.heard.lock().unwrap().extend(&buffer[..count]);
        if buffer.starts_with(b"CONNECT") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\ntunnelled\n")?;
        } else if buffer[..count].ends_with(b"\r\n\r\n") {
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n")?;
        } else if buffer[0] == 22 {
            // It speaks no TLS.
            break;
        }
    }
    Ok(())
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.record.is_closing.store(true, SeqCst);
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// A UDP server that keeps each datagram and replies to it. An empty one ends it.
pub struct Responder {
    pub port: u16,
    heard: Arc<Mutex<Vec<u8>>>,
}

impl Responder {
    pub fn start(reply: fn(&[u8]) -> Vec<u8>) -> Responder {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let responder =
            Responder { port: socket.local_addr().unwrap().port(), heard: Arc::default() };
        let heard = Arc::clone(&responder.heard);
        std::thread::spawn(move || {
            let mut buffer = [0; 2048];
            while let Ok((count @ 1.., source)) = socket.recv_from(&mut buffer) {
                heard.lock().unwrap().extend(&buffer[..count]);
                let _ = socket.send_to(&reply(&buffer[..count]), source);
            }
        });
        responder
    }

    /// A name server. Every name is on the loopback, `mapped…` in IPv6's spelling of it, and has a
    /// long TXT record and an SRV record; `absent…` does not exist.
    pub fn name_server() -> Responder {
        Responder::start(|query| {
            let (name, kind) = (&query[13..], query[query.len() - 3]);
            let data = match (kind, name.starts_with(b"mapped")) {
                (1, false) => vec![127, 0, 0, 1],
                (28, true) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets().into(),
                (16, _) => [[200].as_slice(), &[b't'; 200]].concat().repeat(3),
                (33, _) => b"\0\x01\0\x02\0\x03\x02db\x04test\0".into(),
                _ => Vec::new(),
            };
            let is_absent = name.starts_with(b"absent");
            let mut reply = query.to_vec();
            reply[2..4].copy_from_slice(&[0x81, if is_absent { 0x83 } else { 0x80 }]);
            if !data.is_empty() && !is_absent {
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 60]);
                reply.extend(u16::try_from(data.len()).unwrap().to_be_bytes());
                reply.extend(data);
            }
            reply
        })
    }

    pub fn heard(&self) -> String {
        String::from_utf8_lossy(&self.heard.lock().unwrap()).into_owned()
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
        let _ = socket.and_then(|socket| socket.send_to(&[], (Ipv4Addr::LOCALHOST, self.port)));
    }
}
