//! What every format is given, and what they have found in one source.

use std::collections::HashMap;
use std::fmt::Display;

use anyhow::{Context, Result};
use common::lesson::{DType, Layout};
use common::ops::conv::Problem;
use tools::problems::Task;

use crate::case::Case;
use crate::coverage::Kernels;

const COMPLAINTS_SHOWN: usize = 20;

/// A format of text. It sees every line of one process, and picks out its own.
pub trait Format {
    fn read(&mut self, line: &Line, found: &mut Found);

    /// The text has ended.
    fn finish(&mut self, _: &mut Found) {}
}

pub struct Line<'a> {
    pub whole: &'a str,
    /// Without any prefix that is known.
    pub own: &'a str,
    pub number: u64,
}

impl Display for Line<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "line {}", self.number)
    }
}

/// What the command line says of the things that a source leaves open.
pub struct Given {
    /// A convolution with the type, layout and mode to use.
    pub base: Problem,
    pub dtype: Option<DType>,
    pub layout: Option<Layout>,
    pub batch: Option<u64>,
    pub seq_len: Option<u64>,
}

pub struct Found<'a> {
    pub given: &'a Given,
    pub cases: Vec<Case>,
    /// Convolutions whose source does not say which operation they are.
    pub without_op: Vec<Case>,
    /// Graphs and calls of which nothing can be profiled.
    pub other_graphs: u64,
    /// Whether some of it is cuDNN's log.
    pub is_log: bool,
    /// Whether it is a list of problems, and no program's output.
    pub is_typed: bool,
    /// Whether any of it took its type from the command line, or its sizes.
    pub takes_types: bool,
    pub takes_sizes: bool,
    /// How many steps each trace marks.
    pub steps: Option<Vec<u64>>,
    pub kernels: Kernels,
    pub complaints: Complaints,
    positions: HashMap<Task, usize>,
}

impl<'a> Found<'a> {
    pub fn new(given: &'a Given) -> Self {
        Found {
            given,
            cases: Vec::new(),
            without_op: Vec::new(),
            other_graphs: 0,
            is_log: false,
            is_typed: false,
            takes_types: false,
            takes_sizes: false,
            steps: None,
            kernels: Kernels::default(),
            complaints: Complaints::default(),
            positions: HashMap::new(),
        }
    }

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

    /// Adds a convolution from a list, which gives only its sizes.
    pub fn add_open(&mut self, case: Case) {
        (self.takes_types, self.is_typed) = (true, true);
        self.without_op.push(case);
    }

    pub fn complain(&mut self, place: impl Display, cause: impl Display) {
        self.complaints.add(place, cause);
    }

    pub fn batch(&mut self) -> Result<u64> {
        self.takes_sizes = true;
        self.given.batch.context("it leaves the batch open: give --batch")
    }

    pub fn seq_len(&mut self) -> Result<u64> {
        self.takes_sizes = true;
        self.given.seq_len.context("it leaves the length open: give --seq-len")
    }

    pub fn has_problems(&self) -> bool {
        !self.cases.is_empty() || !self.without_op.is_empty()
    }

    /// Whether any of it is a program's output, around which other text is to be expected.
    pub fn has_records(&self) -> bool {
        self.is_log || self.steps.is_some() || !self.positions.is_empty()
    }
}

/// Each cause once, with where it was first met and how often.
#[derive(Default)]
pub struct Complaints {
    shown: Vec<(String, String, u64)>,
    unshown: u64,
}

impl Complaints {
    pub fn add(&mut self, place: impl Display, cause: impl Display) {
        let tidy = |text: String| text.replace(char::is_control, " ").chars().take(300).collect();
        let cause: String = tidy(cause.to_string());
        match self.shown.iter().position(|(_, known, _)| *known == cause) {
            Some(at) => self.shown[at].2 += 1,
            None if self.shown.len() < COMPLAINTS_SHOWN => {
                self.shown.push((tidy(place.to_string()), cause, 1))
            }
            None => self.unshown += 1,
        }
    }

    pub fn extend(&mut self, more: Complaints) {
        self.shown.extend(more.shown);
        self.unshown += more.unshown;
    }

    pub fn lines(&self, source: &str) -> Vec<String> {
        let line = |(place, cause, count): &(String, String, u64)| match count {
            1 => format!("{source}: {place}: {cause}"),
            _ => format!("{source}: {place}, and {} more: {cause}", count - 1),
        };
        let rest = (self.unshown > 0).then(|| format!("and {} more bad lines", self.unshown));
        self.shown.iter().map(line).chain(rest).collect()
    }
}
