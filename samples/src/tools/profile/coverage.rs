//! How much of a trace's kernel time its problems account for, and where the rest went.

use std::collections::HashMap;

use common::run::kernel_names::brief;
use itertools::Itertools;
use serde::Serialize;

use crate::case::Case;

const NAMED: usize = 8;

#[derive(Default)]
pub struct Kernels {
    pub total_us: f64,
    /// By their names, and those of the operators that launched them.
    left_out: HashMap<[String; 2], (u64, f64)>,
}

/// A kernel that no problem accounts for.
#[derive(Serialize)]
pub struct LeftOut<'a> {
    kernel: &'a str,
    operator: &'a str,
    count: u64,
    recorded_us: f64,
    share: f64,
}

impl Kernels {
    pub fn leave_out(&mut self, kernel: &str, operator: &str, micros: f64) {
        self.add([brief(kernel.trim_start_matches("void ")), operator.into()], (1, micros));
    }

    fn add(&mut self, names: [String; 2], (count, micros): (u64, f64)) {
        let sums = self.left_out.entry(names).or_default();
        *sums = (sums.0 + count, sums.1 + micros);
    }

    pub fn absorb(&mut self, other: Kernels) {
        self.total_us += other.total_us;
        other.left_out.into_iter().for_each(|(names, sums)| self.add(names, sums));
    }

    /// From 0 to 1, if any kernel was recorded.
    pub fn coverage(&self, cases: &[Case]) -> Option<f64> {
        let own = cases.iter().map(|case| case.recorded_us.unwrap_or(0.0) - case.origin.shared_us);
        (self.total_us > 0.0).then(|| (own.fold(0.0, |sum, us| sum + us) / self.total_us).min(1.0))
    }

    pub fn largest(&self) -> Vec<LeftOut<'_>> {
        let all = self.left_out.iter().sorted_by(|a, b| b.1.1.total_cmp(&a.1.1).then(a.0.cmp(b.0)));
        all.take(NAMED)
            .map(|([kernel, operator], &(count, recorded_us))| LeftOut {
                kernel,
                operator,
                count,
                recorded_us,
                share: recorded_us / self.total_us,
            })
            .collect()
    }

    /// The lines that a report starts with.
    pub fn account(&self, cases: &[Case]) -> Vec<String> {
        let Some(coverage) = self.coverage(cases) else { return Vec::new() };
        let first = format!(
            "coverage {:.1}% of the trace's {:.0} µs of kernels are in these problems{}",
            100.0 * coverage,
            self.total_us,
            if coverage < 0.5 {
                ". Most of its time is elsewhere, and this report cannot speak for that"
            } else {
                ""
            }
        );
        let line = |LeftOut { kernel, operator, count, share, .. }| {
            let from =
                if operator.is_empty() { String::new() } else { format!(", from {operator}") };
            format!("left out {:4.1}% {kernel} ×{count}{from}", 100.0 * share)
                .replace(char::is_control, " ")
        };
        [first].into_iter().chain(self.largest().into_iter().map(line)).collect()
    }
}
