//! One compiled direction, and the fixed order of sums that makes a backward pass repeat.

use std::sync::Mutex;

use gpu::{Argument, Buffer, Gpu, Kernel, Launch, Module, Nvrtc, Result};

use crate::cut::ALIGNMENT;
use crate::schedule::{Direction, Schedule};

const THREADS_TO_ADD: u32 = 256;

#[derive(Debug)]
pub struct Pass {
    gpu: Gpu,
    schedule: Schedule,
    kernel: Kernel,
    /// A slot for every part's share of the weight gradients, and the kernel that adds them.
    in_order: Option<(Buffer, Kernel)>,
    /// Two threads must not interleave their uses of the slots.
    turn: Mutex<()>,
}

impl Pass {
    /// `ordered_sums` is the number of weight gradients, if they must be summed in a fixed order.
    pub fn compile(
        gpu: &Gpu,
        nvrtc: &Nvrtc,
        schedule: Schedule,
        direction: Direction,
        ordered_sums: Option<u64>,
    ) -> Result<Pass> {
        let module = Module::compile(gpu, nvrtc, &schedule.source)?;
        let kernel = module.kernel(match direction {
            Direction::Forward => "causal_forward",
            Direction::Backward => "causal_backward",
        })?;
        kernel.allow_shared_memory(schedule.launch.shared_bytes)?;
        let in_order = match ordered_sums.filter(|_| direction == Direction::Backward) {
            Some(sums) => Some((
                gpu.alloc((4 * sums * schedule.parts) as usize)?,
                module.kernel("add_parts")?,
            )),
            None => None,
        };
        Ok(Pass { gpu: gpu.clone(), schedule, kernel, in_order, turn: Mutex::default() })
    }

    /// Queues the kernel. `gradients` are (buffer, elements), and empty in the forward pass.
    ///
    /// # Safety
    /// The buffers must be the kernel's, in its order, and checked against the schedule's problem.
    pub unsafe fn launch(&self, tensors: &[&Buffer], gradients: &[(&Buffer, u64)]) -> Result<()> {
        let mut arguments: Vec<Argument> = tensors.iter().map(|&tensor| tensor.into()).collect();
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
        arguments.extend(slots.iter().map(Argument::from));
        arguments.extend(self.schedule.integers.map(Argument::from));
        if !gradients.is_empty() {
            arguments.push(part_stride.into());
        }

        let _turn = self.turn.lock();
        self.in_order.iter().try_for_each(|(all, _)| all.fill(0))?;
        // SAFETY: the caller vouches for the tensors, and there is a slot for each of the parts.
        unsafe { self.kernel.launch(self.schedule.launch, &arguments) }?;
        let Some((_, add_parts)) = &self.in_order else { return Ok(()) };
        for (&(gradient, elements), slot) in gradients.iter().zip(&slots) {
            let blocks = elements.div_ceil((THREADS_TO_ADD / 32).into()) as u32;
            let size = Launch { blocks, threads: THREADS_TO_ADD, shared_bytes: 0 };
            let [elements, parts, stride] =
                [elements, self.schedule.parts, part_stride].map(Argument::from);
            // SAFETY: it reads the slots that were just written, and writes `elements` totals.
            unsafe {
                add_parts.launch(size, &[gradient.into(), slot.into(), elements, parts, stride])
            }?;
        }
        Ok(())
    }

    /// Checks that buffers suit the kernels' wide accesses.
    pub fn require_aligned(&self, buffers: &[(&str, &Buffer)]) -> Result<()> {
        buffers
            .iter()
            .try_for_each(|(name, buffer)| buffer.require(name, &self.gpu, 1, ALIGNMENT).map(drop))
    }
}
