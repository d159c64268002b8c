//! Attention's flags, and the shapes of its tensors.

use clap::Args;
use cudnn::TensorSpec;
use serde::Serialize;

use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::ops::family::{Pass, require_float, require_sizes};
use crate::{Invalid, require};

pub(super) const FAMILY: &str = "attention";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mask {
    None,
    Causal,
    BottomRight,
}

crate::spelled!(Mask { None: "none", Causal: "causal", BottomRight: "bottom-right" "bottom_right" });

/// The order of batch, sequence, heads and a head's channels in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Bshd,
    Bhsd,
}

crate::spelled!(Order { Bshd: "bshd", Bhsd: "bhsd" });

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct HeadFlags {
    /// B, the number of sequences [default: 2, or as many as --lengths has]
    #[arg(long, allow_negative_numbers = true)]
    pub batch: Option<u64>,
    /// H, the heads of the queries
    #[arg(long, default_value_t = 8, allow_negative_numbers = true)]
    pub heads: u64,
    /// The heads of the keys and values. It divides H [default: H]
    #[arg(long, allow_negative_numbers = true)]
    pub kv_heads: Option<u64>,
    /// D, the channels of one head
    #[arg(long, default_value_t = 64, allow_negative_numbers = true)]
    pub head_dim: u64,
    /// bf16 or f16, and in run_attention and run_attention_backward also f8
    #[arg(long, default_value = "bf16")]
    pub dtype: DType,
}

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
pub struct AttentionFlags {
    #[command(flatten)]
    heads: HeadFlags,
    /// S, the queries of a sequence [default: 256, or the longest of --lengths]
    #[arg(long, allow_negative_numbers = true)]
    seq_len: Option<u64>,
    /// The keys of a sequence [default: S]
    #[arg(long, allow_negative_numbers = true)]
    kv_len: Option<u64>,
    /// The channels of one head of v and o [default: D]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    value_dim: Option<u64>,
    /// Make each scaled score s into C·tanh(s/C), before any bias or mask
    #[arg(long, value_name = "C", allow_negative_numbers = true)]
    softcap: Option<f32>,
    /// Give each head one more score, which joins the softmax and has no value
    #[arg(long)]
    sinks: bool,
    /// none, causal, or bottom-right, which is causal counted from the ends
    #[arg(long, default_value = "none")]
    mask: Mask,
    /// A query sees its last N keys, its own included. With no other mask, this is causal
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    window: Option<u64>,
    /// The real length of each sequence. The rest is padding
    #[arg(long, value_name = "A,B,…")]
    lengths: Option<Sizes>,
    /// Store the sequences of --lengths one straight after another, with no padding
    #[arg(long)]
    ragged: bool,
    /// Add a tensor of (1, H, S, KV length) to the scores
    #[arg(long)]
    bias: bool,
    /// The bias's first two or three sizes, each 1 or the full one [default: 1,H]
    #[arg(long, value_name = "B,H[,S]")]
    bias_shape: Option<Sizes>,
    /// The bias's type: f32, f16 or bf16 [default: --dtype, or bf16 beside f8]
    #[arg(long, value_name = "DTYPE")]
    bias_dtype: Option<DType>,
    /// The bias is not learned, as a mask is not, and gets no gradient
    #[arg(long)]
    fixed_bias: bool,
    /// Add ALiBi's penalty for distance. With no other mask, this is causal
    #[arg(long)]
    alibi: bool,
    /// Zero each weight with this probability
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    dropout: f64,
    /// bshd or bhsd
    #[arg(long, default_value = "bshd")]
    layout: Order,
    /// forward, or backward, which runs both passes
    #[arg(long, default_value = "forward")]
    op: Pass,
}

/// o = softmax(q·kᵀ/√D)·v, and the gradients for a given do.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Attend {
    pub batch: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub seq_len: u64,
    pub kv_len: u64,
    pub head_dim: u64,
    /// Where it is not `head_dim`.
    pub value_dim: Option<u64>,
    pub softcap: Option<f32>,
    pub sinks: bool,
    pub mask: Mask,
    pub window: Option<u64>,
    pub lengths: Option<Sizes>,
    pub ragged: bool,
    pub bias: bool,
    /// Where it is not (1, H, S).
    pub bias_shape: Option<Sizes>,
    pub bias_dtype: Option<DType>,
    pub fixed_bias: bool,
    pub alibi: bool,
    pub dropout: f64,
    pub dtype: DType,
    pub layout: Order,
    pub op: Pass,
}

