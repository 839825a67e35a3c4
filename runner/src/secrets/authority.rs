//! Both sides of an intercepted TLS connection: the run's certificate authority, whose key never
//! leaves this process, and the host's authorities, which real servers are verified against.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};

use super::BUNDLE_VARIABLES;
use crate::error::{Error, Result};

const LIFETIME: Duration = Duration::days(365);
/// Where Debian, Fedora, SUSE and Alpine keep theirs.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The only protocol that the relay speaks.
const HTTP_1: &[u8] = b"http/1.1";

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    host_roots: Vec<CertificateDer<'static>>,
    client: OnceLock<Result<Arc<ClientConfig>, rustls::Error>>,
    /// By host; only those that the policy names get here. A leaf lock.
    servers: Mutex<BTreeMap<String, Arc<ServerConfig>>>,
}

impl Authority {
    pub(super) fn new() -> Result<Authority> {
        let issuer = || {
            let mut params = params("usrun, for one run", Vec::new())?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            CertifiedIssuer::self_signed(params, KeyPair::generate()?)
        };
        let issuer = issuer().map_err(|error| {
            Error::Sandbox(format!("cannot make the run's certificate authority: {error}"))
        })?;
        let (client, servers) = Default::default();
        Ok(Authority { issuer, host_roots: host_roots(), client, servers })
    }

    /// The run's certificate and the host's, as PEM.
    pub(super) fn bundle(&self) -> String {
        let certificates = [self.issuer.der()].into_iter().chain(&self.host_roots);
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        certificates
            .map(|der| pem::encode_config(&Pem::new("CERTIFICATE", &**der), config))
            .collect()
    }

    /// The TLS configuration with which the relay presents itself to the guest as `host`.
    pub(super) fn server(&self, host: &str) -> Result<Arc<ServerConfig>, Failure> {
        let mut servers = self.servers.lock();
        if let Some(known) = servers.get(host) {
            return Ok(Arc::clone(known));
        }
        let mut names = vec![host.to_owned()];
        if host == "localhost" {
            names.extend(["127.0.0.1".to_owned(), "::1".to_owned()]);
        }
        let mut params = params("usrun gateway", names)?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP_1.to_vec()];
        Ok(Arc::clone(servers.entry(host.to_owned()).or_insert(Arc::new(config))))
    }

    /// How real servers are verified.
    pub(super) fn client(&self) -> Result<Arc<ClientConfig>, rustls::Error> {
        let made = self.client.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.host_roots.iter().cloned());
            let mut config = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.alpn_protocols = vec![HTTP_1.to_vec()];
            Ok(Arc::new(config))
        });
        made.clone()
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn params(subject: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - Duration::DAY, now + LIFETIME);
    Ok(params)
}

/// The system's authorities, and those in the variables and settings that the bundle takes the
/// place of.
fn host_roots() -> Vec<CertificateDer<'static>> {
    let named = BUNDLE_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from);
    // With one of these variables, the usual search leaves the system's out.
    let is_displaced =
        ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|it| std::env::var_os(it).is_some());
    let system = SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|it| is_displaced && it.exists());
    let in_settings = crate::view::named_authorities(crate::state::home().as_deref());
    let mut files: Vec<_> = named.chain(system).chain(in_settings).collect();
    files.sort();
    files.dedup();
    let mut roots = rustls_native_certs::load_native_certs().certs;
    for file in files {
        roots.extend(rustls_native_certs::load_certs_from_paths(Some(&file), None).certs);
    }
    roots.sort_unstable_by(|one, other| one.cmp(other));
    roots.dedup();
    roots
}
