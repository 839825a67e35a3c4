//! The control socket, as each end reads it. What is read must also survive being sent on.
//!
//! An input is the bytes that the other end writes before it closes the socket.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use netstack::{FromGateway, ToGateway, Transport};
use sentry::protocol::{
    AuditEvent, Channel, Command, CommandId, Config, Event, Exit, FileOp, FileUse, Limits, Note,
    Refused, Request, Strace, UserIds,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Less than a socket holds, so that writing never blocks.
const MAX_INPUT: usize = 64 << 10;

pub fn check(input: &[u8]) -> bool {
    let input = &input[..input.len().min(MAX_INPUT)];
    let is_hello = channel::<Request, Event>(input).receive_hello().is_ok();
    let messages = count_messages::<Event>(input) + count_messages::<Request>(input);
    is_hello || messages > 0
}

fn channel<Out: Serialize, In: DeserializeOwned>(input: &[u8]) -> Channel<Out, In> {
    let (mut other, own) = UnixStream::pair().unwrap();
    other.write_all(input).unwrap();
    Channel::new(own)
}

fn count_messages<In: Serialize + DeserializeOwned>(input: &[u8]) -> usize {
    let channel = channel::<(), In>(input);
    let mut count = 0;
    while let Ok(Some((message, _))) = channel.receive() {
        let encoded = postcard::to_stdvec(&message).unwrap();
        let again: In = postcard::from_bytes(&encoded).unwrap();
        assert_eq!(postcard::to_stdvec(&again).unwrap(), encoded);
        count += 1;
    }
    count
}

fn frame(message: impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(&message).unwrap();
    [&u32::try_from(body.len()).unwrap().to_le_bytes(), &body[..]].concat()
}

fn events() -> Vec<Event> {
    let path = || b"/project/file".to_vec();
    let notes = [
        AuditEvent::Executed {
            program: path(),
            args: vec![path()],
            are_args_cut: false,
            folder: path(),
        },
        AuditEvent::Used(FileUse::Written, path()),
        AuditEvent::Refused(Refused::Path { folder: path(), rest: path() }, 2),
    ];
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30);
    let address = "[::1]:443".parse().unwrap();
    vec![
        Event::Ready { landlock: true, init: 2 },
        Event::Audit(notes.map(|event| Note { time, pid: 3, event }).into()),
        Event::Net(ToGateway::Dial { id: 1, transport: Transport::Tcp, address, pid: 3 }),
        Event::Exited(CommandId(1), Exit::Code(0)),
        Event::Failed("cause".into()),
    ]
}

fn requests() -> Vec<Request> {
    let time = Some(Duration::from_secs(1));
    let config = Config {
        store: "/store".into(),
        view: vfs::View::new("/project"),
        persisted: vec!["/project/kept".into()],
        group: Default::default(),
        net: Default::default(),
        notice: "notice".into(),
        files: Vec::new(),
        links: Vec::new(),
        root: false,
        strace: Strace::Served,
        limits: Limits { memory: Some(1 << 30), tasks: 9, processors: Some(0.5), disk: None, time },
    };
    let command = Command {
        args: vec!["true".into()],
        env: vec!["A=b".into()],
        cwd: "/".into(),
        umask: 0o22,
        ignored_signals: 1,
        terminal: Some(0),
        file_op: Some(FileOp::Write { mode: Some(0o644) }),
        user: Some(UserIds { uid: 1, gid: 1, groups: vec![2] }),
    };
    vec![
        Request::Configure(config.into()),
        Request::Spawn(CommandId(1), command),
        Request::Net(FromGateway::Connected { id: 1, site: Some("example.test".into()) }),
    ]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let hello = frame((b"usrun", sentry::protocol::VERSION));
    let stream = events().iter().flat_map(frame).collect();
    let single = events().into_iter().map(frame).chain(requests().into_iter().map(frame));
    single.chain([hello, stream]).collect()
}
