//! The products that the smoke test and the hunt run.

use common::catalogue::Least;
use common::ops::matmul::{Epilogue, Matmul};

use super::dice::Dice;
use super::drawn::{Case, Drawn, Purpose};

impl Drawn for Matmul {
    fn cases() -> Vec<Case> {
        let ampere = Least::COMPILING.on_arch(80);
        let sweeps = [
            ("f32", "--dtype f32", ampere),
            ("f16", "--dtype f16 --batch 3 --transpose a", Least::COMPILING),
            ("bf16", "--dtype bf16 --epilogue bias-gelu", ampere),
            ("i8", "--dtype i8", ampere),
            ("f8", "--dtype f8", ampere.on_arch(89)),
            ("mixed", "--dtype bf16 --weights i8", ampere),
        ];
        let sweep = |(name, flags, least)| {
            Case::new(&format!("sweep-matmul-{name}"), flags, Purpose::Sweep, least)
        };
        let load =
            Case::new("load-matmul", "--m 2048 --n 2048 --k 2048", Purpose::Load, Least::COMPILING);
        [load].into_iter().chain(sweeps.map(sweep)).collect()
    }

    fn random(dice: &mut Dice) -> String {
        format!(
            "--batch {} --m {} --n {} --k {} --dtype {} --epilogue {} {} {}",
            dice.pick(&[1, 1, 2, 3]),
            dice.size(300),
            dice.aligned(300),
            dice.aligned(600),
            dice.pick(&["f32", "f16", "f16", "bf16", "bf16", "i8", "f8", "bf16 --weights i8"]),
            dice.pick(Epilogue::ALL),
            dice.maybe(2, |dice| format!("--transpose {}", dice.pick(&["none", "a", "b", "both"]))),
            dice.maybe(8, |_| "--dtype f16 --weights i4 --block 8".into())
        )
    }
}
