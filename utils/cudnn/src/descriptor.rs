//! cuDNN's backend has one kind of object and five calls on it. This is the only file that makes them.

use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use cudnn_sys::{self as sys, cudnnBackendAttributeType_t as AttributeType};
use itertools::Itertools;
use tracing::trace;

use crate::library::function;
use crate::{Cudnn, Result};

/// More knobs than any engine has.
const MAX_KNOBS: usize = 64;

/// A raw constant with its name, for errors and traces.
#[derive(Clone, Copy)]
pub(crate) struct Named<T>(pub T, pub &'static str);

pub(crate) type Attribute = Named<sys::cudnnBackendAttributeName_t>;
pub(crate) type Kind = Named<sys::cudnnBackendDescriptorType_t>;

macro_rules! attr {
    ($name:ident) => {
        pastey::paste!($crate::descriptor::Named(
            cudnn_sys::cudnnBackendAttributeName_t::[<CUDNN_ATTR_ $name>],
            stringify!([<CUDNN_ATTR_ $name>]),
        ))
    };
}

macro_rules! kind {
    ($name:ident) => {
        pastey::paste!($crate::descriptor::Named(
            cudnn_sys::cudnnBackendDescriptorType_t::[<CUDNN_BACKEND_ $name _DESCRIPTOR>],
            stringify!($name),
        ))
    };
}
pub(crate) use {attr, kind};

/// A Rust type with the layout of one of cuDNN's attribute types, for which zero is a valid value.
pub(crate) trait Value: Copy {
    const TYPE: AttributeType;
    fn show(&self) -> String;
}

macro_rules! values {
    ($($rust:ty => $raw:ident, $show:expr;)*) => {$(
        impl Value for $rust {
            const TYPE: AttributeType = pastey::paste!(AttributeType::[<CUDNN_TYPE_ $raw>]);
            fn show(&self) -> String {
                ($show as fn(&Self) -> String)(self)
            }
        }
    )*};
}

values! {
    i64 => INT64, |v| v.to_string();
    i32 => INT32, |v| v.to_string();
    sys::cudnnMoeGroupedMatmulMode_t => MOE_GROUPED_MATMUL_MODE, |v| v.0.to_string();
    bool => BOOLEAN, |v| v.to_string();
    f32 => FLOAT, |v| v.to_string();
    f64 => DOUBLE, |v| v.to_string();
    u8 => CHAR, |v| v.to_string();
    *mut c_void => VOID_PTR, |v| format!("{v:?}");
    crate::slots::Pointer => VOID_PTR, |v| format!("{:?}", v.0);
    sys::cudnnHandle_t => HANDLE, |v| format!("{v:?}");
    sys::cudnnDataType_t => DATA_TYPE, |v| v.0.to_string();
    sys::cudnnConvolutionMode_t => CONVOLUTION_MODE, |v| v.0.to_string();
    sys::cudnnPointwiseMode_t => POINTWISE_MODE, |v| v.0.to_string();
    sys::cudnnReduceTensorOp_t => REDUCTION_OPERATOR_TYPE, |v| v.0.to_string();
    sys::cudnnGenStatsMode_t => GENSTATS_MODE, |v| v.0.to_string();
    sys::cudnnBackendNormMode_t => NORM_MODE, |v| v.0.to_string();
    sys::cudnnBackendNormFwdPhase_t => NORM_FWD_PHASE, |v| v.0.to_string();
    sys::cudnnResampleMode_t => RESAMPLE_MODE, |v| v.0.to_string();
    sys::cudnnPaddingMode_t => PADDING_MODE, |v| v.0.to_string();
    sys::cudnnNanPropagation_t => NAN_PROPOGATION, |v| v.0.to_string();
    sys::cudnnRngDistribution_t => RNG_DISTRIBUTION, |v| v.0.to_string();
    sys::cudnnBackendHeurMode_t => HEUR_MODE, |v| v.0.to_string();
    sys::cudnnBackendTensorReordering_t => TENSOR_REORDERING_MODE, |v| v.0.to_string();
    sys::cudnnBackendKnobType_t => KNOB_TYPE, |v| crate::KnobType(v.0).to_string();
    sys::cudnnBackendNumericalNote_t => NUMERICAL_NOTE, |v| crate::NumericalNote(v.0).to_string();
    sys::cudnnBackendBehaviorNote_t => BEHAVIOR_NOTE, |v| crate::BehaviorNote(v.0).to_string();
}

fn show<T: Value>(values: &[T]) -> String {
    match values {
        [one] => one.show(),
        _ if T::TYPE == u8::TYPE => format!("{} bytes of JSON", values.len()),
        _ => format!("[{}]", values.iter().map(Value::show).join(", ")),
    }
}

/// A descriptor's kind, and what tells it from others of that kind. With no name it allocates nothing.
struct Label(&'static str, String);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.0, if self.1.is_empty() { "" } else { " " }, self.1)
    }
}

