//! One walk over the steps, which gives each input its draws and each output its accuracy.

use std::collections::{BTreeMap, HashMap, HashSet};

use cudnn::{Op, Pointwise, Result, Step, TensorInfo, TensorRole};

use crate::accuracy::{Accuracy, Exactness};
use crate::draw::{Draw, Draws};
use crate::formulas::{self, Sources};
use crate::layout;
use crate::storage::Storage;
use crate::tensor::TensorDef;

/// The share of its type's rounding error that storing a tensor on the way adds to those after it.
const OF_A_ROUNDING: f64 = 0.7;

/// The hints, by tensor name.
pub struct Hinted<'a> {
    pub storages: &'a BTreeMap<String, Storage>,
    pub draws: &'a BTreeMap<String, Draws>,
    pub constants: &'a BTreeMap<String, f64>,
}

struct Walk<'a> {
    hints: Hinted<'a>,
    /// The inputs that a root, a logarithm or a division needs above 0.
    positive: HashSet<&'a str>,
    /// The input behind each tensor that only converts its type.
    converted: HashMap<&'a str, &'a TensorInfo>,
    /// What each step has computed so far.
    results: HashMap<&'a str, Option<Accuracy>>,
    tensors: Vec<TensorDef>,
    intermediates: Vec<String>,
}

/// The tensors in memory, and the names of those outputs that later steps read.
pub fn tensors(steps: &[Step], hints: Hinted) -> Result<(Vec<TensorDef>, Vec<String>)> {
    let (positive, converted, results, tensors, intermediates) = Default::default();
    let mut walk = Walk { hints, positive, converted, results, tensors, intermediates };
    for step in steps.iter().rev() {
        let for_result = walk.positive.remove(&*step.outputs[0].name);
        if let Op::Pointwise(mode) = step.op {
            let needing = step
                .inputs
                .iter()
                .flatten()
                .enumerate()
                .filter(|(port, _)| formulas::needs_positive(mode, *port, for_result));
            walk.positive.extend(needing.map(|(_, input)| &*input.name));
        }
    }
    steps.iter().try_for_each(|step| walk.take(step))?;
    Ok((walk.tensors, walk.intermediates))
}

impl<'a> Walk<'a> {
    fn take(&mut self, step: &'a Step) -> Result<()> {
        if let (Op::Pointwise(Pointwise::Identity), [Some(input)], TensorRole::Virtual) =
            (&step.op, &step.inputs[..], step.outputs[0].role)
            && self.is_new_input(input)
        {
            self.converted.insert(&step.outputs[0].name, input);
            return Ok(());
        }
        let formula = formulas::of(step);
        let inputs: Vec<_> = step
            .inputs
            .iter()
            .map(|input| input.as_ref().map(|input| self.unconverted(input)))
            .collect();
        let each = || inputs.iter().map(|input| input.unwrap_or(&step.outputs[0]));
        let sources = Sources {
            dtypes: each().map(|input| input.spec.dtype()).collect(),
            dims: each().map(|input| self.real_dims(input)).collect(),
            can_be_whole: inputs.iter().flatten().all(|input| self.can_be_whole(input)),
        };
        let mut operands = Vec::new();
        for (port, input) in
            inputs.iter().enumerate().filter_map(|(port, input)| Some((port, (*input)?)))
        {
            if self.is_new_input(input) {
                let draws = match self.hints.draws.get(&input.name) {
                    Some(draws) => draws.clone(),
                    None if self.positive.contains(&*input.name) => {
                        Draws::new(Draw::Positive(1.0), None)
                    }
                    None => formula.draws(port, &sources)?,
                };
                self.define(input)?.input = Some(draws);
            }
            let is_stored =
                input.role == TensorRole::Input && self.results.contains_key(&*input.name);
            if is_stored && !formula.is_saved(port) {
                require!(
                    self.results[&*input.name].is_some(),
                    "{} is scratch memory, which no other step may read",
                    input.name
                );
                self.store(input);
            }
            operands.push(self.accuracy_of(input));
        }
        formula.random_result().inspect(|mask| self.store(mask));

        let accuracies = formula.accuracies(&operands)?.into_iter().chain(std::iter::repeat(None));
        for (result, accuracy) in step.outputs.iter().zip(accuracies) {
            if result.role == TensorRole::Output && accuracy.is_some() {
                let old = result.name.strip_suffix("_next").unwrap_or(&result.name);
                let updates = self.find(old).filter(|old| {
                    old.input.is_some() && old.storage.elements() == result.spec.elements()
                });
                let updates = updates.map(|old| old.name.clone());
                let tensor = self.define(result)?;
                (tensor.output, tensor.updates) = (accuracy, updates);
            }
            let is_narrow = result.spec.dtype().bytes() < 4 && !matches!(step.op, Op::Reshape);
            let rounding =
                if is_narrow { OF_A_ROUNDING * result.spec.dtype().roundoff() } else { 0.0 };
            let rounded = |accuracy: Accuracy| Accuracy {
                intermediate_error: accuracy.intermediate_error + rounding,
                ..accuracy
            };
            self.converted.remove(&*result.name);
            self.results.insert(&result.name, accuracy.map(rounded));
        }
        Ok(())
    }

