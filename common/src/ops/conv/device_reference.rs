//! The reference as a plain f64 kernel on the GPU.

use check_kernels::{Convolution, Element, Pass};

use super::problem::{Mode, Op, Problem, three_axes};
use crate::numbers::dims::Layout;
use crate::ops::workload::DeviceFormula;

/// `None` for vector layouts and a scaled result, which the kernel does not know.
pub fn formula(problem: &Problem) -> Option<DeviceFormula> {
    let is_plain = problem.layout.lanes() == 1 && problem.alpha == 1.0;
    let convolution = convolution(problem, problem.dtype.element().filter(|_| is_plain)?);
    let [first, second, result] = problem.op.tensors();
    Some(Box::new(move |kernels, buffer| {
        Ok(vec![(result, kernels.convolve(&convolution, &buffer(first)?, &buffer(second)?)?)])
    }))
}

fn convolution(problem: &Problem, element: Element) -> Convolution {
    let axes = |values: &[u64], missing| three_axes(values, missing).map(|value| value as u32);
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
        element,
        channels_last: problem.layout == Layout::Nhwc,
        sizes: [&problem.input, &problem.filter, &problem.output].map(sizes),
        pad: axes(&problem.pad, 0),
        stride: axes(&problem.stride, 1),
        dilation: axes(&problem.dilation, 1),
        flipped: problem.mode == Mode::Convolution,
    }
}
