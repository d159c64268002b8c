//! What some graphs compute together: their steps, and their tensors in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytesize::ByteSize;
use cudnn::{GraphBuilder, Op, Pointwise, Result, Step, TensorInfo, TensorRole};
use itertools::Itertools;

use crate::draw::{Draws, Tensors};
use crate::formulas::{self, ports};
use crate::host_memory::{self, Room};
use crate::storage::Storage;
use crate::tensor::TensorDef;
use crate::{derivation, ragged};

/// For what each thread holds while it works, whatever the problem's size.
const SLACK: u64 = 32 << 20;

/// Changes the inputs once they are drawn. It is told whether they are the exact ones.
pub type Adjust = Arc<dyn Fn(&Computation, &mut Tensors, bool) -> Result<()> + Send + Sync>;

/// What a graph cannot say of its tensors, by name. None of it is needed, and unknown names are ignored.
#[derive(Clone, Default)]
pub struct Hints {
    /// What messages call the computation.
    pub label: String,
    /// The shape that a tensor is drawn, dumped and reported in, where that is not the graph's.
    pub storages: BTreeMap<String, Storage>,
    /// An input's values, in place of those that suit the first step to read it.
    pub draws: BTreeMap<String, Draws>,
    /// The value of a scalar, which is otherwise 0.5, or of a tensor that is filled with one number.
    pub constants: BTreeMap<String, f64>,
    /// For inputs that follow from others.
    pub adjust: Option<Adjust>,
}

/// Graphs that run in order, and pass tensors to each other by name.
#[derive(Clone)]
pub struct Computation {
    /// The inputs, and the outputs that are compared.
    pub tensors: Vec<TensorDef>,
    /// Its hints, with a constant for each scalar.
    pub hints: Hints,
    /// Outputs that later steps read. Those steps are checked against what a run really stored.
    pub intermediates: Vec<String>,
    pub(crate) steps: Vec<Step>,
}

/// Gives each update the name of the input that it replaces.
fn steps_of(graph: &GraphBuilder) -> Result<Vec<Step>> {
    let (mut steps, tensors) = (graph.steps()?, graph.tensors());
    for step in &mut steps {
        for tensor in step.inputs.iter_mut().flatten().chain(&mut step.outputs) {
            if let Some(uid) = tensor.overwrites {
                tensor.name = tensors[uid as usize - 1].name.clone();
            }
        }
    }
    Ok(steps)
}

/// Gives each backward pass with dropout the mask of the forward pass that has its seed.
fn share_masks(steps: &mut [Step]) {
    let mut masks = HashMap::new();
    for step in steps.iter_mut().filter(|step| matches!(step.op, Op::Attention(_))) {
        let Some(seed) = step.inputs[ports::SEED].as_ref().map(|seed| seed.name.clone()) else {
            continue;
        };
        let drawn = formulas::of(step).random_result().cloned();
        match drawn {
            Some(mask) => _ = masks.insert(seed, mask),
            None if step.inputs.len() == ports::KEPT => {
                step.inputs.extend(masks.get(&seed).cloned().map(Some))
            }
            None => {}
        }
    }
}

impl Computation {
    /// Works out each input's values and each output's accuracy. It allocates no tensor.
    pub fn new(graphs: &[GraphBuilder], mut hints: Hints) -> Result<Computation> {
        let mut steps: Vec<Step> = graphs.iter().map(steps_of).flatten_ok().try_collect()?;
        share_masks(&mut steps);
        if hints.label.is_empty() {
            hints.label = graphs.iter().map(GraphBuilder::tag).join(" and ");
        }
        for step in &steps {
            let is_scalar = |input: &&TensorInfo| {
                input.role == TensorRole::Scalar && input.constant().is_none()
            };
            for scalar in step.inputs.iter().flatten().filter(is_scalar) {
                hints.constants.entry(scalar.name.clone()).or_insert(0.5);
            }
            // A graph that is split takes these as scalars.
            if let Op::Pointwise(Pointwise::ScaledAdd { alpha, alpha2 }) = step.op {
                for (name, value) in [("alpha", alpha), ("alpha2", alpha2)] {
                    hints.constants.entry(name.into()).or_insert(value);
                }
            }
        }
        let Hints { storages, draws, constants, .. } = &hints;
        let (mut tensors, intermediates) =
            derivation::tensors(&steps, derivation::Hinted { storages, draws, constants })?;
        graphs.iter().try_for_each(|graph| ragged::place(graph, &mut tensors))?;
        Ok(Computation { tensors, hints, intermediates, steps })
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&TensorDef> {
        let found = self.tensors.iter().find(|tensor| tensor.name == name);
        found.ok_or_else(|| {
            cudnn::Error::Invalid(format!("{} has no tensor {name}", self.hints.label))
        })
    }

    /// The names of the outputs that are compared.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().filter(|tensor| tensor.output.is_some()).map(|tensor| &*tensor.name)
    }

