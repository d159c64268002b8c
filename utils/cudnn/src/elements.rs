//! Numbers as the bytes of a tensor's elements, and back.

use crate::DataType::{self, *};
use crate::float::{BFLOAT, E4M3, E5M2, HALF, power_of_two};

/// The magnitudes of FP4, by their bits.
const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

impl DataType {
    /// Whether the methods below know it. They keep a type of four bits in the low half of a byte.
    pub fn is_number(self) -> bool {
        self.holds_numbers() || matches!(self, I4 | U4 | F4E2M1 | F8E8M0)
    }

    /// Whether it is a number of the kind that a plan can give as a result, in bytes of its own.
    pub fn holds_numbers(self) -> bool {
        self.roundoff() > 0.0 || matches!(self, I8 | U8 | I32 | U32 | I64 | ByteBool)
    }

    /// The largest relative error of rounding a normal number to this type. It is 0 for integers.
    pub fn roundoff(self) -> f64 {
        match self {
            F64 => power_of_two(-53),
            F32 => power_of_two(-24),
            F16 => power_of_two(-11),
            Bf16 => power_of_two(-8),
            F8E4M3 => power_of_two(-4),
            F8E5M2 => power_of_two(-3),
            _ => 0.0,
        }
    }

    /// The smallest positive value.
    pub fn least_positive(self) -> f64 {
        self.decode(&1u64.to_le_bytes())
    }

    /// Writes the nearest value into the bytes of one element. E4M3 and the integers saturate.
    #[inline(always)]
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        let whole = || value.round_ties_even();
        match self {
            F64 => bytes.copy_from_slice(&value.to_le_bytes()),
            F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
            F16 => bytes.copy_from_slice(&HALF.encode(value).to_le_bytes()),
            Bf16 => bytes.copy_from_slice(&BFLOAT.encode(value).to_le_bytes()),
            F8E4M3 => bytes[0] = E4M3.encode(value) as u8,
            F8E5M2 => bytes[0] = E5M2.encode(value) as u8,
            F8E8M0 => bytes[0] = (value.log2().round() + 127.0).clamp(0.0, 254.0) as u8,
            F4E2M1 => {
                let distance = |code: &usize| (E2M1[*code] - value.abs().min(6.0)).abs();
                // Of two that are as near, the even one comes first.
                let nearest = [0, 2, 4, 6, 1, 3, 5, 7]
                    .into_iter()
                    .min_by(|a, b| distance(a).total_cmp(&distance(b)));
                bytes[0] = nearest.unwrap_or(0) as u8 | u8::from(value < 0.0) << 3;
            }
            I4 => bytes[0] = whole().clamp(-8.0, 7.0) as i8 as u8 & 15,
            U4 => bytes[0] = whole().clamp(0.0, 15.0) as u8,
            I8 => bytes[0] = whole() as i8 as u8,
            U8 => bytes[0] = whole() as u8,
            ByteBool => bytes[0] = u8::from(value != 0.0),
            I32 => bytes.copy_from_slice(&(whole() as i32).to_le_bytes()),
            U32 => bytes.copy_from_slice(&(whole() as u32).to_le_bytes()),
            I64 => bytes.copy_from_slice(&(whole() as i64).to_le_bytes()),
            _ => bytes.fill(0),
        }
    }

    /// Reads the element at the start of `bytes`.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        #[inline(always)]
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            *bytes.first_chunk().expect("there is a whole element")
        }
        match self {
            F64 => f64::from_le_bytes(first(bytes)),
            F32 => f32::from_le_bytes(first(bytes)).into(),
            F16 => HALF.decode(u16::from_le_bytes(first(bytes))),
            Bf16 => BFLOAT.decode(u16::from_le_bytes(first(bytes))),
            F8E4M3 => E4M3.decode(bytes[0].into()),
            F8E5M2 => E5M2.decode(bytes[0].into()),
            F8E8M0 => power_of_two(i32::from(bytes[0]) - 127),
            F4E2M1 => E2M1[usize::from(bytes[0] & 7)] * if bytes[0] & 8 == 0 { 1.0 } else { -1.0 },
            I4 => ((bytes[0] << 4) as i8 >> 4).into(),
            U4 => (bytes[0] & 15).into(),
            I8 => (bytes[0] as i8).into(),
            U8 | ByteBool => bytes[0].into(),
            I32 => i32::from_le_bytes(first(bytes)).into(),
            U32 => u32::from_le_bytes(first(bytes)).into(),
            I64 => i64::from_le_bytes(first(bytes)) as f64,
            _ => f64::NAN,
        }
    }

    /// The nearest value of this type.
    #[inline(always)]
    pub fn round(self, value: f64) -> f64 {
        match self {
            F32 => (value as f32).into(),
            F16 => HALF.decode(HALF.encode(value)),
            Bf16 => BFLOAT.decode(BFLOAT.encode(value)),
            _ => {
                let mut bytes = [0; 16];
                self.encode(value, &mut bytes[..self.bytes() as usize]);
                self.decode(&bytes)
            }
        }
    }
}

/// The bytes of `values`, in a type that holds numbers.
pub(crate) fn encode(dtype: DataType, values: &[f64]) -> Option<Vec<u8>> {
    let size = dtype.bytes() as usize;
    let mut bytes = vec![0; values.len() * size];
    values.iter().zip(bytes.chunks_mut(size)).for_each(|(&value, to)| dtype.encode(value, to));
    dtype.holds_numbers().then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_whole_numbers_survive_in_every_type_that_holds_numbers() {
        assert_eq!(encode(F8E4M3, &[1.0, -448.0]), Some(vec![0x38, 0xfe]));
        for &dtype in
            DataType::ALL.iter().filter(|&&dtype| dtype.holds_numbers() && dtype != ByteBool)
        {
            let values = [0.0, 1.0, if matches!(dtype, U8 | U32) { 2.0 } else { -1.0 }, 96.0];
            assert_eq!(values.map(|value| dtype.round(value)), values, "{dtype:?}");
        }
    }

    #[test]
    fn types_of_four_bits_and_powers_of_two_round_and_saturate() {
        assert_eq!(
            [0.25, 0.75, -2.5, 5.0, 99.0].map(|value| F4E2M1.round(value)),
            [0.0, 1.0, -2.0, 4.0, 6.0]
        );
        assert_eq!([-9.0, -1.0, 6.5, 8.0].map(|value| I4.round(value)), [-8.0, -1.0, 6.0, 7.0]);
        assert_eq!([0.3, 1.0, 7.0].map(|value| F8E8M0.round(value)), [0.25, 1.0, 8.0]);
    }

    #[test]
    fn int8_rounds_to_even_and_saturates() {
        assert_eq!(
            [0.5, 1.5, -2.5, 300.0, -300.0].map(|value| I8.round(value)),
            [0.0, 2.0, -2.0, 127.0, -128.0]
        );
    }
}
