//! Small container images made of this machine's programs, and a registry on loopback for them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::Host;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// The login that a private [`Registry`] takes.
pub const LOGIN: (&str, &str) = ("ada", "dummy");
/// The same in Base64.
pub const ENCODED_LOGIN: &str = "YWRhOmR1bW15";

/// A layer with bash and a few tools in `/bin`.
pub fn tools_layer(host: &Host) -> Vec<u8> {
    let script = r#"mkdir -p ../tools/bin && cd ../tools
        cp $(type -P bash cat chown id ls stat) bin
        cp -L --parents $(ldd bin/* | grep -o '[[:space:]]/[^ ]*' | sort -u) .
        tar --owner=0 --group=0 -cf ../tools.tar ."#;
    host.native(script).ok();
    std::fs::read(host.root.join("tools.tar")).unwrap()
}

/// A layer of `(path, mode, owner, content)`. A path that ends in a slash is a folder, and content
/// that starts with `=` names the target of a hard link.
pub fn layer(files: &[(&str, u32, u64, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(path, mode, owner, content) in files {
        let mut header = Header::new_gnu();
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        if let Some(target) = content.strip_prefix('=') {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            tar.append_link(&mut header, path, target).unwrap();
            continue;
        } else if path.ends_with('/') {
            header.set_entry_type(EntryType::Directory);
        }
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

/// Writes an OCI layout with one image to `folder`, and returns the image's id.
pub fn make_layout(host: &Host, folder: &str, config: Value, layers: &[Vec<u8>]) -> String {
    let blob = |media_type: &str, bytes: &[u8]| {
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        let digits =
            digest.as_ref().iter().fold(String::new(), |it, byte| format!("{it}{byte:02x}"));
        host.write(format!("{folder}/blobs/sha256/{digits}"), bytes);
        json!({ "mediaType": media_type, "digest": format!("sha256:{digits}"), "size": bytes.len() })
    };
    let layers: Vec<Value> =
        layers.iter().map(|tar| blob("application/vnd.oci.image.layer.v1.tar", tar)).collect();
    let digests: Vec<&Value> = layers.iter().map(|layer| &layer["digest"]).collect();
    let rootfs = json!({ "type": "layers", "diff_ids": digests });
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let config =
        json!({ "os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs });
    let config = blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
    let manifest = blob(MANIFEST, manifest.to_string().as_bytes());
    let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
    host.write(format!("{folder}/index.json"), index.to_string());
    config["digest"].as_str().unwrap().to_owned()
}

/// Serves each OCI layout in a folder as a repository of that name, under any tag.
pub struct Registry {
    /// Its host and port.
    pub address: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    folder: PathBuf,
    is_private: bool,
    cuts_downloads: AtomicBool,
    disguises_token_service: AtomicBool,
    is_closing: AtomicBool,
    /// The offset at which each download of a blob has started.
    starts: Mutex<Vec<usize>>,
}

impl Registry {
    /// A private one gives tokens for [`LOGIN`], as the large registries do.
    pub fn start(folder: &Path, is_private: bool) -> Registry {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let shared = Arc::new(Shared { folder: folder.into(), is_private, ..Shared::default() });
        let address = listener.local_addr().unwrap().to_string();
        let registry = Registry { address, shared: Arc::clone(&shared) };
        std::thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.is_closing.load(SeqCst)) {
                _ = stream.and_then(|stream| shared.answer(&stream));
            }
        });
        registry
    }

    /// Whether it hangs up after the first 4 KiB of a blob.
    pub fn cut_downloads(&self, cuts: bool) {
        self.shared.cuts_downloads.store(cuts, SeqCst);
    }

    /// Has it name its token service by an address that leads to it, but is not the loopback's.
    pub fn disguise_token_service(&self) {
        self.shared.disguises_token_service.store(true, SeqCst);
    }

    /// The offset of each download since the last call.
    pub fn take_downloads(&self) -> Vec<usize> {
        std::mem::take(&mut self.shared.starts.lock().unwrap())
    }
}

impl Shared {
    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        // A client tries TLS first.
        if !reader.fill_buf()?.starts_with(b"GET") {
            return Ok(());
        }
        let request: Vec<String> =
            reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| request.iter().find_map(|line| line.strip_prefix(start));
        let path: Vec<&str> = request[0].split(' ').nth(1).unwrap().split(['/', '?']).collect();
        let read = |name: &str, file: &str| std::fs::read(self.folder.join(name).join(file)).ok();
        let blob = |name, digest: &str| read(name, &format!("blobs/{}", digest.replace(':', "/")));
        let (status, body) = match path[1..] {
            ["token", ..] if header("authorization: Basic ") == Some(ENCODED_LOGIN) => {
                (200, Some(br#"{"token":"granted"}"#.to_vec()))
            }
            _ if self.is_private && header("authorization: Bearer ") != Some("granted") => {
                (401, Some(Vec::new()))
            }
            ["v2", name, "manifests", it] if it.contains(':') => (200, blob(name, it)),
            ["v2", name, "manifests", _] => (200, read(name, "index.json")),
            ["v2", name, "blobs", digest] => {
                let range = header("range: bytes=").unwrap_or("0-");
                let start = range.trim_end_matches('-').parse().unwrap();
                self.starts.lock().unwrap().push(start);
                (206, blob(name, digest).map(|bytes| bytes[start..].to_vec()))
            }
            _ => (200, Some(Vec::new())),
        };
        let (status, mut body) = body.map_or((404, Vec::new()), |body| (status, body));
        write!(stream, "HTTP/1.1 {status} -\r\nContent-Length: {}\r\n", body.len())?;
        if status == 401 {
            let mut realm = stream.local_addr()?;
            if self.disguises_token_service.load(SeqCst) {
                realm.set_ip(Ipv4Addr::UNSPECIFIED.into());
            }
            write!(stream, "WWW-Authenticate: Bearer realm=\"http://{realm}/token\"\r\n")?;
        } else if status == 206 && self.cuts_downloads.load(SeqCst) {
            body.truncate(4096);
        }
        stream.write_all(&[b"Connection: close\r\n\r\n", &body[..]].concat())
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, SeqCst);
        _ = TcpStream::connect(&self.address);
    }
}
