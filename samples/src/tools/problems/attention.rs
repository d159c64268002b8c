//! The attention that the smoke test and the hunt run.

use common::catalogue::Least;
use common::ops::attention::{Attend, Mask};

use super::dice::Dice;
use super::drawn::{Case, Drawn, Purpose};

const OPTIONS: [(&str, &str); 5] = [
    ("plain", "--dtype f16 --layout bhsd"),
    ("causal", "--mask causal --kv-heads 2 --head-dim 128"),
    ("window", "--mask bottom-right --seq-len 128 --kv-len 256 --window 100"),
    ("ragged", "--mask causal --lengths 256,77,128 --ragged"),
    ("bias", "--bias --alibi --dropout 0.25"),
];

impl Drawn for Attend {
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
            dice.maybe(6, |dice| format!("--bias-shape {},1 {}", dice.pick(&[1, batch]), dice.pick(&["", "--fixed-bias"]))),
            dice.maybe(4, |dice| format!("--softcap {}", dice.pick(&["0.5", "5", "50"]))),
            dice.maybe(4, |_| "--sinks".into()),
            dice.maybe(5, |dice| format!("--value-dim {}", dice.pick(&[32, 64, 128]))),
            dice.maybe(8, |dice| dice.pick(&["--dtype f8 --head-dim 128", "--bias-dtype f32"]).into()),
            dice.maybe(3, |_| "--layout bhsd".into()),
        ]
        .join(" ")
    }
}
