//! Random numbers, made inside a kernel.

use cudnn_sys::cudnnRngDistribution_t as Distribution;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result};

impl GraphBuilder {
    /// Ones with this probability, and else zeros. `seed` and `offset` hold one i64 each, and the
    /// same two give the same values.
    pub fn bernoulli(
        &mut self,
        probability: f64,
        dims: &[u64],
        [seed, offset]: [Tensor; 2],
    ) -> Tensor {
        self.add::<1>(Bernoulli { probability, dims: dims.to_vec() }, [seed, offset])[0]
    }
}

#[derive(Debug)]
struct Bernoulli {
    probability: f64,
    dims: Vec<u64>,
}

impl Operation for Bernoulli {
    fn described(&self) -> Option<Op> {
        Some(Op::Bernoulli(self.probability))
    }

    fn tag(&self) -> &'static str {
        "Rng"
    }

    fn settings(&self) -> String {
        format!("bernoulli {}", self.probability)
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![attr!(OPERATION_RNG_SEED), attr!(OPERATION_RNG_OFFSET_DESC)];
        (read, vec![attr!(OPERATION_RNG_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        require!((0.0..=1.0).contains(&self.probability), "{} is no probability", self.probability);
        Ok(vec![Inferred::from(inputs, &self.dims).typed(DataType::F32)])
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        let bernoulli = Named(Distribution::CUDNN_RNG_DISTRIBUTION_BERNOULLI, "BERNOULLI");
        let function = Descriptor::new(cudnn, kind!(RNG), "")?
            .set_named(attr!(RNG_DISTRIBUTION), bernoulli)?
            .set(attr!(RNG_BERNOULLI_DIST_PROBABILITY), &[self.probability])?
            .finalize()?;
        Descriptor::new(cudnn, kind!(OPERATION_RNG), "")?
            .link(attr!(OPERATION_RNG_DESC), &[&function])
    }
}
