//! Finding wrong plans with no reference, by what the other engines compute from the same inputs.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::trial::{self, Input, Output, POISON, Trial};
use crate::{DataType, Error, Graph, Result, TensorInfo, VariantPack};

/// Plans whose results agree, with the first one's.
struct Party {
    outputs: Vec<Output>,
    members: Vec<usize>,
}

/// The positions of the packs whose results are those of most engines of their graph.
///
/// A plan that writes outside its outputs, or declines to execute, has no vote.
pub(crate) fn majority(packs: &[VariantPack]) -> Result<Vec<usize>> {
    let by_graph = (0..packs.len()).into_group_map_by(|&at| packs[at].plan().graph().key());
    let sound = by_graph.into_values().map(|voters| majority_among(packs, voters));
    Ok(sound.flatten_ok().collect::<Result<Vec<_>>>()?.into_iter().sorted().collect())
}

fn majority_among(packs: &[VariantPack], mut voters: Vec<usize>) -> Result<Vec<usize>> {
    let (first, is_rough) = (&packs[voters[0]], |at: usize| packs[at].plan().notes().is_rough());
    let graph = first.plan().graph();
    let trial = Trial::new(graph, |tensor| match first.binding(tensor.uid) {
        Some(binding) if !is_data(graph, tensor) => Input::Given(binding.clone()),
        _ => Input::Repeating(trial::signs(tensor)),
    })?;
    // Where attention's sequences end, one engine may write zeros and another nothing.
    let blank = if graph.source().attentions.is_empty() { POISON } else { 0 };

    // A precise plan is the better one to stand for its party.
    voters.sort_by_key(|&at| is_rough(at));
    let mut parties: Vec<Party> = Vec::new();
    for at in voters {
        let mut outputs = match trial.run(packs[at].plan(), packs[at].workspace(), blank) {
            Ok(outcome) if !outcome.wrote_outside => outcome.outputs,
            Err(error) if !error.is_not_supported() => return Err(error),
            _ => continue,
        };
        outputs.retain(|output| is_comparable(graph, &output.tensor));
        let agrees = |party: &&mut Party| {
            party
                .outputs
                .iter()
                .zip(&outputs)
                .all(|(theirs, ours)| agree(theirs, ours, is_rough(at)))
        };
        match parties.iter_mut().find(agrees) {
            Some(party) => party.members.push(at),
            None => parties.push(Party { outputs, members: vec![at] }),
        }
    }
    let engine = |&at: &usize| packs[at].plan().tag().engine;
    winner(parties, engine).map_err(|tied| {
        let tags = tied.iter().map(|&at| packs[at].plan().tag()).join(" and ");
        Error::Disagreement(format!(
            "{tags} compute different results from the same inputs, and no other plan settles which is right"
        ))
    })
}

/// The members of the strongest party, or one member of each of those that tie.
fn winner(
    mut parties: Vec<Party>,
    engine: impl Fn(&usize) -> u32,
) -> Result<Vec<usize>, Vec<usize>> {
    // Engines that share a fault can be many, but what they leave unwritten is never right.
    parties.retain(|party| party.outputs.iter().all(|output| output.unwritten() == 0));
    let strength = |party: &Party| party.members.iter().map(&engine).collect::<BTreeSet<_>>().len();
    match &parties.iter().max_set_by_key(|party| strength(party))[..] {
        [] => Ok(Vec::new()),
        [only] => Ok(only.members.clone()),
        tied => Err(tied.iter().map(|party| party.members[0]).collect()),
    }
}

/// Whether any values will do in an input. Indices, seeds and scalars stay the caller's.
fn is_data(graph: &Graph, tensor: &TensorInfo) -> bool {
    let dtype = tensor.spec.dtype();
    let is_factor = || graph.source().factors().any(|factor| factor.uid == tensor.uid);
    tensor.role != crate::TensorRole::Scalar
        && (dtype.is_wide_float() || (dtype.holds_numbers() && is_factor()))
}

