//! The kernels that a plan launches, and what their names give away.

use gpu::{Gpu, Recording};

use super::timing::Run;
use crate::host::check::Shortcuts;

/// What one run launches. An old driver cannot say, and gives nothing.
pub fn of(gpu: &Gpu, run: Run) -> Vec<String> {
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

impl Shortcuts {
    /// Adds the shortcuts that a few engines take without a note, and that their kernels' names show.
    pub fn shown_by(self, kernels: &[String]) -> Shortcuts {
        let any = |word: &str| kernels.iter().any(|name| name.to_lowercase().contains(word));
        // This legacy dgrad adds into its output in a few passes.
        let adds_in_place = !self.narrow_sums && any("dgrad2d_alg1");
        Shortcuts {
            transform: self.transform || any("fft") || any("winograd"),
            narrow_sums: self.narrow_sums || adds_in_place,
            slices: if adds_in_place { Some(4) } else { self.slices },
            ..self
        }
    }
}
