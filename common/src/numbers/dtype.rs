//! The element types, and how an f64 becomes each.

use super::float::{BFLOAT, E4M3, HALF, power_of_two};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    F64,
    F32,
    F16,
    Bf16,
    /// E4M3.
    F8,
    I8,
    /// For lengths and indices.
    I32,
}

crate::spelled!(DType {
    F64: "f64" "fp64" "double" "float64" "torch.float64",
    F32: "f32" "fp32" "float" "float32" "torch.float32" "single",
    F16: "f16" "fp16" "half" "float16" "torch.float16",
    Bf16: "bf16" "bfloat16" "torch.bfloat16",
    F8: "f8" "fp8" "e4m3" "fp8_e4m3",
    I8: "i8" "int8" "s8",
    I32: "i32" "int32",
});

impl DType {
    /// The types that operands can have.
    pub const OPERANDS: [DType; 6] =
        [DType::F64, DType::F32, DType::F16, DType::Bf16, DType::F8, DType::I8];

    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            DType::F64 => 8,
            DType::F32 | DType::I32 => 4,
            DType::F16 | DType::Bf16 => 2,
            DType::F8 | DType::I8 => 1,
        }
    }

    /// The largest relative error of rounding a normal number to this type.
    pub fn roundoff(self) -> f64 {
        match self {
            DType::F64 => power_of_two(-53),
            DType::F32 => power_of_two(-24),
            DType::F16 => power_of_two(-11),
            DType::Bf16 => power_of_two(-8),
            DType::F8 => power_of_two(-4),
            DType::I8 | DType::I32 => 0.0,
        }
    }

    /// The smallest positive value.
    pub fn least_positive(self) -> f64 {
        self.decode(&1u64.to_le_bytes()[..self.bytes()])
    }

    /// Writes the nearest value into `bytes`. f8 and the integers saturate.
    #[inline]
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            DType::F64 => bytes.copy_from_slice(&value.to_le_bytes()),
            DType::F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
            DType::F16 => bytes.copy_from_slice(&HALF.encode(value).to_le_bytes()),
            DType::Bf16 => bytes.copy_from_slice(&BFLOAT.encode(value).to_le_bytes()),
            DType::F8 => bytes[0] = E4M3.encode(value) as u8,
            DType::I8 => bytes[0] = value.round_ties_even() as i8 as u8,
            DType::I32 => bytes.copy_from_slice(&(value.round_ties_even() as i32).to_le_bytes()),
        }
    }

    /// Reads the element at the start of `bytes`.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            std::array::from_fn(|index| bytes[index])
        }
        match self {
            DType::F64 => f64::from_le_bytes(first(bytes)),
            DType::F32 => f32::from_le_bytes(first(bytes)).into(),
            DType::F16 => HALF.decode(u16::from_le_bytes(first(bytes))),
            DType::Bf16 => BFLOAT.decode(u16::from_le_bytes(first(bytes))),
            DType::F8 => E4M3.decode(bytes[0].into()),
            DType::I8 => (bytes[0] as i8).into(),
            DType::I32 => i32::from_le_bytes(first(bytes)).into(),
        }
    }

    /// The nearest value of this type.
    #[inline]
    pub fn round(self, value: f64) -> f64 {
        let mut bytes = [0; 8];
        self.encode(value, &mut bytes[..self.bytes()]);
        self.decode(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int8_rounds_to_even_and_saturates() {
        let rounded = [0.5, 1.5, -2.5, 127.5, -1e9].map(|value| DType::I8.round(value));
        assert_eq!(rounded, [0.0, 2.0, -2.0, 127.0, -128.0]);
    }

    #[test]
    fn aliases_and_letter_case_are_accepted() {
        assert_eq!(
            ["FP16", "Half", " f16"].map(|name| name.parse()),
            [const { Ok(DType::F16) }; 3]
        );
        assert!("f17".parse::<DType>().unwrap_err().0.contains("f64, f32, f16, bf16, f8, i8"));
    }
}