/// Engines may draw other random numbers, break a maximum's ties otherwise, and use attention's f32
/// tensors as they like where a row is padding.
fn is_comparable(graph: &Graph, output: &TensorInfo) -> bool {
    let (tag, dtype) = (graph.tag(), output.spec.dtype());
    let is_index = tag.contains("ResampleFwd") && dtype == DataType::I8;
    let is_statistic = !graph.source().attentions.is_empty() && dtype == DataType::F32;
    !tag.contains("Rng") && !is_index && !is_statistic
}

/// Whether two results differ by no more than rounding could. A wrong element is off by its own size.
fn agree(theirs: &Output, ours: &Output, is_rough: bool) -> bool {
    if theirs.bytes == ours.bytes {
        return true;
    }
    let finite = theirs.values().filter(|value| value.is_finite());
    let (squares, count) = finite.fold((0.0, 0.0), |(sum, count), v| (sum + v * v, count + 1.0));
    let spacing = if ours.tensor.spec.dtype().is_wide_float() { 0.0 } else { 1.0 };
    let typical = (squares / f64::max(count, 1.0)).sqrt().max(spacing);
    let is_coarse = is_rough || ours.tensor.spec.dtype().bytes() == 1;
    let (of_each, of_all) = if is_coarse { (1.0, 0.25) } else { (0.125, 1.0 / 32.0) };
    let mut squared_error = 0.0;
    let each_agrees = theirs.values().zip(ours.values()).all(|(a, b)| {
        if !(a.is_finite() && b.is_finite()) {
            return a == b || (a.is_nan() && b.is_nan());
        }
        squared_error += (a - b) * (a - b);
        (a - b).abs() <= of_each * (a.abs() + typical)
    });
    each_agrees && squared_error <= (of_all * typical).powi(2) * count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layout, TensorSpec};

    fn output(values: &[f64]) -> Output {
        let mut graph = Graph::builder();
        graph.tensor(
            "y",
            TensorSpec::new(DataType::F32, &[values.len() as u64], Layout::ChannelsFirst),
        );
        let bytes =
            |&value: &f64| if value.is_nan() { [POISON; 4] } else { (value as f32).to_le_bytes() };
        Output {
            tensor: graph.tensors()[0].clone(),
            bytes: values.iter().flat_map(bytes).collect(),
        }
    }

    #[test]
    fn rounding_agrees_and_one_wrong_element_does_not() {
        let right = (0..1000).map(|at| f64::from(at % 41 - 20)).collect_vec();
        let agrees = |change: &dyn Fn(usize, f64) -> f64, is_rough| {
            let changed = right.iter().enumerate().map(|(at, &value)| change(at, value));
            agree(&output(&right), &output(&changed.collect_vec()), is_rough)
        };
        assert!(agrees(&|_, value| value * 1.01, false));
        assert!(!agrees(&|_, value| value * 1.1, false) && agrees(&|_, value| value * 1.1, true));
        assert!(!agrees(&|at, value| if at == 7 { 0.0 } else { value }, false));
        assert!(!agrees(&|at, value| if at == 7 { f64::NAN } else { value }, true));
        assert!(
            !agrees(&|_, _| 0.0, true) && !agree(&output(&[1e-3; 9]), &output(&[0.0; 9]), true)
        );
    }

    #[test]
    fn engines_vote_once_each_and_what_is_unwritten_never_wins() {
        let vote = |parties: &[(f64, &[usize])]| {
            let party = |(value, members): &(f64, &[usize])| Party {
                outputs: vec![output(&[*value])],
                members: members.to_vec(),
            };
            winner(parties.iter().map(party).collect(), |at| *at as u32 / 10)
        };
        assert_eq!(vote(&[(1.0, &[10, 11, 12]), (2.0, &[20, 30])]), Ok(vec![20, 30]));
        assert_eq!(vote(&[(f64::NAN, &[10, 20, 30]), (2.0, &[40])]), Ok(vec![40]));
        assert_eq!(vote(&[(f64::NAN, &[10])]), Ok(Vec::new()));
        assert_eq!(vote(&[(1.0, &[10, 11]), (2.0, &[20])]), Err(vec![10, 20]));
    }
}
