//! Half precision and TF32 on a CPU that has neither.

use cudnn::DataType;

const SIGN: u16 = 0x8000;
const INFINITY: u16 = 0x7c00;

/// Rounds to TF32, which has the range of f32 and the 11 bits of f16. A tie goes away from zero.
pub fn to_tf32(value: f64) -> f64 {
    f32::from_bits(((value as f32).to_bits().saturating_add(1 << 12)) & !0x1fff).into()
}

/// A half-precision number, as its bits. It compares as IEEE says: NaN to nothing, −0 equal to 0.
#[derive(Debug, Clone, Copy)]
pub struct F16(pub u16);

impl F16 {
    pub const ZERO: F16 = F16(0);
    pub const ONE: F16 = F16(0x3c00);
    pub const NAN: F16 = F16(SIGN - 1);
    /// 65,504.
    pub const MAX: F16 = F16(INFINITY - 1);
    /// The smallest positive normal number, 2⁻¹⁴.
    pub const MIN_POSITIVE: F16 = F16(1 << 10);

    pub fn from_f64(value: f64) -> F16 {
        let mut bytes = [0; 2];
        DataType::F16.encode(value, &mut bytes);
        F16(u16::from_le_bytes(bytes))
    }

    pub fn to_f64(self) -> f64 {
        DataType::F16.decode(&self.0.to_le_bytes())
    }

    pub fn abs(self) -> F16 {
        F16(self.0 & !SIGN)
    }

    pub fn is_nan(self) -> bool {
        self.abs().0 > INFINITY
    }

    pub fn is_infinite(self) -> bool {
        self.abs().0 == INFINITY
    }
}

impl std::ops::Neg for F16 {
    type Output = F16;

    fn neg(self) -> F16 {
        F16(self.0 ^ SIGN)
    }
}

impl PartialEq for F16 {
    fn eq(&self, other: &F16) -> bool {
        !self.is_nan() && (self.0 == other.0 || (self.abs().0 | other.abs().0) == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bits_agree_with_the_value() {
        for number in (0..=u16::MAX).map(F16) {
            let value = number.to_f64();
            assert_eq!(
                (number.is_nan(), number.is_infinite()),
                (value.is_nan(), value.is_infinite())
            );
            assert_eq!(
                (number == number.abs(), F16::from_f64(-value) == -number),
                (value >= 0.0, !value.is_nan())
            );
        }
        let constants = [F16::ZERO, F16::ONE, F16::MAX, F16::MIN_POSITIVE].map(F16::to_f64);
        assert_eq!(constants, [0.0, 1.0, 65504.0, 1.0 / 16384.0]);
        assert!(F16::NAN != F16::NAN && F16::ZERO == -F16::ZERO);
    }
}
