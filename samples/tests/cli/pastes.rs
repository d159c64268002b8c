//! What people paste into `cudnn_profile`: error messages, dumps, logs and traces.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::{Run, Sandbox, in_parallel, root, run};

const SAME: &str =
    "--op fprop --input 4,16,40,36 --filter 48,16,3,3 --pad 0 --post-pad 1 --stride 2 --dtype f16";

pub fn data(name: &str) -> Vec<u8> {
    std::fs::read(root().join("samples/tests/data").join(name)).unwrap()
}

pub fn text(name: &str) -> String {
    let mut text = String::new();
    match name.ends_with(".gz") {
        true => GzDecoder::new(&data(name)[..]).read_to_string(&mut text),
        false => (&data(name)[..]).read_to_string(&mut text),
    }
    .unwrap();
    text
}

pub fn list(contents: impl AsRef<[u8]>, flags: &str) -> Run {
    let sandbox = Sandbox::new();
    sandbox.write("pasted", contents);
    sandbox.run(&format!("cudnn_profile --list --problems pasted {flags}"))
}

fn readings() -> [(&'static str, Vec<String>); 7] {
    let attention = |sizes: &str, op| format!("--family attention {sizes} --op {op}");
    [
        ("xla-attention.txt", vec![attention("--heads 8 --kv-heads 2 --seq-len 320 --kv-len 640 --dtype f16", "forward")]),
        ("frontend-attention.txt", vec![attention("--heads 12 --kv-heads 4 --seq-len 512 --mask causal --layout bhsd", "forward")]),
        ("transformer-engine.txt", ["forward", "backward"].map(|op| attention("--batch 3 --heads 24 --kv-heads 6 --seq-len 384 --head-dim 128 --mask causal --dtype f16", op)).into()),
        ("xla.txt", vec![format!("{SAME} --layout nhwc"), "--op wgrad --input 2,8,30,30 --filter 24,4,5,5 --dtype f32 --layout nchw".into()]),
        ("pytorch-error.txt", vec!["--input 4,16,40,36 --filter 48,16,3,3 --pad 1 --stride 2 --dtype f16 --layout nhwc".into()]),
        ("frontend-error.txt", vec![format!("{SAME} --layout nchw")]),
        ("legacy-api.log", vec!["--input 8,32,14,14 --filter 64,8,3,3 --pad 1 --dtype f32 --layout nchw".into()]),
    ]
}

#[test]
fn each_format_reads_alike_behind_any_prefix_colour_or_compression() {
    in_parallel(readings(), |(name, problems)| {
        let expected = problems
            .iter()
            .map(|flags| run(&format!("cudnn_profile --list {flags}")).list("problems")[0].clone())
            .collect_vec();
        let (plain, mut gzip) = (text(name), GzEncoder::new(Vec::new(), Compression::fast()));
        let framed = |before: &str, after: &str| {
            plain.lines().map(|line| format!("{before}{line}{after}\n")).join("").into_bytes()
        };
        gzip.write_all(plain.as_bytes()).unwrap();
        let forms = [
            format!("\u{feff}Epoch 1\n\n{plain}\nTraceback (most recent call last):\n")
                .into_bytes(),
            framed("", "\r"),
            framed("# ", ""),
            framed(" 3: ", ""),
            framed("[rank1]: ", ""),
            framed("(Worker pid=7) ", ""),
            plain
                .lines()
                .zip(8..)
                .map(|(line, number)| format!("{number}:{line}\n"))
                .join("")
                .into_bytes(),
            framed("2026-01-02T03:04:05.6789012Z ", ""),
            framed("\x1b[31m", "\x1b[0m"),
            plain.replace(' ', "\u{a0}").into_bytes(),
            gzip.finish().unwrap(),
        ];
        for (form, contents) in forms.iter().enumerate() {
            let ran = list(contents, "").is("listed");
            assert!(
                ran.list("problems") == expected && ran.list("warnings").is_empty(),
                "{name}, form {form}: {}",
                ran.stderr
            );
        }
    });
}

#[test]
fn what_is_cut_short_is_named_and_never_guessed() {
    in_parallel(readings(), |(name, _)| {
        let whole = text(name);
        let right = list(&whole, "").list("problems").to_vec();
        for end in (1..24).map(|part| whole.len() * part / 24) {
            let ran = list(&whole.as_bytes()[..end], "");
            assert!(
                ran.list("problems").iter().all(|problem| right.contains(problem)),
                "{name} to byte {end}: {}",
                ran.stderr
            );
            assert!(!ran.list("problems").is_empty() || ran.json["status"] == "invalid");
        }
    });
    let trace = text("pytorch.trace.json.gz");
    list(&trace[..trace.len() / 2], "").says("cut short");
}

#[test]
fn an_unknown_format_gets_one_message_that_lists_the_known_ones() {
    let ran = list("Epoch 1: loss 0.3\n".repeat(500), "")
        .is("invalid")
        .because("torch.profiler")
        .because("XLA")
        .because("benchdnn");
    assert!(ran.stderr.lines().count() < 12, "{}", ran.stderr);
}

/// Each family with its distinct problems, and how often they occur.
fn census(ran: &Run) -> Value {
    let families = ran
        .list("problems")
        .iter()
        .into_group_map_by(|problem| problem["family"].as_str().unwrap());
    let count = |problems: &[&Value]| {
        problems.iter().map(|problem| problem["count"].as_u64().unwrap()).sum::<u64>()
    };
    families
        .iter()
        .map(|(family, problems)| (*family, json!([problems.len(), count(problems)])))
        .collect()
}

#[test]
fn real_traces_and_a_real_dump_give_every_operation() {
    for (name, expected) in [
        (
            "pytorch.trace.json.gz",
            json!({"conv": [8, 16], "attention": [2, 4], "norm": [4, 8], "matmul": [3, 6]}),
        ),
        // Two steps of two layers. Each has attention, two norms and four linear layers with two gradients.
        (
            "transformer.trace.json.gz",
            json!({"attention": [2, 8], "norm": [2, 16], "matmul": [12, 48]}),
        ),
        // Three layers, of which the first needs no data gradient.
        ("jax.hlo.gz", json!({"conv": [8, 8]})),
    ] {
        let ran = list(data(name), "").is("listed");
        assert_eq!((census(&ran), ran.list("warnings")), (expected, &[][..]), "{name}");
    }
    let ran = list(data("pytorch.trace.json.gz"), "--family attention");
    let first = &ran.list("problems")[0];
    assert_eq!(
        json!([first["batch"], first["heads"], first["kv_heads"], first["seq_len"], first["mask"]]),
        json!([3, 8, 2, 160, "causal"])
    );
    assert!(first["recorded_us"].as_f64() > Some(10.0));
}

#[test]
fn a_trace_of_the_rarer_operators_gives_each_or_names_it() {
    let attention = "--family attention --batch 2 --heads 4 --seq-len 32 --head-dim 16 --dtype bf16 --layout bhsd --mask causal";
    let norm =
        |rest| format!("--family norm --kind batch --dtype f32 --layout nchw --input {rest}");
    let matmul =
        |rest| format!("--family matmul --dtype f32 --weights f32 --transpose none {rest}");
    let expected = [
        norm("4,8,6,6 --op forward"),
        norm("4,16,6,6 --op forward"),
        norm("4,16,6,6 --op backward"),
        norm("4,24,6,6 --inference"),
        norm("4,32,6,6 --inference"),
        matmul("--m 8 --n 16 --k 24 --epilogue bias-gelu"),
        matmul("--m 8 --n 32 --k 24 --epilogue none"),
        matmul("--m 40 --n 1 --k 24 --epilogue none"),
        format!("{attention} --op forward"),
        format!("{attention} --op backward"),
    ]
    .map(|flags| run(&format!("cudnn_profile --list {flags}")).list("problems")[0].clone());
    let ran = list(data("cpu.trace.json.gz"), "")
        .is("listed")
        .says("a frozen batch norm cannot be profiled")
        .says("a matmul with packed weights cannot be profiled");
    assert_eq!((ran.list("problems"), ran.list("warnings").len()), (&expected[..], 2));
}

#[test]
fn a_trace_without_shapes_names_the_setting() {
    list(text("pytorch.trace.json.gz").replace("Input Dims", "Other"), "")
        .is("invalid")
        .because("record_shapes");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_log_of_each_family_gives_back_its_problem() {
    let lines = [
        "run_matmul --batch 3 --m 40 --n 24 --k 16 --transpose b --dtype bf16",
        "run_norm --kind rms --input 12,64 --op forward",
        "run_norm --kind batch --input 4,16,30,1",
        "run_attention --heads 4 --kv-heads 2 --seq-len 64 --kv-len 128",
        "run_attention --mask causal --layout bhsd --dropout 0.25",
        "run_attention_backward --bias --mask causal",
    ];
    in_parallel(lines, |line| {
        let sandbox = Sandbox::new();
        let mut lesson = sandbox.command(&format!("{line} --device h100"));
        let logged =
            Run::of(lesson.env("CUDNN_LOGLEVEL_DBG", "3").env("CUDNN_LOGDEST_DBG", "api.log"))
                .is("planned");
        sandbox
            .run("cudnn_profile --problems api.log --list")
            .is("invalid")
            .because("--family all");
        let replayed = sandbox.run("cudnn_profile --problems api.log --list --family all");
        let problem = logged.json["problem"].as_object().unwrap();
        let is_it = |read: &Value| problem.iter().all(|(key, value)| read[key] == *value);
        assert!(replayed.list("problems").iter().any(is_it), "{line}: {}", replayed.stderr);
    });
}
