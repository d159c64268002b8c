//! Seeded input data. The same seed gives the same values on every machine and in every layout.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::workload::{Role, TensorDef, Tensors};

/// Each chunk has its own random stream, so the thread count changes nothing.
const CHUNK: usize = 1 << 14;

/// What inputs are filled with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    /// Signed, bell-shaped values.
    Normal,
    /// −2 to 2. Sums of their products are exact in f32, in any order.
    Integers,
}

crate::spelled!(Fill { Normal: "normal", Integers: "integers" });

/// Values for each input, rounded to its type.
pub fn generate(tensors: &[TensorDef], seed: u64, fill: Fill) -> Tensors {
    let values = |tensor: &TensorDef| {
        let Role::Input { spread } = tensor.role else { return None };
        let key =
            Sha256::new().chain_update(seed.to_le_bytes()).chain_update(tensor.name).finalize();
        let mut values = vec![0.0; tensor.storage.elements() as usize];
        values.par_chunks_mut(CHUNK).enumerate().for_each(|(stream, chunk)| {
            let mut random = ChaCha8Rng::from_seed(key.into());
            random.set_stream(stream as u64);
            chunk.fill_with(|| match fill {
                Fill::Normal => {
                    tensor.storage.dtype.round(spread * random.sample::<f64, _>(StandardNormal))
                }
                Fill::Integers => random.random_range(-2..=2).into(),
            });
        });
        Some((tensor.name, values))
    };
    tensors.iter().filter_map(values).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::dims::{Layout, Storage};
    use crate::host::dtype::DType;

    #[test]
    fn a_seed_fixes_the_values() {
        let storage = Storage::new(DType::F16, Layout::Nchw, &[2, CHUNK as u64]);
        let tensors = ["x", "w"].map(|name| TensorDef::input(name, storage.clone(), 1.0));
        let [normal, integers] =
            [Fill::Normal, Fill::Integers].map(|fill| generate(&tensors, 1, fill));
        let picked = (&normal["x"][..2], normal["x"][CHUNK], normal["w"][0], &integers["x"][..6]);
        insta::assert_snapshot!(format!("{picked:?}"), @"([1.7294921875, 0.76708984375], -0.49072265625, -1.0400390625, [1.0, 2.0, 1.0, 2.0, -1.0, -2.0])");
        assert_ne!(generate(&tensors, 2, Fill::Normal), normal);
    }
}
