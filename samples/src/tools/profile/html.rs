//! The report as one self-contained page.

use common::report::json::Environment;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::result::{CaseResult, Roofline};
use crate::step::{self, Step};

const PLOT: [f64; 2] = [860.0, 340.0];
/// So many dots, the furthest under the roofline, have their names beside them if there is room.
const NAMED_DOTS: usize = 5;
/// The room that a letter of such a name takes.
const LETTER: [f64; 2] = [7.5, 14.0];

pub fn page(
    environment: &Environment,
    results: &[CaseResult],
    steps: Option<u64>,
    coverage: &[String],
    verdict: &str,
) -> anyhow::Result<String> {
    let least = |result: &CaseResult| result.least_micros().unwrap_or(0.0) * result.count as f64;
    let longest = results
        .iter()
        .map(|result| result.weight().max(least(result)))
        .fold(f64::MIN_POSITIVE, f64::max);
    let layers = step::ranked(results).into_iter().map(|result| {
        let gain = result.gain_over_trace().or(result.gain());
        json!({"label": result.label(), "result": result, "gain": gain, "headline": result.headline(),
               "defects": result.defect_notes(),
               "traced": result.recorded_us.map(|micros| micros / result.count as f64),
               "now_width": 100.0 * result.weight() / longest, "best_width": 100.0 * least(result) / longest})
    });
    let context = json!({
        "environment": environment,
        "cudnn": environment.cudnn_version.map(|version| cudnn::Version(version).to_string()),
        "verdict": verdict,
        "coverage": coverage,
        "step": Step::of(results, steps).map(|step| step.sentence()),
        "savings": step::savings(results, steps).iter().map(step::Saving::sentence).collect_vec(),
        "is_trace": results.iter().any(|result| result.recorded_us.is_some()),
        "layers": layers.collect_vec(),
        "plot": roofline_plot(results),
    });
    let mut templates = minijinja::Environment::new();
    templates.add_filter("figure", |value: Option<f64>| common::report::output::figure(value));
    templates.add_filter("times", |gain: f64| format!("{gain:.2}×"));
    templates.add_filter("error", |value: Option<f64>| common::report::output::error(value));
    templates.add_filter("bytes", |value: Option<u64>| {
        value.map_or("-".into(), common::report::output::bytes)
    });
    // The name's extension turns HTML escaping on.
    Ok(templates.render_named_str("page.html", include_str!("page.html"), context)?)
}

