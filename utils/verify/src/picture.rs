//! Graphs as SVG, with a box for each input and for each operation.

use std::collections::HashMap;

use cudnn::{GraphBuilder, Op, Result, Step, TensorInfo, TensorRole};
use itertools::Itertools;
use quick_xml::escape::escape;

const LETTER: f64 = 7.3;
const LINE: f64 = 17.0;
const GAP: f64 = 16.0;
const RISE: f64 = 34.0;
const STYLE: &str = "svg.cudnn{--paper:#fff;--ink:#1f2328;--input:#ddf4ff;--output:#dafbe1}\
@media(prefers-color-scheme:dark){svg.cudnn{--paper:#0d1117;--ink:#e6edf3;--input:#12304f;--output:#14391f}}\
.cudnn text{font:12px monospace;fill:var(--ink);text-anchor:middle}.cudnn .title{font-weight:bold}\
.cudnn rect{fill:var(--paper);stroke:var(--ink)}.cudnn .page{stroke:none}.cudnn .virtual{stroke-dasharray:4 3}\
.cudnn .input{fill:var(--input)}.cudnn .output{fill:var(--output)}\
.cudnn path{fill:none;stroke:var(--ink)}.cudnn marker path{fill:var(--ink)}";

/// One with no lines keeps room for an arrow that passes through its row.
#[derive(Default)]
struct Part {
    lines: Vec<String>,
    class: &'static str,
    row: usize,
    sources: Vec<usize>,
    centre: f64,
}

impl Part {
    fn width(&self) -> f64 {
        let letters = self.lines.iter().map(|line| line.chars().count()).max();
        letters.map_or(0.0, |letters| letters as f64 * LETTER + GAP)
    }

    fn height(&self) -> f64 {
        self.lines.len() as f64 * LINE + 8.0
    }
}

fn shape(TensorInfo { spec, .. }: &TensorInfo) -> String {
    format!("{} {}", spec.dtype(), spec.dims().iter().join("×"))
}

fn input(tensor: &TensorInfo) -> Vec<String> {
    match (tensor.constant(), tensor.role) {
        (Some(value), _) => vec![format!("{:?}", value as f32)],
        (_, TensorRole::Scalar) => vec![tensor.name.clone(), "scalar".into()],
        _ => vec![tensor.name.clone(), shape(tensor)],
    }
}

fn operation(Step { op, outputs, .. }: &Step) -> Vec<String> {
    let title = match op {
        Op::Convolution { .. } => format!("Convolution ({op})"),
        _ => op.to_string(),
    };
    let result = |tensor: &TensorInfo| match tensor.role {
        TensorRole::Virtual => format!("virtual: {}", shape(tensor)),
        _ => format!("{}: {}", tensor.name, shape(tensor)),
    };
    [title].into_iter().chain(outputs.iter().map(result)).collect()
}

/// Each operation lies below all that it reads, and each input just above its first reader.
fn parts(graph: &GraphBuilder) -> Result<Vec<Part>> {
    let (mut parts, mut made_by) = (Vec::<Part>::new(), HashMap::<i64, usize>::new());
    for step in graph.steps()? {
        let read = step.inputs.iter().flatten().unique_by(|tensor| tensor.uid).collect_vec();
        let above = read.iter().filter_map(|tensor| Some(parts[*made_by.get(&tensor.uid)?].row));
        let (row, mut sources) = (above.max().unwrap_or(0) + 1, Vec::new());
        for tensor in read {
            let mut source = *made_by.entry(tensor.uid).or_insert_with(|| {
                parts.push(Part {
                    lines: input(tensor),
                    class: "input",
                    row: row - 1,
                    ..Part::default()
                });
                parts.len() - 1
            });
            for row in parts[source].row + 1..row {
                parts.push(Part { row, sources: vec![source], ..Part::default() });
                source = parts.len() - 1;
            }
            sources.push(source);
        }
        let is_stored = step.outputs.iter().any(|tensor| tensor.role == TensorRole::Output);
        made_by.extend(step.outputs.iter().map(|tensor| (tensor.uid, parts.len())));
        let class = if is_stored { "output" } else { "virtual" };
        parts.push(Part { lines: operation(&step), class, row, sources, centre: 0.0 });
    }
    Ok(parts)
}

