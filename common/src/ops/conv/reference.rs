//! Convolution on the host, twice: by matrix products for speed, and by a plain loop for trust.

use super::gemm::gemm;
use super::plain::plain;
use super::problem::{Op, Problem};
use crate::numbers::dtype::DType;
use crate::ops::tensor::{Accuracy, Draw, Exactness, TensorDef, Tensors, rms};
use crate::ops::workload::Precision;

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

    /// Its two operands. On exact inputs, the filter or else x is dense, and the other sparse.
    pub(super) fn operands(&self) -> [TensorDef; 2] {
        let ([first, second, _], spreads) = (self.op.tensors(), self.operand_spreads());
        let sparse = if self.op == Op::Wgrad { second } else { first };
        [(first, spreads[0]), (second, spreads[1])].map(|(name, spread)| {
            let exact =
                if name == sparse { Draw::Sparse(self.reduction_length()) } else { Draw::Signs };
            // int8 sums are exact anyway, and signs would be too small to survive the scale.
            let exact = Some(exact).filter(|_| self.dtype != DType::I8);
            TensorDef::input(name, self.storage(name), Draw::Normal(spread), exact)
        })
    }

    pub(super) fn accuracy(&self, exactness: Exactness) -> Accuracy {
        Accuracy {
            has_large_tiles: self.filter[2..] == [5, 5],
            ..Accuracy::new(self.reduction_length(), self.dtype, exactness)
        }
    }

    /// Its result, with its alpha.
    pub(super) fn result(&self, inputs: &Tensors, precision: Precision) -> Vec<f64> {
        let [first, second, _] = self.op.tensors();
        let mut sums = convolve(self, &inputs[first], &inputs[second], precision);
        for sum in &mut sums {
            // cuDNN defines the int8 result by an f32 product, which decides the rare near-ties.
            *sum = match self.dtype {
                DType::I8 => f64::from(*sum as f32 * self.alpha as f32),
                _ => *sum * self.alpha,
            };
        }
        sums
    }

    /// How many elements of the result the first element of the first operand takes part in.
    pub fn reach_of_first_element(&self) -> usize {
        let [first, second, _] =
            self.op.tensors().map(|name| self.storage(name).elements() as usize);
        let mut lone = vec![0.0; first];
        lone[0] = 1.0;
        gemm(self, &lone, &vec![1.0; second]).iter().filter(|&&sum| sum != 0.0).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::check::inputs::{Fill, Kind, generate};
    use crate::ops::conv::problem::Mode;

    const INTEGERS: Kind = Kind::Usual(Fill::Integers);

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
        let inputs = generate(problem, 7, INTEGERS);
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
            let mut all = generate(&with_op(Op::Fprop), 3, INTEGERS);
            all.extend(generate(&with_op(Op::Dgrad), 3, INTEGERS));
            let products = [Op::Fprop, Op::Dgrad, Op::Wgrad].map(|op| {
                let (name, result) = (op.tensors()[2], with_op(op).result(&all, Precision::Reference));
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
