//! A web server on the host's loopback that serves one folder and counts its connections.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

pub struct FileServer {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    connections: AtomicUsize,
    is_closing: AtomicBool,
}

impl FileServer {
    pub fn start(folder: &Path) -> FileServer {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let server =
            FileServer { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let (shared, folder) = (Arc::clone(&server.shared), folder.to_owned());
        std::thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.is_closing.load(SeqCst)) {
                shared.connections.fetch_add(1, SeqCst);
                let _ = stream.and_then(|stream| answer(&stream, &folder));
            }
        });
        server
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }
}

fn answer(mut stream: &TcpStream, folder: &Path) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let name = request.first().and_then(|line| line.split(' ').nth(1)?.rsplit('/').next());
    let (status, body) = match std::fs::read(folder.join(name.unwrap_or_default())) {
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found", Vec::new()),
    };
    let length = body.len();
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n")?;
    stream.write_all(&body)
}

impl Drop for FileServer {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, SeqCst);
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}
