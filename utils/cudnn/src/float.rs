//! Narrow floating-point formats, emulated from their bits.
//!
//! Encoding starts from f64 and rounds once, to nearest even. Going through f32 would round twice.

/// A binary format with a sign bit, subnormals and at most 16 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// E4M3 spends its top exponent on numbers: it has no infinity, and saturates.
    has_infinity: bool,
}

/// IEEE half precision.
pub const HALF: Format = Format { exponent_bits: 5, fraction_bits: 10, has_infinity: true };
/// bfloat16: the range of f32 with 8 significant bits.
pub const BFLOAT: Format = Format { exponent_bits: 8, fraction_bits: 7, has_infinity: true };
/// FP8 with 4 significant bits and a largest value of 448.
pub const E4M3: Format = Format { exponent_bits: 4, fraction_bits: 3, has_infinity: false };

/// FP8 with the range of f16 and 3 significant bits.
pub const E5M2: Format = Format { exponent_bits: 5, fraction_bits: 2, has_infinity: true };

/// 2 to the power `exponent`, which must be in f64's normal range.
#[inline(always)]
pub const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    #[inline(always)]
    const fn sign_bit(self) -> u16 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    /// CUDA's conversions write this NaN, whatever the input's payload.
    #[inline(always)]
    const fn nan(self) -> u16 {
        self.sign_bit() - 1
    }

    /// What a magnitude that is too large becomes: infinity, or else the largest number.
    #[inline(always)]
    const fn overflow(self) -> u16 {
        if self.has_infinity { self.sign_bit() - (1 << self.fraction_bits) } else { self.nan() - 1 }
    }

    /// The exponent of the smallest normal number, which subnormals share.
    #[inline(always)]
    const fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The bits of the nearest value.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u16 {
        if value.is_nan() {
            return self.nan();
        }
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let bits = value.abs().to_bits();
        let exponent = (bits >> 52) as i32 - 1023;
        let significand = bits & ((1 << 52) - 1) | (1 << 52);

        // Below the normal range, each step down costs one more bit.
        let kept_exponent = exponent.max(self.least_exponent());
        let dropped = (52 - self.fraction_bits as i32 + kept_exponent - exponent).min(54);
        let just_under_half = (1 << (dropped - 1)) - 1;
        let is_odd = significand >> dropped & 1;
        let rounded = (significand + just_under_half + is_odd) >> dropped;

        // The hidden bit, and a carry out of the fraction, each add one to the exponent field.
        let field = (kept_exponent - self.least_exponent()) as u64;
        sign | ((field << self.fraction_bits) + rounded).min(self.overflow().into()) as u16
    }

    /// The value of `bits`, exactly.
    #[inline(always)]
    pub fn decode(self, bits: u16) -> f64 {
        let magnitude = bits & (self.sign_bit() - 1);
        let value = if magnitude > self.overflow() {
            f64::NAN
        } else if magnitude == self.overflow() && self.has_infinity {
            f64::INFINITY
        } else if magnitude >> self.fraction_bits == 0 {
            f64::from(magnitude) * power_of_two(self.least_exponent() - self.fraction_bits as i32)
        } else {
            // In an f64's place these bits mean the same, but for the exponent's bias.
            f64::from_bits(u64::from(magnitude) << (52 - self.fraction_bits))
                * power_of_two(1022 + self.least_exponent())
        };
        f64::from_bits(value.to_bits() | u64::from(bits & self.sign_bit() != 0) << 63)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_values_agree_with_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (half, bfloat) = (half::f16::from_bits(bits), half::bf16::from_bits(bits));
            for (format, expected) in [(HALF, half.to_f64()), (BFLOAT, bfloat.to_f64())] {
                if expected.is_nan() {
                    assert!(format.decode(bits).is_nan());
                } else {
                    assert_eq!(format.decode(bits).to_bits(), expected.to_bits());
                    assert_eq!(format.encode(expected), bits);
                }
            }
        }
    }

    #[test]
    fn every_tie_rounds_once_to_even() {
        for format in [HALF, BFLOAT, E4M3] {
            for below in 0..format.overflow() - u16::from(format.has_infinity) {
                let tie = (format.decode(below) + format.decode(below + 1)) / 2.0;
                assert_eq!(format.encode(tie.next_down()), below);
                assert_eq!(format.encode(tie), below + below % 2);
                assert_eq!(format.encode(-tie.next_up()), (below + 1) | format.sign_bit());

                let tie = tie as f32;
                for near in [tie.next_down(), tie, tie.next_up()] {
                    assert_eq!(HALF.encode(near.into()), half::f16::from_f32(near).to_bits());
                    assert_eq!(BFLOAT.encode(near.into()), half::bf16::from_f32(near).to_bits());
                }
            }
        }
        assert_eq!(HALF.encode(1.0 + power_of_two(-11) + power_of_two(-40)), 0x3c01);
    }

    #[test]
    fn the_ends_of_the_range() {
        assert_eq!(
            [65520f64.next_down(), 65520.0, 1e300].map(|value| HALF.encode(value)),
            [0x7bff, 0x7c00, 0x7c00]
        );
        assert_eq!(
            [power_of_two(-25), power_of_two(-25).next_up(), 5e-324]
                .map(|value| HALF.encode(value)),
            [0, 1, 0]
        );
        assert_eq!([E4M3.decode(E4M3.encode(1e9)), E4M3.decode(1)], [448.0, power_of_two(-9)]);
        assert!(E4M3.decode(0xff).is_nan() && E5M2.encode(1.0) == 0x3c);
    }
}
