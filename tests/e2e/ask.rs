//! `--ask`, on a pseudo-terminal.

use serde_json::json;

use crate::audit::{matching, one, records};
use crate::harness::{FileServer, Host, Pty};

scenarios!(
    each_answer_lasts_as_long_as_it_says,
    a_full_screen_guest_can_neither_answer_nor_garble,
    without_a_terminal_the_answer_is_no,
);

const READY: &str = "then Enter: ";
const RUN: &str = "usrun -q --ask --add-host site.test:127.0.0.1 --";

/// A server, and a script that fetches from it as often as its arguments say.
fn site(host: &Host) -> FileServer {
    host.write("page", "page");
    let server = FileServer::start(&host.project);
    let fetch = format!("curl -s http://site.test:{}/page || printf refused", server.port);
    host.write_program("fetch", format!("#!/bin/sh\nfor n; do echo \"$n=$({fetch})\"; done\n"));
    server
}

fn answer(pty: &mut Pty, keys: &str) {
    pty.expect("wants to connect");
    pty.expect(READY);
    pty.press(keys);
}

fn each_answer_lasts_as_long_as_it_says(host: &Host) {
    let (server, mut pty) = (site(host), Pty::shell(host));
    let settings = pty.settings();
    pty.enter(&format!("{RUN} ./fetch 1 2 3"));
    answer(&mut pty, "o\r");
    answer(&mut pty, "what?\rn\r");
    pty.prompt();
    let screen = pty.expect_on_screen("1=page\n2=refused\n3=refused");
    assert!(screen.contains("./fetch 1 2 3") && !screen.contains("wants to"), "{screen}");
    assert_eq!((server.connections(), pty.settings()), (1, settings));
    one(&records(host, &[]), json!({"event": "ask", "host": "site.test", "answer": "once"}));

    pty.enter(&format!("{RUN} ./fetch 4 5"));
    answer(&mut pty, "r\r");
    pty.prompt();
    pty.expect_on_screen("4=page\n5=page");

    pty.enter(&format!("{RUN} ./fetch 6"));
    answer(&mut pty, "a\r");
    pty.prompt();
    pty.expect_on_screen("6=page");
    assert!(pty.run(&format!("{} ./fetch 7", RUN.replace("--ask ", ""))).contains("7=page"));
}

fn a_full_screen_guest_can_neither_answer_nor_garble(host: &Host) {
    let (server, mut pty) = (site(host), Pty::shell(host));
    let guest = r#"stty raw -echo
        trap 'printf "\033[HREPAINTED"' WINCH
        printf '\033[?1049h\033[?1000h\033[?25l\033[2;3r'
        ./fetch 1 > /tmp/result &
        while [ ! -s /tmp/result ]; do printf '\033[2J\033[Ha\r\nFORGED\033]0;'; sleep 0.01; done
        sleep 0.3; printf '\a\033[r\033[5H%s\r\n' "$(cat /tmp/result)"
        printf 'key=%s\r\n' "$(head -c 1)"; head -c 1"#;
    host.write("guest", guest);
    pty.enter(&format!("{RUN} sh guest"));
    // What a terminal replies to a guest that has set its title and asked for it.
    answer(&mut pty, "\x1b]l\ra\r\x1b\\\x1b[0nx");
    let screen = pty.expect_on_screen(&format!("{READY}x"));
    assert!(screen.contains(&format!("site.test:{}", server.port)), "{screen}");
    assert!(!screen.contains("FORGED") && server.connections() == 0, "{screen}");
    assert_eq!(pty.screen().mouse_protocol_mode(), vt100::MouseProtocolMode::None);

    pty.press("\x7fo\r");
    pty.expect("REPAINTED");
    pty.expect("1=page");
    pty.press("z");
    let screen = pty.expect_on_screen("key=z");
    assert!(!screen.contains("wants to") && pty.screen().alternate_screen(), "{screen}");
    assert_ne!(pty.screen().mouse_protocol_mode(), vt100::MouseProtocolMode::None);
    pty.press("q");
    pty.prompt();
}

fn without_a_terminal_the_answer_is_no(host: &Host) {
    let server = site(host);
    let options = ["--ask", "--add-host", "site.test:127.0.0.1"];
    let output = host.sandboxed(&options, "./fetch 1").says("no terminal");
    assert_eq!(output.says(&format!("--allow-net site.test:{}", server.port)).ok(), "1=refused\n");
    assert!(Pty::shell(host).run(&format!("{RUN} ./fetch 2 | cat")).contains("2=refused"));

    host.sandboxed(&[&options[..], &["--deny-net", "site.test"]].concat(), "./fetch 3").ok();
    assert!(matching(&records(host, &[]), &json!({"event": "ask"})).is_empty());
    assert_eq!(server.connections(), 0);
}
