use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cudnn_sys::{cudnnDataType_t, cudnnReorderType_t, cudnnTensorFormat_t};
use gpu::Buffer;

use crate::error::require;
use crate::library::{call, function};
use crate::{DataType, Handle, Layout, Result, TensorSpec};

/// Returns a copy of an int8x32 filter in the order that tensor-core kernels read it.
///
/// Bind the copy to a tensor marked [`TensorSpec::reordered`]. The graph API has no call for this,
/// so it goes through the legacy `cudnnReorderFilterAndBias`.
pub fn reorder_int8x32_filter(
    handle: &Handle,
    spec: &TensorSpec,
    filter: &Buffer,
) -> Result<Buffer> {
    spec.validate("the filter")?;
    let packed = TensorSpec::new(DataType::I8, spec.dims(), Layout::Vectors(32));
    let is_packed =
        (spec.dtype(), spec.lanes(), spec.strides()) == (DataType::I8, 32, packed.strides());
    require!(is_packed, "only a packed int8x32 filter can be reordered");
    require!(spec.dims()[0].is_multiple_of(32), "a reordered filter needs K in multiples of 32");
    filter.require("the filter", handle.gpu(), spec.bytes(), 16)?;

    let reordered = handle.gpu().alloc(spec.bytes() as usize)?;
    let cudnn = handle.cudnn();
    let destroy = function!(cudnn.api(), cudnnDestroyFilterDescriptor);
    let dims: Vec<i32> = spec.dims().iter().map(|&size| size as i32).collect();
    let (from, to) = (filter.address() as *const c_void, reordered.address() as *mut c_void);
    let mut descriptor = null_mut();
    // SAFETY: the descriptor is used only between its creation and destruction. Both buffers hold
    // a filter of `dims`, and the bias is not touched.
    unsafe {
        call!(cudnn, cudnnCreateFilterDescriptor(&mut descriptor))?;
        let reorder = |raw| {
            let (dtype, rank) = (cudnnDataType_t::CUDNN_DATA_INT8x32, dims.len() as i32);
            let format = cudnnTensorFormat_t::CUDNN_TENSOR_NCHW_VECT_C;
            call!(
                cudnn,
                cudnnSetFilterNdDescriptor(descriptor, dtype, format, rank, dims.as_ptr())
            )?;
            let how = cudnnReorderType_t::CUDNN_DEFAULT_REORDER;
            call!(
                cudnn,
                cudnnReorderFilterAndBias(raw, descriptor, how, from, to, 0, null(), null_mut())
            )
        };
        let outcome = handle.gpu().queue(|| handle.with_raw(reorder));
        destroy(descriptor);
        outcome.map(|()| reordered)
    }
}
