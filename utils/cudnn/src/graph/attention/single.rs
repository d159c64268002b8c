//! Attention as one operation, in the cuDNNs that have it.

use super::options::Attention;
use crate::descriptor::{Descriptor, attr, kind};
use crate::graph::builder::GraphBuilder;
use crate::graph::node::{Inferred, Operation, Port};
use crate::graph::op::Op;
use crate::graph::tensor::{Tensor, TensorInfo};
use crate::{Cudnn, DataType, Result, Version};

impl GraphBuilder {
    /// o and the statistics, from q, k, v and the scale.
    pub(super) fn attention_as_one(
        &mut self,
        operands: [Tensor; 4],
        options: &Attention,
    ) -> (Tensor, Option<Tensor>) {
        let pages = options.pages.map_or([None; 2], |pages| pages.map(Some));
        let operands = operands.map(Some).into_iter().chain(options.each_length()).chain(pages);
        let results = self.add_all(Single { saves: options.saves_statistics }, operands);
        (results[0], results.get(1).copied())
    }
}

#[derive(Debug)]
struct Single {
    saves: bool,
}

impl Operation for Single {
    fn described(&self) -> Option<Op> {
        None
    }

    fn tag(&self) -> &'static str {
        "SdpaFwd"
    }

    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_SDPA_FWD_QDESC),
            attr!(OPERATION_SDPA_FWD_KDESC),
            attr!(OPERATION_SDPA_FWD_VDESC),
            attr!(OPERATION_SDPA_FWD_SCALEDESC),
            attr!(OPERATION_SDPA_FWD_SEQ_LEN_QDESC),
            attr!(OPERATION_SDPA_FWD_SEQ_LEN_KVDESC),
            attr!(OPERATION_SDPA_FWD_PAGE_TABLE_KDESC),
            attr!(OPERATION_SDPA_FWD_PAGE_TABLE_VDESC),
        ];
        let mut written = vec![attr!(OPERATION_SDPA_FWD_ODESC)];
        written.extend(self.saves.then_some(attr!(OPERATION_SDPA_FWD_STATSDESC)));
        (read, written)
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (q, v) = (inputs[0].spec.dims(), inputs[2].spec.dims());
        let rows_of = |size| {
            Inferred::from(&inputs[..1], &[&q[..q.len().saturating_sub(1)], &[size]].concat())
        };
        let statistics = self.saves.then(|| rows_of(1).typed(DataType::F32));
        Ok([rows_of(v.last().copied().unwrap_or(1))].into_iter().chain(statistics).collect())
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        cudnn.require_version(Version(91301), "attention as one operation")?;
        Descriptor::new(cudnn, kind!(OPERATION_SDPA_FWD), "")
    }
}