/// Owns a backend descriptor, and keeps alive the descriptors that it refers to.
pub(crate) struct Descriptor {
    cudnn: Cudnn,
    raw: sys::cudnnBackendDescriptor_t,
    label: Label,
    parents: Vec<Arc<Descriptor>>,
}

// SAFETY: a descriptor belongs to no thread.
unsafe impl Send for Descriptor {}
// SAFETY: setting takes `self` by value, so a shared descriptor is only read. `Plan` serialises
// execution, which may write to it.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    /// `name` tells this descriptor from others of its kind, and may be empty.
    pub fn new(cudnn: Cudnn, kind: Kind, name: impl fmt::Display) -> Result<Self> {
        let label = Label(kind.1, name.to_string());
        trace!("cudnnBackendCreateDescriptor({label})");
        Self::create(cudnn, kind, label)
    }

    fn create(cudnn: Cudnn, kind: Kind, label: Label) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` outlives the call.
        let status =
            unsafe { function!(cudnn.api(), cudnnBackendCreateDescriptor)(kind.0, &mut raw) };
        cudnn.check(status, format_args!("creating {label}"))?;
        Ok(Descriptor { cudnn, raw, label, parents: Vec::new() })
    }

    pub fn raw(&self) -> sys::cudnnBackendDescriptor_t {
        self.raw
    }

    pub fn set<T: Value>(self, attribute: Attribute, values: &[T]) -> Result<Self> {
        trace!("cudnnBackendSetAttribute({}, {}, {})", self.label, attribute.1, show(values));
        self.set_raw(attribute, T::TYPE, values)
    }

    /// Sets an enum, which the trace shows by its name.
    pub fn set_named<T: Value>(self, attribute: Attribute, value: Named<T>) -> Result<Self> {
        trace!("cudnnBackendSetAttribute({}, {}, {})", self.label, attribute.1, value.1);
        self.set_raw(attribute, T::TYPE, &[value.0])
    }

    pub fn set_text(self, attribute: Attribute, text: &str) -> Result<Self> {
        self.set(attribute, &[text.as_bytes(), &[0]].concat())
    }

    pub fn link(mut self, attribute: Attribute, others: &[&Arc<Descriptor>]) -> Result<Self> {
        let labels = || others.iter().map(|other| &other.label).join(", ");
        trace!("cudnnBackendSetAttribute({}, {}, {})", self.label, attribute.1, labels());
        self.parents.extend(others.iter().copied().cloned());
        let raw: Vec<_> = others.iter().map(|other| other.raw).collect();
        self.set_raw(attribute, AttributeType::CUDNN_TYPE_BACKEND_DESCRIPTOR, &raw)
    }

    /// Makes the descriptor read-only. This is where cuDNN validates, and where a plan compiles.
    pub fn finalize(self) -> Result<Arc<Self>> {
        self.finalize_unshared().map(Arc::new)
    }

    pub fn finalize_unshared(self) -> Result<Self> {
        trace!("cudnnBackendFinalize({})", self.label);
        // SAFETY: the descriptor and all that it refers to are live.
        let status = unsafe { function!(self.cudnn.api(), cudnnBackendFinalize)(self.raw) };
        self.cudnn.check(status, &self.label)?;
        Ok(self)
    }

    pub fn get<T: Value>(&self, attribute: Attribute) -> Result<T> {
        Ok(self.get_up_to::<T>(attribute, 1)?.pop().unwrap_or(zero()))
    }

    pub fn get_all<T: Value>(&self, attribute: Attribute) -> Result<Vec<T>> {
        self.get_up_to(attribute, self.get_raw::<T>(attribute, T::TYPE, &mut [])?)
    }

    pub fn get_text(&self, attribute: Attribute) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.get_all(attribute)?).trim_end_matches('\0').to_owned())
    }

    /// Reads an attribute made of descriptors. cuDNN fills in ones that the caller creates.
    pub fn get_descriptors(
        self: &Arc<Self>,
        attribute: Attribute,
        kind: Kind,
    ) -> Result<Vec<Arc<Descriptor>>> {
        let raw_type = AttributeType::CUDNN_TYPE_BACKEND_DESCRIPTOR;
        // Asked for the number of knob choices, cuDNN answers with at most the room that it is given.
        let count = match attribute.0 == attr!(ENGINECFG_KNOB_CHOICES).0 {
            true => MAX_KNOBS,
            false => self.get_raw::<*mut c_void>(attribute, raw_type, &mut [])?,
        };
        let results = (0..count)
            .map(|index| Descriptor::create(self.cudnn, kind, Label(kind.1, format!("#{index}"))));
        let results = results.collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<_> = results.iter().map(Descriptor::raw).collect();
        let filled = if count == 0 { 0 } else { self.get_raw(attribute, raw_type, &mut raw)? };
        trace!(
            "cudnnBackendGetAttribute({}, {}) -> {filled} × {}",
            self.label, attribute.1, kind.1
        );
        let adopt = |mut result: Descriptor| {
            result.parents.push(self.clone());
            Arc::new(result)
        };
        Ok(results.into_iter().take(filled).map(adopt).collect())
    }

    fn get_up_to<T: Value>(&self, attribute: Attribute, count: usize) -> Result<Vec<T>> {
        let mut values = vec![zero(); count];
        if count > 0 {
            let filled = self.get_raw(attribute, T::TYPE, &mut values)?;
            values.truncate(filled);
        }
        trace!("cudnnBackendGetAttribute({}, {}) -> {}", self.label, attribute.1, show(&values));
        Ok(values)
    }

    fn set_raw<T>(
        self,
        attribute: Attribute,
        raw_type: AttributeType,
        values: &[T],
    ) -> Result<Self> {
        let set = function!(self.cudnn.api(), cudnnBackendSetAttribute);
        // SAFETY: `values` holds as many elements of `raw_type` as stated, and cuDNN copies them.
        let status = unsafe {
            set(self.raw, attribute.0, raw_type, values.len() as i64, values.as_ptr().cast())
        };
        self.cudnn.check(status, format_args!("setting {} on {}", attribute.1, self.label))?;
        Ok(self)
    }

    /// Returns the attribute's element count. With no room in `values` it only counts.
    fn get_raw<T>(
        &self,
        attribute: Attribute,
        raw_type: AttributeType,
        values: &mut [T],
    ) -> Result<usize> {
        let get = function!(self.cudnn.api(), cudnnBackendGetAttribute);
        let room = if values.is_empty() { null_mut() } else { values.as_mut_ptr().cast() };
        let mut count = 0;
        // SAFETY: cuDNN writes at most the stated number of `raw_type` elements.
        let status =
            unsafe { get(self.raw, attribute.0, raw_type, values.len() as i64, &mut count, room) };
        self.cudnn.check(status, format_args!("reading {} of {}", attribute.1, self.label))?;
        Ok(count.max(0) as usize)
    }
}

/// Validation has bounded every size by `i64::MAX`.
pub(crate) fn signed(sizes: &[u64]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

fn zero<T: Value>() -> T {
    // SAFETY: every `Value` is a number, a bool or a raw pointer.
    unsafe { std::mem::zeroed() }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Ok(destroy) = self.cudnn.api().cudnnBackendDestroyDescriptor {
            // SAFETY: whatever refers to this descriptor holds an `Arc` of it, so nothing does.
            unsafe { destroy(self.raw) };
        }
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.label, f)
    }
}
