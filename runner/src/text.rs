//! Turns bytes that a guest chose into text that is safe to show or to paste into a shell, and
//! reads and writes sizes and durations as the `usrun` command does.
//!
//! Text is *inert* if it holds nothing that a terminal would act on.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

pub use crate::error::reason;
pub use crate::overlay::Bytes;

/// Whether a terminal would act on `c`, or let it reorder or hide its neighbours.
pub(crate) fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

fn push_octal(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, "\\{byte:03o}");
    }
}

/// Escapes control characters and invalid UTF-8 as C does, except those that `keep` accepts.
fn escape_except(bytes: &[u8], keep: fn(char) -> bool) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes)
        && text.chars().all(|c| keep(c) || !is_unsafe(c))
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(bytes.len() + 8);
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                _ if keep(c) || !is_unsafe(c) => text.push(c),
                '\n' => text.push_str("\\n"),
                '\r' => text.push_str("\\r"),
                '\t' => text.push_str("\\t"),
                _ => push_octal(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        push_octal(&mut text, chunk.invalid());
    }
    Cow::Owned(text)
}

/// `bytes` as one line of inert text.
pub fn escape(bytes: &[u8]) -> Cow<'_, str> {
    escape_except(bytes, |_| false)
}

/// A line of a file as inert text; tabs stay.
pub fn escape_content(bytes: &[u8]) -> Cow<'_, str> {
    escape_except(bytes, |c| c == '\t')
}

/// A path or argument as one line of inert text.
pub fn display(name: impl AsRef<OsStr>) -> String {
    escape(name.as_ref().as_bytes()).into_owned()
}

/// The same JSON, with every character escaped that a terminal would act on.
pub fn inert_json(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || !is_unsafe(c) {
            inert.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(inert, "\\u{unit:04x}");
        }
    }
    inert
}

/// A name as git prints it: bare if that is unambiguous, otherwise a C string literal.
pub fn git_quote(name: &[u8]) -> Cow<'_, str> {
    let is_special = |byte: &u8| matches!(byte, b'"' | b'\\');
    if let Cow::Borrowed(text) = escape(name)
        && !name.iter().any(is_special)
    {
        return Cow::Borrowed(text);
    }
    let mut protected = Vec::with_capacity(name.len() + 2);
    for byte in name {
        if is_special(byte) {
            protected.push(b'\\');
        }
        protected.push(*byte);
    }
    Cow::Owned(format!("\"{}\"", escape(&protected)))
}

/// An argument as bash would read it back.
pub fn shell_quote(word: impl AsRef<OsStr>) -> String {
    let bytes = word.as_ref().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    match escape(bytes) {
        Cow::Borrowed(text) if !text.is_empty() && bytes.iter().all(is_plain) => text.to_owned(),
        Cow::Borrowed(text) => format!("'{}'", text.replace('\'', r"'\''")),
        Cow::Owned(_) => format!("$'{}'", bytes.escape_ascii()),
    }
}

/// `HOST:PORT`, or the host alone, with brackets around an IPv6 address that has a port.
pub fn authority(host: &str, port: Option<u16>) -> String {
    gateway::authority(host, port)
}

/// "1 file", "2 files".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A size in binary units, to one decimal.
pub fn size(bytes: u64) -> String {
    for (shift, unit) in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")] {
        let tenths = (u128::from(bytes) * 10) >> shift;
        if tenths >= 10 {
            return format!("{}.{} {unit}", tenths / 10, tenths % 10);
        }
    }
    format!("{bytes} B")
}

const TIME_UNITS: [(&str, u64); 5] =
    [("w", 604_800), ("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];

/// What a shell was given with `-c`.
fn script_of(args: &[Bytes]) -> Option<Cow<'_, str>> {
    let mut words = args.iter().map(|arg| arg.0.to_string_lossy()).peekable();
    let is_shell =
        ["sh", "bash", "dash", "zsh", "fish", "ksh"].contains(&words.next()?.rsplit('/').next()?);
    let mut has_script = false;
    while let Some(option) = words.next_if(|word| word.starts_with('-')) {
        has_script |= !option.starts_with("--") && option.contains('c');
    }
    words.next().filter(|_| is_shell && has_script)
}

/// Whether a command is a shell's, with a script as its argument.
pub fn is_shell_script(args: &[Bytes]) -> bool {
    script_of(args).is_some()
}

/// A command as its user would know it: of a shell's, only the script. It is not inert.
pub fn command_text(args: &[Bytes]) -> String {
    const LONGEST: usize = 200;
    let text = match script_of(args) {
        Some(script) => {
            // Claude Code wraps each command in some of its own.
            let wrapped =
                script.split_once("&& eval ").and_then(|(_, rest)| rest.rsplit_once(" && pwd -P"));
            let inner = wrapped
                .map(|(it, _)| it.trim_end_matches("< /dev/null").trim_end_matches([' ', '\\']));
            let bare = |it: &'_ str| {
                Some(it.strip_prefix(['\'', '"'])?.strip_suffix(['\'', '"'])?.to_owned())
            };
            inner.map_or(script.to_string(), |it| bare(it).unwrap_or_else(|| it.to_owned()))
        }
        None => args.iter().map(|arg| shell_quote(&arg.0)).collect::<Vec<_>>().join(" "),
    };
    let text = text.trim().replace("'\"'\"'", "'");
    text.chars().take(LONGEST).chain(text.chars().nth(LONGEST).map(|_| '…')).collect()
}

