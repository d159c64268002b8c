//! One step of decoding, over a cache of keys and values that is kept in pages.
//!
//! A server cannot know how long a sequence will grow, so it hands out pages as they are needed.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, say};
use common::ops::attention::Paged;
use cudnn::{Attention, Buffers, DataType, Graph, GraphBuilder, Layout, TensorSpec};

/// Attend from one new token of each sequence to a paged cache.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_paged_attention --lengths 4000,17,900 --page-size 64
  run_paged_attention --batch 64 --heads 32 --kv-heads 8 --head-dim 128")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

pub fn describe(paged: &Paged) -> GraphBuilder {
    // q has one position. The caches are (pages, KV heads, page size, D), with no batch axis.
    let mut graph = Graph::builder();
    let q = graph.tensor("q", paged.gathered.queries());
    let [k, v] = ["k_pages", "v_pages"].map(|name| graph.tensor(name, paged.cache()));

    // The table lists each sequence's pages, here shuffled. Its length says where the last one ends.
    let table = graph.tensor("page_table", paged.table());
    let lengths =
        TensorSpec::new(DataType::I32, &[paged.gathered.batch, 1, 1, 1], Layout::ChannelsFirst);
    let mut options = Attention::default();
    options.pages = Some([table, table]);
    options.lengths =
        Some(["q_lengths", "kv_lengths"].map(|name| graph.tensor(name, lengths.clone())));

    // The new token is the last, and sees every key, so there is no mask.
    let o = graph.attention([q, k, v], &options).o;
    graph.output("o", o);
    graph
}

fn teach(_: &Args, paged: &Paged, run: &Run) -> Result<()> {
    let graphs = [describe(paged)];
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    let plans = run.verify_chain(&graphs, 1)?;
    let lengths = paged.gathered.lengths.iter().flat_map(|lengths| &lengths.0);
    let used: u64 = lengths.map(|length| length.div_ceil(paged.page_size)).sum();
    say!(
        "pages    {used} hold keys, where padding each sequence would take {}",
        paged.table().elements()
    );

    // Tables and lengths are data. The next step changes those, and runs the same plan.
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}
