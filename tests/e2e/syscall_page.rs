//! `docs/syscalls.md` is made from the table. `USRUN_UPDATE_DOCS=1` rewrites it.

use serde_json::Value;

use crate::harness::{Host, User};

const INTRODUCTION: &str = "# Syscalls

This page is made from the sentry's table, which `usrun syscalls [--json]` also prints. A number
without a row gets ENOSYS. Only *pass* and *checked* rows can reach the host kernel; see
[architecture.md](architecture.md#routes).
";

fn page(rows: &[Value]) -> String {
    let text = |row: &Value, key| row[key].as_str().unwrap_or_default().to_owned();
    let mut page = INTRODUCTION.to_owned();
    for route in ["pass", "checked", "served", "refused"] {
        let rows: Vec<_> = rows.iter().filter(|row| row["route"] == route).collect();
        page += &format!("\n## {route}: {}\n\n| Syscalls | Why |\n|---|---|\n", rows.len());
        let mut reasons: Vec<(String, Vec<String>)> = Vec::new();
        for row in rows {
            let (reason, name) = (text(row, "reason"), format!("`{}`", text(row, "name")));
            match reasons.iter_mut().find(|(known, _)| *known == reason) {
                Some((_, names)) => names.push(name),
                None => reasons.push((reason, vec![name])),
            }
        }
        page.extend(
            reasons.iter().map(|(reason, names)| format!("| {} | {reason} |\n", names.join(" "))),
        );
    }
    page += "\n## Known gaps\n\n| Syscall | Gap |\n|---|---|\n";
    let with_gaps = rows.iter().filter(|row| row["gaps"].is_string());
    page.extend(
        with_gaps.map(|row| format!("| `{}` | {} |\n", text(row, "name"), text(row, "gaps"))),
    );
    page
}

#[test]
fn the_page_is_current() {
    let table = Host::new(User::Invoking).usrun(&["syscalls", "--json"]).ok();
    let expected = page(&serde_json::from_str::<Vec<Value>>(&table).unwrap());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/syscalls.md");
    if std::env::var_os("USRUN_UPDATE_DOCS").is_some() {
        std::fs::write(path, &expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == expected,
        "run this test with USRUN_UPDATE_DOCS=1"
    );
}
