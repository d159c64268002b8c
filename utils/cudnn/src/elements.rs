//! Numbers as the bytes of a tensor's elements, and back.

use half::{bf16, f16};

use crate::DataType::{self, *};

/// E4M3 is the top of an f16 whose exponent has lost a bit, and so is this much larger.
const E4M3_SCALE: f64 = 256.0;

/// The bytes of `values`, for the types that have a number in each element. FP8 is cut, not rounded.
pub(crate) fn encode(dtype: DataType, values: &[f64]) -> Option<Vec<u8>> {
    fn each<const N: usize>(values: &[f64], bytes: impl Fn(f64) -> [u8; N]) -> Option<Vec<u8>> {
        Some(values.iter().flat_map(|&value| bytes(value)).collect())
    }
    let half = |value: f64| f16::from_f64(value).to_bits();
    match dtype {
        F64 => each(values, f64::to_le_bytes),
        F32 => each(values, |value| (value as f32).to_le_bytes()),
        F16 => each(values, |value| half(value).to_le_bytes()),
        Bf16 => each(values, |value| bf16::from_f64(value).to_le_bytes()),
        F8E5M2 => each(values, |value| [(half(value) >> 8) as u8]),
        F8E4M3 => each(values, |value| {
            [(half(value.abs() / E4M3_SCALE) >> 7) as u8 | u8::from(value < 0.0) << 7]
        }),
        I8 => each(values, |value| (value as i8).to_le_bytes()),
        U8 => each(values, |value| [value as u8]),
        I32 => each(values, |value| (value as i32).to_le_bytes()),
        I64 => each(values, |value| (value as i64).to_le_bytes()),
        _ => None,
    }
}

/// What reads one element, for the same types.
pub(crate) fn decoder(dtype: DataType) -> Option<fn(&[u8]) -> f64> {
    fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|at| bytes[at])
    }
    Some(match dtype {
        F64 => |bytes| f64::from_le_bytes(first(bytes)),
        F32 => |bytes| f32::from_le_bytes(first(bytes)).into(),
        F16 => |bytes| f16::from_le_bytes(first(bytes)).into(),
        Bf16 => |bytes| bf16::from_le_bytes(first(bytes)).into(),
        F8E5M2 => |bytes| f16::from_le_bytes([0, bytes[0]]).into(),
        F8E4M3 => |bytes| {
            let bits = u16::from(bytes[0]);
            f64::from(f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * E4M3_SCALE
        },
        I8 => |bytes| (bytes[0] as i8).into(),
        U8 => |bytes| bytes[0].into(),
        I32 => |bytes| i32::from_le_bytes(first(bytes)).into(),
        I64 => |bytes| i64::from_le_bytes(first(bytes)) as f64,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_whole_numbers_survive_in_every_type_that_has_numbers() {
        assert_eq!(encode(F8E4M3, &[1.0, -448.0]), Some(vec![0x38, 0xfe]));
        assert_eq!(encode(F8E5M2, &[1.0]), Some(vec![0x3c]));
        for &dtype in DataType::ALL {
            let values = [0.0, 1.0, if dtype == U8 { 2.0 } else { -1.0 }, 96.0];
            let back = encode(dtype, &values).map(|bytes| {
                bytes.chunks(dtype.bytes() as usize).map(decoder(dtype).unwrap()).collect()
            });
            assert_eq!(back, decoder(dtype).map(|_| values.to_vec()), "{dtype:?}");
        }
    }
}
