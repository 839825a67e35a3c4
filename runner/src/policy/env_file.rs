//! `--env-file`: variables in the format of `docker run --env-file`.

use std::path::Path;

use super::{Place, file, syntax};
use crate::error::{Error, Result};
use crate::spec::{Assignment, Setting, Spec};
use crate::state::State;
use crate::text::display;

/// The variables that the file at `path` sets or passes.
pub fn read_env_file(state: &State, place: &Place, path: &Path) -> Result<Spec> {
    let path = place.expand(path, &place.folder);
    let name = display(&path);
    if let Some(link) =
        vfs::view::Route::to(&path).links.iter().find(|it| state.may_be_a_guests(it))
    {
        return Err(Error::BadOption(format!(
            "{name} leads through the symlink {}, which a command may have left there; \
             if you mean that, name its target",
            display(link)
        )));
    }
    parse(&syntax::to_text(&file::read_bounded(&path, "read the variables in")?, &name)?, &name)
}

/// A value is the rest of its line, quotes and spaces included. The errors repeat none.
fn parse(text: &str, file: &str) -> Result<Spec> {
    let mut spec = Spec::default();
    for (number, line) in (1..).zip(text.lines().map(str::trim_start)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let origin = format!("{file}:{number}");
        let (name, value) =
            line.split_once('=').map_or((line.trim_end(), None), |it| (it.0, Some(it.1)));
        let problem = if name.is_empty() {
            "there is no name before the ="
        } else if name.starts_with("export ") {
            "this is no shell script; leave `export` out, and any quotes around the value"
        } else if name.contains(char::is_whitespace) {
            "a name cannot have a space; write NAME=VALUE, with the value on one line"
        } else if line.contains('\0') {
            "a variable cannot hold a NUL character"
        } else {
            let set = |value| Setting::SetEnv(Assignment::new(name, value));
            spec.add(value.map_or_else(|| Setting::PassEnv(name.into()), set), origin);
            continue;
        };
        return Err(Error::BadOption(format!("{origin}: {problem}")));
    }
    Ok(spec)
}
