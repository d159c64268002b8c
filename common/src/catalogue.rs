//! The list of lessons, in the course's order. The smoke test runs it, and a test keeps it in step.

pub struct Lesson {
    pub name: &'static str,
    /// Whether every supported GPU must be able to run it, so that a skip is a failure.
    pub is_required: bool,
}

const fn required(name: &'static str) -> Lesson {
    Lesson { name, is_required: true }
}

const fn optional(name: &'static str) -> Lesson {
    Lesson { name, is_required: false }
}

pub const LESSONS: &[Lesson] = &[
    required("run_from_heuristics"),
    required("run_from_cudnn_get"),
    required("run_from_cudnn_find"),
    required("run_from_global_index"),
    required("run_with_external_config"),
    required("block_using_errata"),
    optional("run_numerics"),
    required("run_conv_add_bias_activation"),
    required("run_conv_add_bias_activation_with_cudnn_find"),
    optional("run_fused_epilogues"),
    required("run_dp4a"),
    required("run_imma"),
    optional("run_training_step"),
    optional("run_serialized_plan"),
    optional("run_parallel_autotune"),
    required("run_causal_conv1d"),
    optional("run_b2b_causal_conv1d"),
];

pub const TOOLS: [&str; 4] = ["cudnn_doctor", "cudnn_profile", "cudnn_smoke", "cudnn_stress"];
