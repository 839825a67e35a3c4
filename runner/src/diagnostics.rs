//! The `tracing` subscriber that `USRUN_LOG` controls.

use std::io::Write;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

/// Sends this process's `tracing` events to what `writer` returns: warnings, or what `USRUN_LOG`
/// selects, as in `debug` or `warn,usrun_vfs=trace`. An earlier subscriber stays in place.
pub fn init_diagnostics<W: Write + 'static>(writer: fn() -> W) {
    let warnings = || Targets::new().with_default(LevelFilter::WARN);
    let filter = match std::env::var("USRUN_LOG") {
        Ok(setting) if !setting.is_empty() => setting.parse().unwrap_or_else(|error| {
            _ = writer().write_all(format!("usrun: ignoring USRUN_LOG: {error}\n").as_bytes());
            warnings()
        }),
        _ => warnings(),
    };
    let format = tracing_subscriber::fmt::layer()
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .log_internal_errors(false)
        .with_writer(writer);
    let subscriber = tracing_subscriber::registry().with(filter).with(format);
    _ = tracing::subscriber::set_global_default(subscriber);
}
