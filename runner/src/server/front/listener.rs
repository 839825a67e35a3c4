//! The public socket: a unix one, or TCP with TLS.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;
use usrun::text::{display, reason};
use usrun::{Context, Error, Result};

use crate::server::config::Tls;

/// The idle time before TCP keep-alive probes. They detect a dead client that was following a quiet
/// log.
const KEEPALIVE_SECONDS: u32 = 60;

/// Where to listen.
#[derive(Clone)]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Address, Self::Err> {
        match text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            Some(path) => Ok(Address::Unix(path.into())),
            None => (text.parse().map(Address::Tcp))
                .or(Err("expected unix:PATH, or an address and port such as 0.0.0.0:8443")),
        }
    }
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

type Handshake = Pin<Box<dyn Future<Output = io::Result<Box<dyn Stream>>> + Send>>;

pub(super) struct Listener {
    /// With the port that the kernel chose.
    pub(super) name: String,
    socket: Socket,
}

enum Socket {
    Unix(UnixListener, PathBuf),
    Tls(TcpListener, TlsAcceptor),
}

impl Listener {
    pub(super) async fn bind(address: &Address, tls: Option<&Tls>) -> Result<Listener> {
        match (address, tls) {
            (Address::Unix(path), _) => {
                remove_if_abandoned(path).await;
                let socket = UnixListener::bind(path).at("listen on", path)?;
                let name = format!("unix:{}", display(path));
                Ok(Listener { name, socket: Socket::Unix(socket, path.clone()) })
            }
            (Address::Tcp(address), Some(tls)) => {
                let acceptor = acceptor(tls)?;
                let socket = TcpListener::bind(address).await.map_err(|error| {
                    Error::BadOption(format!("cannot listen on {address}: {}", reason(&error)))
                })?;
                let name = format!("https://{}", socket.local_addr().to("find the port")?);
                Ok(Listener { name, socket: Socket::Tls(socket, acceptor) })
            }
            (Address::Tcp(_), None) => Err(Error::BadOption(
                "tokens never travel over plain TCP; add [tls] with a certificate and a key to \
                 the configuration, or listen on unix:PATH"
                    .to_owned(),
            )),
        }
    }

    pub(super) async fn accept(&self) -> Handshake {
        loop {
            match self.try_accept().await {
                Ok(handshake) => return handshake,
                Err(error) => tracing::warn!("cannot accept a connection: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn try_accept(&self) -> io::Result<Handshake> {
        fn boxed(stream: impl Stream + 'static) -> io::Result<Box<dyn Stream>> {
            Ok(Box::new(stream))
        }
        Ok(match &self.socket {
            Socket::Unix(socket, _) => {
                Box::pin(std::future::ready(boxed(socket.accept().await?.0)))
            }
            Socket::Tls(socket, acceptor) => {
                let (stream, _) = socket.accept().await?;
                let acceptor = acceptor.clone();
                Box::pin(async move {
                    stream.set_nodelay(true)?;
                    setsockopt(&stream, sockopt::KeepAlive, &true)?;
                    setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS)?;
                    boxed(acceptor.accept(stream).await?)
                })
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Socket::Unix(_, path) = &self.socket {
            _ = std::fs::remove_file(path);
        }
    }
}

/// A server that was killed leaves its socket behind.
async fn remove_if_abandoned(path: &Path) {
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(is_refused)
    {
        _ = std::fs::remove_file(path);
    }
}

fn acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let unfit = |what: &str, path: &Path, error: pem::Error| match error {
        pem::Error::Io(source) => Error::File { action: "read", path: path.into(), source },
        _ => Error::BadOption(format!("{} holds no {what} in PEM form", display(path))),
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(|error| unfit("certificate", certificate, error))?;
    let key =
        PrivateKeyDer::from_pem_file(key).map_err(|error| unfit("private key", key, error))?;
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far lighter to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            Error::BadOption(format!("the certificate and key do not fit: {error}"))
        })?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}
