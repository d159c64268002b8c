//! How long the load tasks take on sound cards. docs/smoke-test.md has the method.

/// A model, a task and its µs.
const TIMES: [(&str, &str, f64); 6] = [
    ("NVIDIA H100 80GB HBM3", "load", 50.2),
    ("NVIDIA H100 80GB HBM3", "load-matmul", 24.7),
    ("NVIDIA H100 80GB HBM3", "load-attention", 30.5),
    ("NVIDIA H200", "load", 49.2),
    ("NVIDIA H200", "load-matmul", 24.5),
    ("NVIDIA H200", "load-attention", 31.0),
];

/// The time of a load task on a sound GPU of this model, if one has been measured.
pub fn usual_micros(model: &str, task: &str) -> Option<f64> {
    TIMES.iter().find(|(ours, load, _)| (*ours, *load) == (model, task)).map(|(.., micros)| *micros)
}
