//! The f64 reference on the GPU, for convolutions too big to check quickly on the host.

use anyhow::Result;
use check_kernels::{Convolution, Element, Kernels, Pass, Tolerance};
use gpu::Buffer;

use super::bench::Bench;
use crate::host::check::{
    Differences, Expectation, MISMATCHES_SHOWN, Mismatch, Shortcuts, Verdict,
};
use crate::host::dims::{Layout, linear_index};
use crate::host::dtype::DType;
use crate::host::problem::{Op, Problem};
use crate::host::workload::TensorDef;
use crate::require;

#[derive(Clone)]
pub struct DeviceReference {
    kernels: Kernels,
    output: TensorDef,
    /// f64 values, in the output's layout.
    expected: Buffer,
    expectation: Expectation,
}

pub fn element(dtype: DType) -> Element {
    match dtype {
        DType::F64 => Element::F64,
        DType::F32 => Element::F32,
        DType::F16 => Element::F16,
        DType::Bf16 => Element::Bf16,
        DType::F8 => Element::E4M3,
        DType::I8 => Element::I8,
    }
}

fn convolution(problem: &Problem) -> Convolution {
    let axes = |values: &[u64], missing| {
        crate::host::conv::three_axes(values, missing).map(|value| value as u32)
    };
    let sizes = |dims: &Vec<u64>| {
        let [d, h, w] = axes(&dims[2..], 1);
        [dims[0] as u32, dims[1] as u32, d, h, w]
    };
    Convolution {
        pass: match problem.op {
            Op::Fprop => Pass::Fprop,
            Op::Dgrad => Pass::Dgrad,
            Op::Wgrad => Pass::Wgrad,
        },
        element: element(problem.dtype),
        channels_last: problem.layout == Layout::Nhwc,
        sizes: [&problem.input, &problem.filter, &problem.output].map(sizes),
        pad: axes(&problem.pad, 0),
        stride: axes(&problem.stride, 1),
        dilation: axes(&problem.dilation, 1),
        flipped: problem.mode == crate::host::problem::Mode::Convolution,
    }
}

impl Bench<'_> {
    /// From now on, checks against a reference on the GPU. `problem` must be the workload.
    pub fn check_on_device(&self, problem: &Problem) -> Result<()> {
        require!(
            problem.layout.lanes() == 1 && problem.alpha == 1.0,
            "--reference device takes nchw and nhwc, not {}",
            problem.layout
        );
        let kernels = Kernels::compile(self.device(), &self.harness.nvrtc()?)?;
        let [first, second, result] = problem.op.tensors();
        let expected =
            kernels.convolve(&convolution(problem), &self.buffer(first)?, &self.buffer(second)?)?;

        let any = Tolerance { round_reference: false, relative: 0.0, absolute: 0.0 };
        let itself = kernels.compare(&expected, Element::F64, &expected, 0, any)?;
        let output = self.tensor(result)?.clone();
        let rms = (itself.squared_reference / output.storage.elements() as f64).sqrt();
        let expectation =
            self.reference().expectation(&output, rms, itself.peak).expect("it is an output");
        self.device_reference.get_or_init(|| DeviceReference {
            kernels,
            output,
            expected,
            expectation,
        });
        Ok(())
    }
}

impl DeviceReference {
    pub fn judge(&self, actual: &Buffer, shortcuts: Shortcuts) -> Result<Verdict> {
        let storage = &self.output.storage;
        let bounds = self.expectation.bounds(storage.dtype, shortcuts);
        let tolerance = Tolerance {
            round_reference: bounds.exact,
            relative: bounds.relative,
            absolute: bounds.absolute,
        };
        let compare = |start| {
            self.kernels.compare(actual, element(storage.dtype), &self.expected, start, tolerance)
        };
        let value = |buffer: &Buffer, dtype: DType, at: u64| {
            let start = at as usize * dtype.bytes();
            anyhow::Ok(dtype.decode(&buffer.slice(start..start + dtype.bytes())?.read()?))
        };

        let found = compare(0)?;
        let (mut first, mut next) = (Vec::new(), found.first_wrong);
        while let Some(at) = next.filter(|_| first.len() < MISMATCHES_SHOWN) {
            let axes =
                storage.layout.strides(&storage.dims).into_iter().flatten().zip(&storage.dims);
            let coordinates: Vec<u64> = axes.map(|(stride, size)| at / stride % size).collect();
            first.push(Mismatch {
                index: linear_index(&coordinates, &storage.dims).unwrap_or(at),
                actual: value(actual, storage.dtype, at)?,
                expected: value(&self.expected, DType::F64, at)?,
            });
            next = compare(at + 1)?.first_wrong;
        }
        let (squared_error, squared_reference) = (found.squared_error, found.squared_reference);
        Ok(Differences { squared_error, squared_reference, wrong_elements: found.wrong, first }
            .judge(self.output.name, storage, bounds))
    }
}
