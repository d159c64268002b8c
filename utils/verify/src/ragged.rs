//! Ragged tensors, whose offsets and memory follow from attention's lengths.

use cudnn::{GraphBuilder, Op, Result, Step, TensorInfo};

use crate::draw::{Draw, Draws};
use crate::formulas::ports;
use crate::storage::Moved;
use crate::tensor::TensorDef;

/// Puts each sequence of this graph's ragged tensors straight after the one before.
pub fn place(graph: &GraphBuilder, tensors: &mut Vec<TensorDef>) -> Result<()> {
    for Step { inputs, outputs, .. } in
        graph.steps()?.iter().filter(|step| matches!(step.op, Op::Attention(_)))
    {
        let of_inputs =
            [(ports::Q, 0), (ports::K, 1), (ports::V, 1), (ports::O, 0), (ports::D_O, 0)];
        let of_inputs = of_inputs
            .into_iter()
            .filter_map(|(port, side)| Some((inputs.get(port)?.as_ref()?, side)));
        let of_outputs = outputs.iter().zip([0, 1, 1]);
        for (tensor, side) in of_inputs.chain(of_outputs) {
            if let (Some(uid), Some(lengths)) = (tensor.offsets(), &inputs[ports::LENGTHS + side]) {
                place_one(tensor, lengths, &graph.tensors()[uid as usize - 1], tensors)?;
            }
        }
    }
    Ok(())
}

fn place_one(
    ragged: &TensorInfo,
    lengths: &TensorInfo,
    offsets: &TensorInfo,
    tensors: &mut Vec<TensorDef>,
) -> Result<()> {
    let draws = tensors
        .iter()
        .find(|tensor| tensor.name == lengths.name)
        .and_then(|tensor| tensor.input.clone());
    let Some(Draws { usual: Draw::Given(lengths), .. }) = draws else {
        return Err(cudnn::Error::Invalid(format!(
            "{} is ragged, so its lengths must be given",
            ragged.name
        )));
    };
    let (dims, strides) = (ragged.spec.dims(), ragged.spec.strides());
    let is_by_token = [1, 3].iter().all(|&axis| (dims[axis] - 1) * strides[axis] < strides[2]);
    require!(
        is_by_token,
        "{} is ragged, so the heads of each token must lie together",
        ragged.name
    );
    let (span, mut end) = (crate::layout::span(&ragged.spec), 0);
    let moved = |(sequence, length): (usize, &f64)| {
        let (first, size) =
            (sequence * strides[0] as usize, *length as usize * strides[2] as usize);
        end += size;
        (first..span.min(first + size), end - size)
    };
    let moves: Vec<Moved> =
        lengths.iter().cycle().take(dims[0] as usize).enumerate().map(moved).collect();
    let starts = Some(Draws::given(
        moves.iter().map(|(_, start)| *start).chain([end]).map(|start| start as f64),
    ));
    match tensors.iter().find(|tensor| tensor.name == offsets.name) {
        Some(shared) => {
            require!(
                shared.input == starts,
                "{} cannot be the offsets of {} and of the others too",
                offsets.name,
                ragged.name
            );
        }
        None => {
            let (name, storage) = (offsets.name.clone(), offsets.spec.clone().into());
            tensors.push(TensorDef { name, storage, input: starts, output: None, updates: None });
        }
    }
    if let Some(tensor) = tensors.iter_mut().find(|tensor| tensor.name == ragged.name) {
        tensor.storage = tensor.storage.clone().moved(move || moves.clone());
    }
    Ok(())
}