impl HeadFlags {
    /// Plain attention with these heads.
    pub(super) fn attend(
        self,
        [seq_len, kv_len]: [u64; 2],
        lengths: Option<Sizes>,
    ) -> Result<Attend, Invalid> {
        let HeadFlags { heads, head_dim, dtype, .. } = self;
        let counted = lengths.as_ref().map(|lengths| lengths.0.len() as u64);
        let (batch, kv_heads) =
            (self.batch.or(counted).unwrap_or(2), self.kv_heads.unwrap_or(heads));
        require_sizes(&[("batch", batch), ("heads", heads), ("kv-heads", kv_heads)], 65_535)?;
        require_sizes(&[("head-dim", head_dim)], 4096)?;
        require!(heads % kv_heads == 0, "--kv-heads {kv_heads} does not divide --heads {heads}");
        require!(dtype.bytes() == 2, "--dtype {dtype}: the types are bf16 and f16");
        if let Some(lengths) = &lengths {
            require!(
                counted == Some(batch),
                "--lengths {lengths} does not have --batch {batch} values"
            );
            let longest = lengths.0.iter().copied().max().unwrap_or(0);
            require!(longest > 0, "--lengths {lengths}: at least one sequence must have a token");
            require_sizes(&[("lengths", longest)], 1 << 24)?;
            require!(
                longest <= seq_len.max(kv_len),
                "--lengths {lengths} has one that is longer than --seq-len {seq_len}"
            );
        }
        require_sizes(&[("seq-len", seq_len), ("kv-len", kv_len)], 1 << 24)?;
        Ok(Attend {
            batch,
            heads,
            kv_heads,
            seq_len,
            kv_len,
            head_dim,
            lengths,
            dtype,
            value_dim: None,
            softcap: None,
            sinks: false,
            bias_dtype: None,
            mask: Mask::None,
            window: None,
            ragged: false,
            bias: false,
            bias_shape: None,
            fixed_bias: false,
            alibi: false,
            dropout: 0.0,
            layout: Order::Bshd,
            op: Pass::Forward,
        })
    }
}

impl AttentionFlags {
    pub(super) fn checked(self) -> Result<Attend, Invalid> {
        let AttentionFlags { window, ragged, fixed_bias, alibi, dropout, layout, op, .. } = self;
        let bias =
            self.bias || fixed_bias || self.bias_shape.is_some() || self.bias_dtype.is_some();
        let longest = self.lengths.as_ref().and_then(|lengths| lengths.0.iter().copied().max());
        let seq_len = self.seq_len.or(longest).unwrap_or(256);
        let (dtype, softcap, sinks) = (self.heads.dtype, self.softcap, self.sinks);
        let heads =
            HeadFlags { dtype: if dtype == DType::F8 { DType::Bf16 } else { dtype }, ..self.heads };
        let plain = heads.attend([seq_len, self.kv_len.unwrap_or(seq_len)], self.lengths)?;
        let value_dim = self.value_dim.filter(|&size| size != plain.head_dim);
        value_dim.iter().try_for_each(|&size| require_sizes(&[("value-dim", size)], 4096))?;
        let cap = softcap.unwrap_or(1.0);
        require!(cap.is_normal() && cap > 0.0, "--softcap {cap} must be above 0, and finite");
        self.bias_dtype.iter().try_for_each(|&dtype| require_float(dtype, Layout::Nchw))?;
        let bias_dtype =
            Some(self.bias_dtype.unwrap_or(plain.dtype)).filter(|&own| bias && own != dtype);
        let plain = Attend { dtype, value_dim, softcap, sinks, bias_dtype, ..plain };
        window.iter().try_for_each(|&window| require_sizes(&[("window", window)], 1 << 24))?;
        require!((0.0..1.0).contains(&dropout), "--dropout {dropout}: expected 0 to under 1");
        require!(!ragged || longest.is_some(), "--ragged needs --lengths");
        require!(
            !ragged || layout == Order::Bshd,
            "--ragged needs --layout bshd, and not {layout}"
        );
        let most = ["q", "k", "v", "o"]
            .map(|name| plain.spec(name).elements())
            .into_iter()
            .max()
            .unwrap_or(0);
        require!(
            !ragged || most < 1 << 31,
            "--ragged counts in i32, and a tensor has {most} elements"
        );
        let looks_back = self.mask == Mask::None && (window.is_some() || alibi);
        let mask = if looks_back { Mask::Causal } else { self.mask };
        let bias_shape =
            self.bias_shape.map(|shape| plain.bias_shape_of(shape)).transpose()?.flatten();
        Ok(Attend {
            mask,
            window,
            ragged,
            bias,
            bias_shape,
            fixed_bias,
            alibi,
            dropout,
            layout,
            op,
            ..plain
        })
    }
}

