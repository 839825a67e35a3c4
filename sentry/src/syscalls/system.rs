//! Facts about the host.

use std::os::unix::ffi::OsStrExt;

use nix::Result;

use super::call::Call;
use crate::abi::{Address, Pointer};
use crate::host;
use crate::task::Reply;

pub fn uname(call: &Call, out: Pointer<[[u8; 65]; 6]>) -> Result<Reply> {
    let names = nix::sys::utsname::uname()?;
    let fields = [
        names.sysname(),
        names.nodename(),
        names.release(),
        names.version(),
        names.machine(),
        names.domainname(),
    ];
    let padded = fields
        .map(|field| std::array::from_fn(|at| field.as_bytes().get(at).copied().unwrap_or(0)));
    call.memory().write(out, &padded)?;
    Ok(Reply::OK)
}

pub fn sysinfo(call: &Call, out: Address) -> Result<Reply> {
    call.memory().write_bytes(out, &host::system_information()?)?;
    Ok(Reply::OK)
}
