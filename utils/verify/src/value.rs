//! A tensor's values during an evaluation. They move between the host and the GPU as they are needed.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use cudnn::{Result, TensorSpec};
use rayon::prelude::*;

use crate::accuracy::Scale;
use crate::device::{Kernels, View};
use crate::layout;
use crate::storage::Storage;
use crate::summary::Summary;

#[derive(Clone)]
pub struct Value {
    pub spec: TensorSpec,
    pub scale: Scale,
    /// In logical order.
    host: Rc<OnceCell<Arc<Vec<f64>>>>,
    /// In the order of `spec`'s memory.
    device: Rc<OnceCell<(Kernels, View)>>,
    summary: Rc<OnceCell<Summary>>,
}

impl Value {
    /// It must be on the host, on the GPU, or both.
    pub fn new(
        spec: &TensorSpec,
        host: Option<Arc<Vec<f64>>>,
        device: Option<(Kernels, View)>,
    ) -> Value {
        fn cell<T>(value: Option<T>) -> Rc<OnceCell<T>> {
            Rc::new(value.map_or_else(OnceCell::new, OnceCell::from))
        }
        Value {
            spec: spec.clone(),
            scale: Scale::default(),
            host: cell(host),
            device: cell(device),
            summary: cell(None),
        }
    }

    pub fn on_host(&self) -> Result<&Arc<Vec<f64>>> {
        match (self.host.get(), self.device.get()) {
            (None, Some((_, View { buffer, spec }))) => {
                let bytes = buffer.read()?;
                Ok(self.host.get_or_init(|| Storage::from(spec.clone()).unpack(bytes)))
            }
            (values, _) => Ok(values.expect("a value is somewhere")),
        }
    }

    pub fn on_gpu(&self, kernels: &Kernels) -> Result<&View> {
        if let Some((_, view)) = self.device.get() {
            return Ok(view);
        }
        let view = kernels.upload(&self.spec, self.on_host()?)?;
        Ok(&self.device.get_or_init(|| (kernels.clone(), view)).1)
    }

    /// The same memory under other sizes and strides.
    pub fn seen_as(&self, spec: &TensorSpec) -> Value {
        let device = self.device.get().map(|(kernels, view)| {
            (
                kernels.clone(),
                View {
                    buffer: view.buffer.clone(),
                    spec: spec.clone().with_dtype(view.spec.dtype()),
                },
            )
        });
        let host = match self.host.get() {
            Some(values) if layout::are_alike(&self.spec, spec) => Some(values.clone()),
            Some(values) if device.is_none() => {
                Some(layout::reread(values, &self.spec, spec).into())
            }
            _ => None,
        };
        Value { scale: self.scale, summary: self.summary.clone(), ..Value::new(spec, host, device) }
    }

    pub fn summary(&self) -> Result<Summary> {
        match self.summary.get() {
            Some(summary) => Ok(*summary),
            None => self.summarise(0.0).map(|summary| *self.summary.get_or_init(|| summary)),
        }
    }

    /// Its size, or that of its terms if they have cancelled.
    pub fn size(&self) -> Result<f64> {
        Ok(self.summary()?.rms().max(self.scale.uncancelled))
    }

    /// The least magnitude that is more than noise. On exact inputs, every element is a multiple of it.
    pub fn grain(&self) -> Result<f64> {
        let least = self.summarise(1e-6 * self.summary()?.peak())?.least;
        Ok(if least.is_finite() { least } else { 0.0 })
    }

    fn summarise(&self, floor: f64) -> Result<Summary> {
        if let (None, Some((kernels, view))) = (self.host.get(), self.device.get()) {
            return kernels.summarise(view, floor);
        }
        // Adding the parts in order keeps the result the same on any number of cores.
        let parts: Vec<_> =
            self.on_host()?.par_chunks(1 << 15).map(|part| Summary::of(part, floor)).collect();
        Ok(parts.into_iter().fold(Summary::EMPTY, Summary::and))
    }
}