/// Pixel positions on log-log axes, or null where nothing was timed.
fn roofline_plot(results: &[CaseResult]) -> Value {
    let points = results
        .iter()
        .filter_map(|result| Some((result, result.tflops?, result.roofline?)))
        .collect_vec();
    let decades = |values: Vec<f64>| {
        let (least, most) = values.into_iter().minmax().into_option()?;
        Some(least.log10().floor() as i32..=most.log10().floor() as i32 + 1)
    };
    let ridge = |roof: &Roofline| 1e3 * roof.tflops / roof.gb_per_s;
    let xs = decades(
        points.iter().flat_map(|(result, _, roof)| [result.flops_per_byte, ridge(roof)]).collect(),
    );
    let ys = decades(points.iter().flat_map(|(_, tflops, roof)| [*tflops, roof.tflops]).collect());
    let Some((xs, ys)) = xs.zip(ys) else { return Value::Null };
    let share = |value: f64, range: &std::ops::RangeInclusive<i32>| {
        (value.log10() - f64::from(*range.start())) / f64::from(range.end() - range.start())
    };
    let (x, y) = (|value| PLOT[0] * share(value, &xs), |value| PLOT[1] * (1.0 - share(value, &ys)));
    let ticks = |range: &std::ops::RangeInclusive<i32>, place: &dyn Fn(f64) -> f64| {
        range
            .clone()
            .map(|power| 10f64.powi(power))
            .map(|value| json!({"at": place(value), "label": value.to_string()}))
            .collect_vec()
    };

    let dtype = |result: &CaseResult| {
        result.section.problem["dtype"].as_str().unwrap_or_default().to_owned()
    };
    let roofs = points.iter().unique_by(|(result, ..)| dtype(result)).map(|(result, _, roof)| {
        let Roofline { tflops, gb_per_s } = *roof;
        let left = 10f64.powi(*xs.start()).max(10f64.powi(*ys.start()) * 1e3 / gb_per_s);
        let corners = [
            (x(left), y(left * gb_per_s / 1e3)),
            (x(ridge(roof)), y(tflops)),
            (PLOT[0], y(tflops)),
        ];
        let line = corners.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).join(" ");
        let label = format!("{}: {tflops:.0} TFLOP/s, {gb_per_s:.0} GB/s", dtype(result));
        json!({"line": line, "y": y(tflops), "label": label})
    });
    let share_of = |result: &CaseResult| result.roofline_share.unwrap_or(1.0);
    let slowest_first = points.iter().sorted_by(|a, b| share_of(a.0).total_cmp(&share_of(b.0)));
    let mut names = Names::default();
    let dots = slowest_first.enumerate().map(|(rank, (result, tflops, _))| {
        let (label, op) =
            (format!("{}: {tflops:.1} TFLOP/s", result.label()), &result.section.problem["op"]);
        let (x, y) = (x(result.flops_per_byte), y(*tflops));
        let name: String = result.label().chars().take(40).collect();
        let side = (rank < NAMED_DOTS).then(|| names.place(&name, x, y)).flatten();
        json!({"x": x, "y": y, "op": op, "label": label, "name": side.map(|_| name), "side": side})
    });
    json!({
        "width": PLOT[0], "height": PLOT[1], "x_ticks": ticks(&xs, &x), "y_ticks": ticks(&ys, &y),
        "roofs": roofs.collect_vec(), "dots": dots.collect_vec(),
    })
}

/// The left end, the right end and the height of each name on the plot.
#[derive(Default)]
struct Names(Vec<[f64; 3]>);

impl Names {
    /// The side of its dot on which a name has room: 1 for the right, and -1 for the left.
    fn place(&mut self, name: &str, x: f64, y: f64) -> Option<i32> {
        let width = (name.chars().count() + 1) as f64 * LETTER[0];
        let has_room = |&(_, left): &(i32, f64)| {
            let is_apart = |&[from, to, at]: &[f64; 3]| {
                left >= to || left + width <= from || (y - at).abs() > LETTER[1]
            };
            left >= 0.0 && left + width <= PLOT[0] && self.0.iter().all(is_apart)
        };
        let (side, left) = [(1, x), (-1, x - width)].into_iter().find(has_room)?;
        self.0.push([left, left + width, y]);
        Some(side)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Case;

    #[test]
    fn names_that_would_meet_change_sides_or_are_left_out() {
        let (mut names, name) = (Names::default(), "8,256,14,14 / 256,256,3,3 fprop");
        let sides = [(780.0, 100.0), (500.0, 104.0), (510.0, 108.0), (510.0, 130.0)]
            .map(|(x, y)| names.place(name, x, y));
        assert_eq!(sides, [Some(-1), Some(-1), None, Some(1)]);
    }

    #[test]
    fn a_timed_result_is_plotted_inside_the_axes() {
        let case = Case::parse("conv", "--input 8,32,28,28 --filter 64,32,3,3").unwrap();
        let roofline = Some(Roofline { tflops: 700.0, gb_per_s: 3000.0 });
        let mut result = CaseResult::new(&Case { name: "<b>".into(), count: 2, ..case }).unwrap();
        (result.tflops, result.roofline, result.roofline_share) = (Some(40.0), roofline, Some(0.1));
        (result.first_time_us, result.section.time_us) = (Some(6.0), Some(5.0));
        let results = [result];

        let dot = &roofline_plot(&results)["dots"][0];
        assert!(
            [&dot["x"], &dot["y"]]
                .iter()
                .zip(PLOT)
                .all(|(at, size)| (0.0..size).contains(&at.as_f64().unwrap()))
        );
        let page = page(&Environment::default(), &results, None, &[], "passed").unwrap();
        assert!(page.contains("<title>&lt;b&gt; fprop: 40.0 TFLOP") && page.contains("1.20×"));
    }
}
