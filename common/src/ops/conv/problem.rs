//! One convolution: its operation, type, layout and geometry.

use std::fmt;

use cudnn::TensorSpec;
use itertools::Itertools;
use serde::Serialize;

use crate::numbers::dims::{self, ChannelPadding, Layout, commas};
use crate::numbers::dtype::DType;
use crate::{Invalid, require};

/// cuDNN keeps each size in a C int.
pub const MAX_SIZE: u64 = i32::MAX as u64;

/// Which of x, w and y is computed from the other two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    /// y from x and w.
    Fprop,
    /// The gradient of x, from the gradient of y and w.
    Dgrad,
    /// The gradient of w, from x and the gradient of y.
    Wgrad,
}

crate::spelled!(Op { Fprop: "fprop" "forward" "fwd", Dgrad: "dgrad", Wgrad: "wgrad" });

impl Op {
    /// The names of its two operands and its result. A gradient has its tensor's name.
    pub fn tensors(self) -> [&'static str; 3] {
        match self {
            Op::Fprop => ["x", "w", "y"],
            Op::Dgrad => ["y", "w", "x"],
            Op::Wgrad => ["x", "y", "w"],
        }
    }
}

/// Whether the filter is flipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    Correlation,
    Convolution,
}

crate::spelled!(Mode { Correlation: "correlation" "cross-correlation", Convolution: "convolution" });

/// A convolution. Whoever makes or changes one calls [`Problem::checked`] before using it.
#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize)]
pub struct Problem {
    pub op: Op,
    pub dtype: DType,
    pub layout: Layout,
    pub mode: Mode,
    /// Derived.
    pub groups: u64,
    /// N, C, spatial sizes.
    pub input: Vec<u64>,
    /// K, C per group, spatial sizes.
    pub filter: Vec<u64>,
    /// Derived.
    pub output: Vec<u64>,
    pub pad: Vec<u64>,
    pub post_pad: Vec<u64>,
    pub stride: Vec<u64>,
    pub dilation: Vec<u64>,
    /// Scales the result before it is rounded.
    pub alpha: f64,
}

impl Problem {
    pub(super) const FAMILY: &str = "conv";

    /// An f16 channels-last fprop with no padding, stride or dilation. It is not yet checked.
    pub fn new(input: &[u64], filter: &[u64]) -> Problem {
        Problem {
            op: Op::Fprop,
            dtype: DType::F16,
            layout: Layout::Nhwc,
            mode: Mode::Correlation,
            groups: 0,
            input: input.to_vec(),
            filter: filter.to_vec(),
            output: Vec::new(),
            pad: vec![0],
            post_pad: vec![0],
            stride: vec![1],
            dilation: vec![1],
            alpha: 1.0,
        }
    }

    /// A checked copy with some change.
    pub fn with(&self, change: impl FnOnce(&mut Problem)) -> Result<Problem, Invalid> {
        let mut changed = self.clone();
        change(&mut changed);
        changed.checked()
    }

    /// Validates it, repeats single values for each axis, and derives the groups and the output.
    pub fn checked(mut self) -> Result<Problem, Invalid> {
        let (input, filter) = (commas(&self.input), commas(&self.filter));
        let rank = self.input.len();
        require!(
            (3..=5).contains(&rank),
            "--input {input} needs N, C and one to three spatial sizes"
        );
        require!(
            self.filter.len() == rank,
            "--filter {filter} needs {rank} sizes, like --input {input}"
        );
        for (flag, values, count, least) in [
            ("input", &mut self.input, rank, 1),
            ("filter", &mut self.filter, rank, 1),
            ("pad", &mut self.pad, rank - 2, 0),
            ("post-pad", &mut self.post_pad, rank - 2, 0),
            ("stride", &mut self.stride, rank - 2, 1),
            ("dilation", &mut self.dilation, rank - 2, 1),
        ] {
            let shown = commas(values);
            let in_range = values.iter().all(|value| (least..=MAX_SIZE).contains(value));
            require!(in_range, "--{flag} {shown}: each value must be from {least} to {MAX_SIZE}");
            if let [one] = values[..] {
                *values = vec![one; count];
            }
            require!(
                values.len() == count,
                "--{flag} {shown} needs one value, or one for each of the {count} spatial axes"
            );
        }

        let (c, k, per_group) = (self.input[1], self.filter[0], self.filter[1]);
        require!(
            c.is_multiple_of(per_group),
            "--input {input} has {c} channels, not a multiple of the {per_group} per group in --filter {filter}"
        );
        self.groups = c / per_group;
        let groups = self.groups;
        require!(
            k.is_multiple_of(groups),
            "--filter {filter} has {k} output channels, not a multiple of the {groups} groups that --input {input} makes"
        );
        self.output = vec![self.input[0], k];
        for axis in 0..rank - 2 {
            let size = self.output_size(axis)?;
            self.output.push(size);
        }

        let Problem { layout, dtype, alpha, .. } = self;
        require!(
            layout.lanes() == 1 || dtype == DType::I8,
            "--layout {layout} needs --dtype i8, not {dtype}"
        );
        require!(
            dtype != DType::I32,
            "--dtype i32: a convolution takes f64, f32, f16, bf16, f8 or i8"
        );
        require!((alpha as f32).is_finite(), "--alpha {alpha} must be a finite f32");
        for name in ["x", "w", "y"] {
            let spec = self.spec(name);
            require!(
                spec.dims().iter().all(|&size| size <= MAX_SIZE)
                    && spec.bytes() <= i64::MAX as u64 / 8,
                "--input {input} and --filter {filter} overflow: {name} would be {}",
                commas(spec.dims())
            );
        }
        Ok(self)
    }

