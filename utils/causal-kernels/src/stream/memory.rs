//! The tensors of the streaming calls. Strides count elements.

use gpu::Lent;

/// A layer's parameters.
pub struct Filter<'a> {
    /// (K, D)
    pub w: Lent<'a>,
    /// (D)
    pub b: Lent<'a>,
}

/// Rows of D channels, which may be a slice of wider rows. What lies between them is left alone.
pub struct Rows<'a> {
    /// It starts with the first row's first channel.
    pub memory: Lent<'a>,
    /// From one row to the next. It is at least D.
    pub stride: u64,
}

impl<'a> Rows<'a> {
    /// Rows that start `stride` elements apart.
    pub fn new(memory: impl Into<Lent<'a>>, stride: u64) -> Self {
        Rows { memory: memory.into(), stride }
    }
}

/// A cache of states, each (K − 1, D).
pub struct States<'a> {
    /// It starts with slot 0.
    pub memory: Lent<'a>,
    /// How many slots there are.
    pub count: u64,
    /// From one slot to the next. It is at least (K − 1)·D.
    pub stride: u64,
    /// Each sequence's slot, as i32. Without this list, sequence i has slot i.
    ///
    /// A slot out of range, such as −1, is never written, and reads as a state of zeros. If two
    /// sequences write one slot, its contents and their results are not defined.
    pub slots: Option<Lent<'a>>,
}

/// Sequences that lie one straight after another. Any may be empty.
pub struct Packed<'a> {
    /// All their tokens.
    pub x: Rows<'a>,
    /// How many rows x has.
    pub tokens: u64,
    /// The row at which each sequence starts, and then the last one's end, as i32 that never fall.
    /// Rows outside every sequence are padding, and are not touched.
    pub offsets: Lent<'a>,
    /// How many sequences there are.
    pub sequences: u64,
    /// What came before each sequence, if not zeros.
    pub initial: Option<&'a States<'a>>,
}

/// Where a backward pass's gradients go.
pub struct PackedGradients<'a> {
    /// That of x.
    pub dx: Rows<'a>,
    /// That of w, as f32.
    pub dw: Lent<'a>,
    /// That of b, as f32.
    pub db: Lent<'a>,
    /// That of the initial states, if it is wanted.
    pub d_initial: Option<&'a States<'a>>,
}
