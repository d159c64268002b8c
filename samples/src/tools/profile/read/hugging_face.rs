//! A Hugging Face model's `config.json`, as the forward pass of a transformer.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::found::{Format, Found, Line};
use crate::case::Case;

const MOST_BYTES: usize = 4 << 20;
/// Decoders with RMS norms and a gated feed-forward network.
const LIKE_LLAMA: &[&str] = &[
    "llama",
    "mistral",
    "mixtral",
    "ministral",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "olmo2",
    "phi3",
    "smollm3",
    "gpt_oss",
];
/// Models with layer norms, biases and a plain feed-forward network. The first ones are decoders.
const LIKE_GPT2: &[&str] = &["gpt2", "gpt_neox", "opt", "phi", "starcoder2"];
const LIKE_BERT: &[&str] = &["bert", "roberta", "xlm-roberta", "distilbert", "electra", "vit"];

/// An object's text so far, with how many braces are open.
#[derive(Default)]
pub struct Config(Option<(String, i64)>);

impl Format for Config {
    fn read(&mut self, line: &Line, found: &mut Found) {
        let own = line.own.trim_end();
        // transformers logs a configuration behind its class's name.
        let is_start = own.ends_with("Config {") || (self.0.is_none() && own.starts_with('{'));
        if is_start {
            self.finish(found);
            self.0 = Some(Default::default());
        }
        let Some((text, depth)) = &mut self.0 else { return };
        text.push_str(if is_start { &own[own.find('{').unwrap_or(0)..] } else { own });
        *depth += own.matches('{').count() as i64 - own.matches('}').count() as i64;
        if *depth <= 0 || text.len() > MOST_BYTES {
            self.finish(found);
        }
    }

    fn finish(&mut self, found: &mut Found) {
        let Some((text, _)) = self.0.take().filter(|(text, _)| text.contains("\"model_type\""))
        else {
            return;
        };
        // Python writes a word for infinity that JSON lacks.
        let config = serde_json::from_str(&text.replace("Infinity", "1e308"));
        let read = config.context("it is cut short or damaged").and_then(|it| model(&it, found));
        read.unwrap_or_else(|cause| found.complain("the configuration", cause));
    }
}