/// The local time of day, after the date unless that is today's.
pub fn clock_time(time: std::time::SystemTime) -> String {
    let zone = jiff::tz::TimeZone::system();
    let Ok(time) = jiff::Timestamp::try_from(time).map(|it| it.to_zoned(zone.clone())) else {
        return "?".to_owned();
    };
    let is_today = time.date() == jiff::Timestamp::now().to_zoned(zone).date();
    time.strftime(if is_today { "%H:%M:%S" } else { "%Y-%m-%d %H:%M:%S" }).to_string()
}

/// A duration in its largest whole unit.
pub fn age(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (unit, length) =
        TIME_UNITS.into_iter().find(|&(_, length)| seconds >= length).unwrap_or(("s", 1));
    format!("{}{unit}", seconds / length)
}

/// Reads a duration such as `90s` or `7d`; a bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, length) = TIME_UNITS
        .into_iter()
        .find_map(|(unit, length)| Some((text.strip_suffix(unit)?, length)))
        .unwrap_or((&text, 1));
    let seconds = number.trim_end().parse().ok().and_then(|n: u64| n.checked_mul(length));
    seconds
        .map(Duration::from_secs)
        .ok_or_else(|| "expected a whole number and one of s, m, h, d, w, as in 7d".to_owned())
}

/// Reads `512m`, `2G`, `1.5 GiB`, `100mb` or a number of bytes. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower
        .split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let unit = unit.trim_start().strip_suffix('b').unwrap_or(unit.trim_start());
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| unit == *prefix || !prefix.is_empty() && unit == format!("{prefix}i"));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let bytes = || {
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from(digits.checked_mul(1 << (10 * power?))? / scale).ok()
    };
    bytes().ok_or_else(|| "expected a size such as 512M, 2G or 1.5 GiB".to_owned())
}

/// Two lower-case digits for each byte.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_become_text() {
        assert_eq!(escape(b"a\x1b[2J\r\n\xff"), r"a\033[2J\r\n\377");
        assert_eq!(escape("\u{9b}x\u{202e}".as_bytes()), r"\302\233x\342\200\256");
        assert_eq!(escape("naïve 名".as_bytes()), "naïve 名");
        assert_eq!(escape_content(b"\ta\x07"), "\ta\\007");
    }

    #[test]
    fn names_are_quoted_as_git_does() {
        assert_eq!(git_quote(b"a b"), "a b");
        assert_eq!(git_quote(b"a\"b\\\t"), r#""a\"b\\\t""#);
    }

    #[test]
    fn words_are_quoted_for_the_shell() {
        assert_eq!(shell_quote("a/b.c"), "a/b.c");
        assert_eq!(shell_quote(""), "''");
        assert_eq!(shell_quote("it's $(x)"), r"'it'\''s $(x)'");
        assert_eq!(shell_quote("a\n'b"), r"$'a\n\'b'");
    }

    #[test]
    fn quantities() {
        assert_eq!(size(1023), "1023 B");
        assert_eq!(size(3 << 19), "1.5 MiB");
        assert_eq!(age(Duration::from_secs(7300)), "2h");
        assert_eq!(parse_duration("7 D"), Ok(Duration::from_secs(7 * 86_400)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("soon").is_err());
        assert!(parse_duration("99999999999999999w").is_err());
    }

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in
            ["2G", "2g", "2 GiB", "2gb", " 2Gi ", "2048m", "2.0G", "2147483648", "2147483648 B"]
        {
            assert_eq!(parse_size(text), Ok(2 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5k"), Ok(1536));
        for text in ["", "G", "-1G", "1,5G", "2 gigs", "1.2.3M", "2i", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
