//! Draws the review: the changes on the left, the current one's diff on the right.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph};
use usrun::changes::LineKind;
use usrun::text::count;

use super::picker::{Item, Picker};

const KEYS: &str = " ↑↓ file  space pick  a all/none  PgUp PgDn ←→ scroll  c commit  q quit";

pub(super) fn draw(frame: &mut Frame, picker: &mut Picker, overlay: &str) {
    let [panes, footer] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let [list, detail] =
        Layout::horizontal([Constraint::Percentage(35), Constraint::Fill(1)]).areas(panes);
    draw_list(frame, list, picker, overlay);
    draw_detail(frame, detail, picker);
    let question = format!(" Commit {} to the host? y/n", count(picker.picked_changes(), "change"));
    frame.render_widget(
        if picker.is_confirming { question.bold().yellow() } else { KEYS.dim() },
        footer,
    );
}

fn draw_list(frame: &mut Frame, area: Rect, picker: &Picker, overlay: &str) {
    let picked = picker.items.iter().filter(|item| item.is_picked).count();
    let all = picker.items.iter().filter(|item| !item.is_checkpoint()).count();
    let block = Block::bordered()
        .title(format!(" {overlay} ").bold())
        .title_bottom(format!(" {picked} of {all} picked "));
    let inner = block.inner(area);
    let height = usize::from(inner.height);
    let first =
        picker.current.saturating_sub(height / 2).min(picker.items.len().saturating_sub(height));
    let lines = picker.items.iter().enumerate().skip(first).take(height).map(|(index, item)| {
        let line = list_line(item, inner.width.into());
        if index == picker.current { line.reversed() } else { line }
    });
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(block), area);
}

fn list_line(item: &Item, width: usize) -> Line<'static> {
    let letter = match item.letter {
        "A" => item.letter.green(),
        "D" => item.letter.red(),
        "R" => item.letter.cyan(),
        "+" | "@" => item.letter.dim(),
        _ => item.letter.yellow(),
    };
    let (tick, alarm) = (
        if item.is_checkpoint() {
            "    "
        } else if item.is_picked {
            "[x] "
        } else {
            "[ ] "
        },
        if item.warning.is_some() { "!" } else { " " },
    );
    // A path's end says more than its start.
    let excess = (item.title.chars().count() + tick.len() + 2).saturating_sub(width);
    let title = match excess {
        1.. if !matches!(item.letter, "+" | "@") => {
            std::iter::once('…').chain(item.title.chars().skip(excess + 1)).collect()
        }
        _ => item.title.clone(),
    };
    Line::from(vec![Span::raw(tick), letter, alarm.red().bold(), Span::raw(title)])
}

fn draw_detail(frame: &mut Frame, area: Rect, picker: &mut Picker) {
    let item = &picker.items[picker.current];
    let mut block = Block::bordered().title(format!(" {} ", item.title).bold());
    if let Some(warning) = &item.warning {
        block = block.title_bottom(format!(" {warning} ").red().bold());
    }
    picker.page = usize::from(block.inner(area).height).max(1);
    if picker.detail.len() > picker.page {
        let last = (picker.top + picker.page).min(picker.detail.len());
        block = block
            .title_bottom(Line::from(format!(" {last}/{} ", picker.detail.len())).right_aligned());
    }
    let lines = picker.detail.iter().skip(picker.top).take(picker.page).map(|(kind, text)| {
        let style = match kind {
            LineKind::Header => Style::new().bold(),
            LineKind::Hunk => Style::new().cyan(),
            LineKind::Removed => Style::new().red(),
            LineKind::Added => Style::new().green(),
            LineKind::Context | LineKind::Other => Style::new(),
        };
        let mut line = Line::styled(&**text, style);
        // Code pushed past the edge must not go unnoticed.
        if line.width() > usize::from(picker.left) + usize::from(area.width.saturating_sub(2)) {
            line = line.underlined();
        }
        line
    });
    let text = Paragraph::new(lines.collect::<Vec<_>>()).scroll((0, picker.left));
    frame.render_widget(text.block(block), area);
}
