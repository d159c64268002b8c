//! How right a tensor can be. Each step derives this for its results from that of its operands.

use cudnn::DataType;

/// The relative error of a GPU's fast exp, tanh, erf and reciprocal root.
pub(crate) const APPROXIMATION: f64 = 1e-5;

/// How a graph is evaluated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// In f64 throughout. Everything else is checked against this.
    Reference,
    /// With sums and intermediate tensors in the types that a GPU would use.
    Working,
}

/// What a tensor is when every input has its exact draw.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exactness {
    /// Exact on any inputs, as integer arithmetic is.
    Always,
    /// Whole numbers.
    Whole,
    /// A function of exact sums, with only that function's rounding.
    Near,
    /// No more exact than on other inputs.
    Never,
}

/// What limits the accuracy of a tensor, apart from its own type.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Accuracy {
    /// The most products that one element sums.
    pub terms: u64,
    /// The type of their factors.
    pub operands: DataType,
    /// The relative error that rounded intermediates and approximate functions may add.
    pub intermediate_error: f64,
    /// What it is on exact inputs.
    pub exactness: Exactness,
    /// Whether a sum behind it has terms that are no whole numbers, even on exact inputs.
    pub has_inexact_sums: bool,
    /// Whether an engine may round f32 operands to TF32 with no note, which then counts as imprecise.
    pub hides_tf32: bool,
    /// How many elements are computed from the same rounded intermediates, and so err together.
    pub erring_together: u64,
    /// Whether one rounding can move all its elements the same way, by more than its share of them.
    pub may_drift: bool,
    /// Whether Winograd's transform, if an engine used it, would take its largest tiles.
    pub has_large_tiles: bool,
}

/// The size of a tensor's terms on some inputs, which its rounding errors follow.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Scale {
    /// The size that an element would have if its terms did not happen to cancel.
    pub uncancelled: f64,
    /// The largest such size of any element. It is needed only where that is far above the typical one.
    pub peak: f64,
    /// On exact inputs, how far an element moves when a sum behind it gains one term.
    pub slope: f64,
}

impl Accuracy {
    pub(crate) fn new(terms: u64, operands: DataType, exactness: Exactness) -> Accuracy {
        Accuracy {
            terms,
            operands,
            intermediate_error: 0.0,
            exactness,
            has_inexact_sums: false,
            hides_tf32: false,
            erring_together: 1,
            may_drift: false,
            has_large_tiles: false,
        }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.exactness == Exactness::Whole
    }

    /// This, with all that its operands have lost already. Where they are `factors` their errors add.
    pub(crate) fn after(self, operands: &[Accuracy], are_factors: bool) -> Accuracy {
        let longest =
            operands.iter().max_by_key(|operand| operand.terms).filter(|operand| operand.terms > 0);
        let errors = operands.iter().map(|operand| operand.intermediate_error);
        let any = |has: fn(&Accuracy) -> bool| operands.iter().chain([&self]).any(has);
        Accuracy {
            terms: self.terms.saturating_add(longest.map_or(0, |operand| operand.terms)),
            operands: longest.map_or(self.operands, |operand| operand.operands),
            intermediate_error: self.intermediate_error
                + if are_factors { errors.sum() } else { errors.fold(0.0, f64::max) },
            exactness: if any(|one| one.exactness == Exactness::Never) {
                Exactness::Never
            } else {
                self.exactness
            },
            has_inexact_sums: any(|one| one.has_inexact_sums),
            hides_tf32: any(|one| one.hides_tf32),
            erring_together: operands
                .iter()
                .fold(self.erring_together, |most, one| most.max(one.erring_together)),
            may_drift: any(|one| one.may_drift),
            has_large_tiles: any(|one| one.has_large_tiles),
        }
    }

    /// That of a sum of `terms` products of these operands, which have the type `dtype`.
    pub(crate) fn of_sum(terms: u64, dtype: DataType, operands: &[Accuracy]) -> Accuracy {
        let is_whole = operands.iter().all(Accuracy::is_whole);
        let exactness = if is_whole { Exactness::Whole } else { Exactness::Near };
        Accuracy { has_inexact_sums: !is_whole, ..Accuracy::new(terms, dtype, exactness) }
            .after(operands, true)
    }
}
