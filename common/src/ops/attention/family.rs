//! What makes attention a family.

use cudnn::{DataType, GraphBuilder, Layout, TensorSpec};
use verify::{Draws, Hints};

use super::problem::{Attend, AttentionFlags, FAMILY, Mask};
use crate::Invalid;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, Pass};
use crate::ops::problem::{AnyProblem, Work, by_name};

/// ALiBi's slopes fall evenly to 2⁻⁸ over a power of two of heads. Any further heads take every other
/// slope of twice as many.
fn alibi_slopes(heads: u64) -> Vec<f64> {
    let whole = 1u64 << heads.ilog2();
    let steps = (1..=whole).map(|head| 2 * head).chain((1..).step_by(2)).take(heads as usize);
    steps.map(|step| f64::from((-4.0 * step as f64 / whole as f64).exp2() as f32)).collect()
}

impl AnyProblem for Attend {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(FAMILY, self)
    }

    /// Two products forward and five backward, over the scores that the mask leaves.
    fn work(&self) -> Work {
        let scores = match self.lengths {
            Some(_) => {
                (0..self.batch as usize).map(|sequence| self.scores_seen(sequence)).sum::<f64>()
            }
            None => self.batch as f64 * self.scores_seen(0),
        };
        let [of_keys, of_values] = if self.op == Pass::Backward { [4, 3] } else { [1, 1] };
        let channels =
            of_keys * self.head_dim + of_values * self.value_dim.unwrap_or(self.head_dim);
        Work::Flops(2.0 * scores * (self.heads * channels) as f64)
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.op == Pass::Backward { 5.0 / 7.0 } else { 1.0 }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        let backward = (self.op == Pass::Backward).then(|| self.backward_graph());
        [self.forward_graph()].into_iter().chain(backward).collect()
    }

    fn hints(&self) -> Hints {
        let lengths =
            |side| Draws::given(self.each_length(side).into_iter().map(|length| length as f64));
        let sinks = TensorSpec::new(DataType::F32, &[self.heads], Layout::ChannelsFirst);
        Hints {
            storages: by_name([("sinks", sinks.clone()), ("dsinks", sinks)]),
            draws: by_name([
                ("q_lengths", lengths(0)),
                ("kv_lengths", lengths(1)),
                ("slopes", Draws::given(alibi_slopes(self.heads))),
            ]),
            constants: by_name([("dropout_seed", 1234.0), ("dropout_offset", 8.0)]),
            ..Hints::default()
        }
    }
}

impl Family for Attend {
    const NAME: &str = FAMILY;

    type Flags = AttentionFlags;

    fn from_flags(flags: AttentionFlags, _: Option<&Attend>) -> Result<Attend, Invalid> {
        flags.checked()
    }

    /// Sizes that cuDNN's kernels take, and then one option fewer at a time.
    fn neighbours(&self) -> Vec<Attend> {
        let changes: [fn(&mut Attend); 12] = [
            |other| other.head_dim = other.head_dim.next_multiple_of(8).min(128),
            |other| {
                (other.seq_len, other.kv_len) =
                    (other.seq_len.next_multiple_of(64), other.kv_len.next_multiple_of(64))
            },
            |other| other.value_dim = None,
            |other| other.softcap = None,
            |other| other.sinks = false,
            |other| other.dtype = if other.dtype == DType::F8 { DType::Bf16 } else { other.dtype },
            |other| other.dropout = 0.0,
            |other| {
                (other.bias, other.bias_shape, other.bias_dtype, other.fixed_bias) =
                    (false, None, None, false)
            },
            |other| other.alibi = false,
            |other| other.ragged = false,
            |other| other.lengths = other.lengths.take().filter(|_| other.ragged),
            |other| (other.mask, other.window, other.alibi) = (Mask::None, None, false),
        ];
        let (mut simplest, mut all) = (self.clone(), Vec::new());
        for change in changes {
            let mut other = self.clone();
            change(&mut other);
            change(&mut simplest);
            all.extend([other, simplest.clone()]);
        }
        all.dedup();
        all.into_iter().filter(|other| other != self).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alibis_slopes_are_the_papers_for_any_number_of_heads() {
        let powers = |heads| {
            alibi_slopes(heads)
                .iter()
                .map(|slope| (-slope.log2() * 2.0).round() / 2.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(powers(8), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        assert_eq!(powers(12)[7..], [8.0, 0.5, 1.5, 2.5, 3.5]);
        assert_eq!([powers(1), powers(3)].concat(), [8.0, 4.0, 8.0, 2.0]);
    }
}
