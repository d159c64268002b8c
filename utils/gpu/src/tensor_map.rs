//! Describing a tensor to the copy engine (TMA) of sm_90 and newer.

use std::ffi::c_uint;

use crate::{Driver, Error, Result};

/// A kernel parameter that tells the engine where a tensor is, and the size of one copy.
#[derive(Debug, Clone, Copy)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// For a packed tensor of 16-bit elements, with `sizes` from the innermost on.
    ///
    /// A copy has `rows` of 32, 64 or 128 bytes, each permuted over its whole width in shared memory.
    pub fn rows(address: u64, sizes: [u64; 3], row_bytes: u32, rows: u32) -> Result<TensorMap> {
        type List<T> = *const T;
        type Encode = unsafe extern "C" fn(
            *mut TensorMap,
            c_uint,
            u32,
            u64,
            List<u64>,
            List<u64>,
            List<u32>,
            List<u32>,
            c_uint,
            c_uint,
            c_uint,
            c_uint,
        ) -> c_uint;
        const NAME: &str = "cuTensorMapEncodeTiled";
        const UINT16: c_uint = 1;
        const FETCH_128_BYTES: c_uint = 2;
        let (mut map, strides) = (TensorMap([0; 16]), [2 * sizes[0], 2 * sizes[0] * sizes[1]]);
        let (copy, steps, swizzle) = ([row_bytes / 2, rows, 1], [1; 3], (row_bytes / 16).ilog2());
        let (sizes, strides, copy, steps) =
            (sizes.as_ptr(), strides.as_ptr(), copy.as_ptr(), steps.as_ptr());
        // SAFETY: this is the function's C signature, and each list is as long as a rank of 3 asks.
        let code = unsafe {
            let encode = Driver::load()?.function::<Encode>(NAME)?;
            encode(
                &mut map,
                UINT16,
                3,
                address,
                sizes,
                strides,
                copy,
                steps,
                0,
                swizzle,
                FETCH_128_BYTES,
                0,
            )
        };
        if code == 0 { Ok(map) } else { Err(Error::Cuda { code, name: format!("{NAME} failed") }) }
    }
}
