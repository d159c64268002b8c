//! A norm's graphs. `run_norm` explains those of training.

use cudnn::Pointwise::{Add, Mul, Rsqrt, Sub};
use cudnn::{DataType, Graph, GraphBuilder, NormInputs, Statistics};

use super::problem::{Kind, Normalisation};

impl Normalisation {
    /// The forward pass that saves nothing.
    pub fn inference_graph(&self) -> GraphBuilder {
        let (mut graph, inputs) = self.with_inputs();
        let y = match (self.kind, inputs.bias) {
            // With its statistics fixed, a batch norm is plain arithmetic for each element.
            (Kind::Batch, Some(bias)) => {
                let [mean, variance] = ["running_mean", "running_var"]
                    .map(|name| graph.tensor(name, self.specs()[1].clone()));
                let (centred, eps) = (
                    graph.pointwise(Sub, &[inputs.x, mean]),
                    graph.constant(self.eps.into(), 4, DataType::F32),
                );
                let padded = graph.pointwise(Add, &[variance, eps]);
                let inv_std = graph.pointwise(Rsqrt, &[padded]);
                let steps = [(Mul, inv_std), (Mul, inputs.scale), (Add, bias)];
                steps
                    .into_iter()
                    .fold(centred, |t, (mode, other)| graph.pointwise(mode, &[t, other]))
            }
            (Kind::Instance, _) => return self.forward_graph(),
            _ => graph.norm(self.norm(), inputs),
        };
        graph.output("y", y);
        graph
    }

    pub(super) fn forward_graph(&self) -> GraphBuilder {
        let (mut graph, inputs) = self.with_inputs();
        let (y, Statistics { mean, inv_std }) = match self.kind {
            Kind::Batch => {
                let running = ["running_mean", "running_var"]
                    .map(|name| graph.tensor(name, self.specs()[1].clone()));
                graph.batch_norm_running(inputs, running, Self::MOMENTUM)
            }
            _ => graph.norm_training(self.norm(), inputs),
        };
        graph.output("y", y).output("inv_std", inv_std);
        mean.map(|mean| graph.output("mean", mean));
        graph
    }

    pub(super) fn backward_graph(&self) -> GraphBuilder {
        let ([full, channels, saved], mut graph) = (self.specs(), Graph::builder());
        let [x, dy] = ["x", "dy"].map(|name| graph.tensor(name, full.clone()));
        let (scale, inv_std) =
            (graph.tensor("scale", channels), graph.tensor("inv_std", saved.clone()));
        let mean = (self.kind != Kind::Rms).then(|| graph.tensor("mean", saved));
        let gradients =
            graph.norm_backward(self.norm(), [x, scale, dy], Statistics { mean, inv_std });
        graph.output("dx", gradients.dx).output("dscale", gradients.dscale);
        gradients.dbias.map(|dbias| graph.output("dbias", dbias));
        graph
    }

    fn with_inputs(&self) -> (GraphBuilder, NormInputs) {
        let ([full, channels, _], mut graph) = (self.specs(), Graph::builder());
        let (x, scale) = (graph.tensor("x", full), graph.tensor("scale", channels.clone()));
        let bias = (self.kind != Kind::Rms).then(|| graph.tensor("bias", channels));
        (graph, NormInputs { x, scale, bias, eps: self.eps })
    }
}
