//! The messages of the ssh agent's protocol, and the decisions on them. No I/O.
//!
//! The formats are those of RFC 4251 and 4252, and OpenSSH's `PROTOCOL.agent` and `PROTOCOL.sshsig`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ring::digest::{SHA256, digest};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};

pub(super) const FAILURE: u8 = 5;
pub(super) const SUCCESS: u8 = 6;
const LIST: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;
const USERAUTH_REQUEST: u8 = 50;

/// A host that the user knows and a rule names.
pub(super) struct KnownHost {
    pub(super) name: String,
    pub(super) key: Vec<u8>,
}

/// What a message asks for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action {
    List,
    /// To tie the connection to a session with this host.
    Bind(String),
    SignCommit,
    Login(String),
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (string, rest) = rest.split_at_checked(u32::from_be_bytes(*length).try_into().ok()?)?;
        self.0 = rest;
        Some(string)
    }

    fn number(&mut self) -> Option<&'a [u8]> {
        self.string().map(|bytes| bytes.strip_prefix(&[0]).unwrap_or(bytes))
    }

    fn expect(&mut self, wanted: &[u8]) -> Option<()> {
        (self.string()? == wanted).then_some(())
    }

    fn end(&self) -> Option<()> {
        self.0.is_empty().then_some(())
    }
}

/// One client's connection.
pub(super) struct Connection<'a> {
    hosts: &'a [KnownHost],
    /// The session that it is tied to, and that session's host.
    bound: Option<(Vec<u8>, &'a KnownHost)>,
}

impl<'a> Connection<'a> {
    pub(super) fn new(hosts: &'a [KnownHost]) -> Self {
        Connection { hosts, bound: None }
    }

    /// What `message` may do, or why it is refused.
    pub(super) fn judge(&mut self, message: &[u8]) -> Result<Action, &'static str> {
        let mut reader = Reader(message);
        match reader.byte() {
            Some(LIST) => Ok(Action::List),
            Some(SIGN) => {
                let (key, data) = reader.string().zip(reader.string()).ok_or("a faulty request")?;
                self.sign(key, data)
            }
            Some(EXTENSION) if reader.expect(b"session-bind@openssh.com").is_some() => {
                self.bind(reader)
            }
            _ => Err("a request that is neither to list keys nor to sign"),
        }
    }

    fn bind(&mut self, mut reader: Reader) -> Result<Action, &'static str> {
        let mut read =
            || Some((reader.string()?, reader.string()?, reader.string()?, reader.byte()?));
        let (key, session, signature, is_forwarding) = read().ok_or("a faulty request")?;
        let host = self.hosts.iter().find(|host| host.key == key);
        let host =
            host.ok_or("a host whose key is not in known_hosts under a name that a rule has")?;
        if is_forwarding != 0 || self.bound.is_some() {
            return Err("forwarding");
        }
        verify(key, session, signature).ok_or("a session that the host has not signed")?;
        self.bound = Some((session.to_vec(), host));
        Ok(Action::Bind(host.name.clone()))
    }

    fn sign(&self, key: &[u8], data: &[u8]) -> Result<Action, &'static str> {
        if let Some(rest) = data.strip_prefix(b"SSHSIG") {
            let mut reader = Reader(rest);
            let mut is_gits = || {
                reader.expect(b"git")?;
                (0..3).try_for_each(|_| reader.string().map(drop))?;
                reader.end()
            };
            return is_gits().map(|()| Action::SignCommit).ok_or("a signature that is not git's");
        }
        let (session, host) = self.bound.as_ref().ok_or("a login to an unverified host")?;
        let mut reader = Reader(data);
        let mut is_login = || {
            reader.expect(session)?;
            (reader.byte()? == USERAUTH_REQUEST).then_some(())?;
            let _user = reader.string()?;
            reader.expect(b"ssh-connection")?;
            let method = reader.string()?;
            let _has_signature_and_algorithm = (reader.byte()?, reader.string()?);
            reader.expect(key)?;
            match method {
                b"publickey" => {}
                b"publickey-hostbound-v00@openssh.com" => reader.expect(&host.key)?,
                _ => return None,
            }
            reader.end()
        };
        is_login().map(|()| Action::Login(host.name.clone())).ok_or("a login to another session")
    }
}

/// The fingerprint of the key that `message` asks to sign with, as `ssh-add -l` prints it.
pub(super) fn signing_key(message: &[u8]) -> Option<String> {
    let key = Reader(message.strip_prefix(&[SIGN])?).string()?;
    Some(format!("SHA256:{}", STANDARD_NO_PAD.encode(digest(&SHA256, key))))
}

