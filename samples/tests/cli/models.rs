//! `cudnn_profile` on whole models, and on sources that are mixed: nothing is dropped in silence.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::pastes::{data, list, text};
use crate::support::{Run, Sandbox, in_parallel};

/// These fields of each problem of a family.
fn fields(ran: &Run, family: &str, keys: &[&str]) -> Value {
    let problems = ran.list("problems").iter().filter(|problem| problem["family"] == family);
    problems.map(|problem| Value::from_iter(keys.iter().map(|key| problem[key].clone()))).collect()
}

/// A trace of calls, each with its operator, its tensors' sizes and strides, its settings and a kernel.
fn trace(calls: &[(&str, Value, Value, Value, &str)]) -> String {
    let events = calls.iter().zip(1..).flat_map(|((operator, dims, strides, settings, kernel), id)| {
        let dtype = if operator.ends_with("mm") { "float" } else { "c10::Half" };
        let args = json!({"External id": id, "Input Dims": dims, "Input Strides": strides,
                          "Concrete Inputs": settings, "Input type": vec![dtype; 9]});
        [
            json!({"cat": "cpu_op", "name": format!("aten::{operator}"), "ts": 100 * id, "dur": 9, "args": args}),
            json!({"cat": "kernel", "name": kernel, "ts": 100 * id, "dur": 10, "args": {"External id": id}}),
        ]
    });
    json!({"traceEvents": events.collect_vec()}).to_string()
}

#[test]
fn a_trace_leads_with_its_coverage_and_names_the_rest() {
    let ran = list(data("own-kernels.trace.json"), "");
    assert!(ran.stderr.starts_with("# coverage 10.0%"), "{}", ran.stderr);
    assert_eq!(
        json!([ran.json["coverage"], ran.json["left_out"][0]["kernel"]]),
        json!([0.1, "experts_kernel"])
    );
    assert_eq!(fields(&ran, "norm", &["input", "eps"]), json!([[[2, 96, 384], 1e-12]]));
    assert_eq!(list(data("own-kernels.trace.json"), "--family norm").json["coverage"], 0.02);
    assert!(list(data("xla.txt"), "").json["coverage"].is_null());
    list(text("own-kernels.trace.json").replace("aten::", "own::"), "")
        .is("invalid")
        .because("experts_kernel");
}

#[test]
fn interleaved_ranks_keep_their_own_problems_or_are_refused() {
    let log = text("two-ranks.log");
    let prefixes = [
        ["[default0]:", "[default1]:"],
        ["alpha: ", "beta: "],
        ["(W pid=1) ", "(W pid=2) "],
        ["0: ", "1: "],
    ];
    in_parallel(prefixes, |[first, second]| {
        let ran = list(log.replace("[default0]:", first).replace("[default1]:", second), "");
        assert_eq!(
            fields(&ran, "conv", &["input", "filter"]),
            json!([[[8, 32, 14, 14], [64, 8, 3, 3]], [[8, 32, 7, 7], [96, 8, 1, 1]]])
        );
    });
    list(log.replace("[default0]:", "").replace("[default1]:", ""), "")
        .is("invalid")
        .because("mixed");
}

#[test]
fn sources_that_are_joined_are_all_read() {
    let (trace, xla) = (text("own-kernels.trace.json"), text("xla.txt"));
    let ran = list(
        format!("{trace}{}{}\nmb1ic8ih8oc8kh3\n", trace.replace('\n', ""), xla.replace('\n', " ")),
        "",
    );
    assert_eq!(ran.column("problems", "count"), [2, 2, 1, 1, 1], "{}", ran.stderr);
    assert!(ran.json["coverage"] == 0.1 && ran.list("warnings").is_empty());
    let reorder = "%r = s8[8,1,3,3,32]{4,3,2,1,0} custom-call(%w), custom_call_target=\"__cudnn$convReorderFilter\"";
    assert!(list(format!("{xla}\n{reorder}"), "").list("warnings").is_empty());
}

#[test]
fn a_list_reads_back_as_what_was_listed() {
    in_parallel(["pytorch.trace.json.gz", "llama.trace.json.gz", "xla.txt"], |name| {
        let sandbox = Sandbox::new();
        sandbox.write("source", data(name));
        let printed =
            sandbox.command("cudnn_profile --list --problems source").output().unwrap().stdout;
        let [first, again] = [data(name), printed].map(|source| {
            let mut problems = list(source, "").list("problems").to_vec();
            problems
                .iter_mut()
                .for_each(|it| (it["recorded_us"], it["other_names"]) = (Value::Null, Value::Null));
            problems
        });
        assert_eq!(first, again, "{name}");
    });
    list("--family matmul --m 8\n--family matmul --m 0\n", "").is("invalid").because("line 2");
}

