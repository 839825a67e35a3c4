//! What a policy file can hold: the settings of a [`Spec`], and a few keys about the file itself.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::spec::{Key, Row, Shape, Spec, Syntax, Value};

/// The content of a policy file.
#[derive(Default)]
pub(super) struct Document {
    /// The files that it extends, each with the line that names it.
    pub(super) extends: Vec<(PathBuf, String)>,
    pub(super) spec: Spec,
    pub(super) profile: ProfileSection,
}

/// A profile's `[profile]` section: how it adapts to the user's machine.
#[derive(Default)]
pub(super) struct ProfileSection {
    /// What goes ahead of the own arguments of the command with the profile's name.
    pub(super) arguments: Vec<String>,
    /// Variables that move a path, each with the usual path.
    pub(super) moved: BTreeMap<String, String>,
    /// Variables, and settings as `FILE#KEY.KEY`, that hold the URL of another server, each with
    /// the usual host.
    pub(super) endpoints: BTreeMap<String, String>,
    /// The same, for a server that the program may use besides the usual one.
    pub(super) other_endpoints: BTreeMap<String, String>,
    /// Variables of secrets, each with a script that prints the value if it is unset.
    pub(super) secret_scripts: BTreeMap<String, String>,
    /// JSON files, each with entries that it gets in the sandbox.
    pub(super) presets: BTreeMap<String, String>,
    /// Settings as `FILE#KEY.KEY` that hold the program's name for the working folder.
    pub(super) folder_names: Vec<String>,
    /// The ports on which the program waits for a browser during a login.
    pub(super) login_ports: Vec<String>,
    /// Folders that hold the conversations of all projects together.
    pub(super) shared_history: Vec<String>,
    pub(super) registry_commands: Vec<String>,
    pub(super) registry_scripts: Vec<String>,
    pub(super) registry_files: Vec<String>,
    pub(super) registry_variables: Vec<String>,
    /// The words that mark a line of those commands' output or files as naming a registry.
    pub(super) registry_lines: Vec<String>,
}

/// A key of a policy file.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Version,
    Extends,
    Setting(Key),
    ProfileList(&'static str, Syntax, fn(&mut ProfileSection) -> &mut Vec<String>),
    ProfileTable(&'static str, fn(&mut ProfileSection) -> &mut BTreeMap<String, String>),
}

const PROFILE_FIELDS: [Field; 14] = [
    Field::ProfileList("arguments", Syntax::Text, |own| &mut own.arguments),
    Field::ProfileTable("moved", |own| &mut own.moved),
    Field::ProfileTable("endpoints", |own| &mut own.endpoints),
    Field::ProfileTable("other_endpoints", |own| &mut own.other_endpoints),
    Field::ProfileTable("secret_scripts", |own| &mut own.secret_scripts),
    Field::ProfileTable("presets", |own| &mut own.presets),
    Field::ProfileList("folder_names", Syntax::Text, |own| &mut own.folder_names),
    Field::ProfileList("login_ports", Syntax::Text, |own| &mut own.login_ports),
    Field::ProfileList("registry_scripts", Syntax::Text, |own| &mut own.registry_scripts),
    Field::ProfileList("shared_history", Syntax::Path, |own| &mut own.shared_history),
    Field::ProfileList("registry_commands", Syntax::Text, |own| &mut own.registry_commands),
    Field::ProfileList("registry_files", Syntax::Path, |own| &mut own.registry_files),
    Field::ProfileList("registry_variables", Syntax::Variable, |own| &mut own.registry_variables),
    Field::ProfileList("registry_lines", Syntax::Text, |own| &mut own.registry_lines),
];

impl Field {
    /// Every key that a profile, or any other policy file, may hold.
    pub(super) fn all(is_profile: bool) -> impl Iterator<Item = Field> {
        let settings = Key::ALL.iter().copied().map(Field::Setting);
        let for_profiles = PROFILE_FIELDS.into_iter().filter(move |_| is_profile);
        [Field::Version, Field::Extends].into_iter().chain(settings).chain(for_profiles)
    }

    pub(super) fn row(self) -> Row {
        let row = |section, name, shape, syntax| Row { section, name, flag: None, shape, syntax };
        match self {
            Field::Version => row("", "version", Shape::Single, Syntax::Bare),
            Field::Extends => row("", "extends", Shape::List, Syntax::Path),
            Field::Setting(key) => key.row(),
            Field::ProfileList(name, syntax, _) => row("profile", name, Shape::List, syntax),
            Field::ProfileTable(name, _) => row("profile", name, Shape::Table, Syntax::Text),
        }
    }
}

impl Document {
    /// Adds one value, or says what is wrong with it. `name` is that of a table's entry.
    pub(super) fn add(
        &mut self,
        field: Field,
        name: Option<&str>,
        text: &str,
        origin: String,
    ) -> Result<(), String> {
        let text = normalize(field.row().syntax, text)?;
        match field {
            Field::Version => _ = u32::read(text.as_ref())?,
            Field::Extends if self.extends.iter().any(|(path, _)| *path == *text) => {}
            Field::Extends => self.extends.push((text.into(), origin)),
            Field::Setting(key) => {
                let text = name.map_or(text.clone(), |name| format!("{name}={text}"));
                self.spec.add(key.read(text.as_ref())?, origin);
            }
            Field::ProfileList(_, _, list) => list(&mut self.profile).push(text),
            Field::ProfileTable(_, table) => {
                table(&mut self.profile).extend(name.map(|name| (name.to_owned(), text)));
            }
        }
        Ok(())
    }

    /// Puts the settings and the `[profile]` section of `layer` on top.
    pub(super) fn extend(&mut self, mut layer: Document) {
        self.spec.extend(layer.spec);
        for field in PROFILE_FIELDS {
            match field {
                Field::ProfileList(_, _, list) => {
                    list(&mut self.profile).append(list(&mut layer.profile));
                }
                Field::ProfileTable(_, table) => {
                    table(&mut self.profile).append(table(&mut layer.profile));
                }
                Field::Version | Field::Extends | Field::Setting(_) => {}
            }
        }
    }
}

/// Handles what a shell does for a flag: `$HOME` becomes `~`, and any other variable is an error.
fn normalize(syntax: Syntax, text: &str) -> Result<String, &'static str> {
    let first_name = text.split('/').next().unwrap_or_default();
    match syntax {
        _ if text.contains('\0') => Err("a value cannot hold a NUL character"),
        Syntax::Path if text.is_empty() => Err("expected a path"),
        Syntax::Path if matches!(first_name, "$HOME" | "${HOME}") => {
            Ok(text.replacen(first_name, "~", 1))
        }
        Syntax::Path if text.starts_with('$') => {
            Err("variables are not expanded; write the path, with ~ for the home folder")
        }
        Syntax::Variable => match text.trim() {
            name if name.is_empty() || name.contains(['=', '$', ' ']) => {
                Err("expected a variable's name alone; env.set gives one a value")
            }
            name => Ok(name.to_owned()),
        },
        Syntax::Bare | Syntax::Text | Syntax::Path => Ok(text.to_owned()),
    }
}
