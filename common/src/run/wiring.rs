//! Testing that a lesson's graphs and its workload speak of the same tensors. It needs no GPU.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cudnn::{Graph, TensorInfo, TensorRole};
use itertools::Itertools;

use crate::ops::tensor::{Draw, TensorDef};
use crate::ops::workload::Workload;

/// The tensors that the graphs so far read and write. Graphs pass tensors on by name.
#[derive(Default)]
pub struct Wiring {
    read: BTreeSet<String>,
    written: BTreeSet<String>,
}

impl Wiring {
    /// Adds the next graph. What it reads must exist by now.
    pub fn add(&mut self, graph: &Graph, workload: &dyn Workload) -> Result<()> {
        let (tensors, constants) = (workload.tensors(), workload.constants());
        for tensor @ TensorInfo { name, spec, role, .. } in graph.bound_tensors() {
            let ours = tensors.iter().find(|ours| ours.name == name);
            if let Some(expected) = ours.map(|ours| ours.storage.spec()) {
                ensure!(
                    (spec.dtype(), spec.bytes()) == (expected.dtype(), expected.bytes()),
                    "the graph's {name} is {:?} in {:?}, and the workload's is {:?} in {:?}",
                    spec.dims(),
                    spec.dtype(),
                    expected.dims(),
                    expected.dtype()
                );
            }
            let is_given = (*role != TensorRole::Scalar
                && ours.is_some_and(|ours| ours.input.is_some()))
                || constants.iter().any(|(constant, _)| constant == name);
            if *role != TensorRole::Output && !is_given && !self.written.contains(name) {
                let inputs =
                    tensors.iter().filter(|ours| ours.input.is_some()).map(|ours| ours.name);
                let known =
                    inputs.chain(constants.iter().map(|(constant, _)| *constant)).join(", ");
                bail!("the graph reads {name}, which the workload lacks. It has {known}");
            }
            self.read.extend(graph.reads(tensor).then(|| name.clone()));
            self.written.extend(graph.writes(tensor).then(|| name.clone()));
        }
        Ok(())
    }

    /// An input that no graph reads. A GPU's wrong result would show that, and a profile has only this.
    pub fn unread_input(&self, workload: &dyn Workload) -> Option<&'static str> {
        let is_data = |ours: &TensorDef| {
            ours.output.is_none()
                && ours.input.as_ref().is_some_and(|input| matches!(input.usual, Draw::Normal(_)))
        };
        let inputs = workload.tensors().into_iter().filter(is_data);
        inputs
            .map(|ours| ours.name)
            .find(|&name| !self.written.is_empty() && !self.read.contains(name))
    }

    /// After the last graph: what they write must be checked or read, and each output written.
    pub fn finish(&self, workload: &dyn Workload) -> Result<()> {
        let tensors = workload.tensors();
        let outputs =
            tensors.iter().filter(|ours| ours.output.is_some()).map(|ours| ours.name).collect_vec();
        let is_stray =
            |name: &&String| !outputs.contains(&name.as_str()) && !self.read.contains(*name);
        if let Some(name) = self.written.iter().find(is_stray) {
            bail!(
                "the graph writes {name}, which the workload lacks. Its outputs are {}",
                outputs.join(", ")
            );
        }
        match outputs.iter().find(|&&name| !self.written.contains(name)) {
            Some(name) if !self.written.is_empty() => {
                bail!("no graph writes the workload's {name}")
            }
            _ => Ok(()),
        }
    }
}