fn model(whole: &Value, found: &mut Found) -> Result<()> {
    let config = whole.get("text_config").unwrap_or(whole);
    let first = |keys: &[&str]| keys.iter().map(|key| &config[key]).find(|value| !value.is_null());
    let size = |keys: &[&str]| {
        let size = first(keys).and_then(Value::as_u64).filter(|size| (1..1 << 24).contains(size));
        size.with_context(|| format!("it has no {} from 1 to 2²⁴", keys[0]))
    };
    let kind = config["model_type"].as_str().unwrap_or_default();
    let is_known = [LIKE_LLAMA, LIKE_GPT2, LIKE_BERT].iter().any(|kinds| kinds.contains(&kind));
    if !is_known {
        let is_unusual = first(&["kv_lora_rank", "state_size", "is_encoder_decoder"])
            .is_some_and(|it| *it != false);
        if config["rms_norm_eps"].is_null() || is_unusual {
            bail!(
                "the layers of a {kind:?} model are not known: give a trace or an ONNX export of it"
            );
        }
        found.complain(
            "the configuration",
            format!("a {kind:?} model is read as if it were built like Llama"),
        );
    }
    for part in ["vision_config", "audio_config", "quantization_config", "attn_logit_softcapping"] {
        if !whole[part].is_null() {
            found.complain("the configuration", format!("its {part} is left out"));
        }
    }
    let (is_encoder, is_gated) =
        (LIKE_BERT.contains(&kind), !is_known || LIKE_LLAMA.contains(&kind));
    let (width, heads) = (
        size(&["hidden_size", "n_embd", "dim"])?,
        size(&["num_attention_heads", "n_head", "n_heads"])?,
    );
    let (layers, kv_heads) = (
        size(&["num_hidden_layers", "n_layer", "n_layers"])?,
        size(&["num_key_value_heads"]).unwrap_or(heads),
    );
    let head = size(&["head_dim"]).unwrap_or(width / heads);
    let inner =
        size(&["intermediate_size", "n_inner", "ffn_dim", "hidden_dim"]).unwrap_or(4 * width);
    let image = size(&["image_size"]).ok().zip(size(&["patch_size"]).ok());
    let length =
        image.map_or_else(|| found.seq_len(), |(image, patch)| Ok((image / patch).pow(2) + 1));
    let (batch, length) = match (found.batch(), length) {
        (Err(_), Err(_)) => {
            bail!("it leaves the batch and the length open: give --batch and --seq-len")
        }
        (batch, length) => (batch?, length?),
    };
    let tokens = batch.saturating_mul(length);
    found.takes_types = true;
    let stated = [config, whole]
        .into_iter()
        .flat_map(|it| [&it["dtype"], &it["torch_dtype"]])
        .find_map(Value::as_str);
    let dtype = found
        .given
        .dtype
        .map_or_else(|| super::described::dtype(stated.unwrap_or("float32")), Ok)?;
    ensure!(head > 0, "it has more heads than channels");

    let mut add = |name: &str, count: u64, family: &str, flags: String| {
        let case = Case::parse(family, &format!("{flags} --dtype {dtype}"));
        if count > 0 {
            found.add(
                name,
                case.map(|case| Case { name: name.into(), count, ..case }).map_err(Into::into),
            );
        }
    };
    let linear = |m: u64, n: u64, k: u64, has_bias: bool| {
        // GPT-2 stores its weights the other way round.
        let transposed =
            if kind == "gpt2" && n != size(&["vocab_size"]).unwrap_or(0) { "none" } else { "b" };
        format!(
            "--m {m} --n {n} --k {k} --transpose {transposed} --epilogue {}",
            if has_bias { "bias" } else { "none" }
        )
    };
    if let Some((image, patch)) = image {
        let channels = size(&["num_channels"]).unwrap_or(3);
        add(
            "patch_embeddings",
            1,
            "conv",
            format!(
                "--input {batch},{channels},{image},{image} --filter {width},{channels},{patch},{patch} --stride {patch} --layout nchw"
            ),
        );
    }
    let usual_eps = if is_gated {
        1e-6
    } else if is_encoder {
        1e-12
    } else {
        1e-5
    };
    let eps = first(&["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"])
        .and_then(Value::as_f64)
        .unwrap_or(usual_eps);
    let norm = |input: String| {
        format!(
            "--kind {} --input {input} --eps {eps} --op forward",
            if is_gated { "rms" } else { "layer" }
        )
    };
    let each = match kind {
        "gemma2" | "gemma3_text" => 4,
        "phi" => 1,
        _ => 2,
    };
    add("norm", each * layers + 1, "norm", norm(format!("{batch},{length},{width}")));
    if ["qwen3", "qwen3_moe", "gemma3_text"].contains(&kind) {
        add("q_norm", layers, "norm", norm(format!("{batch},{length},{heads},{head}")));
        add("k_norm", layers, "norm", norm(format!("{batch},{length},{kv_heads},{head}")));
    }

    let has_bias = first(&["attention_bias"]).map_or(!is_gated, |it| *it == true);
    let projections = match ["gpt2", "gpt_neox", "phi3"].contains(&kind) {
        true => vec![("qkv_proj", heads + 2 * kv_heads)],
        false => vec![("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)],
    };
    for (name, heads) in projections {
        add(
            name,
            layers,
            "matmul",
            linear(tokens, heads * head, width, has_bias || kind.starts_with("qwen2")),
        );
    }
    let window = size(&["sliding_window"])
        .ok()
        .filter(|&it| it < length && config["use_sliding_window"] != false);
    let windowed = match (window, config["layer_types"].as_array()) {
        (None, _) => 0,
        (_, Some(kinds)) => kinds.iter().filter(|it| *it == "sliding_attention").count() as u64,
        _ if kind.starts_with("gemma") => {
            layers - layers / size(&["sliding_window_pattern"]).unwrap_or(2)
        }
        _ => layers,
    };
    let attention = format!(
        "--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq-len {length} --head-dim {head} --mask {}",
        if is_encoder { "none" } else { "causal" }
    );
    add(
        "sliding_attention",
        windowed,
        "attention",
        format!("{attention} --window {}", window.unwrap_or(1)),
    );
    add("attention", layers.saturating_sub(windowed), "attention", attention);
    add("o_proj", layers, "matmul", linear(tokens, width, heads * head, has_bias));

    // Each expert is taken to get an equal share of the tokens.
    let experts = size(&["num_local_experts", "num_experts"]).ok();
    let rows = experts.map_or(tokens, |all| {
        tokens.saturating_mul(size(&["num_experts_per_tok"]).unwrap_or(1)).div_ceil(all)
    });
    let (inner, count) =
        (size(&["moe_intermediate_size"]).unwrap_or(inner), layers * experts.unwrap_or(1));
    experts
        .into_iter()
        .for_each(|experts| add("router", layers, "matmul", linear(tokens, experts, width, false)));
    let shared =
        size(&["shared_expert_intermediate_size"]).ok().map(|inner| (tokens, inner, layers));
    for (rows, inner, count) in [(rows, inner, count)].into_iter().chain(shared) {
        add("gate_proj", count * u64::from(is_gated), "matmul", linear(rows, inner, width, false));
        add("up_proj", count, "matmul", linear(rows, inner, width, !is_gated));
        add("down_proj", count, "matmul", linear(rows, width, inner, !is_gated));
    }
    if !is_encoder {
        add("lm_head", 1, "matmul", linear(tokens, size(&["vocab_size"])?, width, false));
    }
    Ok(())
}
