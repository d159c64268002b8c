//! The poolings that the smoke test and the hunt run.

use common::catalogue::Least;
use common::ops::pooling::{Kind, Pooled};

use super::dice::Dice;
use super::drawn::{Case, Drawn, Purpose};

impl Drawn for Pooled {
    fn cases() -> Vec<Case> {
        let sweep = |kind| {
            let flags = format!("--kind {kind} --input 4,32,29,28 --window 3 --stride 2 --pad 1");
            Case::new(
                &format!("sweep-pooling-{kind}"),
                &flags,
                Purpose::Sweep,
                Least::COMPILING.on_arch(80),
            )
        };
        Kind::ALL.iter().map(sweep).collect()
    }

    fn random(dice: &mut Dice) -> String {
        let axes = dice.pick(&[2, 2, 2, 3]);
        format!(
            "--kind {} --input {},{},{} --window {} --stride {} --pad {} --dtype {} --op {}",
            dice.pick(Kind::ALL),
            dice.size(9),
            dice.aligned(72),
            dice.list(axes, |dice| dice.size(33)),
            dice.list(axes, |dice| dice.pick(&[1, 2, 2, 3, 3, 7])),
            dice.list(axes, |dice| dice.pick(&[1, 2, 2, 3])),
            dice.pick(&[0, 0, 1]),
            dice.pick(&["f32", "f16", "bf16"]),
            dice.pick(&["forward", "backward", "backward"])
        )
    }
}
