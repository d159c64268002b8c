//! Results that are within their bounds, and yet say little.

use crate::bounds::Expectation;
use crate::verdict::Differences;

/// With a relative error above this, not even the first digit can be trusted.
const NO_DIGIT: f64 = 0.1;

/// An element that overflows or vanishes agrees with its reference whatever went into it.
/// Our own inputs saturate a few integers on purpose, to test the clamp.
pub fn out_of_range(
    name: &str,
    &Expectation { dtype, rms, peak, .. }: &Expectation,
    are_ours: bool,
) -> Option<String> {
    let size = if are_ours && dtype.roundoff() == 0.0 { rms } else { peak };
    let how = match dtype.round(size) {
        0.0 if size > f64::MIN_POSITIVE && (dtype.roundoff() > 0.0 || !are_ours) => {
            "are too small for"
        }
        stored if (stored - size).abs() > 0.5 + size / 8.0 => "overflow",
        _ => return None,
    };
    Some(format!("results in {name} {how} {dtype}, and show little: the largest is {peak:.1e}"))
}

/// Of a result that is infinite along with its reference, or has no right digit.
pub fn worthless(
    name: &str,
    expected: &Expectation,
    found: &Differences,
    error: f64,
) -> Option<String> {
    let Expectation { dtype, rms: size, peak, scale, .. } = *expected;
    if found.infinite > 0 && dtype.round(peak).is_normal() {
        let count = found.infinite;
        return Some(format!(
            "{count} results in {name} are infinite, because what they are computed from overflows {dtype}"
        ));
    }
    let cause = match scale.uncancelled {
        terms if terms > 10.0 * size => format!(
            "terms of about {terms:.1e} cancel to {size:.1e}, which is less than their rounding"
        ),
        _ if (dtype.round(size) - size).abs() > size / 100.0 && size < 1.0 => {
            format!("{dtype} is too coarse for values of about {size:.1e}")
        }
        _ => "on these inputs the formula magnifies the rounding of its earlier steps".into(),
    };
    (error > NO_DIGIT)
        .then(|| format!("{name} keeps no digit, with a relative error of {error:.1e}: {cause}"))
}
