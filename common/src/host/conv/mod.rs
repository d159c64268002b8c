//! Convolution on the host, twice: by matrix products for speed, and by a plain loop for trust.

mod gemm;
mod plain;

pub use gemm::gemm;
pub use plain::plain;

use super::dtype::DType;
use super::problem::{Op, Problem};
use super::workload::{Accuracy, Precision, TensorDef, Tensors, Work, Workload, rms};

/// The result of `problem` without its alpha, from the operands that [`Op::tensors`] names.
pub fn convolve(
    problem: &Problem,
    first: &[f64],
    second: &[f64],
    precision: Precision,
) -> Vec<f64> {
    match (precision, problem.dtype) {
        // Sums of int8 products stay far below 2⁵³, so f64 holds them as exactly as i64 would.
        (Precision::Reference, _) => gemm(problem, first, second),
        (Precision::Working, DType::F64) => plain::<f64>(problem, first, second),
        (Precision::Working, DType::I8) => plain::<i64>(problem, first, second),
        (Precision::Working, _) => plain::<f32>(problem, first, second),
    }
}

/// Spatial values as depth, height and width.
pub fn three_axes(values: &[u64], missing: usize) -> [usize; 3] {
    let mut axes = [missing; 3];
    for (axis, &value) in axes.iter_mut().rev().zip(values.iter().rev()) {
        *axis = value as usize;
    }
    axes
}

impl Problem {
    /// Standard deviations for the two operands that keep the result inside its type's range.
    pub fn operand_spreads(&self) -> [f64; 2] {
        let growth = (self.reduction_length() as f64).sqrt();
        // A power of two, so that no platform's logarithm or rounding changes the data.
        let shrink = 1.0 / (1u64 << (self.reduction_length().ilog2() / 2)) as f64;
        match self.dtype {
            // Results near 60 leave most outputs unsaturated, and a few percent saturated.
            DType::I8 => [(60.0 / (growth * self.alpha.abs())).sqrt().clamp(0.5, 50.0); 2],
            // These have few exponents, and smaller operands would be mostly subnormal.
            DType::F8 => [1.0, shrink.max(1.0 / 16.0)],
            _ => [1.0, shrink.max(1.0 / 1024.0)],
        }
    }

    /// The root mean square of a sum of unrelated products, halved to allow for padding.
    pub fn typical_result(&self, first: &[f64], second: &[f64]) -> f64 {
        let taps_skipped = if self.op == Op::Dgrad {
            self.stride.iter().map(|&s| s as f64).product()
        } else {
            1.0
        };
        0.5 * (self.reduction_length() as f64 / taps_skipped).sqrt() * rms(first) * rms(second)
    }
}

impl Workload for Problem {
    fn flags(&self) -> String {
        if self.alpha == 1.0 { self.to_string() } else { format!("{self} --alpha={}", self.alpha) }
    }

    fn json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let ([first, second, result], spreads) = (self.op.tensors(), self.operand_spreads());
        let (terms, integer_exact) =
            (self.reduction_length(), self.alpha == 1.0 || self.dtype == DType::I8);
        vec![
            TensorDef::input(first, self.storage(first), spreads[0]),
            TensorDef::input(second, self.storage(second), spreads[1]),
            TensorDef::output(
                result,
                self.storage(result),
                Accuracy { terms, intermediate_error: 0.0, integer_exact },
            ),
        ]
    }

    fn work(&self) -> Work {
        Work::Flops(self.flops())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let [first, second, result] = self.op.tensors();
        let mut sums = convolve(self, &inputs[first], &inputs[second], precision);
        for sum in &mut sums {
            // cuDNN defines the int8 result by an f32 product, which decides the rare near-ties.
            *sum = match self.dtype {
                DType::I8 => f64::from(*sum as f32 * self.alpha as f32),
                _ => *sum * self.alpha,
            };
        }
        Tensors::from([(result, sums)])
    }

    fn uncancelled_size(&self, inputs: &Tensors, _output: &str) -> f64 {
        let [first, second, _] = self.op.tensors();
        self.alpha.abs() * self.typical_result(&inputs[first], &inputs[second])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::host::data::{Fill, generate};
    use crate::host::problem::Mode;

    fn problems() -> impl Strategy<Value = Problem> {
        let axis = (1..9u64, 1..4u64, 0..3u64, 0..3u64, 1..4u64, 1..3u64);
        let choices = (prop::sample::select(Op::ALL), prop::sample::select(Mode::ALL));
        let channels = (1..4u64, 1..4u64, 1..5u64, 1..5u64);
        (choices, channels, prop::collection::vec(axis, 1..=3)).prop_filter_map(
            "the filter must fit",
            |((op, mode), (n, groups, c, k), axes)| {
                let mut problem =
                    Problem { op, mode, ..Problem::new(&[n, groups * c], &[groups * k, c]) };
                problem.input.extend(axes.iter().map(|axis| axis.0));
                problem.filter.extend(axes.iter().map(|axis| axis.1));
                problem.pad = axes.iter().map(|axis| axis.2).collect();
                problem.post_pad = axes.iter().map(|axis| axis.3).collect();
                problem.stride = axes.iter().map(|axis| axis.4).collect();
                problem.dilation = axes.iter().map(|axis| axis.5).collect();
                problem.checked().ok()
            },
        )
    }

    fn assert_both_agree(problem: &Problem) {
        let inputs = generate(&problem.tensors(), 7, Fill::Integers);
        let [first, second, _] = problem.op.tensors().map(|name| inputs.get(name));
        let (first, second) = (first.unwrap(), second.unwrap());
        assert!(gemm(problem, first, second) == plain::<i64>(problem, first, second), "{problem}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn gemm_equals_the_plain_loop(problem in problems()) {
            assert_both_agree(&problem);
        }

        /// ⟨conv(x, w), y⟩ = ⟨x, dgrad(y, w)⟩ = ⟨w, wgrad(x, y)⟩
        #[test]
        fn the_gradients_are_adjoints(problem in problems()) {
            let with_op = |op| Problem { op, ..problem.clone() };
            let mut all = generate(&with_op(Op::Fprop).tensors(), 3, Fill::Integers);
            all.extend(generate(&with_op(Op::Dgrad).tensors(), 3, Fill::Integers));
            let products = [Op::Fprop, Op::Dgrad, Op::Wgrad].map(|op| {
                let (name, result) = with_op(op).compute(&all, Precision::Reference).pop_first().unwrap();
                result.iter().zip(&all[name]).map(|(a, b)| a * b).sum::<f64>()
            });
            prop_assert_eq!(products, [products[0]; 3]);
        }
    }

    #[test]
    fn problems_of_several_tiles_agree() {
        for &op in Op::ALL {
            let problem =
                Problem { op, pad: vec![1], ..Problem::new(&[2, 260, 300], &[270, 260, 2]) };
            assert_both_agree(&problem.checked().unwrap());
        }
    }

    #[test]
    fn a_worked_example_in_both_modes() {
        let problem = Problem { pad: vec![1], ..Problem::new(&[1, 1, 3], &[1, 1, 2]) };
        let y =
            |mode| gemm(&problem.with(|p| p.mode = mode).unwrap(), &[1.0, 2.0, 3.0], &[10.0, 1.0]);
        assert_eq!(y(Mode::Correlation), [1.0, 12.0, 23.0]);
        assert_eq!(y(Mode::Convolution), [10.0, 21.0, 32.0]);
    }
}
