//! The norms that the smoke test and the hunt run.

use common::catalogue::Least;
use common::ops::norm::{Kind, Normalisation};

use super::dice::Dice;
use super::drawn::{Case, Drawn, Purpose};

impl Drawn for Normalisation {
    fn cases() -> Vec<Case> {
        let sweep = |kind| {
            let least = Least::COMPILING.on_arch(80).with_cudnn(if kind == &Kind::Adaptive {
                90900
            } else {
                90000
            });
            Case::new(
                &format!("sweep-norm-{kind}"),
                &format!("--kind {kind} --dtype bf16"),
                Purpose::Sweep,
                least,
            )
        };
        Kind::ALL.iter().map(sweep).collect()
    }

    fn random(dice: &mut Dice) -> String {
        // A norm along rows has some fifty plans, which compile for seconds each.
        let kinds = if dice.one_in(5) {
            &[Kind::Layer, Kind::Rms, Kind::Adaptive][..]
        } else {
            &[Kind::Batch, Kind::Instance]
        };
        let kind = dice.pick(kinds);
        let input = match kind {
            Kind::Layer | Kind::Rms => format!("{},{}", dice.size(200), dice.aligned(2100)),
            Kind::Adaptive => format!("{},{},{}", dice.size(5), dice.size(40), dice.aligned(2100)),
            _ => format!(
                "{},{},{}",
                dice.size(9),
                dice.aligned(72),
                dice.list(2, |dice| dice.size(20))
            ),
        };
        format!(
            "--kind {kind} --input {input} --dtype {} --layout {} --eps {} {}",
            dice.pick(&["f32", "f16", "bf16"]),
            dice.pick(&["nchw", "nhwc"]),
            dice.pick(&["1e-5", "1e-5", "1e-3", "1"]),
            dice.maybe(4, |_| "--inference".into())
        )
    }
}
