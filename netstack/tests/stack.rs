//! Drives the stack as the sentry does, with this process as the guest.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use nix::errno::Errno;
use usrun_netstack::{
    Address, Config, Description, Inbox, Marks, Network, Peer, Progress, SocketId,
};

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));

struct Guest(Network);

fn id_of(fd: &OwnedFd) -> SocketId {
    SocketId(nix::sys::stat::fstat(fd).unwrap().st_ino)
}

fn loopback(port: u16) -> Address {
    Address::Ip(SocketAddr::from(([127, 0, 0, 1], port)))
}

fn stream(fd: OwnedFd) -> UnixStream {
    let stream = UnixStream::from(fd);
    stream.set_read_timeout(TIMEOUT).and(stream.set_write_timeout(TIMEOUT)).unwrap();
    stream
}

impl Guest {
    fn new() -> Guest {
        Guest(Network::new(Config::default(), |_, _| {}, |_, _| {}))
    }

    fn open(&self, kind: i32) -> (SocketId, OwnedFd) {
        let description = Description::new(libc::AF_INET, kind, 0).unwrap();
        let fd = self.0.lock().unwrap().open(description, false).unwrap();
        (id_of(&fd), fd)
    }

    /// A client and its server, with the client's id.
    fn connection(&self) -> (SocketId, UnixStream, UnixStream) {
        let (listener, _open) = self.open(libc::SOCK_STREAM);
        let (client, fd) = self.open(libc::SOCK_STREAM);
        let (mut stack, caller) = (self.0.lock().unwrap(), Peer::default());
        stack.bind(listener, loopback(80), 0).unwrap();
        stack.listen(listener, 1, &caller).unwrap();
        assert_eq!(
            stack.connect(client, loopback(80), &caller),
            Ok(Progress::Wait(Errno::EINPROGRESS))
        );
        assert_eq!(stack.connect(client, loopback(80), &caller), Ok(Progress::Done));
        (client, stream(fd), stream(stack.accept(listener, false).unwrap().unwrap().fd))
    }
}

fn pattern(length: usize) -> Vec<u8> {
    (0..251).cycle().take(length).collect()
}

#[test]
fn a_long_reply_follows_a_half_close_and_outlives_its_sender() {
    let guest = Guest::new();
    for length in [0, 1, 65439, 65440, 65441, 3 << 20] {
        let (id, mut client, mut server) = guest.connection();
        client.write_all(b"ask").unwrap();
        guest.0.lock().unwrap().shut_down(id, false, true).unwrap();
        let sender = std::thread::spawn(move || {
            assert_eq!(std::io::read_to_string(&server).unwrap(), "ask");
            server.write_all(&pattern(length)).unwrap();
        });
        let mut reply = Vec::new();
        client.read_to_end(&mut reply).unwrap();
        assert!(reply == pattern(length), "{length}");
        sender.join().unwrap();
    }
}

#[test]
fn a_close_with_data_unread_resets_after_what_was_sent() {
    let guest = Guest::new();
    let (_, mut client, mut server) = guest.connection();
    client.write_all(b"ab").unwrap();
    server.read_exact(&mut [0]).unwrap();
    server.write_all(b"last words").unwrap();
    drop(server);
    let mut heard = Vec::new();
    assert_eq!(client.read_to_end(&mut heard).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(heard, b"last words");
}

#[test]
fn writing_to_a_closed_peer_comes_to_fail() {
    let guest = Guest::new();
    let (_, mut client, server) = guest.connection();
    server.shutdown(Shutdown::Both).unwrap();
    drop(server);
    assert_eq!(client.write_all(&pattern(32 << 20)).unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn envelopes_keep_step_with_datagrams_that_are_read_unseen() {
    let guest = Guest::new();
    let (receiver, fd) = guest.open(libc::SOCK_DGRAM);
    let reader = UnixDatagram::from(fd);
    guest.0.lock().unwrap().bind(receiver, loopback(7), 0).unwrap();
    let lengths = [0, 5, 0, 40_000, 700];
    for (port, length) in (1000..).zip(lengths) {
        let (sender, _open) = guest.open(libc::SOCK_DGRAM);
        let mut stack = guest.0.lock().unwrap();
        stack.bind(sender, loopback(port), 0).unwrap();
        stack
            .send(sender, &pattern(length), Some(&loopback(7)), Marks::default(), &Peer::default())
            .unwrap();
    }
    for (port, length) in (1000..).zip(lengths) {
        let next = guest.0.lock().unwrap().begin_receive(receiver, 1, 1);
        let Ok(Inbox::Ready(next)) = next else { panic!("{next:?}") };
        assert_eq!(next[0].0.source, loopback(port));
        assert_eq!(reader.recv(&mut vec![0; 65536]).unwrap(), length);
    }
    assert!(matches!(guest.0.lock().unwrap().begin_receive(receiver, 1, 1), Ok(Inbox::Empty)));
}

#[test]
fn a_port_is_free_as_soon_as_its_holder_is_closed() {
    let guest = Guest::new();
    for _ in 0..200 {
        let (first, _open) = guest.open(libc::SOCK_STREAM);
        let (second, _also_open) = guest.open(libc::SOCK_STREAM);
        let mut stack = guest.0.lock().unwrap();
        assert_eq!(stack.bind(first, loopback(80), 0), Ok(()));
        assert_eq!(stack.bind(second, loopback(80), 0), Err(Errno::EADDRINUSE));
    }
}
