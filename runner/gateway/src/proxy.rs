//! Goes out through the host's proxy, of which the guest knows nothing.
//!
//! To an HTTP proxy, port 80 is sent as ordinary requests, since many tunnel to 443 alone. WebSockets
//! and every other port are tunnelled with `CONNECT`.

mod socks;

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::OwnedRwLockReadGuard;

use super::refusals::authority;
use super::{Reason, Shared, dial};
use crate::policy::Rule;
use netstack::Inspector;

const HTTP_PORT: u16 = 80;
const MAX_ANSWER: usize = 16 << 10;
const PROXY_TIMEOUT: Duration = Duration::from_secs(60);

/// A proxy variable that cannot be used. It never shows the value, which may hold a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0} is not of the form http://[USER:PASSWORD@]HOST[:PORT] or socks5://..., the kinds of proxy that usrun can use; change or unset it"
)]
pub struct ProxyError(String);

#[derive(Clone)]
pub(super) struct Proxy {
    host: String,
    port: u16,
    is_socks: bool,
    /// `USER:PASSWORD`.
    login: Option<Vec<u8>>,
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&authority(&self.host, Some(self.port)))
    }
}

/// The proxies of the host. The default is none.
#[derive(Clone, Debug, Default)]
pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    exempt: Vec<Rule>,
}

impl Proxies {
    /// Reads `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`, or else their upper-case twins.
    pub fn from_variables(
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Proxies, ProxyError> {
        let find = |name: &str| {
            let spellings = [name.to_owned(), name.to_ascii_uppercase()];
            spellings
                .into_iter()
                .find_map(|name| Some((variable(&name).filter(|value| !value.is_empty())?, name)))
        };
        let proxy = |name| {
            find(name).map(|(url, name)| Proxy::parse(&url).ok_or(ProxyError(name))).transpose()
        };
        let list = find("no_proxy").unwrap_or_default().0;
        // An entry stands for itself and for every name below it.
        let spellings = list.split([',', ' ']).flat_map(|entry| {
            let bare = entry.trim_start_matches("*.").trim_start_matches('.');
            [bare.to_owned(), format!("*.{bare}")]
        });
        let mut exempt: Vec<Rule> = spellings.filter_map(|entry| entry.parse().ok()).collect();
        if list.trim() == "*" {
            exempt.extend(["0.0.0.0/0", "::/0"].into_iter().filter_map(|all| all.parse().ok()));
        }
        let or_all = |name| proxy(name)?.map_or_else(|| proxy("all_proxy"), |own| Ok(Some(own)));
        Ok(Proxies { http: or_all("http_proxy")?, https: or_all("https_proxy")?, exempt })
    }

    pub(super) fn for_destination(&self, host: &str, port: u16) -> Option<&Proxy> {
        let matches = |rule: &Rule| {
            host.parse::<IpAddr>().map_or_else(|_| rule.names(host), |ip| rule.contains(ip))
        };
        let is_exempt =
            self.exempt.iter().any(|rule| matches(rule) && rule.covers_port(Some(port)));
        if port == HTTP_PORT { &self.http } else { &self.https }.as_ref().filter(|_| !is_exempt)
    }

    /// Whether the name is left for a proxy to look up.
    pub(super) fn carry(&self, name: &str) -> bool {
        [HTTP_PORT, 443].into_iter().any(|port| self.for_destination(name, port).is_some())
    }
}

impl Proxy {
    fn parse(url: &str) -> Option<Proxy> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let (user, place) =
            rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        let place = place.trim_end_matches('/');
        let is_socks =
            ["socks", "socks5", "socks5h"].iter().any(|it| scheme.eq_ignore_ascii_case(it));
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (place, if is_socks { socks::PORT } else { HTTP_PORT }),
        };
        let login = user.map(|user| percent_encoding::percent_decode_str(user).collect());
        let host = host.trim_matches(['[', ']']).to_owned();
        let is_usable = (is_socks || scheme.eq_ignore_ascii_case("http")) && !host.is_empty();
        is_usable.then_some(Proxy { host, port, is_socks, login })
    }

    /// The `Proxy-Authorization` line, or nothing.
    fn authorization(&self) -> String {
        let line = |login| format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(login));
        self.login.as_ref().map(line).unwrap_or_default()
    }

    /// Gives a stream to the destination, or says what the proxy did instead.
    pub async fn open(
        &self,
        shared: &Arc<Shared>,
        host: &str,
        port: u16,
    ) -> Result<OwnedFd, String> {
        let unreachable = |error: io::Error| format!("{self:?} cannot be reached: {error}");
        let addresses =
            tokio::net::lookup_host((&*self.host, self.port)).await.map_err(unreachable)?;
        let mut stream = dial::connect(addresses.map(|found| found.ip()).collect(), self.port)
            .await
            .map_err(unreachable)?;
        if port == HTTP_PORT && !self.is_socks {
            let (own, other) = dial::local_stream().map_err(unreachable)?;
            tokio::spawn(self.clone().serve_http(shared.clone(), own, stream, host.to_owned()));
            return Ok(other);
        }
        self.open_tunnel(&mut stream, host, port).await?;
        dial::hand_over(stream).map_err(unreachable)
    }

    async fn open_tunnel(
        &self,
        stream: &mut TcpStream,
        host: &str,
        port: u16,
    ) -> Result<(), String> {
        let status = async {
            match self.is_socks {
                true => {
                    socks::connect(stream, self.login.as_deref(), host, port).await.map(|()| 200)
                }
                false => self.tunnel(stream, &authority(host, Some(port))).await,
            }
        };
        match tokio::time::timeout(PROXY_TIMEOUT, status).await {
            Ok(Ok(200..300)) => Ok(()),
            Ok(Ok(status)) => Err(format!("answered {status}")),
            Ok(Err(error)) => Err(format!("failed: {error}")),
            Err(_) => Err("did not answer".to_owned()),
        }
    }

    /// A connection whose first request is for a WebSocket gets a tunnel, as a browser's does.
    async fn serve_http(
        self,
        shared: Arc<Shared>,
        mut guest: UnixStream,
        mut proxy: TcpStream,
        host: String,
    ) -> io::Result<()> {
        let relaying = Arc::clone(&shared.relaying).read_owned().await;
        let mut start = Vec::new();
        let is_websocket = loop {
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut request = httparse::Request::new(&mut headers);
            if request.parse(&start) != Ok(httparse::Status::Partial) {
                let mut headers = request.headers.iter();
                break headers.any(|header| {
                    header.name.eq_ignore_ascii_case("upgrade")
                        && header.value.eq_ignore_ascii_case(b"websocket")
                });
            } else if start.len() > MAX_ANSWER || guest.read_buf(&mut start).await? == 0 {
                break false;
            }
        };
        let site = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        let inspector = if is_websocket {
            let opened = self.open_tunnel(&mut proxy, &host, HTTP_PORT).await;
            opened
                .map_err(|failure| shared.refuse(&host, Some(HTTP_PORT), Reason::Proxy(failure)))?;
            Inspector::new(site)
        } else {
            Inspector::for_proxy(site, self.authorization())
        };
        forward(&shared, relaying, (start, guest), proxy, inspector).await
    }

    /// Asks for a tunnel, and returns the status of the answer.
    async fn tunnel(&self, stream: &mut TcpStream, target: &str) -> io::Result<u16> {
        let request =
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.authorization());
        stream.write_all(request.as_bytes()).await?;
        // A byte at a time, to leave the greeting of a server that speaks first.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\n\r\n")
            && !answer.ends_with(b"\n\n")
            && answer.len() < MAX_ANSWER
        {
            answer.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut response = httparse::Response::new(&mut headers);
        let is_complete = response.parse(&answer).is_ok_and(|status| status.is_complete());
        response
            .code
            .filter(|_| is_complete)
            .ok_or_else(|| io::Error::other("its answer is not HTTP"))
    }
}