    fn unconverted(&self, input: &'a TensorInfo) -> &'a TensorInfo {
        self.converted.get(&*input.name).copied().unwrap_or(input)
    }

    fn find(&self, name: &str) -> Option<&TensorDef> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    fn constant(&self, input: &TensorInfo) -> Option<f64> {
        input.constant().or(self.hints.constants.get(&input.name).copied())
    }

    fn is_new_input(&self, input: &TensorInfo) -> bool {
        let is_known = self.results.contains_key(&*input.name) || self.find(&input.name).is_some();
        input.role == TensorRole::Input && self.constant(input).is_none() && !is_known
    }

    fn real_dims(&self, input: &TensorInfo) -> Vec<u64> {
        let padded = self
            .hints
            .storages
            .get(&input.name)
            .filter(|storage| storage.spec.dims() == input.spec.dims());
        padded.map_or(input.spec.dims(), |storage| &storage.dims).to_vec()
    }

    /// A product of products would outgrow a narrow type's whole numbers.
    fn can_be_whole(&self, input: &TensorInfo) -> bool {
        let is_product = self
            .results
            .get(&*input.name)
            .is_some_and(|result| result.is_none_or(|result| result.terms > 0));
        self.is_new_input(input) || (self.accuracy_of(input).is_whole() && !is_product)
    }

    /// What was read from memory has lost nothing, since the reference takes the same values.
    fn accuracy_of(&self, input: &TensorInfo) -> Accuracy {
        let is_whole = match (self.results.get(&*input.name), self.constant(input)) {
            (Some(Some(result)), _) if input.role != TensorRole::Input => return *result,
            (Some(result), _) => result.is_some_and(|result| result.is_whole()),
            (None, Some(constant)) => constant.fract() == 0.0,
            (None, None) => self
                .find(&input.name)
                .and_then(|tensor| tensor.input.as_ref())
                .is_some_and(Draws::are_whole_when_exact),
        };
        Accuracy::new(
            0,
            input.spec.dtype(),
            if is_whole { Exactness::Whole } else { Exactness::Near },
        )
    }

    fn store(&mut self, TensorInfo { name, .. }: &TensorInfo) {
        if !self.intermediates.contains(name) {
            self.intermediates.push(name.clone());
        }
    }

    fn define(&mut self, TensorInfo { name, spec, .. }: &TensorInfo) -> Result<&mut TensorDef> {
        require!(
            spec.dtype().is_number(),
            "{name} is {}, which cannot be checked in memory",
            spec.dtype()
        );
        require!(
            !layout::overlaps(spec),
            "{name} has the strides {:?}, with which its elements overlap",
            spec.strides()
        );
        let storage = self
            .hints
            .storages
            .get(name)
            .filter(|hinted| (hinted.dtype(), hinted.spec.bytes()) == (spec.dtype(), spec.bytes()))
            .cloned()
            .unwrap_or_else(|| spec.clone().into());
        let place =
            self.tensors.iter().position(|tensor| tensor.name == *name).unwrap_or_else(|| {
                self.tensors.push(TensorDef {
                    name: name.clone(),
                    storage,
                    input: None,
                    output: None,
                    updates: None,
                });
                self.tensors.len() - 1
            });
        Ok(&mut self.tensors[place])
    }
}
