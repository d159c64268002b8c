//! The table of plans that ends a lesson.

use std::collections::BTreeSet;

use cudnn::{GraphBuilder, PlanTag, TensorRole};
use itertools::Itertools;
use serde_json::json;

use super::json::{PlanRow, Section};
use super::output;
use super::status::Outcome;
use crate::ops::problem::Work;
use crate::say;

const BEST_FEW: usize = 6;

/// Letters for the notes that matter most. The JSON has every note.
const NOTES: [(&str, &str); 8] = [
    ("T", "TENSOR_CORE"),
    ("D", "DOWN_CONVERT_INPUTS"),
    ("R", "REDUCED_PRECISION_REDUCTION"),
    ("N", "NONDETERMINISTIC"),
    ("W", "WINOGRAD"),
    ("F", "FFT"),
    ("C", "RUNTIME_COMPILATION"),
    ("O", "REQUIRES_FILTER_INT8x32_REORDER"),
];

fn letters(notes: &[String]) -> String {
    NOTES
        .iter()
        .filter(|(_, name)| notes.iter().any(|note| note == name))
        .map(|(letter, _)| *letter)
        .collect()
}

/// Prints what the letters for these notes mean.
fn legend<'a>(notes: impl IntoIterator<Item = &'a String>) {
    let used: BTreeSet<&str> = notes.into_iter().map(String::as_str).collect();
    let entries = NOTES
        .iter()
        .filter(|(_, name)| used.contains(name))
        .map(|(letter, name)| format!("{letter} {name}"));
    for line in entries.collect_vec().chunks(4) {
        say!("notes    {}", line.join(", "));
    }
}

/// A tag without its operations, which a table of one graph's plans need not repeat.
pub fn short(tag: &PlanTag) -> String {
    tag.to_string()[tag.operations.len() + 1..].to_owned()
}

/// A pattern's operations would fill several lines.
fn brief(operations: &str) -> String {
    match operations.split('_').collect_vec()[..] {
        [first, _, _, _, _, _, _, .., last] => format!("{first}_…_{last}"),
        _ => operations.into(),
    }
}

/// Prints what each graph of a chain reads, does and writes.
pub fn chain_table(graphs: &[GraphBuilder]) {
    let rows = graphs.iter().zip(1..).map(|(graph, step): (_, u32)| {
        let names = |role| {
            let tensors = graph.tensors().iter().filter(|tensor| tensor.role == role);
            tensors.map(|tensor| &tensor.name).join(", ")
        };
        [step.to_string(), names(TensorRole::Input), brief(&graph.tag()), names(TensorRole::Output)]
    });
    output::table(&[">step", "reads", "operations", "writes"], rows);
}

