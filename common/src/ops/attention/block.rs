//! One transformer block: its flags, and the sizes and values of its tensors.

use std::sync::Arc;

use clap::Args;
use cudnn::TensorSpec;
use serde_json::json;
use verify::{Computation, Draw, Draws, Hints, Tensors};

use super::problem::{Attend, FAMILY, HeadFlags, Mask};
use super::rope::{TABLES, tables};
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family};
use crate::ops::problem::{AnyProblem, Work, by_name};
use crate::{Invalid, require};

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
pub struct BlockFlags {
    #[command(flatten)]
    heads: HeadFlags,
    /// S, the tokens of a sequence
    #[arg(long, default_value_t = 128, allow_negative_numbers = true)]
    seq_len: u64,
}

/// h = x + attention(rope(norm(x)))·w_o, and then y = h + swiglu(norm(h))·w_down.
#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    pub attention: Attend,
}

type Named<'a> = (&'a str, TensorSpec);

const SCALES: [&str; 2] = ["scale_1", "scale_2"];
const WEIGHTS: [&str; 7] = ["w_q", "w_k", "w_v", "w_o", "w_up", "w_gate", "w_down"];

impl Block {
    /// Each step is known by the tensor that it writes.
    pub const STEPS: [&str; 12] =
        ["x_norm", "q_plain", "k_plain", "v", "q", "k", "o", "h", "h_norm", "up", "gated", "y"];
    pub const EPS: f32 = 1e-5;

    pub fn tokens(&self) -> u64 {
        self.attention.batch * self.attention.seq_len
    }

    /// The values of one token in a tensor, or those that a weight gives it.
    pub fn width(&self, name: &str) -> u64 {
        let Attend { heads, kv_heads, head_dim, .. } = self.attention;
        match name {
            "k_plain" | "k" | "v" | "w_k" | "w_v" => kv_heads * head_dim,
            "up" | "gated" | "w_up" | "w_gate" => (heads * head_dim * 8 / 3).next_multiple_of(256),
            _ => heads * head_dim,
        }
    }

    /// Activations are (tokens, width). A weight is (outputs, inputs), as PyTorch keeps it.
    fn spec(&self, name: &str) -> TensorSpec {
        let Attend { dtype, head_dim, .. } = self.attention;
        let (dtype, dims) = match name {
            "scale_1" | "scale_2" => (dtype, vec![self.width("x")]),
            "cos" | "sin" => (DType::F32, vec![self.tokens(), head_dim]),
            "quarter_turn" => (dtype, vec![head_dim; 2]),
            "w_down" => (dtype, vec![self.width("x"), self.width("up")]),
            _ if WEIGHTS.contains(&name) => (dtype, vec![self.width(name), self.width("x")]),
            _ => (dtype, vec![self.tokens(), self.width(name)]),
        };
        Layout::Nchw.spec(dtype, &dims)
    }

    /// The same memory in other sizes, with its name.
    fn seen_as<'a>(&self, name: &'a str, dims: &[u64]) -> Named<'a> {
        (name, TensorSpec::new(self.spec(name).dtype(), dims, cudnn::Layout::ChannelsFirst))
    }

    /// For a norm, as (tokens, width, 1, 1). A scale has one token.
    pub fn rows<'a>(&self, name: &'a str) -> Named<'a> {
        self.seen_as(name, &[self.spec(name).elements() / self.width(name), self.width(name), 1, 1])
    }

    /// For a matmul, as (1, rows, columns).
    pub fn matrix<'a>(&self, name: &'a str) -> Named<'a> {
        self.seen_as(name, &[&[1], self.spec(name).dims()].concat())
    }

    /// A weight as the second operand, (1, inputs, outputs): only its strides transpose it.
    pub fn weight<'a>(&self, name: &'a str) -> Named<'a> {
        let [outputs, inputs] = [0, 1].map(|axis| self.spec(name).dims()[axis]);
        (
            name,
            self.seen_as(name, &[1, inputs, outputs]).1.with_strides(&[
                inputs * outputs,
                1,
                inputs,
            ]),
        )
    }

    /// For RoPE, as (heads, tokens, D), so that a table of (1, tokens, D) serves every head.
    pub fn heads<'a>(&self, name: &'a str) -> Named<'a> {
        let (size, width) = (self.attention.head_dim, self.width(name));
        (
            name,
            self.seen_as(name, &[width / size, self.tokens(), size])
                .1
                .with_strides(&[size, width, 1]),
        )
    }
}

impl AnyProblem for Block {
    fn flags(&self) -> String {
        family::as_flags(&self.json())
    }

    fn json(&self) -> serde_json::Value {
        let Attend { batch, heads, kv_heads, head_dim, seq_len, dtype, .. } = self.attention;
        json!({"family": FAMILY, "batch": batch, "seq_len": seq_len, "heads": heads, "kv_heads": kv_heads,
               "head_dim": head_dim, "dtype": dtype})
    }

    fn work(&self) -> Work {
        let weights: f64 = WEIGHTS.iter().map(|name| self.spec(name).elements() as f64).sum();
        let (Work::Flops(attention) | Work::Bytes(attention)) = self.attention.work();
        Work::Flops(2.0 * weights * self.tokens() as f64 + attention)
    }

    fn hints(&self) -> Hints {
        let names = [&["x"][..], &SCALES, &WEIGHTS, &TABLES, &Self::STEPS].concat();
        let Attend { batch, seq_len, head_dim, .. } = self.attention;
        let draws = SCALES
            .map(|name| (name, Draw::Positive(1.0)))
            .into_iter()
            .chain(TABLES.map(|name| (name, Draw::Derived)));
        let draws = draws
            .chain([("x", Draw::Normal(1.0))])
            .map(|(name, draw)| (name, Draws::new(draw, None)));
        let fill = move |_: &Computation, inputs: &mut Tensors, _| {
            inputs.extend(tables(batch, seq_len, head_dim));
            Ok(())
        };
        let storages = by_name(names.into_iter().map(|name| (name, self.spec(name))));
        Hints { storages, draws: by_name(draws), adjust: Some(Arc::new(fill)), ..Hints::default() }
    }
}

impl Family for Block {
    const NAME: &str = FAMILY;

    type Flags = BlockFlags;

    fn from_flags(
        BlockFlags { mut heads, seq_len }: BlockFlags,
        _: Option<&Block>,
    ) -> Result<Block, Invalid> {
        heads.kv_heads.get_or_insert(if heads.heads % 4 == 0 {
            heads.heads / 4
        } else {
            heads.heads
        });
        let attention = Attend { mask: Mask::Causal, ..heads.attend([seq_len; 2], None)? };
        require!(
            attention.head_dim.is_multiple_of(2),
            "--head-dim {} is odd, and RoPE turns pairs",
            attention.head_dim
        );
        Ok(Block { attention })
    }

    fn neighbours(&self) -> Vec<Block> {
        let head_dim = self.attention.head_dim.next_multiple_of(8).min(128);
        vec![Block { attention: Attend { head_dim, ..self.attention.clone() } }]
    }
}
