//! Gathering each sequence's keys or values from the pages of a cache.

use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::graph::builder::GraphBuilder;
use crate::graph::node::{Inferred, Operation, Port};
use crate::graph::op::Op;
use crate::graph::tensor::{Tensor, TensorInfo};
use crate::{Cudnn, DataType, Layout, Result, TensorSpec, Version};

impl GraphBuilder {
    /// From the pages, their table and the lengths: (B, H, S, D), or transposed (B, H, D, S).
    pub(super) fn load_pages(&mut self, operands: [Tensor; 3], is_transposed: bool) -> Tensor {
        self.add::<1>(LoadPages { is_transposed }, operands)[0]
    }
}

#[derive(Debug)]
struct LoadPages {
    is_transposed: bool,
}

impl Operation for LoadPages {
    fn described(&self) -> Option<Op> {
        None
    }

    fn tag(&self) -> &'static str {
        "PagedCacheLoad"
    }

    /// The result's sizes and strides say it all.
    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_PAGED_CACHE_LOAD_CONTAINER_DESC),
            attr!(OPERATION_PAGED_CACHE_LOAD_PAGE_TABLE_DESC),
            attr!(OPERATION_PAGED_CACHE_LOAD_SEQUENCE_DESC),
        ];
        (read, vec![attr!(OPERATION_PAGED_CACHE_LOAD_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (pages, table) = (inputs[0].spec.dims(), inputs[1].spec.dims());
        require!(pages.len() == 4 && table.len() == 4, "{pages:?} and {table:?} need four axes");
        let dims = [table[0], pages[1], table[2].saturating_mul(pages[2]), pages[3]];
        let spec = TensorSpec::new(inputs[0].spec.dtype(), &dims, Layout::ChannelsFirst);
        let spec = if self.is_transposed { spec.transposed([2, 3]) } else { spec };
        Ok(vec![Inferred { spec, stored: inputs[0].stored }])
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        cudnn.require_version(Version(90500), "a paged cache")?;
        Descriptor::new(cudnn, kind!(OPERATION_PAGED_CACHE_LOAD), "")
    }
}
