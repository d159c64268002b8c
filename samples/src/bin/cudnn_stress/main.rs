//! Puts cuDNN under strain. The smoke test is built from it, and reproduces with it.

mod args;
mod hunt;
mod soak;
mod sweep;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use common::lesson::Lesson;
use common::ops::registry::{self, FAMILIES};
use common::report::json::Environment;
use common::run::arguments::value_of;
use common::run::entry::{self, Request};
use common::run::errata_file::ErrataFile;
use common::run::flags::Flags;
use common::worker::Watch;
use cudnn::{DataType, GraphBuilder};

use common::Invalid;
use itertools::Itertools;

use crate::args::Args;
use crate::sweep::{Engine, Scope};

fn main() -> ExitCode {
    if value_of("--hunt").is_some() {
        return hunt::main();
    }
    let family =
        value_of("--family").and_then(|name| registry::family(&name).ok()).unwrap_or(&FAMILIES[0]);
    entry::run::<Args>(env!("CARGO_BIN_NAME"), (family.flags)(Args::command()), |matches| {
        let (args, (workload, neighbours)) =
            (Args::from_arg_matches(matches)?, (family.read)(matches)?);
        common::require!(
            args.family.is_none_or(|named| named.len() == 1),
            "--family all needs --hunt"
        );
        let flags = Flags::from_arg_matches(matches)?.seeing_defects();
        let errata =
            args.write_errata.as_ref().map(|file| ErrataFile::open(file, &flags)).transpose()?;
        let mut graphs = workload.graphs();
        if args.unfused {
            graphs = graphs.iter().flat_map(|graph| graph.split(DataType::F32)).collect();
        }
        Ok(Request {
            workload,
            flags,
            body: Box::new(move |lesson| strain(&args, &graphs, errata, lesson)),
            neighbours: Box::new(
                neighbours.into_iter().map(|other| (other.clone(), other.graphs())),
            ),
        })
    })
}

fn engine(name: &str, graphs: &[GraphBuilder], lesson: &Lesson) -> Result<Engine> {
    let built = graphs.iter().map(|graph| lesson.filter().build_graph(graph, lesson.target()));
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

fn strain(
    args: &Args,
    graphs: &[GraphBuilder],
    errata: Option<ErrataFile>,
    lesson: &Lesson,
) -> Result<()> {
    let scope = &Scope {
        only: args.engine.as_ref().map(|name| engine(name, graphs, lesson)).transpose()?,
        compile_limit: args.compile_limit,
        avoids_compiling: lesson.flags().avoid_compiling,
        until: None,
    };
    let result = match args.first || args.soak.is_some() {
        true => soak::run_first(graphs, args, lesson),
        false => sweep::sweep(graphs, scope, lesson, &Watch::default())
            .and_then(|sound| sound.map_or(Ok(()), |(bench, chain)| bench.time(&chain).map(drop))),
    };
    if let Some(mut errata) = errata {
        let (flags, place) =
            (lesson.checker.workload.flags(), Environment::of(Some(lesson.target())));
        lesson.sheet.section(|section| errata.block(&section.plans, &flags, graphs, &place));
        errata.save()?;
    }
    result
}
