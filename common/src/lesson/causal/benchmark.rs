//! `--bench`: the shapes that the causal kernels are measured on.
//!
//! Threads of one process hardly compile at once, so each row gets a process of its own. They
//! compile side by side, and then take the GPU in turn.

use std::sync::Mutex;

use anyhow::{Context, Result};
use causal_kernels::{Direction, Machine, Schedule};
use cudnn::causal::{B2bGradients, B2bInputs, Calls, Gradients, InputGradients, Inputs};
use gpu::{Buffer, Company, Gpu, Module};
use itertools::Itertools;

use super::provider::{Provider, ProviderFlags};
use crate::Invalid;
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::causal::BackToBack;
use crate::ops::causal::Causal;
use crate::ops::causal::Sequence;
use crate::ops::problem::AnyProblem;
use crate::report::output;
use crate::report::status::Status;
use crate::run::Run;
use crate::run::entry::USUAL_TRIALS;
use crate::run::folders::nvrtc;
use crate::run::new_process;
use crate::run::stop::{self, Stop};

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

impl ProviderFlags {
    /// Has `exercise` try each provider on each row of the benchmark, in both layouts.
    pub fn bench_conv1d(
        &self,
        run: &Run,
        calls: &Result<Calls, String>,
        exercise: impl Fn(Provider, &Causal, &Run) -> Result<()>,
    ) -> Result<()> {
        let rows = PLAIN.map(|(sequence, width)| Causal {
            sequence,
            width,
            layout: Layout::Nchw,
            activation: Activation::Swish,
        });
        self.for_my_rows(run, calls, &rows, |row, providers| {
            let layouts = [row, Causal { layout: Layout::Nhwc, ..row }];
            // NWH came two versions after NCW.
            let direct = |causal: &Causal| {
                calls.as_ref().ok().filter(|calls| {
                    providers.contains(&Provider::Cudnn) && calls.supports(&causal.conv1d()).is_ok()
                })
            };
            for (calls, causal) in
                layouts.iter().filter_map(|causal| Some((direct(causal)?, *causal)))
            {
                let small = Causal { sequence: miniature(causal.sequence), ..causal };
                let (gpu, [x, w, b, dy, y, dx, dw, db]) =
                    scratch_buffers(run, &small, ["x", "w", "b", "dy", "y", "dx", "dw", "db"])?;
                let (conv, inputs, to) =
                    (small.conv1d(), Inputs { x, w, b }, InputGradients { dx, dw, db });
                calls.forward(gpu, &conv, &inputs, &y)?;
                calls.backward(gpu, &conv, &inputs, &dy, &to, Gradients::Overwrite)?;
            }
            let schedules = |direction, machine| {
                layouts.map(|causal| Schedule::conv1d(&causal.conv1d(), direction, machine))
            };
            let _loaded = compile_ours(run, providers, schedules)?;
            with_gpu_alone(run, row, |gpu| {
                // The reference is the same in both layouts, and takes longer than all the rest.
                layouts.iter().try_for_each(|causal| {
                    let spec = causal.layout.spec(causal.sequence.dtype, &causal.sequence.dims());
                    for name in ["x", "dy", "y", "dx"] {
                        gpu.rig()?.memory.restride(name, spec.strides())?;
                    }
                    let mut able = providers.iter().filter(|&&provider| {
                        provider != Provider::Cudnn || direct(causal).is_some()
                    });
                    able.try_for_each(|&provider| exercise(provider, causal, gpu))
                })
            })
        })
    }

    /// Like [`Self::bench_conv1d`], for the back-to-back block.
    pub fn bench_b2b(
        &self,
        run: &Run,
        calls: &Result<Calls, String>,
        exercise: impl Fn(Provider, &BackToBack, &Run) -> Result<()>,
    ) -> Result<()> {
        let rows = MIXER_WIDTHS.map(|mixer_width| BackToBack {
            sequence: B2B,
            proj_width: 3,
            mixer_width,
        });
        self.for_my_rows(run, calls, &rows, |row, providers| {
            if let (Ok(calls), true) = (calls, providers.contains(&Provider::Cudnn)) {
                let small = BackToBack { sequence: miniature(row.sequence), ..row };
                let (
                    gpu,
                    [x, w_proj, w_mixer, skip, dy, y, y_gated, dx, dw_proj, dw_mixer, dskip],
                ) = scratch_buffers(run, &small, ["x", "w_proj", "w_mixer", "skip", "dy", "y", "y_gated", "dx", "dw_proj", "dw_mixer", "dskip"])?;
                let (block, inputs) = (small.b2b(), B2bInputs { x, w_proj, w_mixer, skip });
                let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
                calls.b2b_forward(gpu, &block, &inputs, &y, &y_gated)?;
                calls.b2b_backward(gpu, &block, &inputs, [&y, &dy], &to, Gradients::Overwrite)?;
            }
            let schedules = |direction, machine| [Schedule::b2b(&row.b2b(), direction, machine)];
            let _loaded = compile_ours(run, providers, schedules)?;
            with_gpu_alone(run, row, |gpu| {
                providers.iter().try_for_each(|&provider| exercise(provider, &row, gpu))
            })
        })
    }

