//! Memory that its owner keeps, lent to a kernel for one call.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, SyncOnDrop};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};
use zerocopy::FromBytes;

use crate::{Buffer, Error, Gpu, Result};

/// cudarc's own slices and views. Others could claim any address, so the list is closed.
pub trait Slice<T>: DevicePtr<T> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! slices {
    ($($slice:ty),*) => {$(
        impl<T> sealed::Sealed for $slice {}
        impl<T> Slice<T> for $slice {}
    )*};
}

slices!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

/// A [`Buffer`], or a borrowed cudarc slice. Only a buffer can be captured in a CUDA graph, which
/// would outlive a borrow. [`Buffer::from_raw`] makes one of a PyTorch tensor's memory.
pub struct Lent<'memory> {
    buffer: Buffer,
    may_write: bool,
    /// Dropping it enters the work queued so far in the slice's events.
    borrow: Option<SyncOnDrop<'memory>>,
}

impl From<Buffer> for Lent<'_> {
    fn from(buffer: Buffer) -> Self {
        Lent { buffer, may_write: true, borrow: None }
    }
}

impl From<&Buffer> for Lent<'_> {
    fn from(buffer: &Buffer) -> Self {
        buffer.clone().into()
    }
}

impl<'memory> Lent<'memory> {
    /// Lends a slice of `gpu`'s stream to be read.
    pub fn read<T>(gpu: &'memory Gpu, slice: &'memory impl Slice<T>) -> Result<Self> {
        let bytes = size_on(gpu, slice)?;
        Ok(Lent::borrowed(gpu, slice.device_ptr(gpu.stream()), bytes, false))
    }

    /// Lends a slice of `gpu`'s stream to be read and written.
    pub fn write<T: FromBytes>(
        gpu: &'memory Gpu,
        slice: &'memory mut (impl Slice<T> + DevicePtrMut<T>),
    ) -> Result<Self> {
        let bytes = size_on(gpu, slice)?;
        Ok(Lent::borrowed(gpu, slice.device_ptr_mut(gpu.stream()), bytes, true))
    }

    fn borrowed(
        gpu: &Gpu,
        (address, borrow): (u64, SyncOnDrop<'memory>),
        bytes: usize,
        may_write: bool,
    ) -> Self {
        // SAFETY: the buffer is used only during the borrow, on the stream that will free the slice.
        let buffer = unsafe { Buffer::from_raw(gpu, address, bytes) };
        Lent { buffer, may_write, borrow: Some(borrow) }
    }

    /// Its memory, for a kernel that is about to be queued. `name` is for the error.
    ///
    /// # Safety
    /// Neither the buffer nor a clone of it may be used once `self` is gone.
    pub unsafe fn buffer(&self, name: &str, gpu: &Gpu, is_written: bool) -> Result<&Buffer> {
        let fault = if is_written && !self.may_write {
            "is written: lend it with `Lent::write`"
        } else if self.borrow.is_some() && gpu.is_capturing()? {
            "is borrowed, and only a buffer can be captured"
        } else {
            return Ok(&self.buffer);
        };
        Err(Error::Invalid(format!("{name} {fault}")))
    }
}

fn size_on<T>(gpu: &Gpu, slice: &impl Slice<T>) -> Result<usize> {
    match DeviceSlice::stream(slice) == gpu.stream() && !gpu.is_capturing()? {
        true => Ok(slice.num_bytes()),
        false => Err(Error::Invalid(
            "a slice can be lent only on its own stream, outside a capture".into(),
        )),
    }
}
