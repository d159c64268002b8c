//! One transformer block, forward: what each of its steps computes.

use clap::Args;
use itertools::iproduct;
use serde_json::json;

use super::problem::{Attend, FAMILY, HeadFlags, Mask};
use crate::numbers::activation::Activation;
use crate::numbers::dims::{Layout, Sequences, Storage};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family};
use crate::ops::matrix::{large_product, rows_of};
use crate::ops::tensor::{Accuracy, Draw, Exactness, TensorDef, Tensors};
use crate::ops::workload::{Precision, Scale, Work, Workload};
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
    pub(super) fn storage(&self, name: &str) -> Storage {
        let Attend { dtype, head_dim, .. } = self.attention;
        let (dtype, dims) = match name {
            "scale_1" | "scale_2" => (dtype, vec![self.width("x")]),
            "cos" | "sin" => (DType::F32, vec![self.tokens(), head_dim]),
            "quarter_turn" => (dtype, vec![head_dim; 2]),
            "w_down" => (dtype, vec![self.width("x"), self.width("up")]),
            _ if WEIGHTS.contains(&name) => (dtype, vec![self.width(name), self.width("x")]),
            _ => (dtype, vec![self.tokens(), self.width(name)]),
        };
        Storage::new(dtype, Layout::Nchw, &dims)
    }

    /// Where each value of a (tokens, heads·D) tensor is, taken in attention's order of (B, H, S, D).
    fn by_head(&self, name: &str) -> impl Iterator<Item = usize> {
        let Attend { batch, seq_len, head_dim, .. } = self.attention;
        let dims = [batch, self.width(name) / head_dim, seq_len, head_dim];
        let order = Sequences { heads_last: true, lengths: None, is_ragged: false };
        order
            .row_starts(&dims)
            .into_iter()
            .flatten()
            .flat_map(move |start| start..start + head_dim as usize)
    }

    fn heads_of(&self, known: &Tensors) -> Tensors {
        ["q", "k", "v"]
            .map(|name| (name, self.by_head(name).map(|at| known[name][at]).collect()))
            .into()
    }

    fn step(&self, name: &str, known: &Tensors, precision: Precision) -> Vec<f64> {
        let project = |from: &str, weight: &str| {
            let inputs = self.width(from);
            large_product(
                rows_of(&known[from], inputs),
                rows_of(&known[weight], inputs).t(),
                precision,
            )
        };
        let with = |values: Vec<f64>, other: &str, each: fn(f64, f64) -> f64| {
            values.iter().zip(&known[other]).map(|(&value, &other)| each(value, other)).collect()
        };
        match name {
            "x_norm" => normalised(&known["x"], &known["scale_1"]),
            "q_plain" => project("x_norm", "w_q"),
            "k_plain" => project("x_norm", "w_k"),
            "v" => project("x_norm", "w_v"),
            "q" => self.rotated("q_plain", known),
            "k" => self.rotated("k_plain", known),
            "o" => {
                let by_head = self.attention.attend(&self.heads_of(known), None, precision);
                let mut o = vec![0.0; by_head["o"].len()];
                self.by_head("o").zip(&by_head["o"]).for_each(|(at, &value)| o[at] = value);
                o
            }
            "h" => with(project("o", "w_o"), "x", |sum, x| sum + x),
            "h_norm" => normalised(&known["h"], &known["scale_2"]),
            "up" => project("h_norm", "w_up"),
            "gated" => with(project("h_norm", "w_gate"), "up", |gate, up| {
                Activation::Swish.apply(gate) * up
            }),
            _ => with(project("gated", "w_down"), "h", |sum, h| sum + h),
        }
    }

    /// RoPE turns channels i and i + D/2 of each head by an angle that grows with the position.
    fn rotated(&self, name: &str, known: &Tensors) -> Vec<f64> {
        let (size, width) = (self.attention.head_dim as usize, self.width(name) as usize);
        let (values, cos, sin) = (&known[name], &known["cos"], &known["sin"]);
        let turn = |at: usize| {
            let partner =
                if at % size < size / 2 { -values[at + size / 2] } else { values[at - size / 2] };
            let angle = at / width * size + at % size;
            values[at] * cos[angle] + partner * sin[angle]
        };
        (0..values.len()).map(turn).collect()
    }
}

