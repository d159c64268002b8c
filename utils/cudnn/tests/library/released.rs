//! Files that version 0.1.0 wrote on an H100 open, and mean what they meant.

use std::path::{Path, PathBuf};

use cudnn::errata::{Errata, Subject};
use cudnn::*;

use crate::support::{bundled, library};

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/released").join(name)
}

/// The graph of a lesson's 3×3 layer with a padding of 1, whose result is `result`.
fn layer(result: &str, dtype: DataType, layout: Layout, [n, c, k, size]: [u64; 4]) -> GraphBuilder {
    let named = |name, dims: [u64; 4]| (name, TensorSpec::new(dtype, &dims, layout));
    let (x, y) = (named("x", [n, c, size, size]), named("y", [n, k, size, size]));
    let (w, conv) = (named("w", [k, c, 3, 3]), Conv::new(2).pad(&[1, 1]));
    match result {
        "y" => Graph::function("y", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv)),
        "x" => Graph::function("x", [&y, &w], |g, [y, w]| g.conv_dgrad(y, w, conv, x.1.dims())),
        _ => Graph::function("w", [&x, &y], |g, [x, y]| g.conv_wgrad(x, y, conv, w.1.dims())),
    }
}

#[test]
fn a_config_names_the_same_graph_and_plan() {
    let saved = SavedConfig::read(&released("config.json")).unwrap();
    assert_eq!(
        saved.graph,
        layer("x", DataType::F32, Layout::ChannelsFirst, [4, 32, 32, 16]).key()
    );
    assert_eq!(saved.tag.to_string(), "ConvBwdData_eng28_k2=8_k13=1_k14=4_k18=0_k23=0");
    let origin = "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs) with cuDNN 9.19.0 for CUDA 13";
    assert_eq!(saved.origin.to_string(), origin);
}

#[test]
fn errata_block_the_same_plans() {
    let errata = Errata::load(&released("errata.json")).unwrap();
    let blocks = |engine, version, batch| {
        let tag = format!("ConvBwdFilter_eng{engine}").parse().unwrap();
        let mut subject = Subject::new(tag, Version(version), 90);
        (subject.input, subject.filter) = (vec![batch, 32, 56, 56], vec![64, 32, 3, 3]);
        errata.blocks(&subject).is_some()
    };
    assert!(blocks(1, 91900, 8) && blocks(20, 91900, 8));
    assert!(!blocks(2, 91900, 8) && !blocks(1, 91901, 8) && !blocks(1, 91900, 9));
    assert_eq!(errata.to_json(), std::fs::read_to_string(released("errata.json")).unwrap());
}

#[test]
fn the_caches_graphs_have_the_same_keys() {
    let cache = std::fs::read_to_string(released("plans.json")).unwrap();
    for result in ["y", "w"] {
        let key = layer(result, DataType::F16, Layout::ChannelsLast, [8, 32, 64, 28]).key();
        assert!(cache.contains(&format!(" | {key} | ")), "{result}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn a_saved_profile_describes_the_same_gpu() {
    let profile = DeviceProfile::load(library(), &released("profile.json")).unwrap();
    assert_eq!(
        (profile.name(), profile.arch(), profile.sm_count()),
        ("NVIDIA H100 80GB HBM3", 90, 132)
    );
    assert_eq!(profile.to_json(), std::fs::read_to_string(released("profile.json")).unwrap());
}

fn attention(is_backward: bool, has_options: bool) -> GraphBuilder {
    let (mut graph, mut options) = (Graph::builder(), Attention::default());
    let mut input = |name, dtype, dims: [u64; 4]| {
        graph.tensor(name, TensorSpec::new(dtype, &dims, Layout::ChannelsFirst))
    };
    let qkv = [("q", 4), ("k", 2), ("v", 2)]
        .map(|(name, heads)| input(name, DataType::Bf16, [2, heads, 128, 64]));
    if has_options {
        (options.mask, options.saves_statistics) = (Mask::BottomRight, true);
        options.lengths =
            Some(["queries", "keys"].map(|name| input(name, DataType::I32, [2, 1, 1, 1])));
        options.bias = Some(input("bias", DataType::Bf16, [1, 4, 128, 128]));
    }
    let results: Vec<Tensor> = if is_backward {
        let saved =
            [("o", DataType::Bf16, 64), ("stats", DataType::F32, 1), ("do", DataType::Bf16, 64)];
        let saved = saved.map(|(name, dtype, size)| input(name, dtype, [2, 4, 128, size]));
        let gradients = graph.attention_backward(qkv, saved, &options);
        gradients.qkv.into_iter().chain(gradients.bias).collect()
    } else {
        let attended = graph.attention(qkv, &options);
        [attended.o].into_iter().chain(attended.statistics).collect()
    };
    for result in results {
        graph.output(&format!("result {}", result.uid()), result);
    }
    graph
}

#[test]
fn attention_has_the_same_keys() {
    let keys = [false, true]
        .map(|is_backward| [false, true].map(|options| attention(is_backward, options).key()));
    let released = [
        ["415f5e27dde15e6d1a8b274744ccf3df", "8a50ed9c08d9d6ce591d2dc64727d79e"],
        ["95bfb6b4ca81cd064bccb4de80fcd647", "de280141d9d942fd809383ff780bc8be"],
    ];
    assert_eq!(keys, released);
}

#[test]
#[ignore = "needs cuDNN"]
fn attention_is_one_operation_where_cudnn_has_it_and_a_config_of_its_pattern_still_opens() {
    let (plain, target) = (attention(false, false), bundled("h100"));
    let graph = plain.build(&target).unwrap();
    assert_eq!((graph.tag(), graph.key()), ("SdpaFwd", "9999ca5de94b44e8cdba3f9469c1085c"));
    let masked = attention(false, true).build(&target).unwrap();
    let stored = masked.heuristics(&[Heuristic::A]).unwrap()[0].tag().clone();
    let of_pattern = graph.config(&PlanTag { operations: plain.tag(), ..stored }).unwrap();
    assert_eq!(of_pattern.graph().key(), plain.key());
}
