//! One step of decoding: a query for each sequence, over keys and values that lie in pages.

use clap::Args;
use cudnn::TensorSpec;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use verify::{Draws, Hints};

use super::problem::{Attend, FAMILY, HeadFlags};
use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, require_sizes};
use crate::ops::problem::{AnyProblem, Work};
use crate::{Invalid, require};

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
pub struct PagedFlags {
    #[command(flatten)]
    heads: HeadFlags,
    /// The keys that each sequence has so far [default: uneven ones, of up to 1000]
    #[arg(long, value_name = "A,B,…")]
    lengths: Option<Sizes>,
    /// The keys in one page, a power of two
    #[arg(long, default_value_t = 16, allow_negative_numbers = true)]
    page_size: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Paged {
    /// The same step, had the pages been gathered.
    pub gathered: Attend,
    pub page_size: u64,
}

impl Paged {
    fn pages_per_sequence(&self) -> u64 {
        self.gathered.kv_len / self.page_size
    }

    /// The cache of keys, and that of values.
    pub fn cache(&self) -> TensorSpec {
        let Attend { batch, kv_heads, .. } = self.gathered;
        self.gathered.rows([batch * self.pages_per_sequence(), kv_heads, self.page_size])
    }

    /// Each sequence's pages, in order.
    pub fn table(&self) -> TensorSpec {
        Layout::Nchw.spec(DType::I32, &[self.gathered.batch, 1, self.pages_per_sequence(), 1])
    }
}

impl AnyProblem for Paged {
    fn flags(&self) -> String {
        family::as_flags(&self.json())
    }

    fn json(&self) -> serde_json::Value {
        let Attend { batch, heads, kv_heads, head_dim, lengths, dtype, .. } = &self.gathered;
        json!({"family": FAMILY, "batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim,
               "lengths": lengths, "page_size": self.page_size, "dtype": dtype})
    }

    /// Decoding reads each key and value once, and does little else.
    fn work(&self) -> Work {
        let keys: u64 = self.gathered.each_length(1).iter().sum();
        Work::Bytes(4.0 * keys as f64 * (self.gathered.kv_heads * self.gathered.head_dim) as f64)
    }

    fn hints(&self) -> Hints {
        let (mut hints, mut pages) =
            (self.gathered.hints(), Vec::from_iter(0..self.table().elements() as u32));
        pages.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
        hints.draws.insert("page_table".into(), Draws::given(pages.into_iter().map(f64::from)));
        hints
    }
}

impl Family for Paged {
    const NAME: &str = FAMILY;

    type Flags = PagedFlags;

    fn from_flags(
        PagedFlags { heads, lengths, page_size }: PagedFlags,
        _: Option<&Paged>,
    ) -> Result<Paged, Invalid> {
        require_sizes(&[("page-size", page_size)], 1 << 16)?;
        require!(page_size.is_power_of_two(), "--page-size {page_size} is no power of two");
        let uneven =
            (0..heads.batch.unwrap_or(4).min(1 << 16)).map(|sequence| 1000 - sequence * 331 % 1000);
        let lengths = lengths.unwrap_or_else(|| Sizes(uneven.collect()));
        let longest = lengths.0.iter().copied().max().unwrap_or(0).clamp(1, 1 << 24);
        let gathered = heads.attend([1, longest.next_multiple_of(page_size)], Some(lengths))?;
        let paged = Paged { gathered, page_size };
        let pages = paged.table().elements();
        require!(
            pages <= 1 << 22,
            "--page-size {page_size} makes {pages} pages, and the most is 2²²"
        );
        Ok(paged)
    }

    fn neighbours(&self) -> Vec<Paged> {
        let head_dim = self.gathered.head_dim.next_multiple_of(8).min(128);
        vec![Paged { gathered: Attend { head_dim, ..self.gathered.clone() }, ..*self }]
    }
}
