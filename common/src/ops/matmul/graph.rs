//! A product's graphs.

use cudnn::{Graph, GraphBuilder, Pointwise, Tensor};

use super::problem::{Epilogue, Matmul};

impl Matmul {
    /// SwiGLU's other product, `up`, which a graph of its own computes first.
    pub fn up_graph(&self) -> Option<GraphBuilder> {
        (self.epilogue == Epilogue::Swiglu).then(|| {
            let mut graph = Graph::builder();
            let up = self.product(&mut graph, "b_up");
            graph.output_as("up", up, self.c().dtype());
            graph
        })
    }

    /// The graph that writes c. `run_matmul` explains it.
    pub(super) fn graph(&self) -> GraphBuilder {
        let mut graph = Graph::builder();
        let mut c = self.product(&mut graph, "b");
        if self.has_bias() {
            let bias = graph.tensor("bias", self.bias());
            c = graph.pointwise(Pointwise::Add, &[c, bias]);
        }
        if self.epilogue == Epilogue::BiasGelu {
            c = graph.pointwise(Pointwise::Gelu, &[c]);
        } else if self.epilogue == Epilogue::Swiglu {
            let (gate, up) =
                (graph.pointwise(Pointwise::Swish, &[c]), graph.tensor("up", self.c()));
            c = graph.pointwise(Pointwise::Mul, &[gate, up]);
        }
        graph.output_as("c", c, self.c().dtype());
        graph
    }

    fn product(&self, graph: &mut GraphBuilder, weights: &str) -> Tensor {
        let [a, mut b] = [("a", self.a()), (weights, self.b())].map(|(name, spec)| {
            let stored = graph.tensor(name, spec);
            let Some((spec, block)) = self.block_scales(name) else { return stored };
            let scales = graph.tensor(&format!("{name}_scales"), spec);
            graph.dequantize(stored, scales, block)
        });
        if self.weights() != self.dtype {
            b = if self.block.is_some() { b } else { graph.pointwise(Pointwise::Identity, &[b]) };
            graph.with_type(b, self.dtype.into());
        }
        let scales = Matmul::SCALES.iter().filter(|_| self.has_whole_scales());
        scales.fold(graph.matmul(a, b), |product, (name, _)| {
            let scale = graph.tensor(name, Matmul::scale_spec());
            graph.pointwise(Pointwise::Mul, &[product, scale])
        })
    }
}
