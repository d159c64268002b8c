//! Text for people: lines, tables and units.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::{Cell, CellAlignment, Color, ContentArrangement, LineStyle, Table, TableStyle};

use super::status::Status;

const WIDTH: u16 = 100;

static STDOUT_IS_JSON: AtomicBool = AtomicBool::new(false);
static UNWRITTEN: Mutex<Option<io::Error>> = Mutex::new(None);
static SILENT: AtomicBool = AtomicBool::new(false);

/// Like `println!`, but on stderr under `--json`, and a closed pipe is no panic.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => { $crate::report::output::line(format_args!($($text)*)) };
}

pub fn line(text: fmt::Arguments) {
    match (SILENT.load(Ordering::Relaxed), STDOUT_IS_JSON.load(Ordering::Relaxed)) {
        (true, _) => {}
        (_, true) => aside(text),
        _ => {
            if let Some(error) = lost(writeln!(io::stdout(), "{text}")) {
                UNWRITTEN.lock().unwrap().get_or_insert(error);
            }
        }
    }
}

/// Writes a line on stderr.
pub fn aside(text: impl fmt::Display) {
    writeln!(io::stderr(), "{text}").ok();
}

pub fn keep_stdout_for_json() {
    STDOUT_IS_JSON.store(true, Ordering::Relaxed);
}

/// Prints the run's one JSON object, if `--json` was given. It exits 2 if any output was lost.
pub fn finish(report: &impl serde::Serialize) {
    if STDOUT_IS_JSON.load(Ordering::Relaxed) {
        require_written(writeln!(io::stdout(), "{}", serde_json::json!(report)));
    }
    require_written(UNWRITTEN.lock().unwrap().take().map_or(Ok(()), Err));
}

/// Exits 2 if this write to stdout failed.
pub fn require_written(written: io::Result<()>) {
    if let Some(error) = lost(written) {
        aside(format_args!("invalid: the report cannot be written to stdout: {error}"));
        std::process::exit(Status::Invalid.code().into());
    }
}

/// A reader may stop reading, but a report lost to a full disk must not end well.
fn lost(written: io::Result<()>) -> Option<io::Error> {
    written.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

/// Runs `work` without printing.
pub fn silently<T>(work: impl FnOnce() -> T) -> T {
    let was = SILENT.swap(true, Ordering::Relaxed);
    let result = work();
    SILENT.store(was, Ordering::Relaxed);
    result
}

/// Prints a table of at most 100 columns. A heading that starts with `>` is right-aligned.
pub fn table<R: IntoIterator<Item: ToString>>(
    headings: &[&str],
    rows: impl IntoIterator<Item = R>,
) {
    say!("\n{}\n", render(headings, rows));
}

pub fn render<R: IntoIterator<Item: ToString>>(
    headings: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> String {
    let mut table = Table::new();
    table.load_style(TableStyle::new().header_separator(LineStyle::none().fill('-')));
    table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    let is_terminal = !STDOUT_IS_JSON.load(Ordering::Relaxed) && io::stdout().is_terminal();
    if !is_terminal || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        table.force_no_tty();
    }
    table.set_content_arrangement(ContentArrangement::Dynamic).set_width(WIDTH);
    for row in rows {
        table.add_row(row.into_iter().map(|text| cell(text.to_string())).collect::<Vec<_>>());
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        // A tag has no spaces, so it wraps between its knobs.
        if heading.ends_with("plan") {
            column.set_delimiter('_');
        }
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

fn cell(text: String) -> Cell {
    match text.as_str() {
        "passed" => Cell::new(text).fg(Color::Green),
        "imprecise" => Cell::new(text).fg(Color::Yellow),
        "failed" | "incorrect" => Cell::new(text).fg(Color::Red),
        _ => Cell::new(text),
    }
}

pub fn bytes(count: u64) -> String {
    ByteSize(count).to_string()
}

/// A host time, in the unit that suits it.
pub fn duration(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.2} s"),
        seconds if seconds >= 1e-3 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{:.1} µs", seconds * 1e6),
    }
}

/// Such as "1 plan" and "2 plans".
pub fn count(number: impl fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// A figure with one decimal, or a dash where nothing was measured.
pub fn figure(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.1}"))
}

/// A relative error, or a dash where nothing was checked.
pub fn error(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| if value == 0.0 { "0".into() } else { format!("{value:.1e}") })
}

/// Runs `work`, and says how long it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let started = std::time::Instant::now();
    (work(), started.elapsed())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_table_wraps_at_100_columns_without_colour() {
        let table = super::render(&["plan", ">µs"], [["word ".repeat(60), "passed".into()]]);
        assert!(
            table.lines().count() > 3 && table.lines().all(|line| line.chars().count() <= 100),
            "{table}"
        );
    }
}
