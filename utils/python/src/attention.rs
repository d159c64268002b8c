//! Attention, whose two passes take the same options.

use cudnn::{Attention, Dropout, GraphBuilder, Mask};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::graph::{Graph, Tensor};
use crate::operations::named;

fn options(graph: &mut GraphBuilder, given: Option<&Bound<PyDict>>) -> PyResult<Attention> {
    let mut options = Attention::default();
    for (name, value) in given.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        let tensor = || PyResult::Ok(Some(value.extract::<Tensor>()?.0));
        let pair = || PyResult::Ok(Some(value.extract::<[Tensor; 2]>()?.map(|it| it.0)));
        match &*name.to_string() {
            "scale" => options.scale = value.extract()?,
            "softcap" => options.softcap = value.extract()?,
            "mask" => options.mask = named!(Mask, value.extract::<String>()?)?,
            "window" => options.window = value.extract()?,
            "lengths" => options.lengths = pair()?,
            "pages" => options.pages = pair()?,
            "bias" => options.bias = tensor()?,
            "slopes" => options.slopes = tensor()?,
            "sinks" => options.sinks = tensor()?,
            "offsets_of_o" => options.offsets_of_o = tensor()?,
            "bias_is_fixed" => options.bias_is_fixed = value.extract()?,
            "deterministic" => options.deterministic = value.extract()?,
            "dropout" => {
                let (probability, Tensor(seed), Tensor(offset)) = value.extract()?;
                options.dropout =
                    Some(Dropout { probability, state: [seed, offset], shows_mask: false });
            }
            "change" => {
                let mut raised = Ok(());
                options.change = Some(graph.score_change(|inner, score| {
                    let mut call = || {
                        let lent = Bound::new(value.py(), Graph(inner.clone()))?;
                        let Tensor(changed) = value.call1((&lent, Tensor(score)))?.extract()?;
                        *inner = lent.borrow().0.clone();
                        PyResult::Ok(changed)
                    };
                    call().map_err(|error| raised = Err(error)).unwrap_or(score)
                }));
                raised?;
            }
            other => return Err(PyTypeError::new_err(format!("attention has no option {other}"))),
        }
    }
    Ok(options)
}

impl Graph {
    fn options(&mut self, given: Option<&Bound<PyDict>>) -> PyResult<Attention> {
        let mut changed = self.0.clone();
        let options = options(&mut changed, given)?;
        self.change(|graph| *graph = changed).map(|()| options)
    }
}

#[pymethods]
impl Graph {
    /// softmax(q·kᵀ·scale)·v, on tensors of (B, H, S, D). The options are those of the Rust crate, and the stub lists them.
    #[pyo3(signature = (q, k, v, **given))]
    fn attention(
        &mut self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        given: Option<&Bound<PyDict>>,
    ) -> PyResult<Tensor> {
        let options = self.options(given)?;
        self.append(|graph| graph.attention([q.0, k.0, v.0], &options).o)
    }

    /// o, and the statistics that the backward pass needs.
    #[pyo3(signature = (q, k, v, **given))]
    fn attention_training(
        &mut self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        given: Option<&Bound<PyDict>>,
    ) -> PyResult<Vec<Tensor>> {
        let mut options = self.options(given)?;
        options.saves_statistics = true;
        let results = self.change(|graph| graph.attention([q.0, k.0, v.0], &options))?;
        Ok([results.o].into_iter().chain(results.statistics).map(Tensor).collect())
    }

    /// The gradients of q, k and v, and then those of a learned bias and of the sinks.
    #[pyo3(signature = (q, k, v, o, statistics, d_o, **given))]
    fn attention_backward(
        &mut self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        statistics: Tensor,
        d_o: Tensor,
        given: Option<&Bound<PyDict>>,
    ) -> PyResult<Vec<Tensor>> {
        let options = self.options(given)?;
        let all = self.change(|graph| {
            graph.attention_backward([q.0, k.0, v.0], [o.0, statistics.0, d_o.0], &options)
        })?;
        Ok(all.qkv.into_iter().chain(all.bias).chain(all.sinks).map(Tensor).collect())
    }
}