/// Prints faults, then the fastest plans, then the rest in the order offered. Of several graphs, it
/// prints the best plan of each.
pub fn print(section: &Section, work: Work, all: bool) {
    if section.plans.is_empty() {
        return;
    }
    let is_chosen = |row: &PlanRow| section.chosen.as_ref() == Some(&row.tag);
    let time = |row: &PlanRow| row.time_us.unwrap_or(f64::INFINITY);
    let ranked =
        section.plans.iter().zip(1..).sorted_by(|(a, _), (b, _)| {
            a.outcome.cmp(&b.outcome).then(time(a).total_cmp(&time(b)))
        });
    let one_graph = section.plans.iter().map(|row| &row.tag.operations).all_equal();
    let mut seen = BTreeSet::new();
    let mut shown = ranked
        .enumerate()
        .filter(|(place, (row, _))| {
            let is_best =
                if one_graph { *place < BEST_FEW } else { seen.insert(&row.tag.operations) };
            all || is_best || is_chosen(row) || row.outcome.is_fault()
        })
        .map(|(_, row)| row)
        .collect_vec();
    if !one_graph {
        shown.sort_by_key(|(_, offered)| *offered);
    }

    let was_run = shown.iter().any(|(row, _)| row.rel_error.is_some());
    let rate = format!(">{}", work.unit());
    let headings = [">#", "plan", "notes", ">workspace", "outcome", ">µs", &rate, ">error"];
    let columns = if was_run { headings.len() } else { 5 };
    let cells = |&(row, offered): &(&PlanRow, i32)| {
        let cells = [
            format!("{}{offered}", if is_chosen(row) { "*" } else { "" }),
            if one_graph {
                short(&row.tag)
            } else {
                format!("{}_{}", brief(&row.tag.operations), short(&row.tag))
            },
            letters(&row.notes),
            row.workspace_bytes.map_or("-".into(), output::bytes),
            if row.imprecise { "imprecise".into() } else { row.outcome.to_string() },
            output::figure(row.time_us)
                + &row
                    .time_spread
                    .map_or(String::new(), |spread| format!("±{:.0}%", spread * 100.0)),
            output::figure(row.time_us.filter(|_| one_graph).map(|micros| work.rate(micros))),
            output::error(row.rel_error),
        ];
        cells.into_iter().take(columns)
    };
    output::table(&headings[..columns], shown.iter().map(cells));
    legend(shown.iter().flat_map(|(row, _)| &row.notes));
    let is_explained = |row: &PlanRow| !row.outcome.is_fault() && row.outcome != Outcome::Offered;
    let reasons =
        shown.iter().copied().filter(|(row, _)| is_explained(row) && row.defect.is_none());
    let defective =
        section.plans.iter().zip(1..).filter(|(row, _)| is_explained(row) && row.defect.is_some());
    let reasons = reasons.chain(defective);
    let reasons = reasons.filter_map(|(row, offered)| Some((row.reason.as_ref()?, offered)));
    for (reason, alike) in &reasons.chunk_by(|(reason, _)| *reason) {
        say!("{:<8} {reason}", alike.map(|(_, offered)| format!("#{offered}")).join(" "));
    }
    if section.plans.iter().any(|row| row.outcome == Outcome::Offered) {
        say!("offered  means that cuDNN accepts it, and would compile it if there were a GPU");
    }

    let counts = section.plans.iter().map(|row| row.outcome).sorted().dedup_with_count();
    let hint = if shown.len() < section.plans.len() { "; --all shows each" } else { "" };
    say!(
        "plans    {}; # is the place in the list{hint}",
        counts.map(|(count, outcome)| format!("{count} {outcome}")).join(", ")
    );
    if let Some(tag) = &section.chosen {
        say!("chosen   {tag}");
        let knobs = tag.knobs.iter().map(|(knob, value)| format!("{knob} {value}")).join(", ");
        let knobs = if knobs.is_empty() { "its default knobs" } else { &knobs };
        say!("         is engine {}, with {knobs}", tag.engine);
    }
}

/// An engine with its notes and knob ranges, for a report.
pub fn engine_json(engine: &cudnn::Engine) -> serde_json::Value {
    let knob = |&cudnn::Knob { kind, min, max, step, .. }: &cudnn::Knob| json!({"name": kind.to_string(), "number": kind.0, "min": min, "max": max, "step": step});
    let knobs = engine.knobs().iter().map(knob).collect_vec();
    json!({"engine": engine.index(), "notes": engine.notes().names(), "knobs": knobs})
}

/// Prints the first few engines or `all`, with their notes and knob ranges. Returns all as JSON.
pub fn engine_table(engines: &[cudnn::Engine], all: bool) -> Vec<serde_json::Value> {
    let (shown, rest) =
        engines.split_at(if all { engines.len() } else { BEST_FEW.min(engines.len()) });
    let rows = shown.iter().map(|engine| {
        [
            engine.index().to_string(),
            letters(&engine.notes().names()),
            engine.knobs().iter().join(" "),
        ]
    });
    output::table(&[">engine", "notes", "knobs, as NAME(number)=least..greatest/step"], rows);
    legend(&shown.iter().flat_map(|engine| engine.notes().names()).collect_vec());
    if !rest.is_empty() {
        say!("--all    also shows {}", rest.iter().map(cudnn::Engine::index).join(" "));
    }
    engines.iter().map(engine_json).collect()
}
