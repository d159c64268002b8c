//! The report as one self-contained page.

use common::report::json::Environment;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::result::{CaseResult, Roofline};

const PLOT: [f64; 2] = [860.0, 340.0];

pub fn page(
    environment: &Environment,
    results: &[CaseResult],
    verdict: &str,
) -> anyhow::Result<String> {
    let total = |result: &CaseResult| result.first_time_us.unwrap_or(0.0) * result.count as f64;
    let longest = results.iter().map(total).fold(f64::MIN_POSITIVE, f64::max);
    let layers = results.iter().map(|result| {
        let width = |micros: Option<f64>| 100.0 * micros.unwrap_or(0.0) * result.count as f64 / longest;
        json!({"label": result.label(), "result": result, "best": result.best(), "gain": result.gain(),
               "first_width": width(result.first_time_us), "best_width": width(result.section.time_us)})
    });
    let context = json!({
        "environment": environment,
        "cudnn": environment.cudnn_version.map(|version| cudnn::Version(version).to_string()),
        "verdict": verdict,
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
    let dots = points.iter().map(|(result, tflops, _)| {
        let label = format!("{}: {tflops:.1} TFLOP/s", result.label());
        let op = &result.section.problem["op"];
        json!({"x": x(result.flops_per_byte), "y": y(*tflops), "op": op, "label": label})
    });
    json!({
        "width": PLOT[0], "height": PLOT[1], "x_ticks": ticks(&xs, &x), "y_ticks": ticks(&ys, &y),
        "roofs": roofs.collect_vec(), "dots": dots.collect_vec(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::result::Task;

    #[test]
    fn a_timed_result_is_plotted_inside_the_axes() {
        let flags = "--input 8,32,28,28 --filter 64,32,3,3".into();
        let task = Task { family: "conv".into(), flags, name: "<b>".into(), count: 2 };
        let roofline = Some(Roofline { tflops: 700.0, gb_per_s: 3000.0 });
        let mut result = CaseResult::new(&task, &*task.read().unwrap().0);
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
        let page = page(&Environment::default(), &results, "passed").unwrap();
        assert!(page.contains("<title>&lt;b&gt; fprop: 40.0 TFLOP") && page.contains("1.20×"));
    }
}
