//! Writes the guest's packets as a pcap file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::GatewayError;

const MAGIC: u32 = 0xa1b2_c3d4;
const VERSION_2_4: u32 = 0x0004_0002;
const MAX_PACKET: u32 = 262_144;
const LINK_TYPE_RAW_IP: u32 = 101;

pub(super) struct Capture {
    path: PathBuf,
    /// Gone after a failure. It is not buffered, so it can be followed as it grows.
    file: Option<File>,
    failure: Option<io::Error>,
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl Capture {
    pub fn create(path: &Path) -> Result<Capture, GatewayError> {
        let failed = |error| GatewayError::Capture(path.to_owned(), error);
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)
            .map_err(failed)?;
        file.write_all(&words(&[MAGIC, VERSION_2_4, 0, 0, MAX_PACKET, LINK_TYPE_RAW_IP]))
            .map_err(failed)?;
        Ok(Capture { path: path.to_owned(), file: Some(file), failure: None })
    }

    pub fn write(&mut self, packet: &[u8]) {
        let (Some(file), Ok(length)) = (&mut self.file, u32::try_from(packet.len())) else {
            return;
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let seconds = u32::try_from(now.as_secs()).unwrap_or(u32::MAX);
        let mut record = words(&[seconds, now.subsec_micros(), length, length]);
        record.extend_from_slice(packet);
        if let Err(error) = file.write_all(&record) {
            (self.file, self.failure) = (None, Some(error));
        }
    }

    pub fn take_failure(&mut self) -> Option<GatewayError> {
        Some(GatewayError::Capture(self.path.clone(), self.failure.take()?))
    }
}
