//! The `fft` provider: cuDNN's FFT calls, with the `graph` provider's small graphs around them.

use anyhow::Result;
use causal_kernels::Reverse;
use cudnn::causal::{Calls, WeightOrder};

use super::exercise::{Passes, Totals, buffers, exercise, set_weight_layout};
use super::provider::Provider;
use crate::ops::causal::{Causal, Chains};
use crate::run::folders::nvrtc;
use crate::run::{Run, execute};

/// Checks and times the calls. They have no bias and no activation, and do not accumulate.
pub fn through_fft(calls: &Calls, causal: &Causal, run: &Run) -> Result<()> {
    let plans = &run.plan_chain(&causal.in_running_order([]))?;
    set_weight_layout(run, causal, WeightOrder::ChannelsFirst)?;
    let (chains, memory, conv) =
        (Chains::in_order(causal, plans), &run.rig()?.memory, causal.conv1d());
    let (forward, backward) = (run.bind_chain(&chains.forward)?, run.bind_chain(&chains.backward)?);
    let [x, w, dsum, sum, dx, dw_now] =
        buffers(run, ["x", "w", causal.graph_operands()[2].0, "sum", "dx", "dw_now"])?;
    let reversed = |name| memory.buffer_or_new(name, w.len() as u64);
    let (w_reversed, dw_reversed) = (reversed("w reversed")?, reversed("dw reversed")?);
    let fft = calls.fft(memory.gpu(), &conv)?;
    let (reverse, totals) =
        (Reverse::new(memory.gpu(), &nvrtc(run.device().cudnn())?, conv)?, Totals::of(run)?);
    let convolve = || {
        reverse.copy(&w, &w_reversed)?;
        fft.forward([&x, &w_reversed], &sum)
    };
    // The sum is still there from the forward pass. The last two plans add to dw and db.
    let (before, after) = backward.split_at(backward.len() - 2);
    let passes = Passes {
        provider: Provider::Fft,
        forward: &|| convolve().and_then(|()| execute(&forward)),
        backward: &|gradients| {
            totals.set_aside(gradients)?;
            execute(before)?;
            fft.backward([&x, &w_reversed, &dsum], [&dx, &dw_reversed])?;
            reverse.copy(&dw_reversed, &dw_now)?;
            execute(after)
        },
        packs: [&[], &[]],
        must_repeat: false,
    };
    exercise(run, causal, passes)
}