/// Relays plain HTTP, with each request rewritten. This runs here so that the proxy's password
/// stays out of the sentry.
async fn forward(
    shared: &Shared,
    relaying: OwnedRwLockReadGuard<()>,
    (start, mut guest): (Vec<u8>, UnixStream),
    mut proxy: TcpStream,
    mut inspector: Inspector,
) -> io::Result<()> {
    proxy.set_nodelay(true)?;
    let (from_guest, to_guest) = guest.split();
    let mut from_guest = start.as_slice().chain(from_guest);
    let (from_proxy, mut to_proxy) = proxy.split();
    let requests = async {
        let _relaying = relaying;
        let (mut buffer, mut cleared) = (vec![0; 16 << 10], Vec::new());
        while let count @ 1.. = from_guest.read(&mut buffer).await? {
            if let Err(violation) = inspector.feed(&buffer[..count], &mut cleared) {
                return Err(shared.refuse(
                    &violation.site,
                    Some(HTTP_PORT),
                    Reason::WrongSite(violation.named),
                ));
            }
            to_proxy.write_all(&cleared).await?;
            cleared.clear();
        }
        to_proxy.shutdown().await
    };
    let responses = async {
        dial::pass_on(from_proxy, to_guest).await;
        Ok(())
    };
    tokio::try_join!(requests, responses).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Result<Proxies, ProxyError> {
        Proxies::from_variables(|name| {
            variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn no_proxy_exempts_names_their_children_and_blocks() {
        let exempt = ".a.test, B.test:8443,192.0.2.0/24";
        let proxies = proxies(&[("HTTPS_PROXY", "proxy:3128"), ("no_proxy", exempt)]).unwrap();
        let is_proxied = |host, port| proxies.for_destination(host, port).is_some();
        assert!(
            is_proxied("xa.test", 443) && is_proxied("b.test", 443) && is_proxied("192.0.3.1", 22)
        );
        assert!(
            !is_proxied("a.test", 443)
                && !is_proxied("x.a.test", 443)
                && !is_proxied("b.test", 8443)
        );
        assert!(!is_proxied("192.0.2.1", 443) && !is_proxied("xa.test", 80));
    }

    #[test]
    fn a_password_is_never_shown() {
        let error = proxies(&[("https_proxy", "socks4://me:hunter2@proxy")]).unwrap_err();
        let good = proxies(&[("https_proxy", "http://me:hunter2@proxy/")]).unwrap();
        assert!(error.to_string().starts_with("https_proxy"));
        assert!(!format!("{error} {good:?}").contains("hunter2"));
    }
}
