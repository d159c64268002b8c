//! The kernels that a plan launches.

use gpu::{Gpu, Recording};
use verify::Launch;

/// What one run launches. An old driver cannot say, and gives nothing.
pub fn of(gpu: &Gpu, run: Launch) -> Vec<String> {
    let names =
        Recording::capture(gpu, 1, run).ok().and_then(|recording| recording.node_names().ok());
    let readable = |name: String| {
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        let demangled = cpp_demangle::Symbol::new(name.as_bytes())
            .ok()
            .and_then(|symbol| symbol.demangle(&options).ok());
        demangled.unwrap_or(name)
    };
    names.into_iter().flatten().map(readable).collect()
}

/// Template arguments and tile sizes make some names hundreds of characters long.
pub fn brief(kernel: &str) -> String {
    let name = if kernel.starts_with("cutlass") {
        kernel
    } else {
        kernel.split('<').next().unwrap_or(kernel)
    };
    name.chars().take(89).collect()
}
