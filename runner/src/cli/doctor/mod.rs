//! `usrun doctor`: what this host offers, and live checks of usrun's claims on it.

mod claims;
mod host;
mod probe;

use std::io::Write;

use serde::Serialize;
use usrun::{Context, Result};

pub(super) use self::probe::{Probe, attempt};
use super::{EXIT_FAILED, EXIT_INCOMPLETE};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// usrun works without it, at the cost that the detail names.
    Missing,
    /// The decoy could not be reached even without usrun, so the check shows nothing.
    Untested,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    section: &'static str,
    name: &'static str,
    status: Status,
    detail: String,
}

pub(super) fn doctor(json: bool) -> Result<u8> {
    let scratch = claims::Scratch::new()?;
    let mut findings = host::findings(&scratch);
    let has_failed = |findings: &[Finding]| findings.iter().any(|one| one.status == Status::Failed);
    let can_run = !has_failed(&findings);
    if can_run {
        findings.extend(claims::findings(&scratch)?);
    }
    let text = if json {
        serde_json::to_string_pretty(&findings).to("write JSON")? + "\n"
    } else {
        table(&findings)
    };
    std::io::stdout().write_all(text.as_bytes()).to("print the findings")?;
    Ok(match (can_run, has_failed(&findings)) {
        (false, _) => EXIT_FAILED,
        (true, true) => EXIT_INCOMPLETE,
        (true, false) => 0,
    })
}

fn table(findings: &[Finding]) -> String {
    let line = |Finding { name, status, detail, .. }: &Finding| {
        let status = match status {
            Status::Ok => "ok",
            Status::Missing => "missing",
            Status::Untested => "untested",
            Status::Failed => "FAILED",
        };
        format!("  {status:<8}  {name:<13}  {detail}\n")
    };
    let sections = findings.chunk_by(|one, next| one.section == next.section);
    sections
        .map(|all| format!("{}:\n{}", all[0].section, all.iter().map(line).collect::<String>()))
        .collect()
}
