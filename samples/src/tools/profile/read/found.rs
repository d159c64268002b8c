//! What the readers have found in one source.

use std::collections::HashMap;
use std::fmt::Display;

use anyhow::Result;
use tools::problems::Task;

use crate::case::Case;

const COMPLAINTS_SHOWN: usize = 20;

#[derive(Debug, Default)]
pub struct Found {
    pub cases: Vec<Case>,
    /// Convolutions whose source does not say which operation they are.
    pub without_op: Vec<Case>,
    /// Graphs and calls of which nothing can be profiled.
    pub other_graphs: u64,
    /// Whether some of it is cuDNN's log.
    pub is_log: bool,
    pub is_descriptors: bool,
    /// How many steps a trace marks.
    pub steps: Option<u64>,
    /// Each cause once, with where it was first met and how often.
    complaints: Vec<(String, String, u64)>,
    unshown: u64,
    positions: HashMap<Task, usize>,
}

impl Found {
    /// Counts a problem with its repeats, or keeps what is wrong at `place`.
    pub fn add(&mut self, place: impl Display, case: Result<Case>) {
        let case = match case {
            Ok(case) => case,
            Err(cause) => return self.complain(place, format!("{cause:#}")),
        };
        let position = *self.positions.entry(case.task.clone()).or_insert(self.cases.len());
        match self.cases.get_mut(position) {
            Some(known) => known.absorb(&case),
            None => self.cases.push(case),
        }
    }

    pub fn complain(&mut self, place: impl Display, cause: impl Display) {
        let cause: String =
            cause.to_string().replace(char::is_control, " ").chars().take(300).collect();
        match self.complaints.iter().position(|(_, known, _)| *known == cause) {
            Some(at) => self.complaints[at].2 += 1,
            None if self.complaints.len() < COMPLAINTS_SHOWN => {
                self.complaints.push((place.to_string(), cause, 1))
            }
            None => self.unshown += 1,
        }
    }

    pub fn complaints(&self, source: &str) -> Vec<String> {
        let line = |(place, cause, count): &(String, String, u64)| match count {
            1 => format!("{source}: {place}: {cause}"),
            _ => format!("{source}: {place}, and {} more: {cause}", count - 1),
        };
        let rest = (self.unshown > 0).then(|| format!("and {} more bad lines", self.unshown));
        self.complaints.iter().map(line).chain(rest).collect()
    }

    pub fn has_problems(&self) -> bool {
        !self.cases.is_empty() || !self.without_op.is_empty()
    }
}
