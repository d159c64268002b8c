//! The line that TransformerEngine prints under `NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2`. It is Python's `repr`.

use anyhow::{Context, Result, bail, ensure};

use super::described::{self, Tensor};
use super::found::{Format, Found, Line};
use crate::case::Case;

pub struct TransformerEngine;

impl Format for TransformerEngine {
    fn read(&mut self, line: &Line, found: &mut Found) {
        let Some((_, config)) = line.whole.split_once("Running with config={") else { return };
        let trains = config.contains("'is_training': True");
        for op in ["forward", "backward"].into_iter().take(1 + usize::from(trains)) {
            found.add(line, case(config, op));
        }
        if config.contains("'qkv_layout': 'sb") {
            found.complain(line, "its order sbhd is profiled as bshd");
        }
        if config.contains("'attn_mask_type': 'padding") {
            found.complain(line, described::FULL_LENGTHS);
        }
    }
}

fn case(config: &str, op: &str) -> Result<Case> {
    ensure!(
        config.contains("'is_training'") && config.contains('}'),
        "TransformerEngine's line is cut short"
    );
    let after = |key: &str| config.split_once(&format!("'{key}': ")).map(|(_, rest)| rest);
    let word = |key: &str| {
        after(key).and_then(|rest| rest.split([',', '}']).next()).map(|it| it.trim_matches('\''))
    };
    let size = |key: &str| {
        word(key)
            .and_then(|it| it.parse::<u64>().ok())
            .with_context(|| format!("TransformerEngine's line has no {key}"))
    };
    ensure!(word("fp8") != Some("True"), "attention in FP8 cannot be profiled");
    ensure!(
        word("softmax_type").is_none_or(|it| it == "vanilla"),
        "attention with sinks cannot be profiled"
    );
    let (batch, heads, queries, keys) =
        (size("batch_size")?, size("num_heads")?, size("max_seqlen_q")?, size("max_seqlen_kv")?);
    let dtype = word("qkv_dtype").unwrap_or_default();
    let tensor =
        |dims: [u64; 4]| Tensor { dtype: dtype.into(), dims: dims.into(), strides: Vec::new() };
    let (width, kv_heads) = (size("head_dim_qk").or(size("head_dim"))?, size("num_gqa_groups")?);
    let [q, k, v] = [
        [batch, heads, queries, width],
        [batch, kv_heads, keys, width],
        [batch, kv_heads, keys, size("head_dim_v").unwrap_or(width)],
    ]
    .map(tensor);

    let mask = match word("attn_mask_type").unwrap_or_default().trim_start_matches("padding_") {
        "no_mask" | "padding" => "none",
        "causal" => "causal",
        "causal_bottom_right" => "bottom-right",
        other => bail!("attention with the mask {other:?} cannot be profiled"),
    };
    let mut options =
        format!("--mask {mask} --dropout {} --op {op}", word("attention_dropout").unwrap_or("0"));
    let window = after("window_size")
        .and_then(|it| it.strip_prefix(['(', '['])?.split([')', ']']).next()?.split_once(", "));
    match window {
        None | Some(("-1", "-1" | "0")) => {}
        Some((left, "0")) => options += &format!(" --window {}", left.parse::<u32>()? as u64 + 1),
        Some(_) => bail!("attention whose window looks ahead cannot be profiled"),
    }
    let kind = word("core_attention_bias_type").unwrap_or("no_bias");
    options += if kind == "alibi" { " --alibi" } else { "" };
    let shape = word("core_attention_bias_shape").filter(|it| it.len() == 4).unwrap_or("1hss");
    let full = [batch, heads, queries, keys];
    let bias =
        tensor(std::array::from_fn(|at| if shape.as_bytes()[at] == b'1' { 1 } else { full[at] }));
    let is_learned = word("core_attention_bias_requires_grad") != Some("False");
    described::attention(
        [&q, &k, &v],
        kind.ends_with("scale_bias").then_some((&bias, is_learned)),
        &options,
    )
}
