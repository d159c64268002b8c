//! Whose time a recorded kernel is, where one call computes two gradients.

/// What a kernel's name tells of its job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It computes this operation.
    Named(&'static str),
    /// It is one of cuBLAS's matmuls, which cuDNN takes for 1×1 filters, or ends one.
    Product,
    Helper,
}

impl Role {
    pub fn of(name: &str) -> Role {
        let is_product = ["nvjet", "gemm", "splitKreduce"].iter().any(|word| name.contains(word));
        let named = ["wgrad", "dgrad", "fprop"].into_iter().find(|op| name.contains(op));
        named.map_or(if is_product { Role::Product } else { Role::Helper }, Role::Named)
    }
}

/// Whether any of a matmul's kernels rounds to TF32, which by default PyTorch does not allow.
pub fn shows_tf32<'a>(mut kernels: impl Iterator<Item = &'a str>) -> bool {
    kernels
        .any(|name| name.contains("tf32") || name.contains("s1688gemm") || name.contains("nvjet"))
}

/// The µs of each of a call's problems, given by their flags. Problems and kernels are in the order
/// in which they ran, so a product belongs to the first problem that has no kernel yet.
pub fn share_out(kernels: &[(Role, f64)], problems: &[&str]) -> Vec<f64> {
    let named = |role| match role {
        Role::Named(op) => problems.iter().position(|flags| flags.contains(op)),
        _ => None,
    };
    let is_named = |at: &usize| kernels.iter().any(|&(role, _)| named(role) == Some(*at));
    let (mut waiting, mut current) = ((0..problems.len()).filter(|at| !is_named(at)), None);
    let mut micros = vec![0.0; problems.len()];
    for &(role, time) in kernels {
        let owner = if role == Role::Product { waiting.next().or(current) } else { named(role) };
        current = owner.or(current);
        let owners = &mut micros[owner.map_or(0..problems.len(), |at| at..at + 1)];
        let share = time / owners.len() as f64;
        owners.iter_mut().for_each(|micros| *micros += share);
    }
    micros
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names are from a ResNet-50's backward pass on an H100.
    #[test]
    fn a_matmul_goes_to_the_gradient_that_has_no_kernel_and_a_helper_to_both() {
        let shares = |kernels: &[(&str, f64)]| {
            let kernels = Vec::from_iter(kernels.iter().map(|&(name, us)| (Role::of(name), us)));
            share_out(&kernels, &["--op dgrad", "--op wgrad"])
        };
        let (dgrad, wgrad) = ("sm90_xmma_dgrad_implicit_gemm", "sm80_xmma_wgrad_implicit_gemm");
        let (matmul, sum) = ("nvjet_sm90_hsh_64x128_64x8", "void cublasLt::splitKreduce_kernel");
        assert_eq!(shares(&[(dgrad, 9.0), (matmul, 5.0)]), [9.0, 5.0]);
        assert_eq!(shares(&[(matmul, 5.0), (wgrad, 7.0)]), [5.0, 7.0]);
        assert_eq!(shares(&[(matmul, 6.0), (matmul, 10.0), (sum, 2.0)]), [6.0, 12.0]);
        assert_eq!(shares(&[("Memset (Device)", 1.0), (dgrad, 9.0), (wgrad, 7.0)]), [9.5, 7.5]);
    }
}
