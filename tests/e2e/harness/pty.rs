//! The user's terminal: a pseudo-terminal with an interactive shell on it, and its screen.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use super::output::{Collector, poll};
use super::{Execute, Host, Running};

pub struct Pty {
    master: File,
    pub slave: OwnedFd,
    output: Collector,
    size: (u16, u16),
    /// How much of the output `expect` has gone past.
    seen: usize,
    pub shell: Running,
}

impl Pty {
    const PROMPT: &str = "shell> ";

    /// The master and the slave of a new pseudo-terminal.
    pub fn pair() -> (OwnedFd, OwnedFd) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        (master, slave)
    }

    /// Starts a shell with job control, in which `usrun` is the binary under test. It is dash,
    /// which unlike bash does not mend the terminal after a command.
    pub fn shell(host: &Host) -> Pty {
        let (master, slave) = Pty::pair();
        let launcher = format!("#!/bin/sh\nexec '{}' \"$@\"\n", host.usrun_binary().display());
        let launcher = host.write_program(host.root.join("launcher/usrun"), launcher);
        let path =
            format!("PATH={}:/usr/local/bin:/usr/bin:/bin", launcher.parent().unwrap().display());
        // Tests that were started in the background have inherited an ignored SIGINT.
        let line = ["--ctty", "env", "--default-signal", &path, "dash", "-i"];
        let shell = (host.command("setsid").args(line))
            .env("PS1", Self::PROMPT)
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave.try_clone().unwrap())
            .start();
        let master = File::from(master);
        let output = Collector::of(Some(master.try_clone().unwrap()));
        let mut pty = Pty { master, slave, output, size: (0, 0), seen: 0, shell };
        pty.resize(30, 100);
        pty.expect(Self::PROMPT);
        pty
    }

    pub fn resize(&mut self, rows: u16, columns: u16) {
        self.size = (rows, columns);
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.master, size).unwrap();
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line and waits for its echo.
    #[track_caller]
    pub fn enter(&mut self, line: &str) {
        self.press(&format!("{line}\r"));
        self.expect(&format!("{line}\r\n"));
    }

    /// Waits for `text`, and returns what came between the last expected text and it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let before =
            poll(|| Some(self.output.text().get(self.seen..)?.split_once(text)?.0.to_owned()));
        let Some(before) = before else {
            panic!("{text:?} never came:\n{}", self.screen().contents())
        };
        self.seen += before.len() + text.len();
        before
    }

    /// Waits for the shell's prompt, and returns what came before it.
    #[track_caller]
    pub fn prompt(&mut self) -> String {
        self.expect(Self::PROMPT)
    }

    /// Runs a command to its end, and returns what it printed.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.enter(line);
        self.prompt()
    }

    /// What a terminal would show now.
    pub fn screen(&self) -> vt100::Screen {
        let mut terminal = vt100::Parser::new(self.size.0, self.size.1, 0);
        terminal.process(self.output.text().as_bytes());
        terminal.screen().clone()
    }

    /// Waits until the screen shows `text`, and returns all that it shows.
    #[track_caller]
    pub fn expect_on_screen(&self, text: &str) -> String {
        match poll(|| Some(self.screen().contents()).filter(|shown| shown.contains(text))) {
            Some(shown) => shown,
            None => panic!("{text:?} never showed:\n{}", self.screen().contents()),
        }
    }

    /// Repeats a key until the screen shows `text`. Some programs drop a key that follows others
    /// closely, or take it for part of a paste.
    #[track_caller]
    pub fn press_until(&mut self, key: &str, text: &str) {
        let shown = poll(|| {
            self.press(key);
            std::thread::sleep(std::time::Duration::from_millis(500));
            self.screen().contents().contains(text).then_some(())
        });
        assert!(shown.is_some(), "{text:?} never showed:\n{}", self.screen().contents());
    }

    /// The terminal's settings, for comparing.
    pub fn settings(&self) -> String {
        format!("{:?}", tcgetattr(&self.slave).unwrap())
    }
}
