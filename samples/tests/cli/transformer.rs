//! Matmul, norms, pooling and attention: every option, on a device profile and on a GPU.

use itertools::iproduct;

use crate::support::{Sandbox, in_parallel, run};

const LINES: &[&str] = &[
    "run_matmul",
    "run_matmul --dtype f32",
    "run_matmul --dtype f32 --no-tf32 --transpose both --batch 3 --m 37 --n 50 --k 19",
    "run_matmul --dtype bf16 --epilogue bias-gelu",
    "run_matmul --dtype bf16 --epilogue bias --batch 2 --transpose a",
    "run_matmul --epilogue swiglu",
    "run_matmul --dtype i8",
    "run_matmul --dtype i8 --epilogue bias-gelu",
    "run_matmul --dtype f8",
    "run_matmul --dtype f8 --epilogue swiglu",
    "run_matmul --dtype bf16 --weights i8",
    "run_matmul --m 1 --n 1000 --k 5000 --epilogue bias --dtype bf16",
    "run_norm",
    "run_norm --kind rms --dtype bf16 --input 3,77,520",
    "run_norm --kind batch",
    "run_norm --kind batch --layout nchw --dtype f32",
    "run_norm --kind batch --inference",
    "run_norm --kind batch --input 64,24",
    "run_norm --kind instance",
    "run_norm --kind instance --layout nchw --dtype f32 --input 3,5,7,9",
    "run_norm --kind instance --inference",
    "run_norm --inference --dtype f32 --input 13,101",
    "run_norm --kind rms --inference",
    "run_pooling",
    "run_pooling --window 3 --stride 2 --pad 1 --dtype bf16",
    "run_pooling --kind avg --window 3 --stride 2 --pad 1 --dtype f32 --input 3,24,17,19",
    "run_pooling --kind avg --input 32,512,7,7 --window 7",
    "run_pooling --kind avg --dtype bf16",
    "run_pooling --input 2,8,40,40 --window 8,16",
    "run_pooling --input 2,8,9,10,11 --window 2",
    "run_paged_attention",
    "run_paged_attention --lengths 4000,17,900,1 --page-size 64 --heads 32 --kv-heads 8 --head-dim 128 --dtype f16",
    "run_paged_attention --lengths 5,0,33 --page-size 1",
    "run_transformer_block",
    "run_transformer_block --batch 1 --seq-len 200 --heads 6 --kv-heads 2 --head-dim 128 --dtype f16",
];
const ATTENTION_OPTIONS: &[&str] = &[
    "",
    "--mask causal --kv-heads 2 --head-dim 128",
    "--layout bhsd --dtype f16 --seq-len 128 --kv-len 384 --mask bottom-right --window 100",
    "--lengths 256,77,0,128",
    "--lengths 256,77,128 --ragged --mask causal --kv-heads 2",
    "--bias",
    "--alibi",
    "--dropout 0.25 --mask causal",
    "--seq-len 384 --kv-len 128 --window 64",
    "--seq-len 256 --kv-len 128 --mask bottom-right",
    "--seq-len 100 --mask causal --head-dim 40",
    "--deterministic --mask causal --bias",
];

fn lines() -> impl Iterator<Item = String> {
    let attention = iproduct!(["run_attention", "run_attention_backward"], ATTENTION_OPTIONS);
    let attention = attention.map(|(lesson, options)| format!("{lesson} {options}"));
    LINES.iter().map(|line| line.to_string()).chain(attention)
}

#[test]
#[ignore = "needs cuDNN"]
fn every_option_plans_for_an_h100() {
    // Only cuBLAS's engine sums in true f32, and it does not answer for a device profile.
    let lines = lines().filter(|line| !line.contains("--no-tf32"));
    in_parallel(lines, |line| drop(run(&format!("{line} --device h100")).is("planned")));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_option_passes() {
    in_parallel(lines(), |line| drop(run(&format!("{line} --device 0")).is("passed")));
}

#[test]
fn a_dump_is_in_logical_order_whatever_the_layout() {
    for (line, layouts, file) in [
        ("run_matmul --m 5 --n 6 --k 7", ["--transpose none", "--transpose both"], "c.npy"),
        ("run_attention_backward --lengths 9,4", ["--layout bhsd", "--ragged"], "dk.npy"),
        ("run_norm --kind batch --input 2,3,4,5", ["--layout nchw", "--layout nhwc"], "dx.npy"),
    ] {
        let sandbox = Sandbox::new();
        let [first, second] = layouts.map(|layout| {
            sandbox.run(&format!("{line} {layout} --device host --dump out")).is("host_only");
            sandbox.run(&format!("{line} {layout} --device host --load out")).is("host_only");
            std::fs::read(sandbox.path("out").join(file)).unwrap()
        });
        assert!(first == second, "{line}");
    }
}

#[test]
fn bad_shapes_are_named() {
    for (line, words) in [
        ("run_matmul --k 0", "--k has 0"),
        ("run_matmul --weights f8", "--weights f8"),
        ("run_matmul --batch 2000000000 --m 2000000000 --n 2000000000", "overflows"),
        ("run_norm --input 4,0", "4,0"),
        ("run_norm --kind instance --input 4,4", "3 to 5 sizes"),
        ("run_norm --kind batch --input 1,4", "no variance"),
        ("run_norm --eps -1", "--eps -1"),
        ("run_pooling --window 99", "[99, 99]"),
        ("run_pooling --stride 0", "stride of [0, 0] never"),
        ("run_pooling --window 12", "--window 12,12"),
        ("run_pooling --pad 1,1,1", "--pad 1,1,1"),
        ("run_attention --kv-heads 3", "--kv-heads 3"),
        ("run_attention --lengths 5,9 --seq-len 8", "longer than --seq-len 8"),
        ("run_attention --lengths 5,9 --batch 3", "--batch 3"),
        ("run_attention --ragged", "needs --lengths"),
        ("run_attention --dropout 1", "--dropout 1"),
        ("run_attention --window 0", "--window has 0"),
        (
            "run_attention_backward --batch 65535 --heads 65535 --seq-len 16000000 --bias",
            "overflows",
        ),
        ("run_attention_backward --batch 65535 --heads 65535 --seq-len 160000", "overflows"),
        ("run_attention_backward --batch 65535 --heads 65535 --seq-len 1600", "memory"),
        ("run_paged_attention --page-size 12", "--page-size 12"),
        ("run_transformer_block --head-dim 7", "--head-dim 7"),
    ] {
        run(&format!("{line} --device host")).is("invalid").because(words);
    }
}

#[test]
fn a_few_rows_of_attention_that_round_alike_are_no_fault() {
    let problem = "--batch 1 --heads 2 --kv-heads 1 --seq-len 3 --head-dim 256 --device host";
    in_parallel(4230..4250, |seed| {
        drop(run(&format!("run_attention_backward {problem} --seed {seed}")).is("host_only"))
    });
}
