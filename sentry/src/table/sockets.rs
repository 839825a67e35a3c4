//! The table's rows for sockets.

use nix::errno::Errno;
use syscalls::Sysno::*;

use super::{Builder, Test};

pub(super) fn add(table: &mut Builder) {
    table.because("Data on a unix socket pair, which names no address");
    table.limit(sendto, Errno::EISCONN).pass_when([Test::null(4)]).blocks();
    table.limit(recvfrom, Errno::EOPNOTSUPP).pass_when([Test::null(4)]).blocks();

    table.because("No socket family is served");
    table.refuse(Errno::EAFNOSUPPORT, &[socket, socketpair]);
    table.refuse(Errno::ENOTSOCK, &[connect, accept, accept4, bind, listen, shutdown]);
    table.refuse(Errno::ENOTSOCK, &[sendmsg, recvmsg, sendmmsg, recvmmsg]);
    table.refuse(Errno::ENOTSOCK, &[getsockname, getpeername, getsockopt, setsockopt]);
}
