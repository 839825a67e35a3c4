//! A host call that takes long holds up only the task that it is made for.

use crate::harness::Host;

scenarios!(others_are_served_while_an_open_waits);

/// Keeps the sentry's open of `slow` waiting with a lease, and changes that file once another
/// process has read `other`. Linux would break the lease after 45 seconds, before that change.
const HOLDER: &str = r#"
import fcntl, os, signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
held = os.open("slow", os.O_RDWR)
fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
script = "cat slow & read go; cat other; wait"
guest = subprocess.Popen([sys.argv[1], "--quiet", "--discard", "--", "sh", "-c", script],
                         stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
signal.sigwait([signal.SIGIO])
guest.stdin.write(b"\n")
first = guest.stdout.readline()
os.write(held, b"after!\n")
os.close(held)
print(first + guest.communicate()[0])
"#;

fn others_are_served_while_an_open_waits(host: &Host) {
    host.write("slow", "before\n");
    host.write("other", "other\n");
    host.write("holder.py", HOLDER);
    let script = format!("python3 holder.py '{}'", host.usrun_binary().display());
    assert_eq!(host.native(&script).ok(), "b'other\\nafter!\\n'\n");
}
