//! `usrun syscalls`: the sentry's table.

use serde::Serialize;

use super::output::Output;
use crate::error::Result;

#[derive(Serialize)]
struct RowJson<'a> {
    name: &'a str,
    number: i32,
    route: &'a str,
    reason: &'a str,
    gaps: Option<&'a str>,
}

pub(super) fn syscalls(json: bool) -> Result<()> {
    let mut rows: Vec<RowJson> = (sentry::table::rows().iter())
        .map(|row| RowJson {
            name: row.name(),
            number: row.number(),
            route: row.route().name(),
            reason: row.reason,
            gaps: row.gaps,
        })
        .collect();
    rows.sort_by_key(|row| row.number);
    let mut output = Output::short();
    if json {
        return output.json(&rows);
    }
    let mut table = vec![["NR", "NAME", "ROUTE", "REASON"].map(str::to_owned)];
    table.extend(rows.iter().map(|row| {
        let gaps = row.gaps.map(|gaps| format!(" (gaps: {gaps})")).unwrap_or_default();
        [row.number.to_string(), row.name.into(), row.route.into(), format!("{}{gaps}", row.reason)]
    }));
    output.table(&table)?;
    output.finish()
}
