//! `#!` lines, compared with a model that works as Linux's `load_script` does: in place, on C
//! strings, in a buffer of 256 bytes that is padded with zeros.

use nix::errno::Errno;
use sentry::script;

const BUFFER: usize = 256;

/// The interpreter, and its argument if there is one.
type Words = Vec<Vec<u8>>;

fn model(file: &[u8]) -> Result<Option<Words>, Errno> {
    let mut buffer = [0; BUFFER];
    buffer.iter_mut().zip(file).for_each(|(slot, &byte)| *slot = byte);
    if !buffer.starts_with(b"#!") {
        return Ok(None);
    }
    let is_blank = |at: &usize| matches!(buffer[*at], b' ' | b'\t');
    let ends_word = |at: &usize| is_blank(at) || buffer[*at] == 0;
    let newline = (0..BUFFER).take_while(|&at| buffer[at] != 0).find(|&at| buffer[at] == b'\n');
    let mut end = newline.unwrap_or(BUFFER - 1);
    if newline.is_none() {
        let first = (2..BUFFER).find(|at| !is_blank(at)).ok_or(Errno::ENOEXEC)?;
        (first..BUFFER).find(ends_word).ok_or(Errno::ENOEXEC)?;
    }
    while is_blank(&(end - 1)) {
        end -= 1;
    }
    let name = (2..end).find(|at| !is_blank(at)).ok_or(Errno::ENOEXEC)?;
    let separator = (name..=end).find(ends_word).filter(is_blank);
    let argument = separator.and_then(|separator| (separator..=end).find(|at| !is_blank(at)));

    // The kernel opens an empty name as the working directory.
    if buffer[name] == 0 {
        return Err(Errno::EACCES);
    }
    buffer[end] = 0;
    if let (Some(separator), Some(_)) = (separator, argument) {
        buffer[separator] = 0;
    }
    let string_at = |at| buffer[at..].iter().copied().take_while(|&byte| byte != 0).collect();
    Ok(Some([name].into_iter().chain(argument).map(string_at).collect()))
}

pub fn check(input: &[u8]) -> bool {
    let words = |line: script::Shebang| -> Words {
        [line.interpreter].into_iter().chain(line.argument).map(Vec::from).collect()
    };
    let found = script::parse(input).map(|line| line.map(words));
    assert_eq!(found, model(input));
    matches!(found, Ok(Some(_)))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let long = [b"#!/bin/sh ", &[b'a'; 250][..]].concat();
    vec![b"#!/bin/sh\necho".into(), b"#! /usr/bin/env\t-S python3 -u \r\n".into(), long]
}
