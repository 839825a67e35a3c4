//! Folders up and down, against GNU tar.

use serde_json::json;

use super::Server;
use super::client::BOX;
use crate::harness::Host;

scenarios!(a_folder_goes_up_and_comes_down_the_same, a_faulty_archive_changes_nothing);

const SURVEY: &str = "find . -mindepth 1 -printf '%p %y %m %l\\n' ! -type l -printf '%Ts\\n'
    find . -type f -exec cksum {} +";

fn archive(path: &str) -> String {
    format!("{BOX}/archive?path={path}")
}

fn made(host: &Host, script: &str) -> Vec<u8> {
    host.native(&format!("{script} > ../archive")).ok();
    std::fs::read(host.root.join("archive")).unwrap()
}

fn a_folder_goes_up_and_comes_down_the_same(host: &Host) {
    host.native(
        "long=$(printf %0200d 0); mkdir -p empty closed $long/$long; seq 99999 > $long/$long/numbers
         echo x > closed/tool; chmod 755 closed/tool; ln closed/tool hard; ln -s ./a//b/ link
         ln -s $long/$long far; touch \"$(printf 'odd\\n\\377')\"; touch -d @1000 closed
         chmod 555 closed; mkdir ../image ../down",
    )
    .ok();
    let survey = |folder| host.native(&format!("cd {folder}; ({SURVEY}) | sort | cat -v")).ok();
    // No program is needed inside.
    let server = Server::start(host, "defaults.images.default = 'image'");
    let ada = server.with_sandbox();
    for packing in ["tar c .", "tar cz --format=pax ."] {
        ada.send("PUT", &archive("new/folder"), &made(host, packing)).is(204);
    }
    host.write("../down.tar", ada.get(&archive("/workspace/new/folder")).body);
    host.native("tar xpf ../down.tar -C ../down").ok();
    assert_eq!(survey("../down"), survey("."));
    host.native("chmod u+w closed ../down/closed").ok();
    ada.get(&archive("missing")).fails(404, "No such file");
    ada.get(&archive("new/folder/hard")).fails(409, "Not a directory");
}

fn a_faulty_archive_changes_nothing(host: &Host) {
    host.native("echo text > first; seq 9999 > long; mkfifo pipe; truncate -s 9M big").ok();
    let server = Server::with_policy(host, "limits.disk = '8M'");
    let ada = server.with_sandbox();
    let send = |script| ada.send("PUT", &archive("."), &made(host, script));
    send("seq 999").fails(400, "no whole tar archive");
    send("(tar c first long || true) | head -c 9000").fails(400, "no whole tar archive");
    send("tar cP first ../project/long").fails(400, "leads out of the folder");
    send("tar c first pipe").fails(400, "leave it out");
    send("tar cz first big").fails(413, "unpack to 8.0 MiB");
    send("tar cS first big").fails(413, "unpack to 8.0 MiB");
    assert_eq!(ada.ask("GET", "folder?path=.").is(200)["entries"], json!([]));

    ada.shell("box", "mkdir -p long sub/closed; chmod 700 sub/closed");
    send("tar c long").fails(409, "./long");
    ada.get(&archive("sub&user=7")).fails(403, "sub/closed");
}
