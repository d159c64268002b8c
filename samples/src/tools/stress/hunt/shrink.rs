//! Finding the smallest problem that still shows a failure. It works on flags, so it serves every family.

use std::collections::HashSet;

use itertools::Itertools;
use tools::problems::Task;

use super::draw::is_small;

/// A flag, and its value's items: numbers, or one word.
type Flag = (String, Vec<String>);

/// Takes each simpler problem for which `still_fails` holds. That gives `None` to end the search.
pub fn shrink(mut task: Task, mut still_fails: impl FnMut(&Task) -> Option<bool>) -> Task {
    let usual = Task { flags: String::new(), ..task.clone() }
        .read()
        .map_or(String::new(), |(usual, _)| usual.flags());
    let (usual, mut tried, mut start) = (parse(&usual), HashSet::new(), 0);
    let cost = |task: &Task| {
        let flags = parse(&task.flags);
        (
            numbers(&flags).iter().map(|(_, value)| value).sum::<u64>(),
            flags.iter().filter(|flag| !usual.contains(flag)).count(),
        )
    };
    'smaller: loop {
        let changes = simpler(&parse(&task.flags));
        // Going on from the last change that held spares asking again about those before it.
        for at in (start..changes.len()).chain(0..start.min(changes.len())) {
            let words =
                changes[at].iter().map(|(flag, items)| format!("--{flag} {}", items.join(",")));
            let Ok((problem, _)) =
                Task { flags: words.format(" ").to_string(), ..task.clone() }.read()
            else {
                continue;
            };
            let other = Task { flags: problem.flags(), ..task.clone() };
            if cost(&other) < cost(&task) && is_small(&*problem) && tried.insert(other.clone()) {
                match still_fails(&other) {
                    Some(true) => (task, start) = (other, at),
                    Some(false) => continue,
                    None => break,
                }
                continue 'smaller;
            }
        }
        return task;
    }
}

fn parse(flags: &str) -> Vec<Flag> {
    let flag = |text: &str| {
        let (name, value) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        (name.to_owned(), value.split(',').map(Into::into).collect())
    };
    flags.split("--").skip(1).map(flag).collect()
}

/// Each whole number, with its flag's and its own position.
fn numbers(flags: &[Flag]) -> Vec<((usize, usize), u64)> {
    let of_flag = |(flag, (_, items)): (usize, &Flag)| {
        items
            .iter()
            .enumerate()
            .filter_map(|(item, text)| Some(((flag, item), text.parse().ok()?)))
            .collect_vec()
    };
    flags.iter().enumerate().flat_map(of_flag).collect()
}

/// Without a flag, without the last axis, and with lower numbers. Equal ones may have to change together.
fn simpler(flags: &[Flag]) -> Vec<Vec<Flag>> {
    let changed = |change: &dyn Fn(&mut Vec<Flag>)| {
        let mut flags = flags.to_vec();
        change(&mut flags);
        flags
    };
    let mut all = (0..flags.len()).map(|at| changed(&|flags| drop(flags.remove(at)))).collect_vec();
    all.push(changed(&|flags| {
        flags.iter_mut().for_each(|(_, items)| items.truncate(1.max(items.len() - 1)))
    }));
    let numbers = numbers(flags);
    let pairs = numbers.iter().tuple_combinations().filter(|(a, b)| a.1 == b.1 && a.1 > 1);
    let groups = pairs
        .map(|(a, b)| (vec![a.0, b.0], a.1))
        .chain(numbers.iter().map(|&(at, value)| (vec![at], value)));
    for (places, value) in groups {
        let lower =
            [0, 1, 2, 8, value % 128, value / 2, value.saturating_sub(8), value.saturating_sub(1)];
        all.extend(lower.map(|lower| {
            changed(&|flags| {
                places.iter().for_each(|&(flag, item)| flags[flag].1[item] = lower.to_string())
            })
        }));
    }
    all
}
