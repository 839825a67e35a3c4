//! Reads policy files, with those that they extend, and says what is wrong with them by line.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::field::{Document, Field};
use super::{Place, syntax};
use crate::error::{Context, Error, Result};
use crate::spec::{FILE_VERSION, Shape};
use crate::text::display;

const MAX_SIZE: u64 = 1 << 20;
/// The most files that one policy may be made of.
const MAX_FILES: usize = 64;
/// How alike a misspelt key and its suggestion are at least, from 0 to 1.
const MIN_SIMILARITY: f64 = 0.75;

/// Reads files, and keeps what it has read.
pub(super) struct Reader<'a> {
    place: &'a Place,
    /// Each file with the very bytes that were parsed.
    pub(super) files: Vec<(PathBuf, Vec<u8>)>,
    /// The files being read, each extended by the one before.
    chain: Vec<PathBuf>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(place: &'a Place) -> Self {
        Reader { place, files: Vec::new(), chain: Vec::new() }
    }

    /// The file's policy on top of those that it extends.
    pub(super) fn read(&mut self, path: &Path) -> Result<Document> {
        let is_profile = path.parent().is_some_and(|folder| {
            self.place.settings().is_some_and(|settings| folder == settings.join("profiles"))
        });
        let real = vfs::view::resolve(path);
        if self.chain.contains(&real) {
            return Err(Error::BadOption(format!("{} extends itself", display(path))));
        } else if self.files.len() >= MAX_FILES {
            return Err(Error::BadOption(format!("a policy may have {MAX_FILES} files at most")));
        }
        let bytes = read_bounded(path, "read the policy")?;
        let own = parse(&bytes, &display(path), is_profile)?;
        self.files.push((path.to_owned(), bytes));

        let mut document = Document::default();
        let folder = real.parent().unwrap_or(&real).to_owned();
        self.chain.push(real);
        for (base, origin) in &own.extends {
            let base = self.read(&self.place.expand(base, &folder));
            let explain = |error| Error::BadOption(format!("{error}\n  (extended at {origin})"));
            document.extend(base.map_err(explain)?);
        }
        self.chain.pop();
        document.extend(own);
        Ok(document)
    }
}

pub(super) fn read_bounded(path: &Path, action: &'static str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path).at(action, path)?.take(MAX_SIZE + 1);
    file.read_to_end(&mut bytes).at(action, path)?;
    match file.limit() {
        0 => {
            Err(Error::BadOption(format!("{} is over 1 MiB: is it the right file?", display(path))))
        }
        _ => Ok(bytes),
    }
}

/// One file's own settings. The error names every fault, a line each.
pub(super) fn parse(bytes: &[u8], name: &str, is_profile: bool) -> Result<Document> {
    let text = syntax::to_text(bytes, name)?;
    let mut parser =
        Parser { text: &text, name, is_profile, document: Document::default(), faults: Vec::new() };
    parser.top_level(&syntax::parse(&text, name)?);
    parser.faults.sort();
    let faults: Vec<String> = (parser.faults.iter())
        .map(|(line, fault)| format!("{name}:{line}: {}", display(fault)))
        .collect();
    if faults.is_empty() { Ok(parser.document) } else { Err(Error::BadOption(faults.join("\n"))) }
}

struct Parser<'a> {
    text: &'a str,
    name: &'a str,
    is_profile: bool,
    document: Document,
    faults: Vec<(usize, String)>,
}

