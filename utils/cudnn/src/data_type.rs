use cudnn_sys::cudnnDataType_t as Raw;

use crate::Version;
use crate::descriptor::Named;

macro_rules! data_types {
    ($($(#[$doc:meta])* $name:ident: $raw:ident, $bits:literal bits, since $since:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $($(#[$doc])* $name,)*
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[DataType] = &[$(DataType::$name),*];

            /// The memory to allow for one element.
            pub fn bits(self) -> u64 {
                match self { $(DataType::$name => $bits),* }
            }

            /// The first cuDNN that has it.
            pub fn since(self) -> Version {
                match self { $(DataType::$name => Version($since)),* }
            }

            pub(crate) fn raw(self) -> Named<Raw> {
                match self {
                    $(DataType::$name => {
                        pastey::paste!(Named(Raw::[<CUDNN_DATA_ $raw>], stringify!($raw)))
                    })*
                }
            }
        }
    };
}

data_types! {
    /// IEEE double precision.
    F64: DOUBLE, 64 bits, since 90000;
    /// IEEE single precision.
    F32: FLOAT, 32 bits, since 90000;
    /// IEEE half precision.
    F16: HALF, 16 bits, since 90000;
    /// bfloat16.
    Bf16: BFLOAT16, 16 bits, since 90000;
    /// FP8 with four exponent and three fraction bits.
    F8E4M3: FP8_E4M3, 8 bits, since 90000;
    /// Signed 8-bit integers.
    I8: INT8, 8 bits, since 90000;
    /// Signed 32-bit integers.
    I32: INT32, 32 bits, since 90000;
    /// Signed 64-bit integers.
    I64: INT64, 64 bits, since 90000;
    /// Unsigned 8-bit integers.
    U8: UINT8, 8 bits, since 90000;
    /// Unsigned 32-bit integers.
    U32: UINT32, 32 bits, since 91100;
    /// Signed 4-bit integers, two in a byte.
    I4: INT4, 4 bits, since 91100;
    /// Unsigned 4-bit integers, two in a byte.
    U4: UINT4, 4 bits, since 91100;
    /// What comparisons give. In memory, an engine may pack eight in a byte or use a byte for each,
    /// so a buffer must have room for the latter.
    Bool: BOOLEAN, 8 bits, since 90000;
    /// A truth value that always has a byte to itself.
    ByteBool: BYTE_BOOLEAN, 8 bits, since 92500;
    /// FP8 with five exponent and two fraction bits.
    F8E5M2: FP8_E5M2, 8 bits, since 90000;
    /// A power of two, as the scale of a block.
    F8E8M0: FP8_E8M0, 8 bits, since 90700;
    /// Unsigned FP8 with five exponent and three fraction bits, as the scale of a block.
    F8E5M3: FP8_E5M3, 8 bits, since 92600;
    /// FP4 with two exponent bits and one fraction bit, two in a byte.
    F4E2M1: FP4_E2M1, 4 bits, since 90700;
    /// No tensor's type: as an operation's math, it lets FP8 sums keep fewer bits than f32 has.
    FastF32ForF8: FAST_FLOAT_FOR_FP8, 32 bits, since 90000;
    /// A pair of f32.
    ComplexF32: COMPLEX_FP32, 64 bits, since 91400;
    /// A pair of f64.
    ComplexF64: COMPLEX_FP64, 128 bits, since 91400;
}

impl std::fmt::Display for DataType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl DataType {
    /// The size of one element, rounded up to whole bytes.
    pub fn bytes(self) -> u64 {
        self.bits().div_ceil(8)
    }

    /// Whether it is one of the two FP8 types that hold values, and not a block's scale.
    pub fn is_fp8(self) -> bool {
        matches!(self, DataType::F8E4M3 | DataType::F8E5M2)
    }

    /// Whether it is a floating-point type of 16 bits or more.
    pub(crate) fn is_wide_float(self) -> bool {
        matches!(self, DataType::F64 | DataType::F32 | DataType::F16 | DataType::Bf16)
    }

    /// The type that pointwise operations and virtual tensors use.
    pub(crate) fn intermediate(self) -> DataType {
        if self == DataType::F64 { DataType::F64 } else { DataType::F32 }
    }
}
