//! The table's rows for sockets.

use syscalls::Sysno::*;

use super::row::{Builder, Test};
use crate::syscalls::net;

pub(super) fn add(table: &mut Builder) {
    table.because(
        "Data on a unix socket pair, which reaches no address. The sentry routes datagrams",
    );
    // One byte is how programs, Python's ssl among them, ask whether a socket is connected.
    let synthetic = (libc::MSG_OOB | libc::MSG_FASTOPEN | libc::MSG_ERRQUEUE).cast_unsigned();
    let plain = [Test::null(4), Test::clear(3, synthetic.into()), Test::above(2, 1)];
    let gaps = "No urgent data, Fast Open or error queue";
    table.check(sendto, net::sendto).pass_when(plain).blocks().gaps(gaps);
    table.check(recvfrom, net::recvfrom).pass_when(plain).blocks().gaps(gaps);
    table.check(sendmsg, net::sendmsg).blocks().gaps(gaps);
    table.check(recvmsg, net::recvmsg).blocks().gaps(gaps);

    table.because("Carried out a message at a time");
    table.serve(sendmmsg, net::sendmmsg);
    table.serve(recvmmsg, net::recvmmsg).gaps("Returns once any message has come");

    table.because("Sockets, addresses and ports are the sandbox's own");
    table.serve(socket, net::socket).gaps("Only unix, TCP, UDP, ping and routing netlink");
    table.serve(socketpair, net::socketpair);
    table.serve(bind, net::bind);
    table.serve(listen, net::listen).repeatable();
    table
        .serve(connect, net::connect)
        .gaps("After a failure, another attempt replaces the descriptor");
    table.serve(accept, net::accept);
    table.serve(accept4, net::accept4);
    table.serve(getsockname, net::getsockname).repeatable();
    table.serve(getpeername, net::getpeername).repeatable();

    table.because("Served, but for what concerns only the guest's own end of a socket pair");
    table.check(shutdown, net::shutdown);
    table
        .check(setsockopt, net::setsockopt)
        .gaps("Options that tune TCP and IP are kept but change nothing");
    table.check(getsockopt, net::getsockopt);
}
