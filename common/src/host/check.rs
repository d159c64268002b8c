//! Deciding whether a result is right. docs/checking.md gives the reason for each bound.

use std::fmt;

use rayon::prelude::*;

use super::dims::{Storage, coordinates};
use super::dtype::DType;
use super::float::power_of_two;
use super::problem::commas;
use super::workload::Accuracy;

pub const MISMATCHES_SHOWN: usize = 5;
/// However long a sum is, a result that has lost more than this is of no use.
const MOST_TRUNCATION: f64 = 1.0 / 64.0;

/// The shortcuts that a computation is known to take. For a plan, its numerical notes say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shortcuts {
    /// It may round f32 operands to TF32.
    pub tensor_cores: bool,
    /// It goes through a Winograd or Fourier transform.
    pub transform: bool,
    /// It rounds partial sums to the output's type.
    pub narrow_sums: bool,
    /// The most slices that it splits such a sum into, where that is known.
    pub slices: Option<u64>,
    /// How often it stores an intermediate tensor in the operands' type.
    pub roundings: u32,
}

/// What a check knows of an output besides its values.
#[derive(Debug, Clone, Copy)]
pub struct Expectation {
    pub accuracy: Accuracy,
    /// The type of the operands.
    pub operands: DType,
    /// Whether every input is a small integer.
    pub integer_inputs: bool,
    /// The reference's root mean square, or its uncancelled size if that is larger.
    pub size: f64,
    /// The reference's largest magnitude.
    pub peak: f64,
}

/// How far a result may be from the reference.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bounds {
    /// Each element must equal the reference as rounded to its type.
    pub exact: bool,
    /// The largest root-mean-square error.
    pub rms: f64,
    /// An element may be off by `relative` × its reference + `absolute`.
    pub relative: f64,
    pub absolute: f64,
}

impl Expectation {
    /// The bounds for an output of type `dtype`.
    pub fn bounds(&self, dtype: DType, shortcuts: Shortcuts) -> Bounds {
        let Accuracy { terms, intermediate_error, integer_exact } = self.accuracy;
        let sums_are_exact = self.integer_inputs && 4 * terms < 1 << 24;
        let takes_none = !shortcuts.transform
            && !shortcuts.narrow_sums
            && shortcuts.roundings == 0
            && self.operands != DType::F8;
        if integer_exact && (dtype == DType::I8 || (sums_are_exact && takes_none)) {
            return Bounds { exact: true, rms: f64::INFINITY, relative: 0.0, absolute: 0.0 };
        }
        let noise = intermediate_error + self.arithmetic_noise(shortcuts);
        let (roundoff, spacing) = (dtype.roundoff(), dtype.least_positive());
        Bounds {
            exact: false,
            rms: (roundoff + noise) * self.size + spacing / 2.0,
            relative: 2.0 * roundoff,
            absolute: 2.0 * noise * self.peak.max(3.0 * self.size) + spacing / 2.0,
        }
    }

    /// The relative error of the sums, before the result is rounded.
    fn arithmetic_noise(&self, shortcuts: Shortcuts) -> f64 {
        let (terms, operands) = (self.accuracy.terms as f64, self.operands);
        let sum_roundoff = if operands == DType::F64 { operands } else { DType::F32 }.roundoff();
        let mut noise = sum_roundoff * (8.0 + 2.0 * terms.sqrt());
        // Tensor cores truncate as they add, so their error grows in a straight line.
        if shortcuts.tensor_cores || operands.bytes() <= 2 {
            noise += (sum_roundoff * terms / 16.0).min(MOST_TRUNCATION);
        }
        if operands == DType::F8 {
            noise += power_of_two(-13) * terms.sqrt();
        }
        if shortcuts.tensor_cores && operands == DType::F32 {
            noise += 1.5e-3;
        }
        if shortcuts.transform {
            noise += (16.0 * operands.roundoff()).max(1024.0 * sum_roundoff);
        }
        if shortcuts.narrow_sums {
            let partial_sums = shortcuts.slices.map_or(terms / 4.0, |slices| slices as f64);
            noise += (2.0 + partial_sums.sqrt()).min(48.0) * operands.roundoff();
        }
        // 8-bit workloads keep their intermediates in f32.
        let stored = if operands.bytes() == 1 { DType::F32 } else { operands };
        noise + 0.6 * f64::from(shortcuts.roundings) * stored.roundoff()
    }
}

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
    pub wrong_elements: u64,
    pub first: Vec<Mismatch>,
}

impl Differences {
    /// Compares two tensors of type `dtype`, element by element.
    pub fn between(actual: &[f64], reference: &[f64], dtype: DType, bounds: Bounds) -> Self {
        const CHUNK: usize = 1 << 15;
        assert_eq!(actual.len(), reference.len());
        // Types that saturate end here. The others reach infinity.
        let (lowest, highest) = (dtype.round(f64::MIN), dtype.round(f64::MAX));
        let compare = |(chunk, (actual, reference)): (usize, (&[f64], &[f64]))| {
            let mut found = Differences::default();
            for (offset, (&actual, &expected)) in actual.iter().zip(reference).enumerate() {
                let expected = if bounds.exact {
                    dtype.round(expected)
                } else {
                    expected.clamp(lowest, highest)
                };
                // An f16 result may rightly overflow, and then both sides are infinite.
                if actual.is_infinite() && actual == dtype.round(expected) {
                    continue;
                }
                let error = (actual - expected).abs();
                found.squared_error += error * error;
                found.squared_reference += expected * expected;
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
        self.wrong_elements += later.wrong_elements;
        self.first.extend(later.first);
        self.first.truncate(MISMATCHES_SHOWN);
        self
    }

    /// The verdict on the tensor `name`.
    pub fn judge(&self, name: &str, storage: &Storage, bounds: Bounds) -> Verdict {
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
                let at = commas(&coordinates(*index, &storage.dims).unwrap_or_default());
                text += &format!("\n  {name}[{at}] is {actual:.7e}, and should be {expected:.7e}");
            }
            Some(text)
        } else if rms_error > bounds.rms {
            let bound = rel_error * bounds.rms / rms_error;
            Some(format!(
                "the relative L2 error of {name} is {rel_error:.1e}, over the bound of {bound:.1e}"
            ))
        } else {
            None
        };
        Verdict { rel_error, fault }
    }
}

/// Whether one run was right.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Verdict {
    /// The relative L2 error. Where the check is exact, it is against the rounded reference.
    pub rel_error: f64,
    /// What was wrong, if anything.
    pub fault: Option<String>,
}

impl Verdict {
    pub fn passed(&self) -> bool {
        self.fault.is_none()
    }

    /// The verdict on two results together: the larger error, and every fault.
    pub fn and(self, other: Verdict) -> Verdict {
        let rel_error =
            std::cmp::max_by(self.rel_error.abs(), other.rel_error.abs(), f64::total_cmp);
        let faults = self.fault.into_iter().chain(other.fault);
        Verdict { rel_error, fault: faults.reduce(|all, fault| format!("{all}\n{fault}")) }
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
