//! Errata: a JSON block list that keeps a known-bad plan from running, with no change to the program.
//!
//! A rule blocks a plan when every field that it has matches. The demonstration aims rules at a plan
//! that cuDNN offers here, each beside a near miss, and then runs the next plan instead. Last, it keeps
//! a real defect of cuDNN's from running.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use common::lesson::{Family, Run, Sample, say, short, table};
use common::ops::conv::Problem;
use cudnn::errata::{Errata, Rule, Subject};
use cudnn::{Buffers, EngineConfig, Graph, Heuristic, PlanFilter, PlanTag, defects};
use itertools::Itertools;
use serde_json::{Value, json};

/// A weight gradient under TensorFlow's SAME padding, which adds one row and one column at the end.
const SAME_PADDING: &str = "--op wgrad --input 8,32,56,56 --filter 64,32,3,3 --post-pad 1 --stride 2 --dtype f32 --layout nchw";

/// Block plans with errata rules. With --errata, apply that file in place of the demonstration.
#[derive(Parser)]
#[command(after_help = "Examples:
  block_using_errata
  block_using_errata --errata errata.json --all")]
struct Args {}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--op wgrad --input 4,32,32,32 --filter 32,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some("--op wgrad --input 1,32,128,128 --filter 32,32,3,3 --dtype f32 --layout nchw --mode convolution"),
    }
    .run(teach)
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = problem.graph();
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;

    // The rules from --errata are already in this filter.
    let (mut filter, is_demonstration) =
        (run.filter().clone(), run.flags.errata_files().is_empty());
    if is_demonstration {
        let candidates = filter.build_all(&configs);
        run.record(&graph, candidates.clone())?;
        let accepted = candidates.0.iter().filter(|candidate| candidate.is_accepted());
        let offered: Vec<&PlanTag> = accepted.map(|candidate| &candidate.tag).collect();
        demonstrate(
            &graph,
            offered.iter().find(|tag| !tag.knobs.is_empty()).unwrap_or(&offered[0]),
        )?;

        let errata = Errata {
            rules: vec![Rule::for_exactly("first-choice", &Subject::of(&graph, offered[0]))],
        };
        say!("The narrowest rule for the first choice:\n{}", errata.to_json());
        filter = filter.with_errata(errata);
    }

    run_first_allowed(&graph, &configs, &filter, run)?;
    if is_demonstration {
        let uneven = Problem::parse(SAME_PADDING)?;
        run.compare("a real defect", &uneven, |run| block_the_defect(&uneven, run))?;
    }
    Ok(())
}

fn run_first_allowed(
    graph: &Graph,
    configs: &[EngineConfig],
    filter: &PlanFilter,
    run: &Run,
) -> Result<()> {
    // Rules are tested before a config is built, so a blocked plan costs nothing.
    let candidates = filter.build_all(configs);
    let blocked = candidates.0.iter().filter_map(|candidate| match &candidate.plan {
        Err(why @ cudnn::Rejection::Blocked(_)) => Some((why.to_string(), short(&candidate.tag))),
        _ => None,
    });
    for (why, plans) in blocked.into_group_map().into_iter().sorted() {
        say!("errata   {why}: {}", plans.join(", "));
    }
    let plans = run.record(graph, candidates)?;
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans[..1])?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}

/// A filter does this for every known defect by default. Rules do it for any program.
fn block_the_defect(problem: &Problem, run: &Run) -> Result<()> {
    let defect = defects::by_id("wgrad-uneven-padding").context("the defect is not listed")?;
    say!("\n{} That is so in {}.", defect.description, defect.places());
    // With the padding in the rule, these engines still serve the problems that they get right.
    let rule = |engine| json!({"rule_id": defect.id, "operation": "ConvBwdFilter", "engine": engine, "pad": problem.pad, "post_pad": problem.post_pad});
    let rules: Vec<Value> = defect.engines().into_iter().map(rule).collect();
    say!("One rule for each of its engines, such as {}", rules[0]);
    let errata = Errata::from_json(&json!({"version": 1, "rules": rules}).to_string())?;
    let graph = problem.graph().build(run.device())?;
    let (configs, filter) = (
        graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?,
        run.filter().clone().avoid_compiling(),
    );
    run_first_allowed(&graph, &configs, &filter.with_errata(errata), run)
}

fn demonstrate(graph: &Graph, tag: &PlanTag) -> Result<()> {
    let subject = Subject::of(graph, tag);
    let (version, arch) = (subject.cudnn_version.0, subject.arch);
    let shape =
        |batch: u64| [vec![json!(batch)], vec![json!(-1); subject.input.len() - 1]].concat();
    // Each pair is some fields that match the plan, and some that nearly do.
    let mut pairs = vec![
        [json!({}), json!({"engine": subject.tag.engine + 1})],
        [json!({"cudnn_version_start": version}), json!({"cudnn_version_end": version})],
        [json!({"arch": format!("sm_{arch}")}), json!({"arch": [arch - 1, arch + 1]})],
        [subject.input[0], subject.input[0] + 1]
            .map(|batch| json!({"shape_format": "NCHW", "input_shape": shape(batch)})),
        [
            json!({"filter_shape": subject.filter}),
            json!({"filter_shape": shape(subject.filter[0] + 1)}),
        ],
    ];
    if let Some((knob, value)) = subject.tag.knobs.first_key_value() {
        pairs.push(
            [*value, value * 10 + 1].map(|value| json!({"knob": format!("k{}={value}", knob.0)})),
        );
    }

    let errata_with = |fields: &Value| {
        let mut rule = json!({"operation": graph.tag(), "engine": subject.tag.engine});
        fields
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| rule[name] = value.clone());
        Errata::from_json(&json!({"version": 1, "rules": [rule]}).to_string())
    };
    let mut rows = Vec::new();
    for (fields, should_block) in pairs.iter().flat_map(|pair| pair.iter().zip([true, false])) {
        let errata = errata_with(fields)?;
        ensure!(
            errata.blocks(&subject).is_some() == should_block,
            "the rule with {fields} was misjudged"
        );
        let verdict = errata.rules[0]
            .mismatch(&subject)
            .map_or("blocked".into(), |field| format!("allowed: {field} differs"));
        rows.push([fields.to_string(), verdict]);
    }

    // The caller has the last word: a matching rule blocks only if its predicate agrees.
    for agrees in [true, false] {
        let is_blocked = errata_with(&json!({}))?.blocks_if(&subject, |_rule| agrees).is_some();
        rows.push([
            format!("{{}}, and the caller's predicate says {agrees}"),
            if is_blocked { "blocked" } else { "allowed" }.into(),
        ]);
    }
    say!("\nRules with the operation and engine of {tag}:");
    table(&["the rule's other fields", "the plan is"], rows);
    Ok(())
}
