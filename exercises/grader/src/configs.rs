//! Grading a choice among the configs that the real cuDNN lists.

use cudnn::{Conv, DataType, EngineConfig, Graph, Heuristic, Layout, TensorSpec, defects};
use itertools::Itertools;

use crate::{Failure, h100};

type Keep = fn(&EngineConfig) -> bool;

fn describe(config: &EngineConfig, by_defect: bool) -> String {
    let notes = config.notes().names();
    let about = match defects::matching(config.graph(), config.tag()).filter(|_| by_defect) {
        Some(found) => format!("has the defect {}", found.defect.id),
        None if by_defect => "has no known defect".into(),
        None if notes.is_empty() => "has no notes".into(),
        None => format!("has the notes {}", notes.join(", ")),
    };
    format!("  {}, of engine {}, {about}", config.tag(), config.tag().engine)
}

pub fn grade(answer: Keep, model: Keep, by_defect: bool) -> Result<String, Failure> {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F32, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[8, 32, 56, 56]));
    let dy = graph.tensor("dy", spec(&[8, 64, 28, 28]));
    let conv = Conv::new(2).pad_unevenly(&[0, 0], &[1, 1]).stride(&[2, 2]);
    let dw = graph.conv_wgrad(x, dy, conv, &[64, 32, 3, 3]);
    let configs =
        graph.output("dw", dw).build(&h100()?)?.heuristics(&[Heuristic::A, Heuristic::Fallback])?;

    for (is_kept, mistake) in
        [(true, "You keep these, which must go"), (false, "You drop these, which are fine")]
    {
        let wrong = configs.iter().filter(|it| answer(it) == is_kept && model(it) != is_kept);
        let wrong = wrong.map(|config| describe(config, by_defect)).join("\n");
        if !wrong.is_empty() {
            return Err(Failure::Wrong(format!(
                "cuDNN lists {} configs. {mistake}:\n{wrong}",
                configs.len()
            )));
        }
    }
    let kept = configs.iter().filter(|config| answer(config)).count();
    Ok(format!(
        "Of the {} configs that cuDNN lists for an H100, you keep the right {kept}.",
        configs.len()
    ))
}