    fn output_size(&self, axis: usize) -> Result<u64, Invalid> {
        let padded = dims::padded_size(self.input[axis + 2], self.pad[axis], self.post_pad[axis]);
        let dilated = dims::dilated_size(self.filter[axis + 2], self.dilation[axis]);
        let (padded, dilated) = (padded.unwrap_or(u64::MAX), dilated.unwrap_or(u64::MAX));
        require!(
            padded <= MAX_SIZE,
            "--pad {} makes an image of {padded}, over {MAX_SIZE}",
            commas(&self.pad)
        );
        dims::output_size(padded, dilated, self.stride[axis]).ok_or_else(|| {
            Invalid(format!(
                "--filter {} spans {dilated} on spatial axis {axis}, larger than the padded image's {padded}",
                commas(&self.filter)
            ))
        })
    }

    /// The report's `problem`.
    pub(super) fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json["family"] = Problem::FAMILY.into();
        json
    }

    /// The sizes of x, w or y, and the groups along its first two axes.
    pub fn sizes(&self, name: &str) -> (&[u64], [u64; 2]) {
        match name {
            "x" => (&self.input, [1, self.groups]),
            "w" => (&self.filter, [self.groups, 1]),
            _ => (&self.output, [1, self.groups]),
        }
    }

    /// How x, w or y lies in memory. A vector layout pads each group's channels.
    pub fn spec(&self, name: &str) -> TensorSpec {
        let ((dims, groups), multiple) = (self.sizes(name), self.layout.lanes());
        let mut padded = dims.to_vec();
        for axis in usize::from(name != "w")..2 {
            padded[axis] = ChannelPadding { groups: groups[axis], multiple }
                .apply(dims[axis])
                .unwrap_or(u64::MAX);
        }
        self.layout.spec(self.dtype, &padded)
    }

    /// The most products that one element of the result sums.
    pub fn reduction_length(&self) -> u64 {
        let pixels = |dims: &[u64]| dims[2..].iter().product::<u64>();
        match self.op {
            Op::Fprop => self.filter[1] * pixels(&self.filter),
            Op::Dgrad => self.filter[0] / self.groups * pixels(&self.filter),
            Op::Wgrad => self.output[0] * pixels(&self.output),
        }
    }

    /// Two for each multiply-add, padding included.
    pub fn flops(&self) -> f64 {
        let sizes = self.output.iter().chain(&self.filter[1..]);
        2.0 * sizes.map(|&size| size as f64).product::<f64>()
    }

    /// The same problem with each group's channels rounded up to a multiple.
    pub fn with_channels_padded_to(&self, multiple: u64) -> Result<Problem, Invalid> {
        self.with(|problem| {
            let padding = ChannelPadding { groups: self.groups, multiple };
            problem.input[1] = padding.apply(self.input[1]).unwrap_or(u64::MAX);
            problem.filter[0] = padding.apply(self.filter[0]).unwrap_or(u64::MAX);
            problem.filter[1] = problem.input[1] / self.groups;
        })
    }

    /// Similar problems to suggest when this one has no plan, nearest first.
    pub(super) fn similar(&self) -> Vec<Problem> {
        let layouts = [self.layout, Layout::Nhwc, Layout::Nchw];
        let dtypes = [self.dtype, DType::F16, DType::F32];
        let mut found = Vec::new();
        for (dtype, mode) in dtypes.into_iter().cartesian_product([self.mode, Mode::Correlation]) {
            for (multiple, layout) in [1, 4, 8, 16].into_iter().cartesian_product(layouts) {
                let changed = self.with(|p| (p.dtype, p.layout, p.mode) = (dtype, layout, mode));
                let padded = changed.and_then(|problem| problem.with_channels_padded_to(multiple));
                found.extend(
                    padded.ok().filter(|problem| problem != self && !found.contains(problem)),
                );
            }
        }
        found
    }
}

/// The flags that make this problem, less those at their defaults and less `--alpha`.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "--op {} --input {} --filter {}",
            self.op,
            commas(&self.input),
            commas(&self.filter)
        )?;
        let all = |value| vec![value; self.pad.len()];
        for (flag, values, default) in [
            ("pad", &self.pad, all(0)),
            ("post-pad", &self.post_pad, self.pad.clone()),
            ("stride", &self.stride, all(1)),
            ("dilation", &self.dilation, all(1)),
        ] {
            if *values != default {
                let shown = if values.iter().all_equal() { &values[..1] } else { values };
                write!(f, " --{flag} {}", commas(shown))?;
            }
        }
        if self.mode == Mode::Convolution {
            write!(f, " --mode {}", self.mode)?;
        }
        write!(f, " --dtype {} --layout {}", self.dtype, self.layout)
    }
}
