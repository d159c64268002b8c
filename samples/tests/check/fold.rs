//! The kernels that convert a tensor to the form of a piece of advice, against the host.

use check_kernels::{Fold, Folding};
use itertools::iproduct;
use rand::{Rng, SeedableRng};
use verify::memory;

use crate::on_gpu::{nvrtc, target};

/// Channels-first tensors of each element size: whole and partial tiles, padding, and too few
/// channels for a tile. The last also folds pixels.
fn foldings() -> impl Iterator<Item = (Folding, usize)> {
    let shapes = [
        ([2, 128, 8, 16], [2, 128, 8, 16], [1, 1], [0, 0]),
        ([3, 67, 13, 11], [3, 67, 13, 11], [1, 1], [0, 0]),
        ([5, 125, 5, 5], [8, 192, 5, 5], [1, 1], [0, 0]),
        ([2, 3, 9, 9], [2, 4, 9, 9], [1, 1], [0, 0]),
        ([2, 3, 9, 8], [2, 16, 6, 5], [2, 2], [3, 1]),
    ];
    iproduct!(shapes, [1, 2, 4, 8]).map(|((original, folded, fold, shift), element_bytes)| {
        (
            Folding { element_bytes, original, channels_last: false, folded, fold, shift },
            element_bytes as usize,
        )
    })
}

fn fold_on_host(folding: &Folding, bytes: usize, original: &[u8]) -> Vec<u8> {
    let Folding {
        original: [n, c, h, w], folded: [_, channels, rows, columns], fold, shift, ..
    } = *folding;
    let mut folded = vec![0; folding.folded.iter().product::<u64>() as usize * bytes];
    let positions = iproduct!(0..n, 0..c, shift[0]..shift[0] + h, shift[1]..shift[1] + w);
    for ((n, c, h, w), element) in positions.zip(original.chunks(bytes)) {
        let pixel = (n * rows + h / fold[0]) * columns + w / fold[1];
        let block = (h % fold[0] * fold[1] + w % fold[1]) * channels / (fold[0] * fold[1]);
        let at = (pixel * channels + block + c) as usize;
        folded[at * bytes..][..bytes].copy_from_slice(element);
    }
    folded
}

#[test]
#[ignore = "needs cuDNN"]
fn every_folding_compiles_for_the_oldest_gpu() {
    let nvrtc = nvrtc(&target("h100"));
    for (folding, _) in foldings() {
        assert!(nvrtc.compile(&folding.source().unwrap(), 75).unwrap().starts_with(b"\x7fELF"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_tensor_is_folded_as_on_the_host_and_comes_back() {
    let target = target("0");
    let (nvrtc, handle) = (nvrtc(&target), target.handle().unwrap());
    let (gpu, mut random) = (handle.gpu(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
    for (folding, bytes) in foldings() {
        let mut values = vec![0; folding.original.iter().product::<u64>() as usize * bytes];
        random.fill_bytes(&mut values);
        let expected = fold_on_host(&folding, bytes, &values);
        let [folded, back] = [&expected, &values].map(|tensor| {
            let buffer = memory::guarded(gpu, tensor.len() as u64).unwrap();
            memory::poison(&buffer, memory::POISON).unwrap();
            buffer
        });
        let fold = Fold::compile(gpu, &nvrtc, &folding).unwrap();
        fold.fold(&gpu.upload(&values).unwrap(), &folded).unwrap();
        fold.unfold(&back, &folded).unwrap();
        for (buffer, right) in [(folded, expected), (back, values)] {
            assert!(buffer.read().unwrap() == right, "{folding:?}");
            assert_eq!(memory::damage_around("the tensor", &buffer).unwrap(), None, "{folding:?}");
        }
    }
}
