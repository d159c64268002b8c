//! Recording a pass of attention in a graph, and spelling it out later.

use super::call::{ANY_VERSION, Call};
use super::options::Attention;
use crate::error::require;
use crate::graph::builder::GraphBuilder;
use crate::graph::tensor::{Tensor, TensorInfo, TensorRole};
use crate::{DataType, Layout, Result, TensorSpec, Version};

impl GraphBuilder {
    /// Records a pass, and returns its results.
    pub(super) fn add_attention(
        &mut self,
        qkv: [Tensor; 3],
        saved: Option<[Tensor; 3]>,
        options: &Attention,
    ) -> Vec<Tensor> {
        let scales = self.add_scales(qkv[0], saved.is_some());
        let first = self.tensors.len();
        let mut call = Call {
            qkv,
            saved,
            options: *options,
            scales,
            results: 0..0,
            states_full_lengths: false,
        };
        self.keep_mistake(self.test_attention(&call));
        // The operations infer the results, so a copy of the graph is given them.
        let mut copy = self.clone();
        let mut results = Vec::new();
        for result in copy.spell_out(&call, ANY_VERSION) {
            let TensorInfo { name, spec, role, stored, offsets, .. } = copy.model_of(result);
            let number = self.tensors.len();
            let name =
                if role == TensorRole::Output { name } else { format!("Attention#{number}") };
            results.push(self.push(name, spec, role, stored));
            self.tensors[number].offsets = offsets;
        }
        call.results = first..self.tensors.len();
        self.mistake = copy.mistake;
        self.attentions.push(call);
        results
    }

    /// Adds the operations that are this pass to a cuDNN, and returns its results.
    pub(in crate::graph) fn spell_out(&mut self, call: &Call, cudnn: Version) -> Vec<Tensor> {
        let mut options = call.options;
        if call.states_full_lengths {
            let [[batch, _, queries, _], [_, _, keys, _]] =
                [0, 1].map(|at| self.heads(call.qkv[at]));
            options.lengths = Some([queries, keys].map(|length| self.full_lengths(batch, length)));
        }
        match call.saved {
            None => self.attention_forward_steps(call.qkv, &options, &call.scales, cudnn),
            Some(saved) => self.attention_backward_steps(call.qkv, saved, &options, &call.scales),
        }
    }

    /// How many queries and keys a sequence has at most.
    pub(crate) fn longest(&self, call: &Call) -> [u64; 2] {
        let pages = call.options.pages.map_or(1, |[k, v]| self.heads(k)[2].min(self.heads(v)[2]));
        [self.heads(call.qkv[0])[2], self.heads(call.qkv[1])[2].saturating_mul(pages)]
    }

    fn full_lengths(&mut self, batch: u64, length: u64) -> Tensor {
        let spec = TensorSpec::new(DataType::I32, &[batch, 1, 1, 1], Layout::ChannelsFirst);
        let lengths = self.tensor(&format!("lengths#{}", self.tensors.len()), spec);
        self.tensors[lengths.place()].constant = Some(length as f64);
        lengths
    }

    fn test_attention(&self, call: &Call) -> Result<()> {
        call.operands().into_iter().try_for_each(|tensor| self.index(tensor).map(drop))?;
        let ([q, k, v], options) = (call.qkv.map(|t| self.info(t).spec.dims()), &call.options);
        let fit = [q, k, v].iter().all(|dims| dims.len() == 4)
            && (q[0] == k[0] || options.pages.is_some())
            && q[1].checked_rem(k[1]) == Some(0)
            && (q[3], &k[..3]) == (k[3], &v[..3]);
        require!(fit, "q {q:?}, k {k:?} and v {v:?} do not fit each other as (B, H, S, D)");
        require!(options.window != Some(0), "a window holds at least one key");
        require!(options.pages.is_none() || options.lengths.is_some(), "pages need lengths");
        require!(options.pages.is_none() || call.saved.is_none(), "pages have no backward pass");
        let drops = options.dropout.map_or(0.0, |dropout| dropout.probability);
        require!((0.0..1.0).contains(&drops), "a dropout of {drops} is not from 0 to under 1");

        self.changes_of(options)?;
        // cuDNN 9.19's heuristics end the process on such a bias.
        if let Some(TensorInfo { name, spec, .. }) = options.bias.map(|bias| self.info(bias)) {
            require!(spec.dtype().bits() > 8, "{name} is a bias, and needs 16 bits or more");
        }
        if let Some(TensorInfo { name, spec, .. }) = options.sinks.map(|sinks| self.info(sinks)) {
            let dims = [1, q[1], 1, 1];
            require!(
                (spec.dtype(), spec.dims()) == (DataType::F32, &dims[..]),
                "{name} must be F32 of {dims:?}"
            );
        }

        let is_ragged = call.qkv.iter().any(|&tensor| self.is_ragged(tensor));
        require!(!is_ragged || options.lengths.is_some(), "ragged tensors need lengths");
        let is_shared = call.saved.is_some() || !self.is_ragged(call.qkv[0]) || q[3] == v[3];
        require!(
            is_shared || options.offsets_of_o.is_some(),
            "a ragged o of another D than q needs `offsets_of_o`"
        );
        options.offsets_of_o.map(|offsets| self.test_offsets("o", q, offsets)).transpose()?;
        let of_q = self.info(call.qkv[0]).spec.dtype();
        for (tensor, (dtype, size)) in
            call.saved.into_iter().flatten().zip([(of_q, v[3]), (DataType::F32, 1), (of_q, v[3])])
        {
            let (TensorInfo { name, spec, .. }, dims) =
                (self.info(tensor), [q[0], q[1], q[2], size]);
            require!(
                (spec.dtype(), spec.dims()) == (dtype, &dims[..]),
                "{name} must be {dtype:?} of {dims:?}"
            );
        }

        let lengths = options.lengths.into_iter().flatten().map(|tensor| (tensor, 1));
        let tables = options.pages.into_iter().flatten().map(|table| (table, self.heads(table)[2]));
        for (tensor, each) in lengths.chain(tables) {
            let (TensorInfo { name, spec, role, .. }, dims) =
                (self.info(tensor), [q[0], 1, each, 1]);
            require!(
                (*role, spec.dtype(), spec.dims()) == (TensorRole::Input, DataType::I32, &dims[..]),
                "{name} must be an I32 input of {dims:?}"
            );
        }
        Ok(())
    }
}
