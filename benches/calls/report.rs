//! The ratios as a table, as a chart, and against a saved baseline.
//!
//! criterion owns the arguments, so `scripts/bench` passes its options as variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::common::Result;

/// Ratios vary by about a third between runs on a shared machine.
const TOLERANCE: f64 = 1.5;

/// Median microseconds for one operation.
pub struct Row {
    pub name: &'static str,
    pub native: f64,
    pub sandboxed: f64,
}

impl Row {
    fn ratio(&self) -> f64 {
        self.sandboxed / self.native
    }
}

pub fn deliver(rows: &[Row]) -> Result<()> {
    println!("| Operation | Native, µs | usrun, µs | Ratio |\n|---|--:|--:|--:|");
    for row @ Row { name, native, sandboxed } in rows {
        println!("| {name} | {native:.1} | {sandboxed:.1} | {:.2} |", row.ratio());
    }
    let option = |name| std::env::var_os(name).map(PathBuf::from);
    let usual = || Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("overhead.svg");
    let chart = option("USRUN_BENCH_CHART").unwrap_or_else(usual);
    if !rows.is_empty() {
        draw(rows, &chart)?;
        println!("\nThe chart is {}", chart.display());
    }
    let verdict = option("USRUN_BENCH_CHECK").map_or(Ok(()), |baseline| check(rows, &baseline));
    if let Some(path) = option("USRUN_BENCH_SAVE") {
        let ratios: BTreeMap<_, _> = rows.iter().map(|row| (row.name, row.ratio())).collect();
        std::fs::write(path, serde_json::to_string_pretty(&ratios)?)?;
    }
    verdict
}

fn check(rows: &[Row], baseline: &Path) -> Result<()> {
    let explain = |error: &dyn std::fmt::Display| format!("{}: {error}", baseline.display());
    let text = std::fs::read(baseline).map_err(|error| explain(&error))?;
    let saved: BTreeMap<String, f64> = serde_json::from_slice(&text).map_err(|e| explain(&e))?;
    let pairs: Vec<_> = rows.iter().filter_map(|row| Some((row, *saved.get(row.name)?))).collect();
    let worse: Vec<String> = (pairs.iter())
        .filter(|(row, before)| row.ratio() > before * TOLERANCE)
        .map(|(row, before)| format!("{} from {before:.2} to {:.2}", row.name, row.ratio()))
        .collect();
    match (pairs.is_empty(), worse.is_empty()) {
        (true, _) => Err(explain(&"it has none of the operations that were measured").into()),
        (_, true) => Ok(()),
        _ => Err(format!("slower than the baseline: {}", worse.join(", ")).into()),
    }
}

fn draw(rows: &[Row], path: &Path) -> Result<()> {
    let count = i32::try_from(rows.len())?;
    let area = SVGBackend::new(path, (720, 70 + 22 * count.unsigned_abs())).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = rows.iter().map(Row::ratio).fold(1.0, f64::max) * 1.1;
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .margin_left(160)
        .x_label_area_size(40)
        .build_cartesian_2d(0.0..widest, 0..4 * count)?;
    let font = || TextStyle::from(("sans-serif", 16));
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh().label_style(font()).x_desc("Time as a multiple of native").draw()?;
    for (row, level) in rows.iter().zip((0..count).rev().map(|index| 4 * index + 2)) {
        let corners = [(0.0, level - 1), (row.ratio(), level + 1)];
        chart.plotting_area().draw(&Rectangle::new(corners, RGBColor(48, 104, 176).filled()))?;
        let label = |text: &str, ratio, side, gap| {
            let (x, y) = chart.backend_coord(&(ratio, level));
            area.draw_text(text, &font().pos(Pos::new(side, VPos::Center)), (x + gap, y))
        };
        label(row.name, 0.0, HPos::Right, -6)?;
        label(&format!("{:.1}", row.ratio()), row.ratio(), HPos::Left, 6)?;
    }
    Ok(area.present()?)
}
