//! `usrun image`, and the progress of a pull.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::Subcommand;
use serde::Serialize;
use usrun::image::{Image, Progress, PullOptions, Source};
use usrun::text::{self, display};
use usrun::{Context, Result, State};

use super::diagnostics::say;
use super::output::{Output, PLAIN};

const REDRAW_AFTER: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";
/// `sha256:` and as many digits as Docker shows.
const SHORT_ID: std::ops::Range<usize> = 7..19;

#[derive(Subcommand)]
pub(super) enum ImageAction {
    /// Fetch an image, or bring it up to date, and print its id
    Pull {
        /// A registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE
        #[arg(value_name = "REF")]
        source: Source,

        /// The most that it may take when unpacked [default: 32G]
        #[arg(long, value_name = "SIZE", value_parser = text::parse_size)]
        max_size: Option<u64>,
    },

    /// List the stored images
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    /// Remove stored images
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "REF")]
        sources: Vec<Source>,
    },
}

#[derive(Serialize)]
struct ImageJson<'a> {
    id: &'a str,
    names: &'a [String],
    size: u64,
    pulled: u64,
    rootfs: String,
}

pub(super) fn image(state: &State, action: ImageAction) -> Result<()> {
    match action {
        ImageAction::Pull { source, max_size } => pull(state, &absolute(source)?, max_size),
        ImageAction::List { json } => list(state, json),
        ImageAction::Rm { sources } => {
            sources.into_iter().try_for_each(|source| state.images().remove(&absolute(source)?))
        }
    }
}

fn absolute(mut source: Source) -> Result<Source> {
    if let Source::Local { path, .. } = &mut source {
        // An image can be removed after its source has been.
        *path = path.canonicalize().or_else(|_| std::path::absolute(&path)).at("find", &path)?;
    }
    Ok(source)
}

fn pull(state: &State, source: &Source, max_size: Option<u64>) -> Result<()> {
    let mut options = PullOptions::default();
    options.max_size = max_size.unwrap_or(options.max_size);
    let image = futures_executor::block_on(state.images().pull(source, &options, show_progress()))?;
    let mut output = Output::short();
    output.line(&[(PLAIN, &image.id)])?;
    output.finish()
}

fn list(state: &State, json: bool) -> Result<()> {
    let images = state.images().list()?;
    let mut output = Output::short();
    if json {
        return output.json(&Vec::from_iter(images.iter().map(as_json)));
    } else if images.is_empty() {
        say!("there are no images");
        return Ok(());
    }
    let mut rows = vec![["NAME", "ID", "AGE", "SIZE"].map(str::to_owned)];
    for (image, names) in &images {
        let id = display(image.id.get(SHORT_ID).unwrap_or_default());
        let age = text::age(image.pulled.elapsed().unwrap_or_default());
        let names = names.iter().map(display).chain(names.is_empty().then(|| "-".to_owned()));
        rows.extend(names.map(|name| [name, id.clone(), age.clone(), text::size(image.size)]));
    }
    output.table(&rows)?;
    output.finish()
}

fn as_json((image, names): &(Image, Vec<String>)) -> ImageJson<'_> {
    let pulled = image.pulled.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let rootfs = image.rootfs.to_string_lossy().into_owned();
    ImageJson { id: &image.id, names, size: image.size, pulled, rootfs }
}

/// Shows a pull on standard error: a line for each step, which on a terminal counts up.
pub(super) fn show_progress() -> impl FnMut(Progress) + Send {
    let mut meter = Meter { is_terminal: std::io::stderr().is_terminal(), last: None };
    move |progress| meter.show(progress)
}

struct Meter {
    is_terminal: bool,
    /// The step that was last shown, and when.
    last: Option<((usize, bool), Instant)>,
}

impl Meter {
    fn show(&mut self, Progress { layer, layers, is_unpacking, done, total, .. }: Progress) {
        let step = (layer, is_unpacking);
        let is_due = |(last, time): (_, Instant)| {
            last != step || self.is_terminal && time.elapsed() > REDRAW_AFTER
        };
        if !self.last.is_none_or(is_due) {
            return;
        }
        self.last = Some((step, Instant::now()));
        let verb = if is_unpacking { "unpacking" } else { "downloading" };
        let line = format!("{verb} layer {layer} of {layers}, {}", text::size(total));
        if self.is_terminal {
            let percent = done.min(total).saturating_mul(100) / total.max(1);
            _ = write!(std::io::stderr(), "{ERASE_LINE}usrun: {line}: {percent}%");
        } else {
            say!("{line}");
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_terminal && self.last.is_some() {
            _ = write!(std::io::stderr(), "{ERASE_LINE}");
        }
    }
}
