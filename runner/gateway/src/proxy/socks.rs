//! The client's side of SOCKS 5, as RFC 1928 and RFC 1929 have it.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub(super) const PORT: u16 = 1080;
const VERSION: u8 = 5;
const CONNECT: u8 = 1;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

fn counted(text: &[u8]) -> io::Result<Vec<u8>> {
    let length = u8::try_from(text.len()).map_err(|_| io::Error::other("a name is too long"))?;
    Ok([&[length], text].concat())
}

async fn exchange(stream: &mut TcpStream, request: &[u8]) -> io::Result<u8> {
    stream.write_all(request).await?;
    Ok(stream.read_u16().await?.to_be_bytes()[1])
}

/// Has the proxy on `stream` connect to the host, whose name it looks up itself.
pub(super) async fn connect(
    stream: &mut TcpStream,
    login: Option<&[u8]>,
    host: &str,
    port: u16,
) -> io::Result<()> {
    let method = if login.is_some() { PASSWORD } else { NO_LOGIN };
    let status = match (exchange(stream, &[VERSION, 2, NO_LOGIN, method]).await?, login) {
        (NO_LOGIN, _) => 0,
        (PASSWORD, Some(login)) => {
            let mut parts = login.splitn(2, |&byte| byte == b':');
            let mut next = || counted(parts.next().unwrap_or_default());
            exchange(stream, &[vec![1], next()?, next()?].concat()).await?
        }
        _ => 1,
    };
    if status != 0 {
        return Err(io::Error::other("it refuses the login"));
    }
    let address = match host.parse() {
        Ok(IpAddr::V4(address)) => [&[IPV4], &address.octets()[..]].concat(),
        Ok(IpAddr::V6(address)) => [&[IPV6], &address.octets()[..]].concat(),
        Err(_) => [vec![NAME], counted(host.as_bytes())?].concat(),
    };
    let request = [&[VERSION, CONNECT, 0], &address[..], &port.to_be_bytes()].concat();
    if let code @ 1.. = exchange(stream, &request).await? {
        return Err(io::Error::other(format!("it answers with code {code}")));
    }
    // The reply ends with the address and port that the proxy dials from.
    let length = match stream.read_u16().await?.to_be_bytes()[1] {
        IPV4 => 4,
        IPV6 => 16,
        _ => stream.read_u8().await?.into(),
    };
    stream.read_exact(&mut vec![0; length + 2]).await.map(drop)
}
