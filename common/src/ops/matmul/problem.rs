//! A batch of products: its flags, shapes and types.

use clap::Args;
use cudnn::{DataType, TensorSpec};
use serde::Serialize;

use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::require_sizes;
use crate::{Invalid, require};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Epilogue {
    None,
    Bias,
    BiasGelu,
    /// silu(a·b) times a second product, a·b_up.
    Swiglu,
}

crate::spelled!(Epilogue { None: "none", Bias: "bias", BiasGelu: "bias-gelu" "bias_gelu", Swiglu: "swiglu" });

/// The operands that lie in memory column by column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transposed {
    None,
    A,
    B,
    Both,
}

crate::spelled!(Transposed { None: "none", A: "a", B: "b", Both: "both" "ab" });

/// c = epilogue(a·b), where a is (B, M, K) and b is (B, K, N).
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Matmul {
    /// B, the number of products
    #[arg(long, default_value_t = 1, allow_negative_numbers = true)]
    pub batch: u64,
    /// The rows of a and c
    #[arg(long, default_value_t = 512, allow_negative_numbers = true)]
    pub m: u64,
    /// The columns of b and c
    #[arg(long, default_value_t = 1024, allow_negative_numbers = true)]
    pub n: u64,
    /// The length of each sum
    #[arg(long, default_value_t = 256, allow_negative_numbers = true)]
    pub k: u64,
    /// none, bias, bias-gelu or swiglu
    #[arg(long, default_value = "none")]
    pub epilogue: Epilogue,
    /// f32, f16, bf16, i8 (c is i32, or f32 behind an epilogue) f8 or f4 (with scales, and c is bf16)
    #[arg(long, default_value = "f16")]
    pub dtype: DType,
    /// The type of b: i8 or i4 beside an a of bf16 or f16 [default: --dtype]
    #[arg(long, value_name = "DTYPE")]
    pub weights: Option<DType>,
    /// The operands that lie column by column: none, a, b or both [default: b if it has 8 bits]
    #[arg(long, value_name = "WHICH")]
    pub transpose: Option<Transposed>,
    /// So many elements along K share a scale. With f8 this is MXFP8 [default: 128 for i4, and 16 for f4]
    #[arg(long, value_name = "N")]
    pub block: Option<u32>,
}

impl Matmul {
    /// FP8 values are stored divided by these, which the graph reads from the GPU.
    pub const SCALES: [(&str, f64); 2] = [("a_scale", 0.375), ("b_scale", 0.25)];

    /// Tests it, and fills in the defaults.
    pub(super) fn checked(self) -> Result<Matmul, Invalid> {
        let Matmul { batch, m, n, k, dtype, .. } = self;
        require_sizes(&[("batch", batch), ("m", m), ("n", n), ("k", k)], i32::MAX as u64)?;
        require!(
            !matches!(dtype, DType::F64 | DType::I32 | DType::I4),
            "--dtype {dtype}: the types are f32, f16, bf16, i8, f8 and f4"
        );
        let weights = self.weights();
        require!(
            weights == dtype || (matches!(weights, DType::I8 | DType::I4) && dtype.bytes() == 2),
            "--weights {weights}: b has a's type, or is i8 or i4 beside bf16 or f16"
        );
        let usual =
            [(DType::I4, 128), (DType::F4, 16)].into_iter().find(|(with, _)| *with == weights);
        let block = self.block.or(usual.map(|(_, block)| block));
        if let Some(block) = block.map(u64::from) {
            require!(usual.is_some() || dtype == DType::F8, "--block is for i4 weights, f8 and f4");
            require!(
                block > 0 && k.is_multiple_of(block) && k.is_multiple_of(2),
                "--k {k} must be even, and a multiple of --block {block}"
            );
            require!(
                weights != dtype
                    || (m.is_multiple_of(128)
                        && n.is_multiple_of(128)
                        && k.is_multiple_of(4 * block)),
                "the scales of {dtype} lie in tiles, so --m and --n must be multiples of 128, and --k of {}",
                4 * block
            );
        }
        let usual = if weights.bytes() == 1 { Transposed::B } else { Transposed::None };
        Ok(Matmul {
            weights: Some(weights),
            block,
            transpose: self.transpose.or(Some(usual)),
            ..self
        })
    }

    pub fn scale_spec() -> TensorSpec {
        Layout::Nchw.spec(DType::F32, &[1; 3])
    }

    /// The scales of the blocks of a or of b, with a block's size, if that operand has any.
    pub fn block_scales(&self, operand: &str) -> Option<(TensorSpec, [u32; 2])> {
        let block = self.block.filter(|_| operand != "a" || self.weights() == self.dtype)?;
        let (blocks, of_a) = (self.k / u64::from(block), operand == "a");
        let spec = match of_a {
            true => Layout::Nchw.spec(self.dtype, &[self.batch, self.m, blocks]),
            false => Layout::Nhwc.spec(self.dtype, &[self.batch, blocks, self.n]),
        };
        let spec = match self.dtype {
            DType::F8 => spec.with_dtype(DataType::F8E8M0).reordered(),
            DType::F4 => spec.with_dtype(DataType::F8E4M3).reordered(),
            _ => spec,
        };
        Some((spec, if of_a { [1, block] } else { [block, 1] }))
    }

    /// Whether each operand has one scale, as FP8 has without blocks.
    pub fn has_whole_scales(&self) -> bool {
        self.dtype == DType::F8 && self.block.is_none()
    }

    pub fn weights(&self) -> DType {
        self.weights.unwrap_or(self.dtype)
    }

    pub fn has_bias(&self) -> bool {
        matches!(self.epilogue, Epilogue::Bias | Epilogue::BiasGelu)
    }

    pub fn a(&self) -> TensorSpec {
        self.operand(self.dtype, [self.m, self.k], Transposed::A)
    }

    pub fn b(&self) -> TensorSpec {
        self.operand(self.weights(), [self.k, self.n], Transposed::B)
    }

    pub fn c(&self) -> TensorSpec {
        let dtype = match self.dtype {
            DType::I8 if self.epilogue == Epilogue::None => DType::I32,
            DType::I8 => DType::F32,
            DType::F8 | DType::F4 => DType::Bf16,
            other => other,
        };
        Layout::Nchw.spec(dtype, &[self.batch, self.m, self.n])
    }

    pub fn bias(&self) -> TensorSpec {
        TensorSpec::new(self.c().dtype(), &[1, 1, self.n], cudnn::Layout::ChannelsFirst)
    }

    fn operand(&self, dtype: DType, [rows, columns]: [u64; 2], which: Transposed) -> TensorSpec {
        let by_columns = self.transpose == Some(which) || self.transpose == Some(Transposed::Both);
        let layout = if by_columns { Layout::Nhwc } else { Layout::Nchw };
        layout.spec(dtype, &[self.batch, rows, columns])
    }
}
