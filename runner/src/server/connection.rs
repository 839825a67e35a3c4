//! Serves HTTP/1.1 on one connection, and bounds how long a slow peer can hold it.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::response::Response;
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep, timeout};

/// How long a handshake, a request's head or the next piece of its body may take to come.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a peer may take nothing of a response.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(2);
/// The longest head of a request, and the most that is buffered in each direction.
const BUFFER_SIZE: usize = 64 << 10;

/// Returns when the peer has left, or after the response that is under way when `closing` ends. A
/// connection that was upgraded lasts until its taker drops it.
pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: impl Service<Request<Incoming>, Response = Response, Error = Infallible>,
    closing: impl Future,
) {
    let (back, returned) = oneshot::channel();
    {
        let stream = TokioIo::new(WriteTimeout { lent: Some((stream, back)), stall: None });
        let mut options = hyper::server::conn::http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
        options.max_buf_size(BUFFER_SIZE);
        let mut connection = pin!(options.serve_connection(stream, service).with_upgrades());
        let served = tokio::select! {
            served = &mut connection => served,
            _ = closing => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        served.unwrap_or_else(|error| tracing::debug!(%error, "a connection ended"));
    }
    let Ok(mut stream) = returned.await else { return };
    // Closing with a refused body unread would reset the connection, and lose the refusal.
    let linger = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    _ = timeout(LINGER, linger).await;
}

/// A stream whose writes fail once they have made no progress for [`WRITE_TIMEOUT`].
struct WriteTimeout<S> {
    /// The stream, and where it goes when this is dropped.
    lent: Option<(S, oneshot::Sender<S>)>,
    stall: Option<Pin<Box<Sleep>>>,
}

impl<S> Drop for WriteTimeout<S> {
    fn drop(&mut self) {
        self.lent.take().map(|(stream, back)| back.send(stream));
    }
}

impl<S: Unpin> WriteTimeout<S> {
    fn stream(&mut self) -> Pin<&mut S> {
        Pin::new(&mut self.lent.as_mut().expect("only dropping takes it").0)
    }

    fn attempt<T>(
        &mut self,
        context: &mut Context,
        write: impl FnOnce(Pin<&mut S>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Poll::Ready(written) = write(self.stream(), context) {
            self.stall = None;
            return Poll::Ready(written);
        }
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT)));
        ready!(stall.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.attempt(context, |stream, context| stream.poll_write(context, bytes))
    }

    /// A successful flush does not restart the timeout, since flushing a socket always succeeds.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.stream().poll_flush(context) {
            Poll::Pending => self.attempt(context, S::poll_flush),
            flushed => flushed,
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.attempt(context, S::poll_shutdown)
    }
}
