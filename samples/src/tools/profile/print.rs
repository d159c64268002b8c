//! Results as text and as CSV.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use common::ops::problem::Work;
use common::report::output::{self, figure};
use common::report::plan_table::{self, short};
use common::run::kernel_names::brief;
use common::say;
use itertools::Itertools;
use serde_json::Value;

use crate::case::{Case, WITHOUT_TF32};
use crate::result::CaseResult;
use crate::step;

/// A problem that ends within this time is shown only as a whole.
const QUIET: Duration = Duration::from_secs(2);
/// A form must gain this much to be worth a change to a model.
const WORTHWHILE: f64 = 1.05;

/// One line of `--list`.
pub fn listed(Case { task, name, count, recorded_us, origin }: &Case, defects: &Value) {
    let family =
        if task.family == "conv" { String::new() } else { format!("--family {} ", task.family) };
    let defects = defects.as_array().into_iter().flatten().filter_map(Value::as_str);
    let remarks = (recorded_us.map(|micros| format!("{micros:.1} µs in the trace")).into_iter())
        .chain(origin.is_spelled_out.then(|| "spelled out in the model".into()))
        .chain(origin.no_tf32.then(|| WITHOUT_TF32.into()))
        .chain(defects.map(|id| format!("meets the known defect {id}")));
    let remarks = remarks.map(|remark| format!(", {remark}")).join("");
    say!("{family}{}  # {} ×{count}{remarks}", task.flags, Value::from(name.as_str()));
}

/// Shows a slow problem's plans as they are checked.
pub struct Ticker(Instant, HashSet<String>);

impl Default for Ticker {
    fn default() -> Ticker {
        Ticker(Instant::now(), HashSet::new())
    }
}

impl Ticker {
    pub fn show(&mut self, so_far: &CaseResult) {
        let Ticker(started, shown) = self;
        let slow = so_far
            .section
            .plans
            .iter()
            .filter(|row| row.time_us >= Some(1e3) || row.outcome.is_fault());
        for row in slow.filter(|row| started.elapsed() > QUIET && shown.insert(row.tag.to_string()))
        {
            output::aside(format_args!(
                "so far   {}: {}, {} µs",
                short(&row.tag),
                row.outcome,
                figure(row.time_us)
            ));
        }
    }
}

/// Everything about one problem. With many, only `--all` shows each plan table.
pub fn details(result: &CaseResult, with_plans: bool, all: bool) {
    say!("\n{}\nproblem  {}", result.label(), result.flags);
    result.headline().iter().for_each(|headline| say!("WRONG    {headline}"));
    let is_profile = !result.engines.is_empty();
    if is_profile {
        say!("engines  {}", result.engines.iter().map(|engine| &engine["engine"]).join(" "));
    }
    if with_plans || is_profile {
        let micros = result.section.time_us.unwrap_or(0.0);
        let flops = Work::Flops(result.tflops.unwrap_or(0.0) * micros * 1e6);
        plan_table::print(
            &result.section,
            result.gb_per_s.map_or(flops, |rate| Work::Bytes(rate * micros * 1e3)),
            all,
        );
    }
    let first =
        result.first.as_ref().filter(|first| Some(*first) != result.section.chosen.as_ref());
    let plans = [
        ("first", first, result.first_time_us, &result.first_kernels),
        ("best", result.section.chosen.as_ref(), result.section.time_us, &result.kernels),
    ];
    for (role, tag, micros, kernels) in plans {
        let Some((row, micros)) =
            result.section.plans.iter().find(|row| Some(&row.tag) == tag).zip(micros)
        else {
            continue;
        };
        let built = output::duration(Duration::from_secs_f64(row.build_us.unwrap_or(0.0) / 1e6));
        say!(
            "{role:<8} {}: {micros:.1} µs, workspace {}, built in {built}",
            short(&row.tag),
            output::bytes(row.workspace_bytes.unwrap_or(0))
        );
        kernels.iter().dedup_with_count().for_each(|(count, kernel)| {
            say!(
                "         {}{}",
                brief(kernel),
                if count > 1 { format!(" ×{count}") } else { String::new() }
            )
        });
    }
    if !result.advice.is_empty() {
        let rows = result.advice.iter().map(|advice| {
            [
                advice.form.clone(),
                figure(Some(advice.time_us)),
                format!("{:.2}×", advice.gain),
                figure(Some(advice.with_conversion_us)),
                format!("{:.2}×", advice.gain_with_conversion),
            ]
        });
        output::table(
            &["the same result with", ">µs", ">gain", ">µs with converting", ">gain"],
            rows,
        );
    }
    for advice in result.advice.iter().filter(|advice| advice.gain >= WORTHWHILE) {
        say!("PyTorch  for {}: {}", advice.form, advice.in_pytorch);
    }
    if result.origin.costs_precision {
        say!("note     these plans compute with less precision than the model did");
    }
    result.not_tried.iter().for_each(|form| say!("untried  {}: {}", form.form, form.reason));
    result.warnings.iter().for_each(|warning| say!("warning: {warning}"));
}