impl Attend {
    /// The same, with every sequence cut to this length.
    pub fn with_length(&self, length: u64) -> Attend {
        Attend { lengths: Some(Sizes(vec![length; self.batch as usize])), ..self.clone() }
    }

    /// A bias's leading sizes in their shortest spelling.
    fn bias_shape_of(&self, mut shape: Sizes) -> Result<Option<Sizes>, Invalid> {
        let full = [self.batch, self.heads, self.seq_len];
        require!(
            (2..=3).contains(&shape.0.len())
                && shape.0.iter().zip(full).all(|(size, full)| [1, full].contains(size)),
            "--bias-shape {shape}: expected two or three sizes, each 1 or that of {full:?}"
        );
        if shape.0.get(2) == Some(&self.seq_len) {
            shape.0.pop();
        }
        Ok(Some(shape).filter(|shape| shape.0 != [1, self.heads]))
    }

    /// How many queries and keys a sequence has.
    pub(super) fn lengths_of(&self, sequence: usize) -> [u64; 2] {
        let length = self.lengths.as_ref().map_or(u64::MAX, |lengths| lengths.0[sequence]);
        [self.seq_len.min(length), self.kv_len.min(length)]
    }

    /// Each sequence's number of queries (`side` 0) or keys (`side` 1).
    pub(super) fn each_length(&self, side: usize) -> Vec<u64> {
        (0..self.batch as usize).map(|sequence| self.lengths_of(sequence)[side]).collect()
    }

    /// How many scores the mask leaves in one head of a sequence.
    pub(super) fn scores_seen(&self, sequence: usize) -> f64 {
        let [queries, keys] = self.lengths_of(sequence).map(|length| length as i64);
        let seen = |query: i64| {
            let own = if self.mask == Mask::BottomRight { query + keys - queries } else { query };
            let end = if self.mask == Mask::None { keys } else { keys.min(own + 1) };
            (end - self.window.map_or(0, |window| own + 1 - window as i64).max(0)).max(0) as f64
        };
        (0..queries).map(seen).sum()
    }

    pub fn queries(&self) -> TensorSpec {
        self.spec("q")
    }

    /// That of q, k, v, o or do.
    pub fn spec(&self, name: &str) -> TensorSpec {
        let head_dim = if matches!(name, "q" | "k") {
            self.head_dim
        } else {
            self.value_dim.unwrap_or(self.head_dim)
        };
        let (heads, length) = if matches!(name, "k" | "v") {
            (self.kv_heads, self.kv_len)
        } else {
            (self.heads, self.seq_len)
        };
        Attend { head_dim, ..self.clone() }.rows([self.batch, heads, length])
    }

    /// The name of the tensor that says where each sequence of a ragged q, k, v, o or do starts.
    pub fn offsets_of(&self, name: &str) -> &'static str {
        match (name, self.value_dim) {
            ("v", Some(_)) => "v_offsets",
            ("o" | "do", Some(_)) => "o_offsets",
            ("k" | "v", _) => "kv_offsets",
            _ => "q_offsets",
        }
    }

    pub fn bias_spec(&self) -> TensorSpec {
        let mut dims = [1, self.heads, self.seq_len, self.kv_len];
        let given = self.bias_shape.iter().flat_map(|shape| &shape.0);
        dims.iter_mut().zip(given).for_each(|(size, given)| *size = *given);
        Layout::Nchw.spec(self.bias_dtype.unwrap_or(self.dtype), &dims)
    }

    /// The scores, if they were stored.
    pub fn scores(&self) -> TensorSpec {
        Layout::Nchw.spec(self.dtype, &[self.batch, self.heads, self.seq_len, self.kv_len])
    }

    pub fn statistics(&self) -> TensorSpec {
        Layout::Nchw.spec(DType::F32, &[self.batch, self.heads, self.seq_len, 1])
    }

    /// A tensor of (B, H, S, D), in the problem's order.
    pub(super) fn rows(&self, [batch, heads, length]: [u64; 3]) -> TensorSpec {
        let (size, token) = (self.head_dim, heads * self.head_dim);
        let packed = Layout::Nchw.spec(self.dtype, &[batch, heads, length, size]);
        match self.layout {
            Order::Bshd => packed.with_strides(&[token.saturating_mul(length), size, token, 1]),
            Order::Bhsd => packed,
        }
    }
}
