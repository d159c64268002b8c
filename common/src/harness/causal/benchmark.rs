//! `--bench`: the shapes that the causal kernels are measured on.

use anyhow::Result;
use cudnn::causal::{B2bGradients, B2bInputs, Calls, Gradients, InputGradients, Inputs};
use gpu::{Buffer, Gpu};
use itertools::Itertools;

use super::{CausalFlags, Provider};
use crate::harness::stop::Stop;
use crate::harness::{Harness, output};
use crate::host::causal::{BackToBack, Causal, Sequence};
use crate::host::workload::Workload;
use crate::{Activation, Bench, DType, Layout, say};

const fn sequence([batch, dim, seq_len]: [u64; 3], dtype: DType) -> Sequence {
    Sequence { batch, dim, seq_len, dtype }
}

const LARGE: Sequence = sequence([8, 4096, 4096], DType::Bf16);

/// Each with its width. All have a bias and SiLU.
const PLAIN: [(Sequence, u64); 8] = [
    (LARGE, 4),
    (sequence([1, 8192, 8192], DType::Bf16), 4),
    (sequence([32, 1536, 512], DType::Bf16), 4),
    (sequence([8, 4096, 2047], DType::Bf16), 4),
    (sequence([8, 2048, 4096], DType::F32), 4),
    (LARGE, 7),
    (LARGE, 32),
    (LARGE, 128),
];

const B2B: Sequence = sequence([2, 4096, 8192], DType::Bf16);
const MIXER_WIDTHS: [u64; 2] = [7, 128];

/// The sizes that still compile to the same kernel as `full`, since they are aligned alike.
fn miniature(full: Sequence) -> Sequence {
    Sequence { batch: 1, dim: 256 + full.dim % 256, seq_len: 256 + full.seq_len % 256, ..full }
}

impl CausalFlags {
    /// Has `run` exercise each provider on each row of the benchmark, in both layouts.
    pub fn bench_conv1d(
        &self,
        harness: &Harness,
        calls: &Result<Calls, String>,
        run: impl Fn(Provider, &Causal, &Bench) -> Result<()>,
    ) -> Result<()> {
        let providers = self.bench_providers(harness, calls)?;
        let rows = PLAIN.map(|(sequence, width)| {
            [Layout::Nchw, Layout::Nhwc].map(|layout| Causal {
                sequence,
                width,
                layout,
                activation: Activation::Swish,
            })
        });
        if let (Ok(calls), true) = (calls, providers.contains(&Provider::Cudnn)) {
            let small = rows
                .as_flattened()
                .iter()
                .map(|row| Causal { sequence: miniature(row.sequence), ..*row });
            let small = small.unique_by(Causal::conv1d).collect_vec();
            compile_together(harness, &small, |gpu, causal, buffers, is_forward| {
                let [x, w, b, dy, y, dx, dw, db] = buffers;
                let (conv, inputs) = (causal.conv1d(), Inputs { x, w, b });
                match is_forward {
                    true => calls.forward(gpu, &conv, &inputs, &y),
                    false => calls.backward(
                        gpu,
                        &conv,
                        &inputs,
                        &dy,
                        &InputGradients { dx, dw, db },
                        Gradients::Overwrite,
                    ),
                }
            })?;
        }
        for layouts in rows {
            on_row(harness, layouts[0], |gpu| {
                // The reference is the same in both layouts, and takes longer than all the rest.
                layouts.iter().try_for_each(|causal| {
                    gpu.relayout(&["x", "dy", "y", "dx"], causal.layout)?;
                    providers.iter().try_for_each(|&provider| run(provider, causal, gpu))
                })
            })?;
        }
        Ok(())
    }

    /// Like [`Self::bench_conv1d`], for the back-to-back block.
    pub fn bench_b2b(
        &self,
        harness: &Harness,
        calls: &Result<Calls, String>,
        run: impl Fn(Provider, &BackToBack, &Bench) -> Result<()>,
    ) -> Result<()> {
        let providers = self.bench_providers(harness, calls)?;
        let rows = MIXER_WIDTHS.map(|mixer_width| BackToBack {
            sequence: B2B,
            proj_width: 3,
            mixer_width,
        });
        if let (Ok(calls), true) = (calls, providers.contains(&Provider::Cudnn)) {
            let small = rows.map(|row| BackToBack { sequence: miniature(row.sequence), ..row });
            compile_together(harness, &small, |gpu, block, buffers, is_forward| {
                let [x, w_proj, w_mixer, skip, dy, y, y_gated, dx, dw_proj, dw_mixer, dskip] =
                    buffers;
                let (block, inputs) = (block.b2b(), B2bInputs { x, w_proj, w_mixer, skip });
                let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
                match is_forward {
                    true => calls.b2b_forward(gpu, &block, &inputs, &y, &y_gated),
                    false => calls.b2b_backward(
                        gpu,
                        &block,
                        &inputs,
                        [&y, &dy],
                        &to,
                        Gradients::Overwrite,
                    ),
                }
            })?;
        }
        rows.iter().try_for_each(|block| {
            on_row(harness, *block, |gpu| {
                providers.iter().try_for_each(|&provider| run(provider, block, gpu))
            })
        })
    }

    fn bench_providers(
        &self,
        harness: &Harness,
        calls: &Result<Calls, String>,
    ) -> Result<Vec<Provider>> {
        anyhow::ensure!(
            harness.target().handle().is_some(),
            Stop::Skipped("--bench needs a GPU".into())
        );
        self.providers(harness, calls.as_ref().err(), false)
    }
}

fn on_row(
    harness: &Harness,
    row: impl Workload + 'static,
    steps: impl FnOnce(&Bench) -> Result<()>,
) -> Result<()> {
    let flags = row.flags();
    output::aside(format_args!("checking and timing {flags}"));
    harness.compare_with(&flags, row, |harness| harness.on_gpu(steps)).map(drop)
}

/// Makes cuDNN compile both directions of every workload at once, and not one after another.
fn compile_together<W: Workload, const TENSORS: usize>(
    harness: &Harness,
    workloads: &[W],
    call: impl Fn(&Gpu, &W, [Buffer; TENSORS], bool) -> cudnn::Result<()> + Sync,
) -> Result<()> {
    let Some(gpu) = harness.target().handle().map(cudnn::Handle::gpu) else { return Ok(()) };
    let compile = |workload: &W, is_forward| {
        let buffers =
            workload.tensors().into_iter().map(|tensor| gpu.alloc(tensor.storage.bytes() as usize));
        let buffers = buffers.collect::<gpu::Result<Vec<_>>>()?;
        call(gpu, workload, std::array::from_fn(|index| buffers[index].clone()), is_forward)
    };
    let (compiled, time) = output::timed(|| {
        super::while_compiling("the benchmark's kernels", || {
            std::thread::scope(|scope| {
                let calls = workloads.iter().cartesian_product([true, false]);
                let threads = calls.map(|(workload, is_forward)| {
                    scope.spawn(move || compile(workload, is_forward))
                });
                threads
                    .collect_vec()
                    .into_iter()
                    .try_for_each(|thread| thread.join().expect("a call panicked"))
            })
        })
    });
    say!(
        "cuDNN compiled {} kernels side by side in {}",
        2 * workloads.len(),
        output::duration(time)
    );
    harness.detail("cudnn_compile_us", time.as_secs_f64() * 1e6);
    Ok(compiled?)
}