impl Parser<'_> {
    fn line(&self, span: &Range<usize>) -> usize {
        syntax::line_at(self.text.as_bytes(), span.start)
    }

    fn fault(&mut self, span: Range<usize>, message: String) {
        self.faults.push((self.line(&span), message));
    }

    fn keys(&self) -> impl Iterator<Item = Field> + use<> {
        Field::all(self.is_profile)
    }

    fn top_level(&mut self, table: &DeTable) {
        // A newer format's keys would only be reported as misspelt.
        if let Some(version) = table.get("version")
            && let Some(newer) = scalar(version.get_ref()).and_then(|text| text.parse().ok())
            && FILE_VERSION < newer
        {
            let message =
                format!("format {newer} needs a newer usrun; this one reads {FILE_VERSION}");
            return self.fault(version.span(), message);
        }
        self.section("", table);
    }

    fn section(&mut self, section: &str, table: &DeTable) {
        for (name, value) in table {
            let span = name.span();
            let name = &**name.get_ref();
            let key =
                self.keys().find(|key| (key.row().section, key.row().name) == (section, name));
            let is_section = section.is_empty() && self.keys().any(|key| key.row().section == name);
            match (key, value.get_ref()) {
                (Some(key), _) => self.setting(key, value),
                (None, DeValue::Table(inner)) if is_section && !name.is_empty() => {
                    self.section(name, inner)
                }
                (None, other) => self.fault(span, self.unknown(section, name, other.is_table())),
            }
        }
    }

    fn unknown(&self, section: &str, name: &str, is_table: bool) -> String {
        let written = name.to_ascii_lowercase().replace('-', "_");
        let similarity = |known: &str| strsim::jaro_winkler(&written, &known.replace('-', "_"));
        let is_heading = section.is_empty() && is_table;
        let scored = self.keys().map(|key| match key.row() {
            row if is_heading && !row.section.is_empty() => {
                (similarity(row.section), format!("[{}]", row.section))
            }
            row => {
                let score = similarity(row.name).max(row.flag.map_or(0.0, similarity));
                match row.section {
                    own if own == section => (score + 0.01, format!("`{}`", row.name)),
                    "" => (score, format!("`{}` above the first section", row.name)),
                    other => (score, format!("`{}` under [{other}]", row.name)),
                }
            }
        });
        let what = match section {
            "" if is_heading => format!("unknown section [{name}]"),
            "" => format!("unknown key `{name}`"),
            _ => format!("unknown key `{name}` under [{section}]"),
        };
        match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
            Some((score, meant)) if score >= MIN_SIMILARITY => {
                format!("{what}; did you mean {meant}?")
            }
            _ => {
                let rows = self.keys().map(Field::row);
                let mut known: Vec<&str> = rows
                    .filter(|row| section.is_empty() || row.section == section)
                    .map(|row| if row.section == section { row.name } else { row.section })
                    .collect();
                known.dedup();
                format!("{what}; expected one of {}", known.join(", "))
            }
        }
    }

    fn setting(&mut self, key: Field, value: &Spanned<DeValue>) {
        match (key.row().shape, value.get_ref()) {
            (Shape::List, DeValue::Array(items)) => {
                items.iter().for_each(|item| self.value(key, None, item))
            }
            (Shape::Table, DeValue::Table(table)) => {
                for (name, item) in table {
                    match name.get_ref() {
                        text if text.is_empty() || text.contains(['=', '\0']) => {
                            self.fault(name.span(), format!("{text:?} cannot be a name"))
                        }
                        text => self.value(key, Some(text), item),
                    }
                }
            }
            (Shape::Table, _) => {
                let message =
                    format!("{} takes a table: {{ NAME = \"value\" }}", key.row().full_name());
                self.fault(value.span(), message)
            }
            _ => self.value(key, None, value),
        }
    }

    fn value(&mut self, key: Field, name: Option<&str>, value: &Spanned<DeValue>) {
        let origin = format!("{}:{}", self.name, self.line(&value.span()));
        let added = match scalar(value.get_ref()) {
            Some(text) => self.document.add(key, name, &text, origin),
            None => Err(format!("expected one value, not this {}", value.get_ref().type_str())),
        };
        if let Err(problem) = added {
            self.fault(value.span(), format!("{}: {problem}", key.row().full_name()));
        }
    }
}

/// A value as a flag would spell it, so that `8080` and `"8080"` are the same.
fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(switch) => Some(switch.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
