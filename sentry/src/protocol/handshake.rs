//! The first frame in each direction, which says what protocol its sender speaks.
//!
//! The runner sends its own without waiting, so the check adds no round trip to a start.

use std::io;

use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::messages::{Event, Request};

/// Raise this whenever the encoding or the meaning of a message changes. Version 1 had no
/// handshake.
pub const VERSION: u32 = 4;

/// Its first byte starts no request of version 1, so a sentry of that version exits at once.
const MAGIC: [u8; 5] = *b"usrun";
/// The variant number of `Event::Failed` in version 1.
const FAILED_IN_VERSION_1: u8 = 1;

/// The one message whose layout never changes.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 5],
    version: u32,
}

impl Hello {
    const OWN: Self = Self { magic: MAGIC, version: VERSION };

    fn version_in(frame: &[u8]) -> Option<u32> {
        let hello: Self = postcard::from_bytes(frame).ok()?;
        (hello.magic == MAGIC).then_some(hello.version)
    }
}

/// Why the other end cannot be talked to.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// It speaks this version.
    #[error("speaks version {0} of usrun's control protocol, and this program version {VERSION}")]
    OtherVersion(u32),
    /// It closed the socket, or sent something else.
    #[error("did not answer in version {VERSION} of usrun's control protocol")]
    NoAnswer,
}

impl Channel<Request, Event> {
    /// Opens the handshake. It must come before any request.
    pub fn send_hello(&self) -> io::Result<()> {
        self.send_frame(&Hello::OWN, &[])
    }

    /// Waits for the sentry's half of the handshake, which comes before any event.
    pub fn receive_hello(&self) -> Result<(), HandshakeError> {
        let frame = self.receive_frame().ok().flatten();
        compare(frame.and_then(|(frame, _)| Hello::version_in(&frame)))
    }
}

impl Channel<Event, Request> {
    /// The sentry's half of the handshake. If it fails, the runner has been told why.
    pub(crate) fn answer_hello(&self) -> Result<(), HandshakeError> {
        let frame = self.receive_frame().ok().flatten();
        let version = frame.and_then(|(frame, _)| Hello::version_in(&frame));
        _ = match version {
            Some(_) => self.send_frame(&Hello::OWN, &[]),
            None => {
                let reason = format!(
                    "the sentry speaks version {VERSION} of usrun's control protocol, and this \
                     program version 1. Use a usrun binary and library of the same release"
                );
                self.send_frame(&(FAILED_IN_VERSION_1, reason), &[])
            }
        };
        compare(version)
    }
}

fn compare(theirs: Option<u32>) -> Result<(), HandshakeError> {
    match theirs {
        Some(VERSION) => Ok(()),
        Some(other) => Err(HandshakeError::OtherVersion(other)),
        None => Err(HandshakeError::NoAnswer),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (Channel<Request, Event>, Channel<Event, Request>) {
        let (runner, sentry) = UnixStream::pair().unwrap();
        (Channel::new(runner), Channel::new(sentry))
    }

    #[test]
    fn equal_versions_go_on_to_the_requests() {
        let (runner, sentry) = pair();
        runner.send_hello().unwrap();
        runner.send(&Request::Shutdown, &[]).unwrap();
        assert_eq!((sentry.answer_hello(), runner.receive_hello()), (Ok(()), Ok(())));
        assert!(matches!(sentry.receive(), Ok(Some((Request::Shutdown, _)))));
    }

    #[test]
    fn the_sentry_refuses_another_version_and_names_its_own() {
        let (runner, sentry) = pair();
        runner.send_frame(&Hello { magic: MAGIC, version: VERSION + 1 }, &[]).unwrap();
        assert_eq!(sentry.answer_hello(), Err(HandshakeError::OtherVersion(VERSION + 1)));
        assert_eq!(Hello::version_in(&runner.receive_frame().unwrap().unwrap().0), Some(VERSION));
    }

    #[test]
    fn a_runner_of_version_1_gets_an_event_that_it_can_read() {
        #[derive(Deserialize)]
        enum Version1Event {
            Ready,
            Failed(String),
        }
        let (runner, sentry) = pair();
        // `Request::Configure`, as far as its first field.
        runner.send_frame(&(0u8, "/store"), &[]).unwrap();
        assert_eq!(sentry.answer_hello(), Err(HandshakeError::NoAnswer));
        let event = postcard::from_bytes(&runner.receive_frame().unwrap().unwrap().0);
        assert!(matches!(event, Ok(Version1Event::Failed(text)) if text.contains("same release")));
    }
}
