//! The list of pointers that cuDNN wants for one execution, and where each comes from.

use std::ffi::c_void;

use gpu::Buffer;
use zerocopy::IntoBytes;

use crate::descriptor::{Descriptor, attr, kind};
use crate::{Cudnn, Result, Target, Tensor, TensorInfo, TensorRole, elements};

#[derive(Debug, Default)]
pub(crate) struct Slots {
    /// cuDNN's numbers for the tensors that are not virtual.
    uids: Vec<i64>,
    sources: Vec<Source>,
}

#[derive(Debug)]
enum Source {
    /// What the caller gives for the described tensor with this uid.
    Given(i64),
    /// One of the graph's own constants.
    Own(Memory),
}

/// What a pointer points to. Moving it moves neither kind.
#[derive(Debug)]
pub(crate) enum Memory {
    Device(Buffer),
    Host(Box<u64>),
}

impl Memory {
    /// A scalar, from its bytes.
    pub fn host(bytes: &[u8]) -> Memory {
        let mut word = Box::new(0u64);
        word.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        Memory::Host(word)
    }

    pub fn pointer(&self) -> *mut c_void {
        match self {
            Memory::Device(buffer) => buffer.address() as *mut c_void,
            Memory::Host(word) => std::ptr::from_ref::<u64>(word).cast_mut().cast(),
        }
    }
}

impl Slots {
    /// `tensors` are those that cuDNN is given, and `tokens` has the described ones' places among them.
    pub fn new(tensors: &[TensorInfo], tokens: &[Tensor], target: &Target) -> Result<Slots> {
        let mut slots = Slots::default();
        let Some(handle) = target.handle() else { return Ok(slots) };
        for tensor in tensors.iter().filter(|tensor| tensor.role != TensorRole::Virtual) {
            let TensorInfo { spec, role, uid, overwrites, constant, .. } = tensor;
            slots.uids.push(*uid);
            slots.sources.push(
                match constant.and_then(|value| elements::encode(spec.dtype(), &[value])) {
                    Some(bytes) if *role == TensorRole::Scalar => Source::Own(Memory::host(&bytes)),
                    Some(bytes) => {
                        let all = bytes.repeat(spec.elements() as usize);
                        Source::Own(Memory::Device(handle.gpu().upload(&all)?))
                    }
                    None => {
                        let shares = |token: &Tensor| token.uid() == overwrites.unwrap_or(*uid);
                        Source::Given(tokens.iter().position(shares).map_or(0, |at| at as i64 + 1))
                    }
                },
            );
        }
        Ok(slots)
    }

    /// cuDNN's variant pack, which is left in `last`. The one there is kept if it has the same pointers.
    pub fn pack<'last>(
        &self,
        cudnn: Cudnn,
        given: impl Fn(i64) -> Result<*mut c_void>,
        workspace: *mut c_void,
        Pack { pointers, descriptor }: &'last mut Pack,
    ) -> Result<&'last Descriptor> {
        // A failure below must leave no descriptor beside other pointers than its own.
        let mut last = descriptor.take();
        pointers.resize(self.uids.len() + 1, Pointer::default());
        for (at, pointer) in pointers.iter_mut().enumerate() {
            let new = match self.sources.get(at) {
                Some(Source::Given(uid)) => given(*uid)?,
                Some(Source::Own(memory)) => memory.pointer(),
                None => workspace,
            };
            last = last.filter(|_| pointer.0 == new);
            pointer.0 = new;
        }
        let new = || {
            Descriptor::new(cudnn, kind!(VARIANT_PACK), "")?
                .set(attr!(VARIANT_PACK_UNIQUE_IDS), &self.uids)?
                .set(attr!(VARIANT_PACK_DATA_POINTERS), &pointers[..self.uids.len()])?
                .set(attr!(VARIANT_PACK_WORKSPACE), &[workspace])?
                .finalize_unshared()
        };
        Ok(descriptor.insert(last.map_or_else(new, Ok)?))
    }
}

/// A variant pack with its pointers, of which the workspace's is the last.
#[derive(Debug, Default)]
pub(crate) struct Pack {
    pointers: Vec<Pointer>,
    pub descriptor: Option<Descriptor>,
}

/// An address that only cuDNN follows.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Pointer(pub *mut c_void);

// SAFETY: it is never dereferenced here.
unsafe impl Send for Pointer {}
