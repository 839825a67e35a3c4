//! The `tracing` subscriber that `USRUN_LOG` controls.

use std::fmt;
use std::io::Write;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry;
use tracing_subscriber::registry::LookupSpan;

/// Sends this process's `tracing` events to what `writer` returns: warnings, or what `USRUN_LOG`
/// selects, as in `debug` or `warn,usrun_vfs=trace`. An earlier subscriber stays in place.
pub fn init_diagnostics<W: Write + 'static>(writer: fn() -> W) {
    let warnings = || Targets::new().with_default(LevelFilter::WARN);
    let format = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(writer);
    let filter = match std::env::var("USRUN_LOG") {
        Ok(setting) if !setting.is_empty() => setting.parse().unwrap_or_else(|error| {
            _ = writer().write_all(format!("usrun: ignoring USRUN_LOG: {error}\n").as_bytes());
            warnings()
        }),
        _ => {
            let subscriber = registry().with(warnings()).with(format.event_format(ForUser));
            return drop(tracing::subscriber::set_global_default(subscriber));
        }
    };
    let format = format.with_timer(tracing_subscriber::fmt::time::uptime());
    _ = tracing::subscriber::set_global_default(registry().with(filter).with(format));
}

/// Writes a warning as usrun's other messages are written, without a time or a module.
struct ForUser;

impl<S, N> FormatEvent<S, N> for ForUser
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut to: Writer,
        event: &Event,
    ) -> fmt::Result {
        let is_error = *event.metadata().level() == Level::ERROR;
        write!(to, "usrun: {}: ", if is_error { "error" } else { "warning" })?;
        context.format_fields(to.by_ref(), event)?;
        writeln!(to)
    }
}
