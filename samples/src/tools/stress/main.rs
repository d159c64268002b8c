//! Puts cuDNN under strain. The smoke test is built from it, and reproduces with it.

mod args;
mod hunt;
mod soak;
mod sweep;

use std::cell::RefCell;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use common::lesson::{AnyProblem, Run};
use common::report::json::Environment;
use common::run::arguments::value_of;
use common::run::entry::{self, Attempt, Request};
use common::run::flags::Flags;
use cudnn::{DataType, GraphBuilder};
use tools::errata_file::ErrataFile;
use tools::problems::{self, FAMILIES};
use tools::worker::Watch;

use common::Invalid;
use itertools::Itertools;

use crate::args::Args;
use crate::sweep::{Engine, Scope};

fn main() -> ExitCode {
    if value_of("--hunt").is_some() {
        return hunt::main();
    }
    let family =
        value_of("--family").and_then(|name| problems::family(&name).ok()).unwrap_or(&FAMILIES[0]);
    entry::run::<Args>(env!("CARGO_BIN_NAME"), (family.flags)(Args::command()), |matches| {
        let (args, (problem, neighbours)) =
            (Args::from_arg_matches(matches)?, (family.read)(matches)?);
        common::require!(
            args.family.is_none_or(|named| named.len() == 1),
            "--family all needs --hunt"
        );
        let flags = Flags::from_arg_matches(matches)?.seeing_defects();
        let errata =
            args.write_errata.as_ref().map(|file| ErrataFile::open(file, &flags)).transpose()?;
        let (args, errata) = (Rc::new(args), Rc::new(RefCell::new(errata)));
        let attempt = move |problem: Arc<dyn AnyProblem>| -> Attempt {
            let (args, errata) = (args.clone(), errata.clone());
            (problem, Box::new(move |run| strain(&args, &errata, run)))
        };
        Ok(Request {
            asked: attempt(problem),
            flags,
            neighbours: Box::new(neighbours.into_iter().map(attempt)),
        })
    })
}

fn engine(name: &str, graphs: &[GraphBuilder], run: &Run) -> Result<Engine> {
    let built = graphs.iter().map(|graph| run.filter().build_graph(graph, run.device()));
    let tags: Vec<_> = built.map_ok(|graph| graph.tag().to_owned()).try_collect()?;
    let (operations, index) =
        name.trim().rsplit_once("_eng").unwrap_or((&tags[tags.len() - 1], name.trim()));
    let found =
        tags.iter().find(|tag| tag.eq_ignore_ascii_case(operations)).zip(index.parse().ok());
    let expected = || {
        Invalid(format!(
            "--engine {name}: expected a number, or {}_eng and a number",
            tags.join("_eng or ")
        ))
    };
    Ok(found.map(|(tag, index)| Engine { operations: tag.clone(), index }).ok_or_else(expected)?)
}

fn strain(args: &Args, errata: &RefCell<Option<ErrataFile>>, run: &Run) -> Result<()> {
    if run.target(&run.problem.formula()).is_none() {
        return Ok(());
    }
    let whole = run.problem.graphs();
    let graphs = &if args.unfused {
        whole.iter().flat_map(|graph| graph.split(DataType::F32)).collect()
    } else {
        whole
    };
    let scope = &Scope {
        only: args.engine.as_ref().map(|name| engine(name, graphs, run)).transpose()?,
        compile_limit: args.compile_limit,
        avoids_compiling: run.flags.avoid_compiling,
        until: None,
    };
    let result = match args.first || args.soak.is_some() {
        true => soak::run_first(graphs, args, run),
        false => sweep::sweep(graphs, scope, run, &Watch::default())
            .and_then(|sound| sound.map_or(Ok(()), |chain| run.time(&chain).map(drop))),
    };
    if let Some(mut errata) = errata.take() {
        let (flags, place) = (run.problem.flags(), Environment::of(Some(run.device())));
        run.sheet.section(|section| errata.block(&section.plans, &flags, graphs, &place));
        errata.save()?;
    }
    result
}
