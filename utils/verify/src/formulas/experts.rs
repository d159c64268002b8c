//! The product of each expert's rows with its own matrix.

use cudnn::{Result, Step};

use super::formula::{Formula, Operands, Sources, input};
use super::matmul::Matmul;
use super::products::{large_product, rows_of};
use crate::accuracy::{Accuracy, Scale};
use crate::draw::Draws;

pub struct GroupedMatmul<'a>(pub &'a Step);

impl GroupedMatmul<'_> {
    /// The tokens, the experts, K and N.
    fn sizes(&self) -> [u64; 4] {
        let (a, b) = (input(self.0, 0).spec.dims(), input(self.0, 1).spec.dims());
        [a[1], b[0], b[1], b[2]]
    }
}

impl Formula for GroupedMatmul<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        let [tokens, experts, ..] = self.sizes();
        // A router is never fair, so the shares grow from one expert to the next.
        let start =
            |expert: u64| (tokens as f64 * (expert as f64 / experts as f64).powi(2)).floor();
        if port == 2 {
            Ok(Draws::given((0..experts).map(start)))
        } else {
            Matmul(self.0).draws(port, sources)
        }
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Matmul(self.0).accuracies(&operands[..2])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let ([tokens, _, k, n], [a, b, starts]) =
            (self.sizes(), [at.host(0)?, at.host(1)?, at.host(2)?]);
        let ends = starts.iter().skip(1).copied().chain([tokens as f64]);
        let is_sorted =
            starts[0] == 0.0 && starts.iter().zip(ends.clone()).all(|(start, end)| *start <= end);
        require!(
            is_sorted,
            "the experts' starts must rise from 0, and stay among the {tokens} tokens"
        );
        let mut result = Vec::new();
        for ((start, end), weights) in starts.iter().zip(ends).zip(b.chunks((k * n) as usize)) {
            let rows = &a[*start as usize * k as usize..end as usize * k as usize];
            if !rows.is_empty() {
                result.extend(large_product(rows_of(rows, k), rows_of(weights, n), at.precision));
            }
        }
        Ok(vec![result])
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let factors = Operands { values: at.values[..2].to_vec(), random: None, ..*at };
        Matmul(self.0).scales(&factors)
    }

    fn products(&self) -> f64 {
        Matmul(self.0).products()
    }
}
