//! The problems that the command line asks for.

use std::path::PathBuf;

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
use crate::read::{self, Found};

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
}

pub fn read(args: &Args, matches: &ArgMatches) -> Result<Input> {
    let has_sources = !args.problems.is_empty() || !args.problem.is_empty();
    let conv = match args.family.and_then(Families::with_own_flags) {
        Some(family) if !has_sources => {
            let task =
                Task { family: family.name.into(), flags: (family.read)(matches)?.0.flags() };
            return Ok(Input { cases: vec![Case::new(task)], ..Input::default() });
        }
        Some(_) => ConvArgs::default(),
        None => ConvArgs::from_arg_matches(matches)?,
    };
    let base = conv.shape.apply(&Problem::parse(Problem::USUAL)?)?;
    let mut input = Input::default();
    let mut add = |source: &str, found| input.add(source, found, args.family, &conv);
    for path in &args.problems {
        let open = |path: &PathBuf| {
            std::fs::File::open(path)
                .map_err(|cause| Invalid(format!("--problems {}: {cause}", path.display())))
        };
        let source =
            if path.as_os_str() == "-" { "stdin".into() } else { path.display().to_string() };
        let found = if path.as_os_str() == "-" {
            read::read(&source, std::io::stdin(), &base)
        } else {
            read::read(&source, open(path)?, &base)
        };
        add(&source, found?)?;
    }
    if !args.problem.is_empty() {
        add("--problem", read::read("--problem", args.problem.join("\n").as_bytes(), &base)?)?;
    }
    if !has_sources {
        input.cases = with_operations(Case::of(&base), &conv)?;
    }
    Ok(input)
}

fn with_operations(case: Case, conv: &ConvArgs) -> Result<Vec<Case>> {
    let problem = Problem::parse(&case.task.flags)?;
    let with =
        |&op| Case { task: Case::of(&Problem { op, ..problem.clone() }).task, ..case.clone() };
    Ok(conv.op.unwrap_or(&[Op::Fprop]).iter().map(with).collect())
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
            found.is_descriptors || (dtype.is_none() && layout.is_none() && mode.is_none()),
            "{source} gives each problem's own --dtype, --layout and --mode"
        );
        let families = asked.unwrap_or(if found.is_log { Families::Conv } else { Families::All });
        let has_op = |case: &Case| {
            conv.op.is_none_or(|ops| {
                ops == Op::ALL
                    || ops.iter().any(|op| case.task.flags.contains(&format!("--op {op} ")))
            })
        };
        let named = std::mem::take(&mut found.cases).into_iter().filter(has_op).map(Ok);
        let set = std::mem::take(&mut found.without_op)
            .into_iter()
            .map(|case| with_operations(case, conv))
            .flatten_ok();
        let all: Vec<Case> = named.chain(set).try_collect()?;
        let (cases, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|case| families.include(&case.task.family));

        let left_out = match &others[..] {
            [] => String::new(),
            _ => format!(". It also holds {}, which --family all would profile", census(&others)),
        };
        require!(
            !cases.is_empty(),
            "{source} has no {} with this --op and --family{left_out}",
            if families == Families::Conv { "convolution" } else { "problem" }
        );
        if !found.is_descriptors {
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
        self.complaints.extend(found.complaints(source));
        if found.steps == Some(0) {
            self.accounts.push(format!(
                "{source} marks no steps with profiler.step(), so all of it counts as one"
            ));
        }
        self.steps = self
            .steps
            .into_iter()
            .chain(found.steps.map(|steps| steps.max(1)))
            .reduce(|a, b| a + b);

        // A problem that two logs or traces have is one case.
        let earlier = if found.is_descriptors { 0 } else { self.cases.len() };
        for case in cases {
            match self.cases[..earlier]
                .iter_mut()
                .find(|old| old.name.is_empty() && old.task == case.task)
            {
                Some(old) => old.absorb(&case),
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