    /// The number of elements in all its tensors.
    pub fn elements(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.storage.elements()).fold(0, u64::saturating_add)
    }

    /// The device memory that its tensors take.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.storage.spec.bytes()).fold(0, u64::saturating_add)
    }

    /// Whether its graphs themselves ask for sums in any order, so that no note need say so.
    pub fn may_vary(&self) -> bool {
        self.steps.iter().any(|step| {
            matches!(step.op, Op::Attention(options) if step.inputs.len() > ports::O && (options.sinks.is_some() || !options.deterministic && options.learned_bias().is_none()))
        })
    }

    fn products(&self) -> f64 {
        self.steps.iter().map(|step| formulas::of(step).products()).sum()
    }

    /// Whether it has only tensors that the GPU's kernels can read.
    pub fn suits_gpu(&self) -> bool {
        let specs = self
            .steps
            .iter()
            .flat_map(|step| &step.outputs)
            .map(|result| Storage::from(result.spec.clone()));
        self.tensors.iter().all(|tensor| tensor.storage.is_plain())
            && specs.into_iter().all(|result| result.is_plain())
    }

    /// Whether the GPU can evaluate it, and a core of the host would take longer than compiling for that.
    pub fn is_large(&self) -> bool {
        self.suits_gpu() && (self.products() >= 4e9 || self.elements() >= 1 << 26)
    }

    /// The most f64 values of virtual tensors that an evaluation holds at once.
    pub(crate) fn virtual_values(&self) -> u64 {
        let (mut alive, mut most) = (Vec::<&TensorInfo>::new(), 0);
        for (index, step) in self.steps.iter().enumerate() {
            alive.extend(step.outputs.iter().filter(|result| result.role == TensorRole::Virtual));
            most = alive
                .iter()
                .map(|tensor| tensor.spec.elements())
                .fold(0, u64::saturating_add)
                .max(most);
            alive.retain(|tensor| self.is_read_after(index, &tensor.name));
        }
        most
    }

    pub(crate) fn is_read_after(&self, step: usize, name: &str) -> bool {
        self.steps[step + 1..]
            .iter()
            .flat_map(|later| later.inputs.iter().flatten())
            .any(|input| input.name == name)
    }

    /// Refuses one of which this machine cannot hold so many more sets of values as f64, and one result.
    pub fn require_room(&self, trials: u64) -> Result<()> {
        let copies = |tensor: &TensorDef| {
            tensor
                .storage
                .elements()
                .saturating_mul(trials + 1 + u64::from(tensor.output.is_some()))
        };
        let scratch = self.steps.iter().map(|step| formulas::of(step).scratch_values()).max();
        let values = self
            .tensors
            .iter()
            .map(copies)
            .chain(scratch)
            .fold(self.virtual_values(), u64::saturating_add);
        let (needed, Room { bytes, limit }) =
            (values.saturating_mul(8).saturating_add(SLACK), host_memory::room());
        require!(
            needed <= bytes,
            "{} needs {} of host memory for its data and reference, and {limit} leaves {}",
            self.hints.label,
            ByteSize(needed),
            ByteSize(bytes)
        );
        Ok(())
    }
}
