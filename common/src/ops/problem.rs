//! A problem of any family, as the harness and the tools see it.

use cudnn::GraphBuilder;
use verify::{Computation, Hints};

/// What a time is measured against.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Flops(f64),
    Bytes(f64),
}

impl Work {
    /// TFLOP/s or GB/s.
    pub fn rate(self, micros: f64) -> f64 {
        match self {
            Work::Flops(flops) => flops / micros / 1e6,
            Work::Bytes(bytes) => bytes / micros / 1e3,
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Work::Flops(_) => "TFLOP/s",
            Work::Bytes(_) => "GB/s",
        }
    }
}

pub trait AnyProblem: Send + Sync {
    /// The flags that make it.
    fn flags(&self) -> String;

    /// The report's `problem`.
    fn json(&self) -> serde_json::Value;

    fn work(&self) -> Work;

    /// The share of that work which its last graph does.
    fn share_of_last_graph(&self) -> f64 {
        1.0
    }

    /// Its graphs, in the order that they run. Empty where a lesson describes them, or cuDNN has none.
    fn graphs(&self) -> Vec<GraphBuilder> {
        Vec::new()
    }

    /// The graphs that its results are checked against.
    fn formula(&self) -> Vec<GraphBuilder> {
        self.graphs()
    }

    /// What its flags say of the tensors, beyond what a graph can.
    fn hints(&self) -> Hints {
        Hints::default()
    }

    fn computation(&self) -> cudnn::Result<Computation> {
        Computation::new(&self.formula(), Hints { label: self.flags(), ..self.hints() })
    }
}

/// Pairs of names and values, as hints take them.
pub fn by_name<'a, T, C: FromIterator<(String, U)>, U: From<T>>(
    pairs: impl IntoIterator<Item = (&'a str, T)>,
) -> C {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
}
