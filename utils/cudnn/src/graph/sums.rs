//! One element of a result, written out as the sum that defines it.

use itertools::{Itertools, iproduct, izip};

use super::builder::GraphBuilder;
use super::op::ConvMode;
use super::tensor::TensorInfo;

/// `factor` times the sum of products of one element from each operand.
pub(crate) struct Sum<'graph> {
    pub operands: Vec<&'graph TensorInfo>,
    /// A term takes one choice from each list. Each choice adds to each operand's offset in memory.
    pub choices: Vec<Vec<[u64; 2]>>,
    pub factor: f64,
}

impl Sum<'_> {
    pub fn terms(&self) -> u64 {
        self.choices.iter().map(|list| list.len() as u64).product()
    }

    /// `value` gives an operand's element at an offset.
    pub fn evaluate(&self, value: &impl Fn(&TensorInfo, u64) -> f64) -> f64 {
        self.factor * self.below(0, [0; 2], value)
    }

    fn below(&self, list: usize, at: [u64; 2], value: &impl Fn(&TensorInfo, u64) -> f64) -> f64 {
        match self.choices.get(list) {
            Some(choices) => choices
                .iter()
                .map(|[a, b]| self.below(list + 1, [at[0] + a, at[1] + b], value))
                .sum(),
            None => self.operands.iter().zip(at).map(|(operand, at)| value(operand, at)).product(),
        }
    }
}

impl GraphBuilder {
    /// The sum behind an element of `result`, where the graph is one convolution, or the result is
    /// the gradient of a norm's bias.
    pub(crate) fn sum_behind(&self, result: &TensorInfo, at: &[u64]) -> Option<Sum<'_>> {
        let [node] = &self.nodes[..] else { return None };
        let is_bias = node.outputs.get(2) == Some(&(result.uid as usize - 1));
        let Some(&[_, _, dy, ..]) = self.inputs_of("NormBwd", "").as_deref() else {
            return self.convolution_sum(at);
        };
        let along = |axis: usize| {
            let is_summed = result.spec.dims()[axis] == 1;
            let places = if is_summed { 0..dy.spec.dims()[axis] } else { at[axis]..at[axis] + 1 };
            places.map(|place| [place * dy.spec.strides()[axis], 0]).collect()
        };
        is_bias.then(|| Sum {
            operands: vec![dy],
            choices: (0..at.len()).map(along).collect(),
            factor: 1.0,
        })
    }

    fn convolution_sum(&self, at: &[u64]) -> Option<Sum<'_>> {
        let (tensors, conv) = (self.first_convolution()?, self.geometry()?);
        // Each triple below is for x, w and y in that order. Whichever came last is the result.
        let result = tensors.iter().position_max_by_key(|tensor| tensor.uid)?;
        let operands = [[1, 2], [0, 2], [0, 1]][result];
        let of_operands = |offsets: [u64; 3]| operands.map(|which| offsets[which]);
        let [x, w, y] = tensors.map(|tensor| tensor.spec.dims());
        let [xs, ws, ys] = tensors.map(|tensor| tensor.spec.strides());
        let only = |place: u64| place..place + 1;

        let (inputs, outputs) = (w[1], w[0] * w[1] / x[1]);
        let (images, cs, ks) = match result {
            0 => (
                only(at[0]),
                only(at[1] % inputs),
                at[1] / inputs * outputs..(at[1] / inputs + 1) * outputs,
            ),
            1 => (0..x[0], only(at[1]), only(at[0])),
            _ => (only(at[0]), 0..inputs, only(at[1])),
        };
        let channel =
            |(c, k)| [(k / outputs * inputs + c) * xs[1], k * ws[0] + c * ws[1], k * ys[1]];
        let mut choices = vec![
            images.map(|n| of_operands([n * xs[0], 0, n * ys[0]])).collect_vec(),
            iproduct!(cs, ks).map(channel).map(of_operands).collect(),
        ];
        for (axis, pad, stride, gap) in izip!(2.., &conv.pre_pad, &conv.stride, &conv.dilation) {
            let meetings = iproduct!(0..y[axis], 0..w[axis]).filter_map(|(output, step)| {
                let tap =
                    if conv.mode == ConvMode::Convolution { w[axis] - 1 - step } else { step };
                let input = (output * stride + step * gap).checked_sub(*pad)?;
                let is_ours = input < x[axis] && [input, tap, output][result] == at[axis];
                is_ours.then(|| of_operands([input * xs[axis], tap * ws[axis], output * ys[axis]]))
            });
            choices.push(meetings.collect());
        }
        let is_plain = tensors[result].spec.lanes() == 1;
        is_plain.then(|| Sum {
            operands: operands.map(|which| tensors[which]).into(),
            choices,
            factor: conv.alpha,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Conv, DataType, Graph, Layout, TensorSpec};

    /// Σ dy·y, Σ dx·x and Σ dw·w are one sum in three orders, and a lone tap gives its value.
    #[test]
    fn the_three_passes_of_a_convolution_sum_the_same_terms() {
        let conv = Conv::new(1).pad_unevenly(&[1], &[2]).stride(&[2]).dilation(&[2]);
        let (conv, dims) = (conv.mode(ConvMode::Convolution), [[2, 6, 7], [3, 2, 3], [2, 3, 3]]);
        let specs = dims.map(|dims| TensorSpec::new(DataType::F32, &dims, Layout::ChannelsLast));
        let value = |name: &str, offset: u64| {
            (crate::trial::scramble(offset + u64::from(name.as_bytes()[0])) % 7) as f64
        };
        let total = |result: usize, value: &dyn Fn(&str, u64) -> f64| {
            let (mut graph, names) = (Graph::builder(), ["x", "w", "y"]);
            let mut input = |at: usize| graph.tensor(names[at], specs[at].clone());
            let [a, b] = [[2, 1], [0, 2], [0, 1]][result].map(&mut input);
            match result {
                0 => graph.conv_dgrad(a, b, conv.clone(), &dims[0]),
                1 => graph.conv_wgrad(a, b, conv.clone(), &dims[1]),
                _ => graph.conv_fprop(a, b, conv.clone()),
            };
            let weighted =
                dims[result].iter().map(|&size| 0..size).multi_cartesian_product().map(|at| {
                    let sum = graph.sum_behind(&graph.tensors()[2], &at).unwrap();
                    let offset = at.iter().zip(specs[result].strides()).map(|(a, b)| a * b).sum();
                    sum.evaluate(&|tensor, offset| value(&tensor.name, offset))
                        * value(names[result], offset)
                });
            weighted.sum::<f64>()
        };
        assert!([0, 1, 2].map(|result| total(result, &value)).iter().all_equal());
        // y[0, 0, 1] meets the flipped filter's first tap at x[0, 0, 1·2 + 2·2 − 1].
        let lone = |name: &str, offset| {
            f64::from(matches!((name, offset), ("x", 30) | ("w", 0) | ("y", 3)))
        };
        assert_eq!([0, 1, 2].map(|result| total(result, &lone)), [1.0; 3]);
    }
}
