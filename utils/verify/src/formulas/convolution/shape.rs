//! The sizes and geometry of one convolution.

use cudnn::ConvPass;

#[derive(Debug, Clone)]
pub struct Shape {
    pub pass: ConvPass,
    pub is_flipped: bool,
    pub groups: u64,
    /// The sizes of x, w and y.
    pub input: Vec<u64>,
    pub filter: Vec<u64>,
    pub output: Vec<u64>,
    pub pad: Vec<u64>,
    pub stride: Vec<u64>,
    pub dilation: Vec<u64>,
}

/// Spatial values as depth, height and width.
pub fn three_axes(values: &[u64], missing: usize) -> [usize; 3] {
    let mut axes = [missing; 3];
    for (axis, &value) in axes.iter_mut().rev().zip(values.iter().rev()) {
        *axis = value as usize;
    }
    axes
}

/// Where the two operands and the result are among x, w and y.
pub fn roles(pass: ConvPass) -> [usize; 3] {
    match pass {
        ConvPass::Fprop => [0, 1, 2],
        ConvPass::Dgrad => [2, 1, 0],
        ConvPass::Wgrad => [0, 2, 1],
    }
}

impl Shape {
    /// The sizes of x, w or y.
    pub fn dims(&self, role: usize) -> &[u64] {
        [&self.input, &self.filter, &self.output][role]
    }

    /// The most products that one element of the result sums, for a filter of these sizes.
    pub fn terms(&self, filter: &[u64]) -> u64 {
        let pixels = |dims: &[u64]| dims[2..].iter().product::<u64>();
        match self.pass {
            ConvPass::Fprop => filter[1] * pixels(filter),
            ConvPass::Dgrad => filter[0] / self.groups * pixels(filter),
            ConvPass::Wgrad => self.output[0] * pixels(&self.output),
        }
    }
}