fn verify(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    let (mut key, mut signature) = (Reader(key), Reader(signature));
    let (kind, algorithm, signature) = (key.string()?, signature.string()?, signature.string()?);
    let mut ecdsa = |curve: &'static signature::EcdsaVerificationAlgorithm, width: usize| {
        let (_curve, point) = (key.string()?, key.string()?);
        let mut numbers = Reader(signature);
        let mut fixed = || {
            let number = numbers.number()?;
            Some([&vec![0; width.checked_sub(number.len())?], number].concat())
        };
        UnparsedPublicKey::new(curve, point).verify(message, &[fixed()?, fixed()?].concat()).ok()
    };
    match (kind, algorithm) {
        (b"ssh-ed25519", b"ssh-ed25519") => {
            UnparsedPublicKey::new(&signature::ED25519, key.string()?)
                .verify(message, signature)
                .ok()
        }
        (b"ecdsa-sha2-nistp256", _) if algorithm == kind => {
            ecdsa(&signature::ECDSA_P256_SHA256_FIXED, 32)
        }
        (b"ecdsa-sha2-nistp384", _) if algorithm == kind => {
            ecdsa(&signature::ECDSA_P384_SHA384_FIXED, 48)
        }
        (b"ssh-rsa", b"rsa-sha2-256" | b"rsa-sha2-512") => {
            let scheme = match algorithm {
                b"rsa-sha2-256" => &signature::RSA_PKCS1_2048_8192_SHA256,
                _ => &signature::RSA_PKCS1_2048_8192_SHA512,
            };
            let (e, n) = (key.number()?, key.number()?);
            RsaPublicKeyComponents { n, e }.verify(scheme, message, signature).ok()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use ring::signature::{Ed25519KeyPair, KeyPair};

    use super::*;

    fn strings(parts: &[&[u8]]) -> Vec<u8> {
        let string =
            |part: &&[u8]| [&u32::try_from(part.len()).unwrap().to_be_bytes(), *part].concat();
        parts.iter().flat_map(string).collect()
    }

    fn host(seed: u8) -> (Ed25519KeyPair, Vec<u8>) {
        let pair = Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap();
        let key = strings(&[b"ssh-ed25519", pair.public_key().as_ref()]);
        (pair, key)
    }

    fn bind(key: &[u8], signer: &Ed25519KeyPair, is_forwarding: u8) -> Vec<u8> {
        let signature = strings(&[b"ssh-ed25519", signer.sign(b"session").as_ref()]);
        let fields = strings(&[b"session-bind@openssh.com", key, b"session", &signature]);
        [&[EXTENSION], &fields[..], &[is_forwarding]].concat()
    }

    fn sign(data: &[u8]) -> Vec<u8> {
        [&[SIGN], &strings(&[b"user key", data])[..], &[0; 4]].concat()
    }

    fn login(session: &[u8]) -> Vec<u8> {
        let names = strings(&[b"git", b"ssh-connection", b"publickey"]);
        let key = strings(&[b"ssh-ed25519", b"user key"]);
        sign(&[&strings(&[session]), &[USERAUTH_REQUEST][..], &names, &[1], &key].concat())
    }

    #[test]
    fn a_login_needs_a_session_that_a_known_host_has_signed() {
        let [(known, known_key), (other, other_key)] = [host(1), host(2)];
        let hosts = [KnownHost { name: "a.test".into(), key: known_key.clone() }];
        let mut connection = Connection::new(&hosts);
        for refused in [
            bind(&other_key, &other, 0),
            bind(&known_key, &other, 0),
            bind(&known_key, &known, 1),
            login(b"session"),
        ] {
            assert!(connection.judge(&refused).is_err());
        }
        assert_eq!(
            connection.judge(&bind(&known_key, &known, 0)),
            Ok(Action::Bind("a.test".into()))
        );
        assert_eq!(connection.judge(&login(b"session")), Ok(Action::Login("a.test".into())));
        assert!(connection.judge(&login(b"another")).is_err());
    }

    #[test]
    fn only_listing_and_gits_signatures_need_no_host() {
        let mut connection = Connection::new(&[]);
        let signature =
            |space| sign(&[b"SSHSIG", &strings(&[space, b"", b"sha512", b"hash"])[..]].concat());
        assert_eq!(connection.judge(&signature(b"git")), Ok(Action::SignCommit));
        assert!(connection.judge(&signature(b"file")).is_err());
        for kind in 0..=u8::MAX {
            assert_eq!(connection.judge(&[kind]).is_ok(), kind == LIST);
        }
    }
}
