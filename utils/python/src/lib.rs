//! `cudnn_samples._native`. The documents of each item become its docstring.

mod attention;
mod causal;
mod devices;
mod dlpack;
mod errors;
mod execute;
mod graph;
mod operations;
mod plan;
mod planning;
mod reference;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        causal::{CausalPass, CausalUpdate},
        errors::{CudnnError, NoPlanError},
        graph::{Graph, Tensor},
        plan::{Plan, Verdict},
        planning::{Filter, known_defects},
    };
}
