//! Writes the guest's packets as a pcap file.

use std::fs::File;
use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriteError, PcapWriter};

use super::GatewayError;

const MAX_PACKET: u32 = 262_144;

/// It is flushed after each packet, so that the file can be followed as it grows.
type Writer = PcapWriter<BufWriter<File>>;

pub(super) struct Capture {
    path: PathBuf,
    /// Gone after a failure.
    writer: Option<Writer>,
    failure: Option<io::Error>,
}

impl Capture {
    pub fn create(path: &Path) -> Result<Capture, GatewayError> {
        let writer =
            open(path).map_err(|error| GatewayError::Capture(path.into(), cause(error)))?;
        Ok(Capture { path: path.to_owned(), writer: Some(writer), failure: None })
    }

    pub fn write(&mut self, packet: &[u8]) {
        if let Some(Err(error)) = self.writer.as_mut().map(|writer| append(writer, packet)) {
            (self.writer, self.failure) = (None, Some(cause(error)));
        }
    }

    pub fn take_failure(&mut self) -> Option<GatewayError> {
        Some(GatewayError::Capture(self.path.clone(), self.failure.take()?))
    }
}

fn open(path: &Path) -> Result<Writer, PcapWriteError> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    let header = PcapHeader { snaplen: MAX_PACKET, datalink: DataLink::RAW, ..Default::default() };
    let mut writer =
        PcapWriter::with_header(BufWriter::new(file.map_err(PcapWriteError::Io)?), header)?;
    writer.flush().map(|()| writer)
}

fn append(writer: &mut Writer, packet: &[u8]) -> Result<(), PcapWriteError> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let length = u32::try_from(packet.len()).unwrap_or(u32::MAX);
    writer.write_packet(&PcapPacket::new(now, length, packet)?)?;
    writer.flush()
}

/// The crate's own message leaves out what the system said.
fn cause(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) | PcapWriteError::FieldWriteFailed(_, error) => error,
        PcapWriteError::Validation(error) => io::Error::other(error),
    }
}