#[test]
fn what_a_model_spells_out_is_offered_whole_under_its_layers_name() {
    let ran = list(data("llama.trace.json.gz"), "");
    let layer = "LlamaDecoderLayer_0/LlamaAttention_0";
    assert_eq!(
        fields(&ran, "attention", &["op", "count", "heads", "bias_shape", "name"]),
        json!([["forward", 2, 4, [2, 1], layer], ["backward", 2, 4, [2, 1], layer]])
    );
    assert_eq!(
        fields(&ran, "norm", &["kind", "op", "count"]),
        json!([["rms", "forward", 5], ["rms", "backward", 5]])
    );
}

#[test]
fn a_traced_call_is_read_as_pytorch_means_it() {
    let qkv = json!([[2, 4, 16, 64], [2, 4, 48, 64], [2, 4, 48, 64], [2, 4, 16, 48]]);
    let product =
        |kernel, m| ("mm", json!([[m, 8], [8, 8]]), json!([[8, 1], [8, 1]]), json!([]), kernel);
    let ran = list(
        trace(&[
            (
                "_scaled_dot_product_flash_attention",
                qkv.clone(),
                json!([]),
                json!(["", "", "", "0.", "True"]),
                "flash",
            ),
            (
                "_scaled_dot_product_cudnn_attention",
                qkv,
                json!([[], [], [], [48, 0, 0, 1]]),
                json!(["", "", "", "", "", "0.", "False"]),
                "sdpa",
            ),
            (
                "convolution",
                json!([[2, 1, 9, 9], [8, 1, 3, 3]]),
                json!([[81, 1, 9, 1], [9, 1, 3, 1]]),
                json!(["", "", "", "[1, 1]", "[0, 0]", "[1, 1]", "False"]),
                "fprop",
            ),
            product("sm80_xmma_gemm_f32f32_f32f32", 16),
            product("sm90_xmma_gemm_f32f32_tf32f32", 32),
        ]),
        "",
    );
    assert_eq!(
        fields(&ran, "attention", &["mask", "bias_shape"]),
        json!([["bottom-right", null], ["none", [2, 1, 1]]])
    );
    assert_eq!(fields(&ran, "conv", &["layout"]), json!([["nhwc"]]));
    let in_full_f32 = ran.stderr.lines().filter(|line| line.contains("without TF32")).collect_vec();
    assert!(matches!(in_full_f32[..], [only] if only.contains("--m 16")), "{}", ran.stderr);
}

#[test]
fn a_configuration_gives_a_models_layers_at_the_sizes_that_are_asked_for() {
    let ran = list(data("config.json"), "--batch 2 --seq-len 96");
    assert_eq!(
        fields(
            &ran,
            "attention",
            &["batch", "heads", "kv_heads", "seq_len", "head_dim", "mask", "dtype", "count"]
        ),
        json!([[2, 10, 2, 96, 64, "causal", "bf16", 6]])
    );
    assert_eq!(
        fields(&ran, "norm", &["kind", "input", "eps", "count"]),
        json!([["rms", [2, 96, 640], 1e-6, 13]])
    );
    assert_eq!(
        fields(&ran, "matmul", &["n", "k", "count"]),
        json!([[640, 640, 12], [128, 640, 12], [1728, 640, 12], [640, 1728, 6], [32000, 640, 1]])
    );
    list(data("config.json"), "").is("invalid").because("--batch and --seq-len");
    list(r#"{"model_type": "mamba", "state_size": 16}"#, "")
        .is("invalid")
        .because("\"mamba\" model are not known");
    list(data("xla.txt"), "--batch 2").is("invalid").because("nothing here is open");
}

/// PyTorch exported this model with an open batch, and with no sizes but those of its input.
#[test]
fn sizes_are_followed_through_an_onnx_model() {
    let ran = list(data("small.onnx.gz"), "--batch 5 --dtype f16");
    assert_eq!(
        fields(&ran, "conv", &["name", "op", "input", "dtype"]),
        json!([
            ["/stem/Conv", "fprop", [5, 3, 16, 16], "f16"],
            ["/up/ConvTranspose", "dgrad", [5, 16, 8, 8], "f16"]
        ])
    );
    assert_eq!(
        fields(&ran, "attention", &["batch", "heads", "seq_len", "head_dim"]),
        json!([[5, 2, 64, 8]])
    );
    assert_eq!(fields(&ran, "matmul", &["m", "n", "k"])[3], json!([5, 10, 16]));
    list(data("small.onnx.gz"), "").is("invalid").because("--batch");
    list(&data("small.onnx.gz")[..900], "--batch 1").is("invalid");
}

#[test]
fn deepbench_gives_width_before_height() {
    let header = "std::vector<std::tuple<unsigned int>> set = {\n  std::make_tuple(700, 161, 1, 4, 32, 20, 5, 3, 0, 2, 1),\n  // std::make_tuple(1),\n};";
    assert_eq!(
        fields(&list(header, ""), "conv", &["input", "filter", "pad", "stride"]),
        json!([[[4, 1, 161, 700], [32, 1, 5, 20], [0, 3], [1, 2]]])
    );
}
