//! Reading problems from a stream of lines, in either notation.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use common::ops::conv::Problem;
use common::{Invalid, require};

use crate::case::Case;
use crate::{api_log, benchdnn};

const MAX_LINE_BYTES: u64 = 16 << 20;
const COMPLAINTS_SHOWN: usize = 20;

#[derive(Debug, Default)]
pub struct Input {
    pub cases: Vec<Case>,
    pub is_log: bool,
    /// A log's graphs that hold no convolution.
    pub other_graphs: u64,
    /// The first bad lines, each with its number and cause.
    pub complaints: Vec<String>,
    bad_lines: usize,
}

/// Reads to the end. A bad descriptor is an error; a log's bad graph is only listed in `complaints`.
pub fn read(source: &str, bytes: impl Read, base: &Problem) -> Result<Input> {
    let (mut lines, mut line) = (BufReader::new(files::decode(bytes)), Vec::new());
    let (mut input, mut positions) = (Input::default(), HashMap::new());
    for number in 1u64.. {
        line.clear();
        let length = lines
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .map_err(|cause| Invalid(format!("{source}: {cause}")))?;
        require!((length as u64) < MAX_LINE_BYTES, "{source}: line {number} is longer than 16 MiB");
        if length == 0 {
            break;
        }
        // Some editors end a line with a lone carriage return.
        for line in String::from_utf8_lossy(&line).split('\r') {
            if !input.is_log && api_log::is_log_line(line) {
                // What came before was the logged program's own output.
                input = Input { is_log: true, ..Input::default() };
            }
            let outcome = match input.is_log {
                true => input.add_graph(line, &mut positions),
                false => benchdnn::parse(line, base)
                    .map(|case| input.cases.extend(case))
                    .map_err(Into::into),
            };
            if let Err(cause) = outcome {
                input.bad_lines += 1;
                input.complaints.extend(
                    (input.bad_lines <= COMPLAINTS_SHOWN)
                        .then(|| format!("{source}: line {number}: {cause:#}")),
                );
            }
        }
    }
    let unshown = input.bad_lines.saturating_sub(COMPLAINTS_SHOWN);
    input.complaints.extend((unshown > 0).then(|| format!("and {unshown} more bad lines")));
    require!(
        input.complaints.is_empty() || (input.is_log && !input.cases.is_empty()),
        "{}",
        input.complaints.join("\n")
    );
    require!(
        !input.cases.is_empty(),
        "{source} holds no convolution{}",
        if input.is_log { "; record it with CUDNN_LOGLEVEL_DBG=3" } else { "" }
    );
    Ok(input)
}

impl Input {
    pub fn of(case: Case) -> Input {
        Input { cases: vec![case], ..Input::default() }
    }

    /// Both inputs. A problem that two logs have is counted in one case.
    pub fn and(mut self, other: Input) -> Input {
        let earlier = self.cases.len();
        for case in other.cases {
            let is_it = |old: &&mut Case| {
                other.is_log && old.name.is_empty() && old.problem == case.problem
            };
            match self.cases[..earlier].iter_mut().find(is_it) {
                Some(old) => old.count += case.count,
                None => self.cases.push(case),
            }
        }
        self.complaints.extend(other.complaints);
        Input {
            is_log: self.is_log || other.is_log,
            other_graphs: self.other_graphs + other.other_graphs,
            ..self
        }
    }

    fn add_graph(&mut self, line: &str, positions: &mut HashMap<String, usize>) -> Result<()> {
        let Some(problems) = api_log::convolutions(line).transpose()? else { return Ok(()) };
        self.other_graphs += u64::from(problems.is_empty());
        for problem in problems {
            let position = *positions.entry(problem.to_string()).or_insert(self.cases.len());
            match self.cases.get_mut(position) {
                Some(case) => case.count += 1,
                None => self.cases.push(Case { problem, name: String::new(), count: 1 }),
            }
        }
        Ok(())
    }
}
