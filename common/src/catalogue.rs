//! The list of lessons, in the course's order. The smoke test runs it, and a test keeps it in step.

use cudnn::Version;

/// The least on which something must run. A skip on anything that meets it is a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Least {
    /// The compute capability: 75 is sm_75.
    pub arch: u32,
    pub cudnn: Version,
    /// The doctor's warnings that name something else which it cannot do without.
    pub unless: &'static [&'static str],
}

impl Least {
    /// Every GPU and cuDNN that the samples support.
    pub const ANY: Least = Least { arch: 75, cudnn: Version(90000), unless: &[] };
    /// The same, for a graph that only run-time compiled engines take.
    pub const COMPILING: Least = Least {
        unless: &["nvrtc_missing", "nvrtc_too_old", "compiled_engines_hidden"],
        ..Least::ANY
    };

    /// For attention, with all the options that the samples use.
    pub const ATTENTION: Least = Least::COMPILING.on_arch(80).with_cudnn(91000);

    pub const fn on_arch(self, arch: u32) -> Least {
        Least { arch, ..self }
    }

    pub const fn with_cudnn(self, version: u32) -> Least {
        Least { cudnn: Version(version), ..self }
    }
}

pub struct Entry {
    pub name: &'static str,
    pub least: Least,
    pub habit: Habit,
    /// How "A GPU would" goes on, when the lesson ends without one.
    pub gpu_adds: &'static str,
}

/// What whoever runs a lesson beside others must know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Habit {
    None,
    /// It keeps a plan cache, unless it is given `--no-cache`.
    Caches,
    /// It starts a second process on the same GPU.
    Forks,
    /// It runs only our own kernels, and so verifies the GPU and nothing of cuDNN.
    OwnKernels,
    /// Where this much is met, it waits for cuDNN's compiler for half a minute.
    WaitsForCompiler(Least),
}

const fn lesson(name: &'static str, least: Least, gpu_adds: &'static str) -> Entry {
    Entry { name, least, habit: Habit::None, gpu_adds }
}

/// cuDNN's direct causal calls, which compile with a toolkit's headers.
const DIRECT: Least = Least { unless: &["nvrtc_missing", "cuda_headers_missing"], ..Least::ANY };

pub const LESSONS: &[Entry] = &[
    Entry {
        habit: Habit::Caches,
        ..lesson(
            "run_from_heuristics",
            Least::ANY,
            "check and time each plan, and cache the fastest in place of the first",
        )
    },
    lesson(
        "run_from_cudnn_get",
        Least::ANY,
        "run this plan, and count the runs that a search takes to pay for itself",
    ),
    lesson(
        "run_from_cudnn_find",
        Least::ANY,
        "settle the order by timing each plan, and run the fastest",
    ),
    lesson(
        "run_from_global_index",
        Least::ANY,
        "run this plan, which is seldom as fast as the heuristics' choice",
    ),
    lesson("run_with_external_config", Least::ANY, "run the chosen plan, and check its result"),
    lesson(
        "block_using_errata",
        Least::ANY,
        "run the first plan that is not blocked, and check its result",
    ),
    lesson(
        "run_numerics",
        Least::ANY,
        "give each plan's own error and speed, and test what its notes promise",
    ),
    lesson(
        "run_conv_add_bias_activation",
        Least::ANY,
        "time the one plan against the separate ones",
    ),
    lesson(
        "run_conv_add_bias_activation_with_cudnn_find",
        Least::ANY,
        "time the plans within the limit, and run the fastest",
    ),
    lesson(
        "run_fused_epilogues",
        Least::COMPILING,
        "compile the first plan, and time it against the separate ones",
    ),
    lesson("run_dp4a", Least::ANY, "show that the result is exact, and how much of it saturates"),
    lesson("run_imma", Least::ANY, "reorder the filter, and time this layout against int8 NHWC"),
    lesson(
        "run_training_step",
        Least::COMPILING,
        "train the network, and time a step with and without a CUDA graph",
    ),
    Entry {
        habit: Habit::Forks,
        ..lesson(
            "run_serialized_plan",
            Least::ANY,
            "compile a plan, and show that loading it is far quicker than that",
        )
    },
    lesson(
        "run_parallel_autotune",
        Least::COMPILING,
        "wait only for the slowest build, and reuse a kernel for other batch sizes",
    ),
    Entry {
        habit: Habit::WaitsForCompiler(DIRECT.with_cudnn(92200)),
        ..lesson(
            "run_causal_conv1d",
            Least::COMPILING,
            "check that no output looks ahead, and time each pass against a copy",
        )
    },
    Entry {
        habit: Habit::WaitsForCompiler(DIRECT.with_cudnn(92400)),
        ..lesson(
            "run_b2b_causal_conv1d",
            DIRECT.with_cudnn(92400),
            "run the block as one kernel, and time each pass against a copy",
        )
    },
    Entry {
        habit: Habit::OwnKernels,
        ..lesson(
            "run_causal_conv1d_stream",
            Least::COMPILING,
            "do this with our kernels, and time each call against a copy",
        )
    },
    lesson(
        "run_matmul",
        Least::COMPILING,
        "time these plans, and any epilogue against separate kernels",
    ),
    lesson(
        "run_norm",
        Least::COMPILING.on_arch(80),
        "check each pass, and time it against a copy of its bytes",
    ),
    lesson(
        "run_pooling",
        Least::COMPILING.on_arch(80),
        "check that each gradient reaches the elements that it belongs to",
    ),
    lesson(
        "run_attention",
        Least::ATTENTION,
        "check the result, also on scores that are sharp or far below zero",
    ),
    lesson("run_attention_backward", Least::ATTENTION, "check each gradient, and time both passes"),
    lesson(
        "run_paged_attention",
        Least::ATTENTION,
        "check a decode step over shuffled pages, and give its speed in GB/s",
    ),
    lesson(
        "run_transformer_block",
        Least::ATTENTION,
        "check the block end to end, and give each step's share of the time",
    ),
    lesson(
        "run_rope",
        Least::ATTENTION,
        "compile the four operations into one kernel, and check it",
    ),
    lesson(
        "run_moe",
        Least::COMPILING.on_arch(90).with_cudnn(91900),
        "check the grouped matmul, and time it against a loop of plain ones",
    ),
    lesson(
        "run_backward_fusions",
        Least::COMPILING.on_arch(80),
        "check both fusions, and time them against separate kernels",
    ),
];

pub fn entry(name: &str) -> Option<&'static Entry> {
    LESSONS.iter().find(|lesson| lesson.name == name)
}

pub const TOOLS: [&str; 6] =
    ["cudnn_doctor", "cudnn_fleet", "cudnn_learn", "cudnn_profile", "cudnn_smoke", "cudnn_stress"];

/// How the smoke test's tasks start whose times are compared between GPUs.
pub const LOAD: &str = "load";
