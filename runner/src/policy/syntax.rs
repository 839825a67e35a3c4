//! Reads TOML as editors save it, and names the usual causes of a syntax error.

use toml::de::DeTable;

use crate::error::{Error, Result};
use crate::text::display;

/// The text of a TOML file, read by the same rules as a policy file and checked for syntax. An
/// error starts with `name` and the line, and never quotes that line, which may hold a credential.
pub fn toml_text(bytes: &[u8], name: &str) -> Result<String> {
    let text = to_text(bytes, name)?;
    parse(&text, name)?;
    Ok(text)
}

pub(super) fn to_text(bytes: &[u8], name: &str) -> Result<String> {
    decode(bytes).map_err(|line| {
        Error::BadOption(format!("{name}:{line}: this is not UTF-8; save the file as UTF-8"))
    })
}

pub(super) fn parse<'a>(text: &'a str, name: &str) -> Result<DeTable<'a>> {
    DeTable::parse(text).map(toml::Spanned::into_inner).map_err(|error| {
        let number = line_at(text.as_bytes(), error.span().unwrap_or_default().start);
        let hint = hint(text.lines().nth(number - 1).unwrap_or_default());
        let problem = display(error.message());
        Error::BadOption(format!("{name}:{number}: not valid TOML: {problem}{hint}"))
    })
}

/// What a word processor, a web page or a chat leaves in a line that was copied from it.
fn hint(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "; replace the curly quotes with straight ones"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "; replace the no-break space with a plain one"
    } else if line.trim_start().starts_with("```") {
        "; remove the lines of Markdown's code fence"
    } else {
        ""
    }
}

/// The number of the line that holds the byte at `offset`.
pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// The text as editors save it, with plain line ends; or the line where it stops being text.
fn decode(bytes: &[u8]) -> Result<String, usize> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty()).ok_or(1_usize)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map_err(|error| line_at(bytes, error.valid_up_to()))?.to_owned(),
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
