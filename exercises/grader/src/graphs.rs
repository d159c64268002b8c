//! Grading a graph: its tensors, then its values, and then whether cuDNN has a plan for it.

use cudnn::{GraphBuilder, Heuristic, Mask, Op, PlanFilter, Step, TensorInfo, TensorRole};
use itertools::Itertools;
use verify::{Checker, Computation, Hints, Source, Trial};

use crate::{Failure, h100};

macro_rules! expect {
    ($condition:expr, $($difference:tt)+) => {
        if !$condition {
            return Err(Failure::Wrong(format!($($difference)+)));
        }
    };
}

fn in_memory(graph: &GraphBuilder) -> impl Iterator<Item = &TensorInfo> {
    graph.tensors().iter().filter(|it| matches!(it.role, TensorRole::Input | TensorRole::Output))
}

/// An operation, with the settings that an exercise may get wrong.
fn describe(Step { op, inputs, .. }: &Step) -> String {
    let tokens = |at: usize| inputs[at].as_ref().map_or(0, |tensor| tensor.spec.dims()[2]);
    match op {
        Op::Convolution { pad, stride, dilation, .. } => format!(
            "{op} with the padding {pad:?}, the stride {stride:?} and the dilation {dilation:?}"
        ),
        Op::Attention(options) => {
            let seen = match options.mask {
                Mask::None => tokens(1),
                Mask::Causal => 1,
                Mask::BottomRight => (tokens(1) + 1).saturating_sub(tokens(0)),
            };
            format!(
                "attention, whose mask lets the first query see {seen} of the {} keys",
                tokens(1)
            )
        }
        Op::Norm(kind) => format!("a norm of the kind {kind:?}"),
        _ => op.to_string(),
    }
}

fn compare_tensors(
    answer: &GraphBuilder,
    model: &GraphBuilder,
    strided: Option<&str>,
) -> Result<(), Failure> {
    let [ours, theirs] = [answer, model].map(|graph| {
        in_memory(graph)
            .map(|it| format!("the {:?} {}", it.role, it.name).to_lowercase())
            .sorted()
            .join(", ")
    });
    expect!(ours == theirs, "Your graph has {ours}. The task needs {theirs}.");
    let [ours, theirs] = [answer, model].map(|graph| in_memory(graph).sorted_by_key(|it| &it.name));
    for (ours, TensorInfo { name, role, spec: right, .. }) in
        ours.zip(theirs).sorted_by_key(|(_, it)| it.uid)
    {
        let ours = &ours.spec;
        let [is, needs] =
            [ours, right].map(|it| format!("{} in {}", it.dims().iter().join("×"), it.dtype()));
        // An input's sizes may be the answer, so they are not given away.
        let is_input = *role == TensorRole::Input && ours.dtype() == right.dtype();
        expect!(is == needs || !is_input, "Your {name} is {is}, and the task needs other sizes.");
        expect!(is == needs, "Your {name} is {is}, and the task needs {needs}.");
        let axes = (0..right.dims().len()).sorted_by_key(|&axis| right.strides()[axis]);
        for axis in axes.filter(|&axis| strided == Some(name) && right.dims()[axis] > 1) {
            let index =
                Vec::from_iter((0..right.dims().len()).map(|other| u8::from(other == axis)));
            let [is, needs] = [ours, right].map(|it| it.strides()[axis]);
            expect!(
                is == needs,
                "Your strides put {name}{index:?} at element {is} of its memory. In the task it lies at element {needs}."
            );
        }
    }
    Ok(())
}

fn compare_values(answer: &GraphBuilder, model: &GraphBuilder) -> Result<(), Failure> {
    let computation = |graph| Computation::new(std::slice::from_ref(graph), Hints::default());
    let checker = Checker::new(computation(model)?, Source::default());
    let right = checker.given()?;
    let ours = Trial::new(computation(answer)?, right.inputs.clone());
    for TensorInfo { name, spec, .. } in in_memory(model).filter(|it| it.role == TensorRole::Output)
    {
        let (ours, right) = (ours.expected(name)?, right.expected(name)?);
        let is_right =
            |at: &usize| (ours[*at] - right[*at]).abs() <= 1e-6 * (1.0 + right[*at].abs());
        let wrong = (0..right.len()).filter(|at| !is_right(at)).collect_vec();
        let Some(&first) = wrong.first() else { continue };
        let mut indices = spec.dims().iter().map(|&size| 0..size).multi_cartesian_product();
        return Err(Failure::Wrong(format!(
            "{name} has the right sizes, but on random inputs {} of its {} values are wrong. {name}{:?} is {:.4}, and should be {:.4}.\nYour graph has: {}.",
            wrong.len(),
            right.len(),
            indices.nth(first).unwrap_or_default(),
            ours[first],
            right[first],
            answer.steps()?.iter().map(describe).join("; "),
        )));
    }
    Ok(())
}

pub fn grade(
    answer: &GraphBuilder,
    model: &GraphBuilder,
    strided: Option<&str>,
) -> Result<String, Failure> {
    answer.mistake().cloned().map_or(Ok(()), Err)?;
    let has_output = in_memory(answer).any(|tensor| tensor.role == TensorRole::Output);
    expect!(has_output, "Your graph has no output. `graph.output(\"name\", result)` makes one.");
    answer.validate()?;
    compare_tensors(answer, model, strided)?;
    compare_values(answer, model)?;
    println!("Your graph computes the right values.");
    let graph = answer.build(&h100()?)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let candidates = PlanFilter::new().without_compiling_for_profiles().build_first(&configs);
    let plan = candidates
        .first_accepted()
        .ok_or_else(|| Failure::Wrong(format!("But {}", candidates.why_none(&graph))))?;
    Ok(format!(
        "cuDNN could run it on an H100, with the kernels of its engine {}.",
        plan.tag.engine
    ))
}

#[cfg(test)]
mod tests {
    use cudnn::{DataType, Graph, Layout, Pointwise, TensorSpec};

    use super::*;

    #[test]
    fn another_way_to_the_same_values_is_right_and_other_values_are_located() {
        let graph = |mode, count| {
            let mut graph = Graph::builder();
            let x =
                graph.tensor("x", TensorSpec::new(DataType::F32, &[2, 9], Layout::ChannelsFirst));
            let y = (0..count).fold(x, |y, _| graph.pointwise(mode, &[y]));
            graph.output("y", y).clone()
        };
        let model = graph(Pointwise::Relu, 1);
        assert!(compare_values(&graph(Pointwise::Relu, 2), &model).is_ok());
        let verdict = compare_values(&graph(Pointwise::Sigmoid, 1), &model);
        assert!(
            matches!(verdict, Err(Failure::Wrong(text)) if text.contains("18 of its 18 values are wrong. y[0, 0]"))
        );
    }
}
