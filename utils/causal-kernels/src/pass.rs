//! One compiled direction, and the fixed order of sums that makes a backward pass repeat.

use std::sync::Mutex;

use cudnn::causal::Sizes;
use gpu::{Argument, Buffer, Gpu, Kernel, Launch, Module, Nvrtc, Result, TensorMap};

use crate::cut::ALIGNMENT;
use crate::schedule::{Direction, Schedule};
use crate::tiling::BOX;

const THREADS_TO_ADD: u32 = 256;

/// A [`Schedule`]'s kernel, for a framework that has checked its own tensors. Others use [`crate::Kernels`].
#[derive(Debug)]
pub struct Pass {
    gpu: Gpu,
    schedule: Schedule,
    module: Module,
    kernel: Kernel,
    /// A slot for every part's share of the weight gradients, and the kernel that adds them.
    in_order: Option<(Buffer, Kernel)>,
    /// Two threads must not interleave their uses of the slots.
    turn: Mutex<()>,
}

impl Pass {
    /// Compiles it.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, schedule: Schedule) -> Result<Pass> {
        let module = Module::compile(gpu, nvrtc, &schedule.source)?;
        let kernel = module.kernel(match schedule.direction {
            Direction::Forward => "causal_forward",
            Direction::Backward => "causal_backward",
        })?;
        kernel.allow_shared_memory(schedule.launch.shared_bytes)?;
        Ok(Pass {
            gpu: gpu.clone(),
            schedule,
            module,
            kernel,
            in_order: None,
            turn: Mutex::default(),
        })
    }

    /// How many shares of each weight gradient the backward kernel adds.
    pub fn parts(&self) -> u64 {
        self.schedule.parts
    }

    /// Queues the kernel on these tensors, in the order of [`crate::Kernels`]. A plain bias may be the address 0.
    ///
    /// Part i adds its share of a weight gradient `i * part_stride` floats past that gradient's address.
    /// `numbers` is for a [numbered](crate::Foreign::is_numbered) x.
    ///
    /// # Safety
    /// The memory must suit the schedule, and what is written must overlap nothing else.
    pub unsafe fn launch_raw(&self, tensors: &[u64], part_stride: u64, numbers: u64) -> Result<()> {
        let Schedule { sizes, direction, launch, per_row, stretch, entry_stride, .. } =
            self.schedule;
        let (Sizes { batch, dim, seq_len, .. }, is_backward) =
            (sizes, direction == Direction::Backward);
        let integers = [batch, seq_len, per_row, stretch].into_iter();
        let words =
            tensors.iter().copied().chain(integers).chain(is_backward.then_some(part_stride));
        // SAFETY: the caller vouches for the tensors. A kernel ignores the arguments after its own.
        unsafe {
            let Some([row_bytes, tail]) = self.schedule.engine else {
                let all = words.chain([entry_stride, numbers]).map(Argument::from);
                return self.kernel.launch(launch, &Vec::from_iter(all));
            };
            let map = |at: usize, rows| {
                TensorMap::rows(tensors[at], [dim, seq_len, batch], row_bytes, rows)
            };
            let maps = [
                map(0, BOX)?,
                map(0, tail)?,
                map(3, BOX)?,
                map(3 + usize::from(is_backward), BOX)?,
            ];
            self.kernel.launch_with(launch, &Vec::from_iter(words.map(Argument::from)), Some(maps))
        }
    }

    /// Makes it add its `sums` weight gradients in a fixed order.
    pub(crate) fn in_order(self, sums: u64) -> Result<Pass> {
        let slots = self.gpu.alloc((4 * sums * self.parts()) as usize)?;
        Ok(Pass { in_order: Some((slots, self.module.kernel("add_parts")?)), ..self })
    }

    /// Queues the kernel. `gradients` are (buffer, elements), and empty in the forward pass.
    ///
    /// # Safety
    /// The buffers must be the kernel's, in its order, and checked against the schedule's problem.
    pub(crate) unsafe fn launch(
        &self,
        tensors: &[&Buffer],
        gradients: &[(&Buffer, u64)],
    ) -> Result<()> {
        let (mut part_stride, mut slots) = (0, Vec::new());
        for &(gradient, elements) in gradients {
            slots.push(match &self.in_order {
                Some((all, _)) => {
                    let slot = all.slice(4 * part_stride as usize..all.len())?;
                    part_stride += elements;
                    slot
                }
                None => gradient.clone(),
            });
        }
        let addresses = Vec::from_iter(tensors.iter().copied().chain(&slots).map(Buffer::address));

        let _turn = self.turn.lock();
        self.in_order.iter().try_for_each(|(all, _)| all.fill(0))?;
        // SAFETY: the caller vouches for the tensors, and there is a slot for each of the parts.
        unsafe { self.launch_raw(&addresses, part_stride, 0) }?;
        let Some((_, add_parts)) = &self.in_order else { return Ok(()) };
        for (&(gradient, elements), slot) in gradients.iter().zip(&slots) {
            let blocks = elements.div_ceil((THREADS_TO_ADD / 32).into()) as u32;
            let size = Launch { blocks, threads: THREADS_TO_ADD, shared_bytes: 0 };
            let [elements, parts, stride] =
                [elements, self.parts(), part_stride].map(Argument::from);
            // SAFETY: it reads the slots that were just written, and writes `elements` totals.
            unsafe {
                add_parts.launch(size, &[gradient.into(), slot.into(), elements, parts, stride])
            }?;
        }
        Ok(())
    }

    /// Checks that buffers suit the kernels' wide accesses.
    pub(crate) fn require_aligned(&self, buffers: &[(&str, &Buffer)]) -> Result<()> {
        buffers
            .iter()
            .try_for_each(|(name, buffer)| buffer.require(name, &self.gpu, 1, ALIGNMENT).map(drop))
    }
}
