//! Each case of `sockets.py` prints the same in a sandbox as natively.

use crate::harness::Host;

fn compare(host: &Host, case: &str) {
    host.write("sockets.py", include_str!("sockets.py"));
    let script = format!("python3 -u sockets.py {case}");
    let sandboxed = host.sandboxed(&[], &script).ok();
    assert_eq!(sandboxed, host.native(&script).ok());
}

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        $(fn $name(host: &Host) {
            compare(host, stringify!($name));
        })*
        scenarios!($($name),*);
    };
}

cases!(
    half_close,
    resets,
    data_outlives_its_sender,
    sendfile_and_splice,
    refusal_and_retry,
    edges_registered_before_connect,
    backlog,
    long_backlog,
    port_sharing,
    dual_stack,
    timeouts_and_signals,
    unconnected,
    datagram_sources,
    datagram_readers_in_parallel,
    many_messages,
    unix_connections,
    unix_datagrams,
    loopback_interface,
);
