//! Reads an image from a registry.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use hyper_util::client::proxy::matcher::Matcher;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::runtime::Runtime;

use super::manifest::{Blob, Document, Manifest, check_size};
use super::{Report, login};
use crate::Login;
use crate::error::{Context, Error, Result};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
/// For a connection, a silence in a download, and the whole of any other answer.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How often one pull takes a cut download up again.
const MAX_RESUMPTIONS: usize = 3;
/// The most characters of a registry's own words in a message.
const MAX_QUOTED: usize = 400;
/// oci-client follows a redirect or a token service to any address. All plain HTTP but the
/// loopback's is given this proxy, at which nothing can listen.
const DEAD_END: &str = "http://127.0.0.1:0";
const LOOPBACK: &str = "localhost,127.0.0.0/8";

pub(super) struct Registry {
    client: Client,
    reference: Reference,
    login: RegistryAuth,
    /// What to do if the login is refused.
    advice: String,
    runtime: Runtime,
}

impl Registry {
    pub(super) fn new(name: &str, login: &Login) -> Result<Registry> {
        let reference = Reference::try_from(name)
            .map_err(|error| Error::BadReference(format!("{name} names no image: {error}")))?;
        // oci-client panics without them, even for plain HTTP.
        if rustls_native_certs::load_native_certs().certs.is_empty() {
            let problem =
                "this host trusts no certificate; install ca-certificates or set SSL_CERT_FILE";
            return Err(Error::Registry(problem.to_owned()));
        }
        #[allow(deprecated, reason = "ring is the provider that usrun has")]
        let provider = rustls::crypto::ring::default_provider();
        // It fails if the program has chosen one already.
        _ = provider.install_default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.at("start a client for", name)?;
        let (login, advice) = login::choose(login, reference.registry());
        let client = client(&reference, ClientProtocol::Https)?;
        Ok(Registry { client, reference, login, advice, runtime })
    }