    /// In a row's process, measures that row. In the first process, starts the others.
    fn for_my_rows<W: AnyProblem + Copy>(
        &self,
        run: &Run,
        calls: &Result<Calls, String>,
        rows: &[W],
        measure: impl Fn(W, &[Provider]) -> Result<()>,
    ) -> Result<()> {
        anyhow::ensure!(
            run.device().handle().is_some(),
            Stop::Skipped("--bench needs a GPU".into())
        );
        let providers = self.providers(run, calls.as_ref().err(), None)?;
        if let Some(index) = self.bench_row {
            let row = rows
                .get(index)
                .ok_or_else(|| Invalid(format!("the benchmark has no row {index}")))?;
            return measure(*row, &providers);
        }
        if run.device().handle().is_some_and(|handle| handle.gpu().info().exclusive) {
            return rows.iter().try_for_each(|row| measure(*row, &providers));
        }
        rows.iter().try_for_each(|row| row.computation()?.require_room(USUAL_TRIALS))?;
        let (floor, mut commands) = (&Mutex::new(()), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            let index = format!("--bench-row={index}");
            commands.push((row.flags(), new_process::same_command(run, &[index.as_ref()])?));
        }
        let compiling = if providers.contains(&Provider::Cudnn) {
            ", after cuDNN has compiled for it"
        } else {
            ""
        };
        output::aside(format_args!(
            "Each of the {} rows takes some seconds to check{compiling}.",
            rows.len()
        ));
        let finished = std::thread::scope(|scope| {
            let start = |(flags, command)| {
                scope.spawn(move || {
                    let finished = new_process::finish_in_turn(command, floor);
                    output::aside(format_args!("measured {flags}"));
                    finished
                })
            };
            let running = commands.into_iter().map(start).collect_vec();
            running.into_iter().map(|thread| thread.join().expect("it only waits")).collect_vec()
        });
        for (row, finished) in rows.iter().zip(finished) {
            if let Err(error) = new_process::keep_result(run, &row.flags(), finished?) {
                anyhow::ensure!(stop::classify(&error).0 == Status::Failed, error);
                run.sheet.fail(format!("{error:#}"));
            }
        }
        Ok(())
    }
}

/// Compiles our kernels if they are asked for. They are not compiled again while these are kept.
fn compile_ours<const LAYOUTS: usize>(
    run: &Run,
    providers: &[Provider],
    schedules: impl Fn(Direction, Machine) -> [gpu::Result<Schedule>; LAYOUTS],
) -> Result<Vec<Module>> {
    let Some(handle) = run.gpu().filter(|_| providers.contains(&Provider::Native)) else {
        return Ok(Vec::new());
    };
    let (gpu, nvrtc) = (handle.gpu(), nvrtc(handle.cudnn())?);
    let both = [Direction::Forward, Direction::Backward].map(|it| schedules(it, Machine::of(gpu)));
    let compile =
        |schedule: gpu::Result<Schedule>| Module::compile(gpu, &nvrtc, schedule?.source());
    Ok(both.into_iter().flatten().map(compile).try_collect()?)
}

fn with_gpu_alone(
    run: &Run,
    row: impl AnyProblem + Clone + 'static,
    steps: impl FnOnce(&Run) -> Result<()>,
) -> Result<()> {
    // One row's reference takes much of the GPU's memory, so even the check waits.
    Company::await_turn();
    run.compare(&row.flags(), &row, steps).map(drop)
}

/// Memory for each tensor, for a call that is made only so that it compiles.
fn scratch_buffers<'a, const TENSORS: usize>(
    run: &'a Run,
    problem: &dyn AnyProblem,
    names: [&str; TENSORS],
) -> Result<(&'a Gpu, [Buffer; TENSORS])> {
    let gpu = run.device().handle().context("there is no GPU")?.gpu();
    let computation = problem.computation()?;
    let buffer = |name: &&str| {
        anyhow::Ok(gpu.alloc(computation.tensor(name)?.storage.spec.bytes() as usize)?)
    };
    let buffers: Vec<_> = names.iter().map(buffer).try_collect()?;
    Ok((gpu, std::array::from_fn(|index| buffers[index].clone())))
}
