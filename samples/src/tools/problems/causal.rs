//! The causal convolutions that the hunt runs, and what the doctor says of them.

use common::device::finding::{Finding, Severity};
use common::lesson::causal::missing_headers;
use common::ops::causal::Causal;
use cudnn::Build;
use cudnn::causal::FIRST_VERSION;

use super::dice::Dice;
use super::drawn::Drawn;

impl Drawn for Causal {
    fn random(dice: &mut Dice) -> String {
        format!(
            "--batch {} --dim {} --seq-len {} --width {} --dtype {} --layout {} --activation {}",
            dice.size(5),
            dice.aligned(72),
            dice.size(300),
            dice.pick(&[1, 2, 3, 4, 4, 7, 8, 33]),
            dice.pick(&["f32", "f16", "bf16"]),
            dice.pick(&["ncw", "nwh"]),
            dice.pick(&["identity", "silu"])
        )
    }

    fn findings(build @ Build { version, .. }: Build) -> Vec<Finding> {
        if version >= FIRST_VERSION {
            return missing_headers(build).into_iter().collect();
        }
        let message =
            format!("cuDNN {version} has no causal conv1d calls, which came with {FIRST_VERSION}");
        let fix = "None is needed: run_causal_conv1d uses graphs instead. For the calls, install cuDNN 9.24 or newer.";
        vec![Finding::error("feature_too_new", message, fix).with_severity(Severity::Note)]
    }
}
