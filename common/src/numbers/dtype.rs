//! The element types that flags can name.

use cudnn::DataType;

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
    /// E2M1, for a matmul with scales in blocks.
    F4,
    /// For such a matmul's weights.
    I4,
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
    F4: "f4" "fp4" "nvfp4",
    I4: "i4" "int4",
    I32: "i32" "int32",
});

impl DType {
    /// The types that operands can have.
    pub const OPERANDS: [DType; 6] =
        [DType::F64, DType::F32, DType::F16, DType::Bf16, DType::F8, DType::I8];

    /// The size of one element.
    pub fn bytes(self) -> u64 {
        DataType::from(self).bytes()
    }
}

impl From<DType> for DataType {
    fn from(dtype: DType) -> DataType {
        match dtype {
            DType::F64 => DataType::F64,
            DType::F32 => DataType::F32,
            DType::F16 => DataType::F16,
            DType::Bf16 => DataType::Bf16,
            DType::F8 => DataType::F8E4M3,
            DType::I8 => DataType::I8,
            DType::F4 => DataType::F4E2M1,
            DType::I4 => DataType::I4,
            DType::I32 => DataType::I32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_and_letter_case_are_accepted() {
        assert_eq!(
            ["FP16", "Half", " f16"].map(|name| name.parse()),
            [const { Ok(DType::F16) }; 3]
        );
        assert!("f17".parse::<DType>().unwrap_err().0.contains("f64, f32, f16, bf16, f8, i8"));
    }
}