    pub(super) fn manifest(&mut self) -> Result<Manifest> {
        let log_in = |registry: &Registry| {
            let Registry { client, reference, login, .. } = registry;
            registry.wait(client.auth(reference, login, RegistryOperation::Pull))
        };
        let token = match log_in(self) {
            // A server with a certificate speaks HTTPS, and would answer HTTP with a vaguer error.
            Err(Error::Registry(problem))
                if is_loopback(self.reference.registry()) && !problem.contains("certificate") =>
            {
                self.client = client(&self.reference, ClientProtocol::Http)?;
                log_in(self)
            }
            other => other,
        }?;
        // oci-client panics at one that cannot stand in a header.
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Registry("the registry's token service gave no valid token".into()));
        }
        Manifest::resolve(self.manifest_of(&self.reference)?, |kind, blob| match kind {
            Document::Config => self.config(blob),
            Document::Manifest => {
                let digest = blob.digest.clone().unwrap_or_default();
                self.manifest_of(&self.reference.clone_with_digest(digest))
            }
        })
    }

    /// oci-client checks it against the digest in `reference`.
    fn manifest_of(&self, reference: &Reference) -> Result<Vec<u8>> {
        let request = self.client.pull_manifest_raw(reference, &self.login, &MANIFEST_TYPES);
        Ok(self.wait(request)?.0.into())
    }

    fn config(&self, blob: &Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(blob, 0, &mut |_, piece| {
            bytes.extend_from_slice(piece);
            check_size(bytes.len() as u64)
        })?;
        Ok(bytes)
    }

    /// Completes the file at `path`, which may hold the blob's start. Its digest is not checked.
    pub(super) fn download(&self, blob: &Blob, path: &Path, report: Report) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(path).at("create", path)?;
        let mut length = file.metadata().at("inspect", path)?.len();
        let mut resumptions = 0;
        while length < blob.size {
            let start = length;
            let streamed = self.stream(blob, start, &mut |offset, piece| {
                if offset != length {
                    file.set_len(offset).at("write", path)?;
                }
                length = offset + piece.len() as u64;
                file.write_all(piece).at("write", path)?;
                report(length)
            });
            let cut = match streamed {
                Ok(()) if length == blob.size => break,
                Ok(()) => "the registry ended a layer early".to_owned(),
                Err(Error::Registry(problem)) => problem,
                Err(error) => return Err(error),
            };
            resumptions += 1;
            if length == start || resumptions > MAX_RESUMPTIONS {
                return Err(Error::Registry(format!("{cut}; another pull goes on from here")));
            }
        }
        Ok(())
    }

    /// Passes `sink` each piece of a blob with its offset, from `start` if the registry can.
    fn stream(
        &self,
        blob: &Blob,
        start: u64,
        sink: &mut dyn FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        // With the bare digest, oci-client does not turn to the URLs that a manifest may list.
        let digest = blob.digest.as_deref().unwrap_or_default();
        let request = self.client.pull_blob_stream_partial(&self.reference, digest, start, None);
        let (mut offset, mut stream) = match self.wait(request)? {
            BlobResponse::Full(stream) => (0, stream),
            BlobResponse::Partial(stream) => (start, stream),
        };
        while offset < blob.size
            && let Some(piece) = self.runtime.block_on(stream.next())
        {
            let piece = piece.map_err(|error| self.unreachable(&error))?;
            if piece.len() as u64 > blob.size - offset {
                return Err(Error::Invalid(format!("{digest} is longer than its manifest says")));
            }
            sink(offset, &piece)?;
            offset += piece.len() as u64;
        }
        Ok(())
    }

    fn wait<T>(&self, request: impl Future<Output = Result<T, Failure>>) -> Result<T> {
        match self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, request).await }) {
            Ok(answer) => answer.map_err(|failure| self.explain(&failure)),
            Err(late) => Err(self.unreachable(&late)),
        }
    }

    fn explain(&self, failure: &Failure) -> Error {
        use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, NotFound, Unauthorized};
        let Registry { reference, advice, .. } = self;
        let status = match failure {
            Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => 401,
            Failure::ServerError { code, .. } => *code,
            Failure::RegistryError { envelope, .. } => match envelope.errors.first() {
                Some(first) if matches!(first.code, Denied | Unauthorized) => 401,
                Some(first) if matches!(first.code, ManifestUnknown | NameUnknown | NotFound) => {
                    404
                }
                _ => 0,
            },
            Failure::RequestError(error) => {
                let url = error.url().filter(|url| url.scheme() == "http");
                if let Some(host) = url.and_then(|url| url.host_str()).filter(|it| !is_loopback(it))
                {
                    let problem = "over plain HTTP, which is used only on loopback";
                    return Error::Registry(format!("the registry refers to {host} {problem}"));
                }
                0
            }
            Failure::DigestError(error) => return Error::Invalid(format!("{reference}: {error}")),
            _ => 0,
        };
        match status {
            401 | 403 => {
                Error::Unauthorized(format!("{reference} is private or does not exist; {advice}"))
            }
            404 => {
                Error::NotFound(format!("the registry has no {reference}; check its name and tag"))
            }
            // After a redirect, a body may be that of a host which the user has no access to.
            _ => self.unreachable(&std::io::Error::other(match failure {
                Failure::ServerError { code, .. } => format!("it answered with status {code}"),
                Failure::RegistryError { envelope, .. } => {
                    format!(
                        "it answered {:?}",
                        Vec::from_iter(envelope.errors.iter().map(|it| &it.code))
                    )
                }
                other => return self.unreachable(other),
            })),
        }
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        // The outer errors say little, and quote addresses that may be signed.
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        let cause: String = cause.unwrap_or(error).to_string().chars().take(MAX_QUOTED).collect();
        let registry = self.reference.registry();
        let rule = if is_loopback(registry) { "" } else { " over HTTPS" };
        Error::Registry(format!("cannot pull from {registry}{rule}: {cause}"))
    }
}

fn client(reference: &Reference, protocol: ClientProtocol) -> Result<Client> {
    let registry = reference.resolve_registry();
    // The dead end takes the place of the user's proxy settings, so they are applied here.
    let address = format!("https://{registry}/").parse();
    let is_proxied = address.is_ok_and(|address| Matcher::from_env().intercept(&address).is_some());
    let proxy = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"].map(std::env::var);
    Client::try_from(ClientConfig {
        protocol,
        connect_timeout: Some(TIMEOUT),
        read_timeout: Some(TIMEOUT),
        user_agent: concat!("usrun/", env!("CARGO_PKG_VERSION")),
        http_proxy: Some(DEAD_END.to_owned()),
        https_proxy: proxy.into_iter().flatten().find(|proxy| is_proxied && !proxy.is_empty()),
        no_proxy: is_loopback(registry).then(|| LOOPBACK.to_owned()),
        ..ClientConfig::default()
    })
    .map_err(|error| Error::Registry(format!("cannot set up a client for {registry}: {error}")))
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback())
}
