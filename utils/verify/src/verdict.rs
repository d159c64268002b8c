//! Comparing a result with its reference, and saying what is wrong.

use std::fmt;

use cudnn::DataType;
use itertools::Itertools;
use rayon::prelude::*;

use crate::bounds::Bounds;
use crate::layout::coordinates;
use crate::summary::is_undefined;
use crate::tensor::TensorDef;

pub const MISMATCHES_SHOWN: usize = 5;

/// One element outside its bound.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mismatch {
    /// Its position in logical order.
    pub index: u64,
    pub actual: f64,
    pub expected: f64,
}

/// What comparing a result with its reference found.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Differences {
    pub squared_error: f64,
    pub squared_reference: f64,
    /// The sum of each error times its reference.
    pub drift: f64,
    /// Whether any element is not a whole number.
    pub has_fractions: bool,
    pub wrong_elements: u64,
    /// The elements that are rightly infinite, and so count in no sum.
    pub infinite: u64,
    pub first: Vec<Mismatch>,
}

impl Differences {
    /// Compares two tensors of type `dtype`, element by element.
    pub fn between(actual: &[f64], reference: &[f64], dtype: DataType, bounds: Bounds) -> Self {
        const CHUNK: usize = 1 << 15;
        assert_eq!(actual.len(), reference.len());
        // Types that saturate end here. The others reach infinity.
        let (lowest, highest) = (dtype.round(f64::MIN), dtype.round(f64::MAX));
        let compare = |(chunk, (actual, reference)): (usize, (&[f64], &[f64]))| {
            let mut found = Differences::default();
            for (offset, (&actual, &expected)) in actual.iter().zip(reference).enumerate() {
                if is_undefined(expected) {
                    continue;
                }
                let expected = if bounds.rounds_reference {
                    dtype.round(expected)
                } else {
                    expected.clamp(lowest, highest)
                };
                // An f16 result may rightly overflow, and then both sides are infinite.
                if actual.is_infinite() && actual == dtype.round(expected) {
                    found.infinite += 1;
                    continue;
                }
                let error = (actual - expected).abs();
                found.squared_error += error * error;
                found.squared_reference += expected * expected;
                found.drift += (actual - expected) * expected;
                found.has_fractions |= actual.is_finite() && actual != (actual as i64) as f64;
                if !error.is_finite() || error > bounds.relative * expected.abs() + bounds.absolute
                {
                    found.wrong_elements += 1;
                    if found.first.len() < MISMATCHES_SHOWN {
                        found.first.push(Mismatch {
                            index: (chunk * CHUNK + offset) as u64,
                            actual,
                            expected,
                        });
                    }
                }
            }
            found
        };
        let chunks = actual.par_chunks(CHUNK).zip(reference.par_chunks(CHUNK)).enumerate();
        chunks
            .map(compare)
            .collect::<Vec<_>>()
            .into_iter()
            .fold(Differences::default(), Differences::merge)
    }

    fn merge(mut self, later: Differences) -> Differences {
        self.squared_error += later.squared_error;
        self.squared_reference += later.squared_reference;
        self.drift += later.drift;
        self.has_fractions |= later.has_fractions;
        self.wrong_elements += later.wrong_elements;
        self.infinite += later.infinite;
        self.first.extend(later.first);
        self.first.truncate(MISMATCHES_SHOWN);
        self
    }

    pub fn judge(
        &self,
        TensorDef { name, storage, output, .. }: &TensorDef,
        bounds: Bounds,
    ) -> Verdict {
        let elements = storage.elements();
        let rel_error = match self.squared_error {
            0.0 => 0.0,
            squared => (squared / self.squared_reference).sqrt(),
        };
        let rms_error = (self.squared_error / elements as f64).sqrt();
        let fault = if self.wrong_elements > 0 {
            let mut text =
                format!("{} of {elements} elements of {name} are wrong", self.wrong_elements);
            for Mismatch { index, actual, expected } in &self.first {
                let at = coordinates(*index, &storage.dims).iter().join(",");
                text += &format!("\n  {name}[{at}] is {actual:.7e}, and should be {expected:.7e}");
            }
            Some(text)
        } else if let Some(bound) =
            bounds.rms.filter(|&bound| rms_error > bound && rms_error.is_finite())
        {
            let bound = rel_error * bound / rms_error;
            Some(format!(
                "the relative L2 error of {name} is {rel_error:.1e}, over the bound of {bound:.1e}"
            ))
        } else {
            let together = output.map_or(1, |accuracy| accuracy.erring_together);
            let drift = self.drift_beyond(bounds, elements.div_ceil(together));
            drift.map(|drift| format!("{name} is {:.3} times what it should be", 1.0 + drift))
        };
        let wrong = fault
            .iter()
            .map(|_| Wrong { tensor: name.clone(), has_nan: self.squared_error.is_nan() });
        Verdict { rel_error, wrong: wrong.collect(), fault, imprecision: None }
    }

    /// By what share the whole tensor is too large, if neither the bound nor chance explains that.
    /// Chance depends on how many independent errors there are.
    fn drift_beyond(&self, bounds: Bounds, errors: u64) -> Option<f64> {
        let drift = self.drift / self.squared_reference;
        let scatter = (self.squared_error / self.squared_reference - drift * drift).max(0.0);
        // A few errors scatter too little to say how much they could, so they get more room.
        let chance = (5.0 * (scatter / errors as f64).sqrt()).max(bounds.relative / errors as f64);
        (drift.abs() > bounds.drift? + chance).then_some(drift)
    }
}

/// An output that was outside its bounds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wrong {
    /// Its name.
    pub tensor: String,
    /// Whether it holds a NaN.
    pub has_nan: bool,
}

/// Whether one run was right.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Verdict {
    /// The relative L2 error on the user's inputs. For int8 it is against the rounded reference.
    pub rel_error: f64,
    /// What was wrong, if anything.
    pub fault: Option<String>,
    /// The outputs that were.
    pub wrong: Vec<Wrong>,
    /// How it was less accurate than declared, though right.
    pub imprecision: Option<String>,
}

impl Verdict {
    /// Whether nothing was wrong.
    pub fn passed(&self) -> bool {
        self.fault.is_none()
    }

    /// The verdict on two results together: the larger error, and every fault.
    pub fn and(self, other: Verdict) -> Verdict {
        let rel_error =
            std::cmp::max_by(self.rel_error.abs(), other.rel_error.abs(), f64::total_cmp);
        let faults = self.fault.into_iter().chain(other.fault);
        let fault = faults.reduce(|all, fault| format!("{all}\n{fault}"));
        let wrong = [self.wrong, other.wrong].concat();
        Verdict { rel_error, fault, wrong, imprecision: self.imprecision.or(other.imprecision) }
    }

    /// One that compared nothing.
    pub fn of_fault(fault: Option<String>) -> Verdict {
        Verdict { fault, ..Verdict::default() }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fault {
            Some(fault) => f.write_str(fault),
            None => write!(f, "relative error {:.1e}", self.rel_error),
        }
    }
}
