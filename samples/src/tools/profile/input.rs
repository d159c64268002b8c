//! The problems that the command line asks for.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

use anyhow::Result;
use clap::{ArgMatches, FromArgMatches};
use common::ops::conv::{Op, Problem, ShapeFlags};
use common::ops::family::Family;
use common::report::output::count;
use common::{Invalid, require};
use itertools::Itertools;
use tools::problems::Task;

use crate::args::{Args, ConvArgs, Families};
use crate::case::Case;
use crate::coverage::Kernels;
use crate::read::{self, Found, Given};

#[derive(Default)]
pub struct Input {
    pub cases: Vec<Case>,
    /// Graphs and calls that were read, and are not profiled.
    pub other_graphs: u64,
    pub complaints: Vec<String>,
    /// What each source held.
    pub accounts: Vec<String>,
    /// How many steps the traces cover.
    pub steps: Option<u64>,
    pub kernels: Kernels,
    /// Where each problem of a log or a model is among the cases.
    positions: HashMap<Task, usize>,
}

pub fn read(args: &Args, matches: &ArgMatches) -> Result<Input> {
    let has_sources = !args.problems.is_empty() || !args.problem.is_empty();
    if let Some(family) = args.family.and_then(Families::with_own_flags).filter(|_| !has_sources) {
        let task = Task { family: family.name.into(), flags: (family.read)(matches)?.0.flags() };
        return Ok(Input { cases: vec![Case::new(task)], ..Input::default() });
    }
    let conv = ConvArgs::from_arg_matches(matches)?;
    let (ShapeFlags { dtype, layout, .. }, ConvArgs { batch, seq_len, .. }) = (&conv.shape, &conv);
    let base = conv.shape.apply(&Problem::parse(Problem::USUAL)?)?;
    let given = Given { base, dtype: *dtype, layout: *layout, batch: *batch, seq_len: *seq_len };
    let (mut input, mut takes_sizes) = (Input::default(), false);
    let mut add = |source: &str, bytes: &mut dyn Read| {
        let found = read::read(source, bytes, &given)?;
        takes_sizes |= found.takes_sizes;
        input.add(source, found, args.family, &conv)
    };
    for path in &args.problems {
        let unopened = |cause| Invalid(format!("--problems {}: {cause}", path.display()));
        match path.as_os_str() == "-" {
            true => add("stdin", &mut std::io::stdin())?,
            false => add(&path.display().to_string(), &mut File::open(path).map_err(unopened)?)?,
        }
    }
    if !args.problem.is_empty() {
        add("--problem", &mut args.problem.join("\n").as_bytes())?;
    }
    require!(
        takes_sizes || batch.or(*seq_len).is_none(),
        "--batch and --seq-len fill in what an ONNX model or a config.json leaves open, and nothing here is open"
    );
    if !has_sources {
        input.cases = with_operations(Case::of(&given.base), &conv);
    }
    if !input.cases.iter().any(|case| case.origin.is_spelled_out && case.task.family == "attention")
    {
        input.cases.iter_mut().for_each(|case| case.origin.shared_us = 0.0);
    }
    Ok(input)
}

/// The case of a forward convolution, for each operation that is asked for.
fn with_operations(case: Case, conv: &ConvArgs) -> Vec<Case> {
    let with = |op| {
        let flags = case.task.flags.replacen("--op fprop", &format!("--op {op}"), 1);
        Case { task: Task { flags, ..case.task.clone() }, ..case.clone() }
    };
    conv.op.unwrap_or(&[Op::Fprop]).iter().map(with).collect()
}

impl Input {
    /// `--op` picks among problems that name their operation, and sets that of the others.
    fn add(
        &mut self,
        source: &str,
        mut found: Found,
        asked: Option<Families>,
        conv: &ConvArgs,
    ) -> Result<()> {
        let ShapeFlags { dtype, layout, mode, .. } = conv.shape;
        require!(
            found.takes_types || (dtype.is_none() && layout.is_none() && mode.is_none()),
            "{source} gives each problem's own --dtype, --layout and --mode"
        );
        let families = asked.unwrap_or(if found.is_log { Families::Conv } else { Families::All });
        let has_op = |case: &Case| {
            conv.op.is_none_or(|ops| {
                ops == Op::ALL
                    || ops.iter().any(|op| case.task.flags.contains(&format!("--op {op} ")))
            })
        };
        let named = std::mem::take(&mut found.cases).into_iter().filter(has_op);
        let open = std::mem::take(&mut found.without_op).into_iter();
        let all = named.chain(open.flat_map(|case| with_operations(case, conv)));
        let (cases, others): (Vec<_>, Vec<_>) =
            all.partition(|case| families.include(&case.task.family));

        let left_out = match &others[..] {
            [] => String::new(),
            _ => format!(". It also holds {}, which --family all would profile", census(&others)),
        };
        require!(
            !cases.is_empty(),
            "{source} has no {} with this --op and --family{left_out}",
            if families == Families::Conv { "convolution" } else { "problem" }
        );
        if !found.is_typed {
            let unread = if found.other_graphs > 0 {
                format!(
                    "; {} of no family that is profiled",
                    count(found.other_graphs, "other graph")
                )
            } else {
                String::new()
            };
            self.accounts.push(format!("{source}: {}{unread}{left_out}", census(&cases)));
        }
        self.other_graphs += found.other_graphs + others.iter().map(|case| case.count).sum::<u64>();
        self.complaints.extend(found.complaints.lines(source));
        if found.steps.iter().flatten().any(|&steps| steps == 0) {
            self.accounts.push(format!(
                "{source} marks no steps with profiler.step(), so all of it counts as one"
            ));
        }
        for steps in found.steps.into_iter().flatten() {
            *self.steps.get_or_insert(0) += steps.max(1);
        }
        self.kernels.absorb(found.kernels);

        // A problem that two logs or traces have is one case. A list's entries stay as they were typed.
        for case in cases {
            let end = self.cases.len();
            let position = if found.is_typed {
                end
            } else {
                *self.positions.entry(case.task.clone()).or_insert(end)
            };
            match self.cases.get_mut(position) {
                Some(known) => known.absorb(&case),
                None => self.cases.push(case),
            }
        }
        Ok(())
    }
}

/// Such as "conv ×16 (8 distinct), norm ×2 (1 distinct)".
fn census(cases: &[Case]) -> String {
    let of_family = |family: &String| {
        let counts = cases
            .iter()
            .filter(|case| case.task.family == *family)
            .map(|case| case.count)
            .collect_vec();
        format!("{family} ×{} ({} distinct)", counts.iter().sum::<u64>(), counts.len())
    };
    cases.iter().map(|case| &case.task.family).unique().map(of_family).join(", ")
}