/// A trace's problems are ranked by the time that they took in it.
pub fn summary(results: &[CaseResult], is_trace: bool) {
    let times = |value: Option<f64>| value.map_or("-".into(), |gain| format!("{gain:.2}×"));
    let first = |result: &CaseResult| {
        if result.first_is_wrong { "incorrect".into() } else { figure(result.first_time_us) }
    };
    let plain = |result: &CaseResult| {
        [
            result.label(),
            result.status.to_string(),
            first(result),
            figure(result.section.time_us),
            times(result.gain()),
            figure(result.tflops),
            result.roofline_share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
            output::error(result.section.rel_error),
        ]
    };
    let traced = |result: &CaseResult| {
        let each = result.recorded_us.map(|micros| micros / result.count as f64);
        [
            result.label(),
            result.status.to_string(),
            result.count.to_string(),
            figure(each),
            first(result),
            figure(result.section.time_us),
            figure(result.advice.iter().map(|advice| advice.with_conversion_us).reduce(f64::min)),
            times(result.gain_over_trace()),
        ]
    };
    match is_trace {
        true => output::table(
            &[
                "problem",
                "status",
                ">count",
                ">trace µs",
                ">first µs",
                ">best µs",
                ">form µs",
                ">gain",
            ],
            step::ranked(results).into_iter().map(traced),
        ),
        false => output::table(
            &[
                "problem",
                "status",
                ">first µs",
                ">best µs",
                ">gain",
                ">TFLOP/s",
                ">roofline",
                ">error",
            ],
            results.iter().map(plain),
        ),
    }
    results
        .iter()
        .filter_map(CaseResult::headline)
        .for_each(|headline| say!("WRONG    {headline}"));
    results.iter().flat_map(CaseResult::defect_notes).for_each(|note| say!("DEFECT   {note}"));
    for (dtype, roof) in results
        .iter()
        .filter_map(|result| Some((result.section.problem["dtype"].as_str()?, result.roofline?)))
        .unique_by(|(dtype, _)| *dtype)
    {
        say!(
            "roofline {dtype}: {:.0} TFLOP/s and {:.0} GB/s, measured in this run",
            roof.tflops,
            roof.gb_per_s
        );
    }
}

/// One line for each plan of each problem, and one for a problem with no plan.
pub fn csv(results: &[CaseResult]) -> anyhow::Result<Vec<u8>> {
    // A spreadsheet would run text that starts like a formula.
    let text = |text: &str| {
        if text.trim_start().starts_with(['=', '+', '-', '@']) {
            format!("'{text}")
        } else {
            text.to_owned()
        }
    };
    let number = |value: Option<f64>| value.filter(|value| value.is_finite()).iter().join("");
    let shape = [
        "op", "dtype", "layout", "mode", "groups", "input", "filter", "pad", "post_pad", "stride",
        "dilation",
    ];
    let columns = [
        "plan",
        "outcome",
        "is_first",
        "is_best",
        "time_us",
        "tflops",
        "rel_error",
        "workspace_bytes",
        "build_us",
        "notes",
        "reason",
    ];

    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(
        ["schema", "name", "count", "status"]
            .iter()
            .chain(&shape)
            .chain(&columns)
            .chain(&["defect", "family", "flags"]),
    )?;
    for result in results {
        let field = |name: &&str| {
            result
                .section
                .problem
                .get(*name)
                .iter()
                .join("")
                .replace(['"', '[', ']'], "")
                .replace(',', "x")
        };
        let tail = [field(&"family"), text(&result.flags)];
        let head = [
            common::report::json::SCHEMA.to_string(),
            text(&result.name),
            result.count.to_string(),
            result.status.to_string(),
        ];
        let head = head.into_iter().chain(shape.iter().map(field)).collect_vec();
        let rate = |micros: f64| Some(result.tflops? * result.section.time_us? / micros);
        for row in &result.section.plans {
            let cells = [
                row.tag.to_string(),
                row.outcome.to_string(),
                (result.first.as_ref() == Some(&row.tag)).to_string(),
                (result.section.chosen.as_ref() == Some(&row.tag)).to_string(),
                number(row.time_us),
                number(row.time_us.and_then(rate)),
                number(row.rel_error),
                row.workspace_bytes.iter().join(""),
                number(row.build_us),
                row.notes.join(" "),
                text(row.reason.as_deref().unwrap_or_default()),
                row.defect.iter().join(""),
            ];
            csv.write_record(head.iter().chain(&cells).chain(&tail))?;
        }
        if result.section.plans.is_empty() {
            let blanks = vec![String::new(); columns.len() - 1];
            csv.write_record(
                head.iter()
                    .chain(&blanks)
                    .chain(&[text(result.reason.as_deref().unwrap_or_default()), String::new()])
                    .chain(&tail),
            )?;
        }
    }
    Ok(csv.into_inner()?)
}