/// Draws one graph around x = 0, from `top` down. It gives the widest row.
fn draw(mut parts: Vec<Part>, top: &mut f64, svg: &mut String) -> f64 {
    let (mut bottoms, mut widest) = (vec![0.0; parts.len()], 0.0_f64);
    for row in 0..=parts.iter().map(|part| part.row).max().unwrap_or(0) {
        let below_sources = |&at: &usize| match &parts[at].sources[..] {
            [] => i64::MAX,
            all => (all.iter().map(|&it| parts[it].centre).sum::<f64>() / all.len() as f64) as i64,
        };
        let members = parts.iter().positions(|part| part.row == row).sorted_by_key(below_sources);
        let members = members.collect_vec();
        let width: f64 = members.iter().map(|&at| parts[at].width() + GAP).sum();
        let height = members.iter().map(|&at| parts[at].height()).fold(0.0, f64::max);
        let (mut left, y) = (-width / 2.0, *top);
        for at in members {
            parts[at].centre = (left + (parts[at].width() + GAP) / 2.0).round();
            let part @ Part { lines, class, sources, centre: x, .. } = &parts[at];
            let sources = sources.iter().sorted_by_key(|&&it| parts[it].centre as i64);
            for (place, &source) in sources.enumerate() {
                let share = (place as f64 + 1.0) / (part.sources.len() as f64 + 1.0) - 0.5;
                let (from, to, end) = (parts[source].centre, x + share * part.width(), y - 4.0);
                let tail = match lines.is_empty() {
                    true => format!("V{}\"", y + height),
                    false => format!("V{y}\" marker-end=\"url(#head)\""),
                };
                let (start, bend, middle) = (bottoms[source], y - RISE, y - RISE / 2.0);
                *svg += &format!(
                    "<path d=\"M{from} {start}V{bend}C{from} {middle} {to:.0} {middle} {to:.0} {end}{tail}/>\n"
                );
            }
            if !lines.is_empty() {
                let (width, height) = (part.width(), part.height());
                *svg += &format!(
                    "<rect class=\"{class}\" x=\"{:.0}\" y=\"{y}\" width=\"{width:.0}\" height=\"{height}\" rx=\"5\"/>\n",
                    x - width / 2.0
                );
            }
            for (place, line) in lines.iter().enumerate() {
                let (class, y) = (
                    if place == 0 { " class=\"title\"" } else { "" },
                    y + LINE * (place + 1) as f64,
                );
                *svg += &format!(
                    "<text{class} x=\"{x}\" y=\"{y}\">{}</text>\n",
                    escape(line.replace(char::is_control, " "))
                );
            }
            bottoms[at] = y + if lines.is_empty() { height } else { part.height() };
            left += part.width() + GAP;
        }
        (*top, widest) = (y + height + RISE, widest.max(width));
    }
    widest
}

/// A picture of these graphs, one below the other, with each tensor's type and shape.
///
/// Inputs are blue, and operations whose results are stored are green. A dashed box has virtual results.
pub fn svg(graphs: &[GraphBuilder]) -> Result<String> {
    let (mut body, mut top, mut width) = (String::new(), GAP, 0.0_f64);
    for graph in graphs {
        width = width.max((draw(parts(graph)?, &mut top, &mut body) + GAP).round());
    }
    let (left, height) = (-width / 2.0, top - RISE + GAP);
    let size = format!("width=\"{width}\" height=\"{height}\"");
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"cudnn\" viewBox=\"{left} 0 {width} {height}\" {size}>\n<style>{STYLE}</style>\n\
        <marker id=\"head\" markerWidth=\"8\" markerHeight=\"8\" refX=\"7\" refY=\"4\" orient=\"auto\"><path d=\"M1 1L7 4L1 7z\"/></marker>\n\
        <rect class=\"page\" x=\"{left}\" {size}/>\n{body}</svg>\n"
    ))
}
