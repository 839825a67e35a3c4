//! Responses that are made only as fast as the client takes them.
//!
//! An error after the head breaks the connection, so a client never takes a part for the whole.

use std::io::{self, BufWriter, Write};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc;

use crate::server::problem::{Outcome, Problem};

pub(super) const PIECE_SIZE: usize = 64 << 10;

/// What a response is read from.
pub(super) trait Source: Send + 'static {
    /// None is the end.
    fn next(&mut self) -> impl Future<Output = Outcome<Option<Bytes>>> + Send;
}

/// Waits for the first piece before it sends the head, so that an early failure gets its own HTTP
/// status.
pub(super) async fn respond_when_ready(
    media: &'static str,
    mut source: impl Source,
) -> Outcome<Response> {
    Ok(match source.next().await? {
        Some(first) => respond_from(media, Some(first), source),
        None => ([(header::CONTENT_TYPE, media)], Body::empty()).into_response(),
    })
}

pub(super) fn respond(media: &'static str, source: impl Source) -> Response {
    respond_from(media, None, source)
}

fn respond_from(media: &'static str, first: Option<Bytes>, source: impl Source) -> Response {
    let pieces = stream::try_unfold((first, source), |(first, mut source)| async move {
        let piece = if first.is_some() { first } else { source.next().await? };
        Outcome::Ok(piece.map(|piece| (piece, (None, source))))
    });
    ([(header::CONTENT_TYPE, media)], Body::from_stream(pieces)).into_response()
}

/// What a function writes on another thread.
pub(super) struct Written(mpsc::Receiver<Outcome<Bytes>>);

pub(super) struct ChannelWriter(mpsc::Sender<Outcome<Bytes>>);

impl Written {
    pub(super) fn by<E: Into<Problem>>(
        write: impl FnOnce(&mut BufWriter<ChannelWriter>) -> Result<(), E> + Send + 'static,
    ) -> Written {
        let (sender, receiver) = mpsc::channel(2);
        tokio::task::spawn_blocking(move || {
            let mut writer = BufWriter::with_capacity(PIECE_SIZE, ChannelWriter(sender.clone()));
            match write(&mut writer) {
                Ok(()) => _ = writer.flush(),
                Err(_) if sender.is_closed() => {}
                Err(error) => _ = sender.blocking_send(Err(error.into())),
            }
        });
        Written(receiver)
    }
}

impl Source for Written {
    async fn next(&mut self) -> Outcome<Option<Bytes>> {
        self.0.recv().await.transpose()
    }
}

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_SIZE)];
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(piece)));
        sent.map(|()| piece.len()).or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
