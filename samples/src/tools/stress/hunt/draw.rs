//! The hunt's problems. Each follows from the seed and its number alone.

use common::ops::problem::{AnyProblem, Work};
use serde::{Deserialize, Serialize};
use tools::problems::Dice;
use tools::problems::Entry;
use tools::problems::Task;
use verify::Fill;

use crate::sweep::Engine;

/// A problem with its inputs, and which of its plans to check.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    #[serde(flatten)]
    pub task: Task,
    pub fill: Fill,
    pub only: Option<Engine>,
}

/// Whether its reference and its comparisons take the host only milliseconds.
pub fn is_small(problem: &dyn AnyProblem) -> bool {
    problem.computation().is_ok_and(|computation| computation.elements() <= 400_000)
        && !matches!(problem.work(), Work::Flops(3e8..))
}

/// The first family has the most engines by far, and gets half of the problems.
pub fn problem(families: &[Entry], fill: Fill, seed: u64, number: u64) -> Probe {
    let mut dice = Dice::new(seed, number);
    let index = if dice.one_in(2) { 0 } else { dice.between(1, families.len().max(2) as u64 - 1) };
    let family = &families[index as usize % families.len()];
    let fill = if fill == Fill::Normal && dice.one_in(5) { Fill::Extreme } else { fill };
    loop {
        let drawn = (family.parse)(&(family.random)(&mut dice));
        if let Some((problem, _)) = drawn.ok().filter(|(problem, _)| is_small(&**problem)) {
            return Probe {
                task: Task { family: family.name.into(), flags: problem.flags() },
                fill,
                only: None,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use tools::problems::FAMILIES;

    use super::*;

    #[test]
    fn a_seed_fixes_varied_problems_that_read_back() {
        let drawn = |seed| {
            (0..300).map(|number| problem(FAMILIES, Fill::Normal, seed, number)).collect_vec()
        };
        let problems = drawn(1);
        assert!(problems == drawn(1) && problems != drawn(2));
        assert_eq!(
            problems.iter().map(|probe| &probe.task.family).unique().count(),
            FAMILIES.len()
        );
        assert!(problems.iter().map(|probe| &probe.task).all_unique());
        for Probe { task, .. } in &problems {
            assert_eq!(task.read().unwrap().0.flags(), task.flags);
        }
        for edge in ["--post-pad", "--dilation", "--input 1,", "--ragged"] {
            assert!(problems.iter().any(|probe| probe.task.flags.contains(edge)), "{edge}");
        }
    }
}
