//! Blanks a secret out of a reply that repeats it, as error messages often do. No I/O.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

use super::MIN_SEARCHED_LENGTH;

/// The end of a chunk is held back until the next only if it matches at least this many bytes of a
/// secret's start. So ordinary text is never delayed, and a secret that is split over two chunks
/// leaks fewer bytes than this.
const MIN_HELD_LENGTH: usize = 8;

/// Masks one stream. Lengths stay the same.
pub(super) struct Mask {
    values: Vec<String>,
    /// The last bytes seen. The first `released` of them have been passed on.
    window: Vec<u8>,
    released: usize,
}

impl Mask {
    pub(super) fn new(mut values: Vec<String>) -> Mask {
        values.retain(|value| value.len() >= MIN_SEARCHED_LENGTH);
        values.sort();
        values.dedup();
        Mask { values, window: Vec::new(), released: 0 }
    }

    fn blank(values: &[String], bytes: &mut [u8]) {
        for value in values {
            let starts: Vec<usize> = memmem::find_iter(bytes, value).collect();
            starts.into_iter().for_each(|start| bytes[start..start + value.len()].fill(b'*'));
        }
    }

    pub(super) fn headers(&self, headers: &mut HeaderMap) {
        for header in headers.values_mut() {
            let mut bytes = header.as_bytes().to_vec();
            Mask::blank(&self.values, &mut bytes);
            *header = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// Takes the next piece, and returns what may go on.
    pub(super) fn feed(&mut self, piece: Bytes) -> Bytes {
        if self.values.is_empty() {
            return piece;
        }
        self.window.extend_from_slice(&piece);
        Mask::blank(&self.values, &mut self.window);
        let begun = |value: &String| {
            (1..value.len())
                .rev()
                .find(|&length| self.window.ends_with(&value.as_bytes()[..length]))
        };
        let begun = self.values.iter().filter_map(begun).max().unwrap_or(0);
        let start = self.window.len() - begun;
        let end =
            if begun < MIN_HELD_LENGTH { self.window.len() } else { start.max(self.released) };
        let cleared = Bytes::copy_from_slice(&self.window[self.released..end]);
        self.window.drain(..start);
        self.released = end - start;
        cleared
    }

    pub(super) fn finish(&mut self) -> Bytes {
        let released = std::mem::take(&mut self.released);
        Bytes::from(std::mem::take(&mut self.window)).slice(released..)
    }
}

/// A reply's body, masked as it streams.
pub(super) struct Masked {
    body: Option<Incoming>,
    mask: Mask,
    trailers: Option<HeaderMap>,
}

impl Masked {
    pub(super) fn new(body: Incoming, mask: Mask) -> Masked {
        Masked { body: Some(body), mask, trailers: None }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else {
            return Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
        };
        let data = match ready!(Pin::new(body).poll_frame(context)?).map(Frame::into_data) {
            Some(Ok(piece)) => self.mask.feed(piece),
            last => {
                let mut trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                trailers.iter_mut().for_each(|trailers| self.mask.headers(trailers));
                (self.body, self.trailers) = (None, trailers);
                self.mask.finish()
            }
        };
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.mask.window.is_empty()
            && self.body.as_ref().map_or(self.trailers.is_none(), Incoming::is_end_stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUE: &str = "sk-dummy-0123456789";

    #[test]
    fn a_value_is_masked_wherever_the_stream_is_cut() {
        let text = format!("bad key {VALUE}, sk-dummy-01");
        for size in 1..=text.len() {
            let mut mask = Mask::new(vec![VALUE.to_owned()]);
            let pieces = text.as_bytes().chunks(size).map(Bytes::copy_from_slice);
            let mut seen: Vec<u8> = pieces.flat_map(|piece| mask.feed(piece)).collect();
            seen.extend(mask.finish());
            let seen = String::from_utf8(seen).unwrap();
            assert_eq!(seen.len(), text.len());
            assert!(seen.ends_with("************, sk-dummy-01"), "{size}: {seen}");
        }
    }

    #[test]
    fn ordinary_text_is_not_held() {
        let mut mask = Mask::new(vec![VALUE.to_owned()]);
        for piece in ["data: yes", " ask", "\n\n"] {
            assert_eq!(mask.feed(piece.into()), piece);
        }
    }
}
