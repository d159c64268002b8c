use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DriverError, result};

use crate::checks::{overlap, require_room};
use crate::queue::{is_per_thread, queue};
use crate::{Error, Gpu, Result, keep_for_recording};

/// A range of device memory. Clones and slices share the allocation and keep it alive.
///
/// Writes take `&self`: no Rust reference points into device memory, and all work on a buffer,
/// its release included, is ordered on the stream that allocated it. CUDA's per-thread stream is
/// another one in each thread, so there each call waits for its own work.
#[derive(Clone)]
pub struct Buffer {
    _owner: Arc<Owner>,
    stream: Arc<CudaStream>,
    allocation: Range<u64>,
    range: Range<u64>,
}

/// Whatever frees the memory when it is dropped.
struct Owner(Arc<dyn Send + Sync>);

impl Drop for Owner {
    fn drop(&mut self) {
        // Freeing on a stream that is being captured would spoil the capture.
        keep_for_recording(&self.0);
    }
}

/// Takes the slice over. Do not clone one to get here: that copies its memory, and kernels would
/// write into the copy. To keep a slice, lend it to a plan with `cudnn::Plan::lend`.
impl<T: 'static> From<CudaSlice<T>> for Buffer {
    fn from(mut slice: CudaSlice<T>) -> Self {
        let stream = slice.stream().clone();
        // This makes the stream wait for any other stream that still reads or writes the slice.
        let start = slice.device_ptr_mut(&stream).0;
        if is_per_thread(&stream) {
            stream.context().record_err(stream.synchronize());
        }
        Buffer::new(stream, start..start + slice.num_bytes() as u64, Arc::new(slice))
    }
}

impl Gpu {
    /// Allocates `bytes` of device memory with arbitrary contents, aligned to 256 bytes.
    ///
    /// It is refused during a capture, where the memory would exist only while the recording runs.
    pub fn alloc(&self, bytes: usize) -> Result<Buffer> {
        if self.is_capturing()? {
            return Err(Error::Invalid("memory must be allocated before a capture starts".into()));
        }
        // SAFETY: any bit pattern is a valid `u8`. CUDA refuses an empty allocation.
        let memory = unsafe { self.stream().alloc::<u8>(bytes.max(1)) }?;
        Buffer::from(memory).slice(0..bytes)
    }

    /// Allocates a buffer and copies `bytes` into it.
    pub fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.alloc(bytes.len())?;
        buffer.write(bytes)?;
        Ok(buffer)
    }
}

impl Buffer {
    /// Refers to memory that someone else owns, such as a PyTorch tensor's `data_ptr()`.
    ///
    /// # Safety
    /// `bytes` from `address` on must be memory of `gpu`. It must stay allocated until all work
    /// queued through this buffer, its clones and recordings of them has ended. The caller orders
    /// that work against the owner's, for example with [`Gpu::synchronize`].
    pub unsafe fn from_raw(gpu: &Gpu, address: u64, bytes: usize) -> Buffer {
        Buffer::new(gpu.stream().clone(), address..address + bytes as u64, Arc::new(()))
    }

    fn new(stream: Arc<CudaStream>, range: Range<u64>, owner: Arc<dyn Send + Sync>) -> Buffer {
        Buffer { _owner: Arc::new(Owner(owner)), stream, allocation: range.clone(), range }
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        keep_for_recording(self);
        self.range.start
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this buffer.
    pub fn slice(&self, bytes: Range<usize>) -> Result<Buffer> {
        if bytes.start > bytes.end || bytes.end > self.len() {
            let message = format!("bytes {bytes:?} lie outside a buffer of {}", self.len());
            return Err(Error::Invalid(message));
        }
        Ok(self.at(self.address() + bytes.start as u64..self.address() + bytes.end as u64))
    }

    /// Up to `bytes` of the same allocation before this buffer, and after it.
    pub fn margins(&self, bytes: usize) -> [Buffer; 2] {
        let Range { start, end } = self.range;
        [
            self.at(start.saturating_sub(bytes as u64).max(self.allocation.start)..start),
            self.at(end..end.saturating_add(bytes as u64).min(self.allocation.end)),
        ]
    }

    /// Its device addresses.
    pub fn addresses(&self) -> Range<u64> {
        self.address()..self.range.end
    }

    /// Checks that a kernel on `gpu` may use `bytes` of this buffer, and gives their addresses.
    /// `name` is for the error.
    pub fn require(&self, name: &str, gpu: &Gpu, bytes: u64, alignment: u64) -> Result<Range<u64>> {
        if self.stream != *gpu.stream() {
            let message = format!("the buffer for {name} was allocated on another stream");
            return Err(Error::Invalid(message));
        }
        require_room(name, &self.addresses(), bytes, alignment)
    }

    /// Queues a write of `byte` to the whole buffer.
    pub fn fill(&self, byte: u8) -> Result<()> {
        // SAFETY: the range lies inside an allocation that `self` keeps alive.
        self.queue(|stream| unsafe {
            result::memset_d8_async(self.address(), byte, self.len(), stream)
        })
    }

    /// Queues a copy from a buffer of the same size and stream.
    pub fn copy_from(&self, source: &Buffer) -> Result<()> {
        self.require_len(source.len())?;
        if self.stream != source.stream || overlap(&self.range, &source.range) {
            return Err(Error::Invalid("a copy needs separate buffers of one stream".into()));
        }
        let (to, from) = (self.address(), source.address());
        // SAFETY: both ranges are live, equally long and disjoint.
        self.queue(|stream| unsafe { result::memcpy_dtod_async(to, from, self.len(), stream) })
    }

    /// Overwrites the buffer with as many bytes from the host, and waits for that.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.require_len(bytes.len())?;
        self.refuse_capture()?;
        // SAFETY: the lengths agree, and `bytes` stays borrowed until the stream is idle.
        self.queue(|stream| unsafe { result::memcpy_htod_async(self.address(), bytes, stream) })?;
        Ok(self.stream.synchronize()?)
    }

    /// Waits for the stream and copies the buffer to the host.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.refuse_capture()?;
        // SAFETY: the lengths agree, and `bytes` is not touched until the stream is idle.
        self.queue(|stream| unsafe {
            result::memcpy_dtoh_async(&mut bytes, self.address(), stream)
        })?;
        self.stream.synchronize()?;
        Ok(bytes)
    }

    fn at(&self, range: Range<u64>) -> Buffer {
        Buffer { range, ..self.clone() }
    }

    fn require_len(&self, bytes: usize) -> Result<()> {
        if bytes == self.len() {
            return Ok(());
        }
        Err(Error::Invalid(format!("cannot copy {bytes} bytes into a buffer of {}", self.len())))
    }

    fn queue(&self, work: impl FnOnce(CUstream) -> Result<(), DriverError>) -> Result<()> {
        queue(&self.stream, || Ok(work(self.stream.cu_stream())?))
    }

    /// Waiting fails during a capture, before a recording can keep a host pointer.
    fn refuse_capture(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len(), self.address())
    }
}
