//! What a thread was in the midst of at some moment: which call, and which layer of the model.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value;

/// A thread, and a time in µs.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Moment(pub usize, pub f64);

/// Things that each take a stretch of one thread's time, with its start and end.
pub struct Spans<T>(pub Vec<(Moment, f64, T)>);

impl<T> Default for Spans<T> {
    fn default() -> Self {
        Spans(Vec::new())
    }
}

impl<T> Spans<T> {
    pub fn add(&mut self, start: Moment, micros: f64, thing: T) {
        self.0.push((start, start.1 + micros, thing));
    }

    pub fn sort(&mut self) {
        self.0.sort_by(|a, b| {
            a.0.0.cmp(&b.0.0).then(a.0.1.total_cmp(&b.0.1)).then(b.1.total_cmp(&a.1))
        });
    }

    pub fn keep_outermost(&mut self) {
        self.sort();
        self.0.dedup_by(|inner, outer| inner.0 < Moment(outer.0.0, outer.1));
    }

    /// The place of the last to start by then on that thread. They must be sorted.
    fn latest(&self, at: Moment) -> Option<usize> {
        self.0
            .partition_point(|span| span.0 <= at)
            .checked_sub(1)
            .filter(|&it| self.0[it].0.0 == at.0)
    }

    pub fn place(&self, at: Moment) -> Option<usize> {
        self.latest(at).filter(|&place| at.1 <= self.0[place].1)
    }

    pub fn around_mut(&mut self, at: Moment) -> Option<&mut T> {
        self.place(at).map(|place| &mut self.0[place].2)
    }

    pub fn in_order(self) -> impl Iterator<Item = (Moment, T)> {
        self.0
            .into_iter()
            .sorted_by(|a, b| a.0.1.total_cmp(&b.0.1))
            .map(|(start, _, it)| (start, it))
    }
}

/// Autograd numbers each node that it records, in each process.
type Node = (String, u64);

#[derive(Default)]
pub struct Layers {
    /// Each with its name, and the place of the one that called it.
    modules: Spans<(String, Option<usize>)>,
    gradients: Spans<Node>,
    recorded: HashMap<Node, Moment>,
}

impl Layers {
    pub fn add_module(&mut self, event: &str, at: Moment, micros: f64) {
        if let Some(name) = event.strip_prefix("nn.Module: ") {
            self.modules.add(at, micros, (name.into(), None));
        }
    }

    pub fn add_operator(
        &mut self,
        name: &str,
        process: &Value,
        node: Option<u64>,
        at: Moment,
        micros: f64,
    ) {
        let Some(node) = node.map(|number| (process.to_string(), number)) else { return };
        if name.starts_with("autograd::engine::evaluate_function") {
            self.gradients.add(at, micros, node);
        } else if name.starts_with("aten::") {
            // Operators that record nothing bear the next number too, so the last one is the node's.
            let last = self.recorded.entry(node).or_insert(at);
            *last = if at.1 > last.1 { at } else { *last };
        }
    }

    pub fn sort(&mut self) {
        self.gradients.keep_outermost();
        self.modules.sort();
        for place in 1..self.modules.0.len() {
            self.modules.0[place].2.1 = self.module(Some(place - 1), self.modules.0[place].0);
        }
    }

    /// The first that still runs then, among a module and its callers.
    fn module(&self, from: Option<usize>, at: Moment) -> Option<usize> {
        std::iter::successors(from, |&place| self.modules.0[place].2.1)
            .find(|&place| self.modules.0[place].0.0 == at.0 && at.1 <= self.modules.0[place].1)
    }

    /// In a backward pass, when the operator ran whose gradient this is.
    pub fn forward(&self, at: Moment) -> Option<Moment> {
        self.recorded.get(&self.gradients.0[self.gradients.place(at)?].2).copied()
    }

    /// When each operator ran that got a gradient.
    pub fn with_gradients(&self) -> impl Iterator<Item = Moment> {
        self.gradients.0.iter().filter_map(|(.., node)| self.recorded.get(node).copied())
    }

    /// Such as `Bottleneck_3/Conv2d_12`, or nothing if the trace has no modules.
    pub fn name(&self, at: Moment) -> String {
        let around = |at| self.module(self.modules.latest(at), at);
        let innermost = around(at).or_else(|| around(self.forward(at)?));
        let places = std::iter::successors(innermost, |&place| self.modules.0[place].2.1).take(2);
        places.collect_vec().iter().rev().map(|&place| &self.modules.0[place].2.0).join("/")
    }
}
