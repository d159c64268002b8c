//! What makes attention a family.

use std::sync::Arc;

use itertools::iproduct;

use super::block::Block;
use super::paged::Paged;
use super::problem::{Attend, AttentionFlags, FAMILY, Mask};
use crate::Invalid;
use crate::catalogue::Least;
use crate::ops::dice::Dice;
use crate::ops::family::{self, Case, Family, Purpose};
use crate::ops::workload::Workload;

const OPTIONS: [(&str, &str); 5] = [
    ("plain", "--dtype f16 --layout bhsd"),
    ("causal", "--mask causal --kv-heads 2 --head-dim 128"),
    ("window", "--mask bottom-right --seq-len 128 --kv-len 256 --window 100"),
    ("ragged", "--mask causal --lengths 256,77,128 --ragged"),
    ("bias", "--bias --alibi --dropout 0.25"),
];

impl Family for Attend {
    const NAME: &str = FAMILY;

    type Flags = AttentionFlags;

    fn from_flags(flags: AttentionFlags, _: Option<&Attend>) -> Result<Attend, Invalid> {
        flags.checked()
    }

    /// Sizes that cuDNN's kernels take, and then one option fewer at a time.
    fn neighbours(&self) -> Vec<Attend> {
        let changes: [fn(&mut Attend); 8] = [
            |other| other.head_dim = other.head_dim.next_multiple_of(8).min(128),
            |other| {
                (other.seq_len, other.kv_len) =
                    (other.seq_len.next_multiple_of(64), other.kv_len.next_multiple_of(64))
            },
            |other| other.dropout = 0.0,
            |other| other.bias = false,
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

    fn cases() -> Vec<Case> {
        let least = Least::ATTENTION;
        let sweep = |(name, flags)| {
            Case::new(
                &format!("sweep-attention-{name}"),
                &format!("--op backward {flags}"),
                Purpose::Sweep,
                least,
            )
        };
        let large = "--batch 2 --heads 16 --kv-heads 4 --seq-len 1024 --head-dim 128 --mask causal";
        [Case::new("load-attention", large, Purpose::Load, least)]
            .into_iter()
            .chain(OPTIONS.map(sweep))
            .collect()
    }

    fn random(dice: &mut Dice) -> String {
        let (batch, kv_heads, queries) = (dice.between(1, 3), dice.between(1, 2), dice.size(330));
        let lengths = |dice: &mut Dice| dice.list(batch, |dice| dice.size(queries));
        [
            format!(
                "--batch {batch} --heads {} --kv-heads {kv_heads} --seq-len {queries} --head-dim {} --mask {} --dtype {} --op {}",
                kv_heads * dice.pick(&[1, 1, 2, 3]),
                dice.pick(&[8, 32, 40, 64, 64, 72, 128, 128, 256]),
                dice.pick(Mask::ALL),
                dice.pick(&["bf16", "f16"]),
                dice.pick(&["forward", "backward"])
            ),
            dice.maybe(3, |dice| format!("--kv-len {}", dice.size(330))),
            dice.maybe(5, |dice| format!("--window {}", dice.size(200))),
            dice.maybe(4, |dice| format!("--lengths {} {}", lengths(dice), dice.pick(&["", "--ragged"]))),
            dice.maybe(3, |dice| dice.pick(&["--bias", "--alibi", "--dropout 0.25"]).into()),
            dice.maybe(3, |_| "--layout bhsd".into()),
        ]
        .join(" ")
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let types = ["f16", "bf16"]
            .map(|dtype| format!("--heads 4 --kv-heads 2 --head-dim 16 --dtype {dtype}"));
        let options = [
            "--seq-len 12",
            "--seq-len 12 --kv-len 16 --mask bottom-right --window 6",
            "--lengths 12,12 --ragged --bias --alibi --dropout 0.25",
        ];
        let plain = iproduct!(&types, options)
            .map(|(heads, options)| format!("--op backward {heads} {options}"));
        let with = |more: &'static str| types.iter().map(move |heads| format!("{heads} {more}"));
        let paged = family::parsed::<Paged>(with("--heads 32 --lengths 2,2 --page-size 1"));
        [family::parsed::<Attend>(plain), paged, family::parsed::<Block>(with("--seq-len 8"))]
            .concat()
    }
}
