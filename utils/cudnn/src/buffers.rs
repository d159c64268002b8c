//! Memory for plans that pass tensors to each other by name.

use std::collections::HashMap;

use gpu::Buffer;

use crate::binding::Given;
use crate::{Binding, Error, Plan, Result, TensorInfo, VariantPack};

/// What each name is bound to, in every plan that has a tensor of that name.
#[derive(Debug, Clone, Default)]
pub struct Buffers(HashMap<String, Binding>);

impl Buffers {
    /// Starts with the inputs.
    pub fn new(inputs: impl IntoIterator<Item = (impl Into<String>, impl Into<Binding>)>) -> Self {
        Buffers(inputs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Binds plans that run one at a time, and so can share one workspace. It allocates that, and each
    /// output that has no buffer yet.
    pub fn bind(&mut self, plans: &[Plan]) -> Result<Vec<VariantPack>> {
        let Some(largest) = plans.iter().max_by_key(|plan| plan.workspace_bytes()) else {
            return Ok(Vec::new());
        };
        let gpu = largest.graph().handle()?.gpu();
        let workspace = gpu.alloc(largest.workspace_bytes() as usize)?;
        let mut bind = |plan: &Plan| {
            let mut bindings = Vec::new();
            for tensor @ TensorInfo { name, spec, uid, .. } in plan.graph().bound_tensors() {
                if tensor.role == crate::TensorRole::Output && !self.0.contains_key(name) {
                    self.0.insert(name.clone(), gpu.alloc(spec.bytes() as usize)?.into());
                }
                bindings.extend(self.0.get(name).map(|binding| (*uid, binding.clone())));
            }
            plan.bind(bindings, &workspace)
        };
        plans.iter().map(&mut bind).collect()
    }

    /// The buffer of this name.
    pub fn get(&self, name: &str) -> Result<&Buffer> {
        match self.0.get(name) {
            Some(Binding(Given::Memory(buffer) | Given::Trusted(buffer))) => Ok(buffer),
            _ => Err(Error::Invalid(format!("there is no buffer named {name}"))),
        }
    }
}
