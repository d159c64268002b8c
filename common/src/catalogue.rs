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

const fn lesson(name: &'static str, least: Least) -> Entry {
    Entry { name, least, habit: Habit::None }
}

/// cuDNN's direct causal calls, which compile with a toolkit's headers.
const DIRECT: Least = Least { unless: &["nvrtc_missing", "cuda_headers_missing"], ..Least::ANY };

pub const LESSONS: &[Entry] = &[
    Entry { habit: Habit::Caches, ..lesson("run_from_heuristics", Least::ANY) },
    lesson("run_from_cudnn_get", Least::ANY),
    lesson("run_from_cudnn_find", Least::ANY),
    lesson("run_from_global_index", Least::ANY),
    lesson("run_with_external_config", Least::ANY),
    lesson("block_using_errata", Least::ANY),
    lesson("run_numerics", Least::ANY),
    lesson("run_conv_add_bias_activation", Least::ANY),
    lesson("run_conv_add_bias_activation_with_cudnn_find", Least::ANY),
    lesson("run_fused_epilogues", Least::COMPILING),
    lesson("run_dp4a", Least::ANY),
    lesson("run_imma", Least::ANY),
    lesson("run_training_step", Least::COMPILING),
    Entry { habit: Habit::Forks, ..lesson("run_serialized_plan", Least::ANY) },
    lesson("run_parallel_autotune", Least::COMPILING),
    Entry {
        habit: Habit::WaitsForCompiler(DIRECT.with_cudnn(92200)),
        ..lesson("run_causal_conv1d", Least::COMPILING)
    },
    Entry {
        habit: Habit::WaitsForCompiler(DIRECT.with_cudnn(92400)),
        ..lesson("run_b2b_causal_conv1d", DIRECT.with_cudnn(92400))
    },
    Entry { habit: Habit::OwnKernels, ..lesson("run_causal_conv1d_stream", Least::COMPILING) },
    lesson("run_matmul", Least::COMPILING),
    lesson("run_norm", Least::COMPILING.on_arch(80)),
    lesson("run_pooling", Least::COMPILING.on_arch(80)),
    lesson("run_attention", Least::ATTENTION),
    lesson("run_attention_backward", Least::ATTENTION),
    lesson("run_paged_attention", Least::ATTENTION),
    lesson("run_transformer_block", Least::ATTENTION),
];

pub const TOOLS: [&str; 5] =
    ["cudnn_doctor", "cudnn_fleet", "cudnn_profile", "cudnn_smoke", "cudnn_stress"];

/// How the smoke test's tasks start whose times are compared between GPUs.
pub const LOAD: &str = "load";
