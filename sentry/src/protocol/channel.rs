//! Typed messages, with descriptors beside them, over a unix stream socket.
//!
//! A frame is a little-endian length and a postcard body. Sending and receiving have a lock each,
//! so any thread may do either.

use std::io::{self, IoSlice, Read};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host;

/// More than the kernel accepts for a program's arguments and environment together.
const MAX_FRAME: usize = 16 << 20;

/// One end of the control socket. Its calls block.
pub struct Channel<Out, In> {
    socket: UnixStream,
    sending: Mutex<()>,
    receiving: Mutex<()>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// Speaks over `socket`.
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, sending: Mutex::new(()), receiving: Mutex::new(()), messages: PhantomData }
    }

    /// Sends a message, and copies of up to four descriptors.
    pub fn send(&self, message: &Out, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_frame(message, descriptors)
    }

    /// The next message and its descriptors, or `None` once the other end has closed.
    ///
    /// Nothing is read ahead, so the socket polls readable whenever a message waits.
    pub fn receive(&self) -> io::Result<Option<(In, Vec<OwnedFd>)>> {
        let Some((body, descriptors)) = self.receive_frame()? else { return Ok(None) };
        Ok(Some((postcard::from_bytes(&body).map_err(io::Error::other)?, descriptors)))
    }

    pub(super) fn send_frame(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = u32::try_from(checked_length(frame.len() - 4)?).map_err(io::Error::other)?;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&numbers)];
        let mut control = if numbers.is_empty() { &[] } else { &rights[..] };
        let mut rest = &frame[..];
        let _guard = self.sending.lock();
        while !rest.is_empty() {
            let (socket, data) = (self.socket.as_raw_fd(), [IoSlice::new(rest)]);
            match sendmsg::<()>(socket, &data, control, MsgFlags::MSG_NOSIGNAL, None) {
                Ok(sent) => (rest, control) = (&rest[sent..], &[]),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub(super) fn receive_frame(&self) -> io::Result<Option<(Vec<u8>, Vec<OwnedFd>)>> {
        let _guard = self.receiving.lock();
        let mut header = [0; 4];
        let (count, descriptors) = loop {
            match host::receive_with_descriptors(self.socket.as_fd(), &mut header) {
                Ok((0, _)) | Err(Errno::ECONNRESET) => return Ok(None),
                Err(Errno::EINTR) => {}
                other => break other?,
            }
        };
        (&self.socket).read_exact(&mut header[count..])?;
        let mut body = vec![0; checked_length(u32::from_le_bytes(header) as usize)?];
        (&self.socket).read_exact(&mut body)?;
        Ok(Some((body, descriptors)))
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME {
        return Err(io::Error::other(format!("a control message of {length} bytes is too long")));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;

    fn pair() -> (Channel<String, String>, Channel<String, String>) {
        let (left, right) = UnixStream::pair().unwrap();
        (Channel::new(left), Channel::new(right))
    }

    #[test]
    fn descriptors_stay_with_their_message_however_long() {
        let (left, right) = pair();
        let (mut reader, writer) = io::pipe().unwrap();
        let sender = std::thread::spawn(move || {
            left.send(&"first".into(), &[]).unwrap();
            left.send(&"x".repeat(1 << 20), &[writer.as_fd()]).unwrap();
        });
        assert!(right.receive().unwrap().unwrap().1.is_empty());
        let (text, mut descriptors) = right.receive().unwrap().unwrap();
        assert_eq!((text.len(), descriptors.len()), (1 << 20, 1));
        File::from(descriptors.remove(0)).write_all(b"through").unwrap();
        sender.join().unwrap();
        assert_eq!(io::read_to_string(&mut reader).unwrap(), "through");
        assert!(right.receive().unwrap().is_none());
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_is_read() {
        let (left, right) = pair();
        (&left.socket).write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert!(right.receive().unwrap_err().to_string().contains("too long"));
    }
}
