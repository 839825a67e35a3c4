//! `usrun syscalls`: the sentry's table.

use usrun::Result;

use super::output::Output;

pub(super) fn syscalls(json: bool) -> Result<()> {
    let rows = usrun::syscalls();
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
