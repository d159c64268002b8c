//! How far a result may be from its reference.

use cudnn::{DataType, NumericalNote, Plan, TensorRole};

use crate::accuracy::{Accuracy, Exactness, Scale};

/// However long a sum is, a result that has lost more than this is of no use.
const MOST_TRUNCATION: f64 = 1.0 / 64.0;
/// A value that is closer than this to a whole number still rounds to it.
const UNDER_HALF: f64 = 0.49;
/// On exact inputs nothing but a transform's constants can scale a result, and never by this much.
const MOST_DRIFT: f64 = 0.01;

/// The shortcuts that a computation is known to take.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shortcuts {
    /// It may round f32 operands to TF32.
    pub tensor_cores: bool,
    /// It goes through a Winograd or Fourier transform.
    pub transform: bool,
    /// It rounds partial sums to the operands' type.
    pub narrow_sums: bool,
    /// How often it stores an intermediate tensor in the operands' type.
    pub roundings: u32,
}

impl Shortcuts {
    /// What the notes declare of those plans in a chain that lead to `output`, back as far as the
    /// tensors that are checked themselves.
    pub(crate) fn behind(output: &str, chain: &[Plan], checked: &[String]) -> Shortcuts {
        let (mut wanted, mut plans) = (vec![output], Vec::new());
        for plan in chain.iter().rev() {
            let graph = plan.graph();
            if graph
                .bound_tensors()
                .any(|tensor| graph.writes(tensor) && wanted.contains(&&*tensor.name))
            {
                let inputs =
                    graph.tensors().iter().filter(|tensor| tensor.role == TensorRole::Input);
                wanted.extend(
                    inputs
                        .map(|tensor| &*tensor.name)
                        .filter(|name| !checked.iter().any(|stored| stored == name)),
                );
                plans.push(plan);
            }
        }
        let any = |note| plans.iter().any(|plan| plan.notes().has(note));
        Shortcuts {
            tensor_cores: any(NumericalNote::TENSOR_CORE)
                || any(NumericalNote::DOWN_CONVERT_INPUTS),
            transform: any(NumericalNote::WINOGRAD) || any(NumericalNote::FFT),
            narrow_sums: any(NumericalNote::REDUCED_PRECISION_REDUCTION),
            roundings: plans.len().saturating_sub(1) as u32,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bounds {
    /// Whether the reference is first rounded to the result's type.
    pub rounds_reference: bool,
    /// An element may be off by `relative` × its reference + `absolute`.
    pub relative: f64,
    pub absolute: f64,
    /// The largest root-mean-square error.
    pub rms: Option<f64>,
    /// The largest share by which the whole tensor may be too large or too small.
    pub drift: Option<f64>,
}

/// All that an output's bounds depend on, apart from the plan.
#[derive(Debug, Clone, Copy)]
pub struct Expectation {
    pub dtype: DataType,
    pub accuracy: Accuracy,
    pub scale: Scale,
    /// Of the reference's finite elements.
    pub rms: f64,
    pub peak: f64,
}

impl Expectation {
    /// The bounds on usual inputs.
    pub fn accurate(&self, shortcuts: Shortcuts) -> Bounds {
        if self.accuracy.exactness == Exactness::Always {
            return Bounds {
                rounds_reference: true,
                relative: 0.0,
                absolute: 0.0,
                rms: None,
                drift: None,
            };
        }
        let noise = self.noise_around_sums(shortcuts) + self.noise_of_sums(shortcuts);
        let (roundoff, spacing) = (self.dtype.roundoff(), self.dtype.least_positive());
        Bounds {
            rounds_reference: false,
            relative: 2.0 * roundoff,
            absolute: 2.0 * noise * self.reach() + spacing / 2.0,
            rms: Some((roundoff + noise) * self.size() + spacing / 2.0),
            drift: None,
        }
    }

    /// The bounds on exact inputs. Where `sums_may_round`, each sum need only round to the right one.
    pub fn right(&self, shortcuts: Shortcuts, sums_may_round: bool) -> Bounds {
        let (relative, absolute) = match self.accuracy.exactness {
            Exactness::Near => {
                let of_sums = if sums_may_round { UNDER_HALF * self.scale.slope } else { 0.0 };
                let noise =
                    self.noise_around_sums(shortcuts) + self.noise_of_inexact_sums(sums_may_round);
                let around = 2.0 * noise * self.reach();
                (2.0 * self.dtype.roundoff(), of_sums + around + self.dtype.least_positive())
            }
            _ => (0.0, UNDER_HALF),
        };
        // Where the terms cancel to less than their own rounding, what is left has no scale to keep.
        let is_clear = self.rms >= self.noise_around_sums(shortcuts) * self.size();
        // Attention in FP8 rounds its weights to four bits, and equal weights all the same way.
        let rounds_to_fp8 =
            self.accuracy.operands.bytes() == 1 && self.accuracy.erring_together > 1;
        let of_fp8 = if rounds_to_fp8 { self.accuracy.operands.roundoff() } else { 0.0 };
        let drift = (is_clear && !self.accuracy.may_drift).then_some(MOST_DRIFT.max(of_fp8));
        Bounds { rounds_reference: true, relative, absolute, rms: None, drift }
    }

    fn size(&self) -> f64 {
        self.rms.max(self.scale.uncancelled)
    }

    fn reach(&self) -> f64 {
        self.peak.max(3.0 * self.size()).max(self.scale.peak)
    }

    fn math_roundoff(&self) -> f64 {
        if self.accuracy.operands == DataType::F64 { DataType::F64 } else { DataType::F32 }
            .roundoff()
    }

    /// The relative error of all but the sums.
    fn noise_around_sums(&self, shortcuts: Shortcuts) -> f64 {
        let Accuracy { operands, intermediate_error, .. } = self.accuracy;
        // 8-bit workloads keep their intermediates in f32.
        let stored = if operands.bytes() == 1 { DataType::F32 } else { operands };
        let of_chain = 0.6 * f64::from(shortcuts.roundings) * stored.roundoff();
        8.0 * self.math_roundoff() + intermediate_error + of_chain
    }

    /// The first part still knows no notes. It allows what f32 sums lose, and on its last try TF32 too.
    fn noise_of_inexact_sums(&self, sums_may_round: bool) -> f64 {
        let on_tensor_cores =
            self.noise_of_sums(Shortcuts { tensor_cores: true, ..Shortcuts::default() });
        let noise =
            2048.0 * self.math_roundoff() + if sums_may_round { on_tensor_cores } else { 0.0 };
        if self.accuracy.has_inexact_sums { noise } else { 0.0 }
    }

    fn noise_of_sums(&self, shortcuts: Shortcuts) -> f64 {
        let (terms, operands) = (self.accuracy.terms as f64, self.accuracy.operands);
        let (math, narrow) = (self.math_roundoff(), operands.roundoff());
        let on_tensor_cores = shortcuts.tensor_cores || operands.bytes() <= 2;
        let sources = [
            (true, 2.0 * math * terms.sqrt()),
            // Tensor cores truncate as they add, so their error grows in a straight line.
            (on_tensor_cores, (math * terms / 16.0).min(MOST_TRUNCATION)),
            (operands.is_fp8(), 1.0 / 8192.0 * terms.sqrt()),
            (shortcuts.tensor_cores && operands == DataType::F32, 1.5e-3),
            (shortcuts.transform, (16.0 * narrow).clamp(1024.0 * math, 1.0 / 16.0)),
            // Winograd's tiles for 5×5 filters lose this much, and may have no note at all.
            (
                shortcuts.transform && shortcuts.narrow_sums && self.accuracy.has_large_tiles,
                32768.0 * math,
            ),
            (
                shortcuts.narrow_sums && operands.bytes() > 1,
                (2.0 + (terms / 4.0).sqrt()).min(48.0) * narrow,
            ),
        ];
        sources.iter().filter(|(applies, _)| *applies && terms > 0.0).map(|(_, noise)| noise).sum()
    }
}

impl Bounds {
    /// Whether a result of zeros would fail against a reference with this peak.
    pub fn rule_out_zeros(&self, peak: f64, dtype: DataType) -> bool {
        let peak = if self.rounds_reference { dtype.round(peak) } else { peak };
        peak * (1.0 - self.relative) > self.absolute
    }
}
