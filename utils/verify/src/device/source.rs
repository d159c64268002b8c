//! The CUDA source of the reference's kernels. All together take seconds to compile, so each stands alone.

use gpu::Source;

use crate::functions::CUDA_FORMULAS;

macro_rules! in_files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("kernels/", $name, ".cu")))),*] };
}

const KERNELS: [(&str, &str); 8] = in_files![
    "compare",
    "summarise",
    "convolve",
    "multiply",
    "pointwise",
    "sum",
    "softmax",
    "undefine"
];

/// Each of the reference's kernels by name, with a source that compiles without a GPU.
pub fn kernel_sources() -> impl Iterator<Item = (&'static str, Source)> {
    KERNELS.into_iter().map(|(name, kernel)| {
        let formulas = if name == "pointwise" { CUDA_FORMULAS } else { "" };
        let text = [formulas, include_str!("kernels/shared.cuh"), kernel].concat();
        (name, Source { text, options: Vec::new() })
    })
}