fn normalised(x: &[f64], scale: &[f64]) -> Vec<f64> {
    let row = |row: &[f64]| {
        let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
        let root = (mean_square + f64::from(Block::EPS)).sqrt();
        row.iter().zip(scale).map(|(x, scale)| x / root * scale).collect::<Vec<_>>()
    };
    x.chunks(scale.len()).flat_map(row).collect()
}

impl Workload for Block {
    fn flags(&self) -> String {
        family::as_flags(&self.json())
    }

    fn json(&self) -> serde_json::Value {
        let Attend { batch, heads, kv_heads, head_dim, seq_len, dtype, .. } = self.attention;
        json!({"family": FAMILY, "batch": batch, "seq_len": seq_len, "heads": heads, "kv_heads": kv_heads,
               "head_dim": head_dim, "dtype": dtype})
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let input = |name, draw| TensorDef::input(name, self.storage(name), draw, None);
        let weight =
            |name| input(name, Draw::Normal((self.storage(name).dims[1] as f64).powf(-0.5)));
        // Each step but attention sums in f32 and rounds once, so its bound is tight on any inputs.
        let summed = Accuracy {
            intermediate_error: 1e-4,
            ..Accuracy::new(0, self.attention.dtype, Exactness::Near)
        };
        let output = |name| {
            TensorDef::output(
                name,
                self.storage(name),
                if name == "o" { self.attention.accuracy() } else { summed },
            )
        };
        let scales = ["scale_1", "scale_2"].map(|name| input(name, Draw::Positive(1.0)));
        let tables = ["cos", "sin", "quarter_turn"].map(|name| input(name, Draw::Derived));
        [
            &[input("x", Draw::Normal(1.0))][..],
            &scales,
            &WEIGHTS.map(weight),
            &tables,
            &Self::STEPS.map(output),
        ]
        .concat()
    }

    fn work(&self) -> Work {
        let weights: f64 = WEIGHTS.iter().map(|name| self.storage(name).elements() as f64).sum();
        let (Work::Flops(attention) | Work::Bytes(attention)) = self.attention.work();
        Work::Flops(2.0 * weights * self.tokens() as f64 + attention)
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let stored_as =
            if precision == Precision::Working { self.attention.dtype } else { DType::F64 };
        let (mut known, mut outputs) = (inputs.clone(), Tensors::new());
        for name in Self::STEPS {
            let values = self.step(name, &known, precision);
            known
                .entry(name)
                .or_insert_with(|| values.iter().map(|&value| stored_as.round(value)).collect());
            outputs.insert(name, values);
        }
        outputs
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        if output == "o" {
            self.attention.scale(&self.heads_of(inputs), output)
        } else {
            Scale::default()
        }
    }

    fn derive(&self, inputs: &mut Tensors, _: bool) {
        let (size, half) = (self.attention.head_dim, self.attention.head_dim / 2);
        let angles = iproduct!(0..self.tokens(), 0..size).map(|(token, channel)| {
            (token % self.attention.seq_len) as f64
                * 10_000f64.powf(-((channel % half) as f64) / half as f64)
        });
        let turn = |(from, to)| f64::from(to == from + half) - f64::from(from == to + half);
        inputs.insert("cos", angles.clone().map(f64::cos).collect());
        inputs.insert("sin", angles.map(f64::sin).collect());
        inputs.insert("quarter_turn", iproduct!(0..size, 0..size).map(turn).collect());
    }

    fn intermediates(&self) -> &'static [&'static str] {
        &Self::STEPS[..11]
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
