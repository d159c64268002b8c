//! The f64 reference on the GPU, for problems too big to check quickly on the host.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use check_kernels::{Element, Kernels, Tolerance};
use gpu::Buffer;

use super::bounds::{Bounds, Magnitude};
use super::trial::{Results, Trial};
use super::verdict::{Differences, MISMATCHES_SHOWN, Mismatch};
use crate::numbers::dims::linear_index;
use crate::numbers::dtype::DType;
use crate::ops::tensor::TensorDef;

/// One trial's reference, beside the buffers that a run writes.
#[derive(Clone)]
pub struct DeviceResults {
    trial: Rc<Trial>,
    kernels: Kernels,
    /// For each output: its buffer, its f64 values in the same layout, and their magnitude.
    outputs: BTreeMap<&'static str, (Buffer, Buffer, Magnitude)>,
}

impl DeviceResults {
    /// `expected` is what the workload's device reference gave, and `buffer` finds a tensor's memory.
    pub fn new(
        trial: Rc<Trial>,
        kernels: Kernels,
        expected: Vec<(&'static str, Buffer)>,
        buffer: &dyn Fn(&str) -> Result<Buffer>,
    ) -> Result<DeviceResults> {
        let mut outputs = BTreeMap::new();
        for (name, values) in expected {
            let any = Tolerance { round_reference: false, relative: 0.0, absolute: 0.0 };
            let itself = kernels.compare(&values, Element::F64, &values, 0, any)?;
            let rms = (itself.squared_reference / (values.len() / 8) as f64).sqrt();
            outputs.insert(name, (buffer(name)?, values, Magnitude { rms, peak: itself.peak }));
        }
        Ok(DeviceResults { trial, kernels, outputs })
    }

    fn output(&self, TensorDef { name, .. }: &TensorDef) -> Result<&(Buffer, Buffer, Magnitude)> {
        self.outputs
            .get(name)
            .with_context(|| format!("the device reference does not compute {name}"))
    }
}

impl Results for DeviceResults {
    fn trial(&self) -> &Trial {
        &self.trial
    }

    fn magnitude(&self, output: &TensorDef) -> Result<Magnitude> {
        Ok(self.output(output)?.2)
    }

    fn differences(&self, output: &TensorDef, bounds: Bounds) -> Result<Differences> {
        let (storage, (actual, expected, _)) = (&output.storage, self.output(output)?);
        let Bounds { rounds_reference, relative, absolute, .. } = bounds;
        let tolerance = Tolerance { round_reference: rounds_reference, relative, absolute };
        let element = storage.dtype.element().context("no kernel compares this type")?;
        let compare = |start| self.kernels.compare(actual, element, expected, start, tolerance);
        let value = |buffer: &Buffer, dtype: DType, at: u64| {
            let start = at as usize * dtype.bytes();
            anyhow::Ok(dtype.decode(&buffer.slice(start..start + dtype.bytes())?.read()?))
        };

        let found = compare(0)?;
        let (mut first, mut next) = (Vec::new(), found.first_wrong);
        while let Some(at) = next.filter(|_| first.len() < MISMATCHES_SHOWN) {
            let spec = storage.spec();
            let axes = spec.strides().iter().zip(&storage.dims);
            let coordinates: Vec<u64> = axes.map(|(stride, size)| at / stride % size).collect();
            first.push(Mismatch {
                index: linear_index(&coordinates, &storage.dims).unwrap_or(at),
                actual: value(actual, storage.dtype, at)?,
                expected: value(expected, DType::F64, at)?,
            });
            next = compare(at + 1)?.first_wrong;
        }
        Ok(Differences {
            squared_error: found.squared_error,
            squared_reference: found.squared_reference,
            drift: found.drift,
            has_fractions: found.fractional > 0,
            wrong_elements: found.wrong,
            first,
            ..Differences::default()
        })
    }
}
