//! cuDNN's open-ended enums. A value from a newer cuDNN is carried through by its number.

use std::fmt;

use cudnn_sys as sys;
use serde::{Deserialize, Serialize};

macro_rules! named_values {
    ($(#[$doc:meta])* $name:ident: $raw:ident, $prefix:ident, $unknown:literal; $($value:ident)*) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        pastey::paste! {
            impl $name {
                $(
                    #[doc = concat!("`", stringify!([<$prefix $value>]), "`")]
                    #[allow(non_upper_case_globals)]
                    pub const $value: Self = Self(sys::$raw::[<$prefix $value>].0);
                )*

                const NAMES: &[(Self, &str)] = &[$((Self::$value, stringify!($value))),*];

                /// cuDNN's name without its prefix, if this crate knows the value.
                pub fn name(self) -> Option<&'static str> {
                    Self::NAMES.iter().find(|(value, _)| *value == self).map(|(_, name)| *name)
                }

                /// Reads what `Display` writes, in any letter case, with or without cuDNN's prefix.
                pub fn from_name(text: &str) -> Option<Self> {
                    let text = text.trim().to_ascii_uppercase();
                    let text = text.trim_start_matches(stringify!($prefix));
                    let known = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
                    known.map(|(value, _)| *value).or_else(|| {
                        text.trim_start_matches(&$unknown.to_ascii_uppercase()).parse().ok().map(Self)
                    })
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}{}", $unknown, self.0),
                }
            }
        }
    };
}

named_values! {
    /// What a cuDNN call returned.
    Status: cudnnStatus_t, CUDNN_STATUS_, "STATUS_";
    SUCCESS NOT_INITIALIZED SUBLIBRARY_VERSION_MISMATCH SERIALIZATION_VERSION_MISMATCH DEPRECATED
    LICENSE_ERROR RUNTIME_IN_PROGRESS RUNTIME_FP_OVERFLOW SUBLIBRARY_LOADING_FAILED
    BAD_PARAM BAD_PARAM_NULL_POINTER BAD_PARAM_MISALIGNED_POINTER BAD_PARAM_NOT_FINALIZED
    BAD_PARAM_OUT_OF_BOUND BAD_PARAM_SIZE_INSUFFICIENT BAD_PARAM_STREAM_MISMATCH
    BAD_PARAM_SHAPE_MISMATCH BAD_PARAM_DUPLICATED_ENTRIES BAD_PARAM_ATTRIBUTE_TYPE
    BAD_PARAM_CUDA_GRAPH_MISMATCH BAD_PARAM_DESCRIPTOR_TYPE
    NOT_SUPPORTED NOT_SUPPORTED_GRAPH_PATTERN NOT_SUPPORTED_SHAPE NOT_SUPPORTED_DATA_TYPE
    NOT_SUPPORTED_LAYOUT NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER NOT_SUPPORTED_INCOMPATIBLE_CUDART
    NOT_SUPPORTED_ARCH_MISMATCH NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING
    NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT
    NOT_SUPPORTED_PADDING NOT_SUPPORTED_BAD_LAUNCH_PARAM NOT_SUPPORTED_CUDA_GRAPH_NATIVE_API
    NOT_SUPPORTED_INVALID_DYNAMIC_SHAPE
    INTERNAL_ERROR INTERNAL_ERROR_COMPILATION_FAILED INTERNAL_ERROR_UNEXPECTED_VALUE
    INTERNAL_ERROR_HOST_ALLOCATION_FAILED INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
    INTERNAL_ERROR_BAD_LAUNCH_PARAM INTERNAL_ERROR_TEXTURE_CREATION_FAILED
    EXECUTION_FAILED EXECUTION_FAILED_CUDA_DRIVER EXECUTION_FAILED_CUBLAS EXECUTION_FAILED_CUDART
    EXECUTION_FAILED_CURAND INVALID_VALUE
}

named_values! {
    /// A property of an engine that affects its results.
    NumericalNote: cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_, "NUMERICAL_NOTE_";
    TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD
    WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP FULL_PRECISION_MATH
}

named_values! {
    /// A property of an engine that affects how it is used.
    BehaviorNote: cudnnBackendBehaviorNote_t, CUDNN_BEHAVIOR_NOTE_, "BEHAVIOR_NOTE_";
    RUNTIME_COMPILATION REQUIRES_FILTER_INT8x32_REORDER REQUIRES_BIAS_INT8x32_REORDER
    SUPPORTS_CUDA_GRAPH_NATIVE_API CUBLASLT_DEPENDENCY
}

named_values! {
    /// A tuning parameter of an engine. Tags write it by number: `k2` is `TILE_SIZE`.
    KnobType: cudnnBackendKnobType_t, CUDNN_KNOB_TYPE_, "k";
    SPLIT_K SWIZZLE TILE_SIZE USE_TEX EDGE KBLOCK LDGA LDGB CHUNK_K SPLIT_H WINO_TILE MULTIPLY
    SPLIT_K_BUF TILEK STAGES REDUCTION_MODE CTA_SPLIT_K_MODE SPLIT_K_SLC IDX_MODE SLICED SPLIT_RS
    SINGLEBUFFER LDGC SPECFILT KERNEL_CFG WORKSPACE TILE_CGA TILE_CGA_M TILE_CGA_N BLOCK_SIZE
    OCCUPANCY ARRAY_SIZE_PER_THREAD NUM_C_PER_BLOCK SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE
    CTA_COUNT STREAM_K SPLIT_P_SLC TILE_M TILE_N WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE
    OUTPUT_TMA_ENABLE FULL_PRECISION_MATH
}

impl Status {
    /// The family that a detailed status belongs to, such as [`Status::NOT_SUPPORTED`].
    pub fn category(self) -> Status {
        Status(self.0 / 1000 * 1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knobs_are_read_by_name_or_number() {
        for text in ["TILE_SIZE", "tile_size", "CUDNN_KNOB_TYPE_TILE_SIZE", "k2", "K2", " 2"] {
            assert_eq!(KnobType::from_name(text), Some(KnobType::TILE_SIZE), "{text}");
        }
        assert_eq!(KnobType::from_name("TILE"), None);
    }

    #[test]
    fn unknown_values_keep_their_number() {
        assert_eq!(KnobType(99).to_string(), "k99");
        assert_eq!(
            NumericalNote::from_name(&NumericalNote(77).to_string()),
            Some(NumericalNote(77))
        );
        assert_eq!(Status(3999).category(), Status::NOT_SUPPORTED);
    }
}
