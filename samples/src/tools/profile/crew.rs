//! How many workers there are, and starting them.
//!
//! NVRTC hardly uses more than two cores in one process, so each worker compiles for a problem of its own.

use anyhow::Result;
use rayon::prelude::*;
use tools::worker::{Answer, Worker};

use crate::case::Case;
use crate::question::Question;

/// More would only wait for their turn on the GPU.
const MOST: u64 = 12;
/// About what a waiting worker takes of the GPU.
const CONTEXT: u64 = 512 << 20;
/// The same on the host, with a compiler at work and a problem's inputs drawn.
const ON_HOST: u64 = 2 << 30;

/// At least one worker. Where there are more, each has opened the GPU, which would disturb a timing.
pub fn gather(
    cases: &[Case],
    jobs: Option<u8>,
    new: impl Fn() -> Result<Worker>,
) -> Result<Vec<Worker>> {
    let mut first = new()?;
    if cases.len() == 1 || jobs == Some(1) {
        return Ok(vec![first]);
    }
    let Some(free @ 1..) = room(&mut first) else { return Ok(vec![first]) };
    let bytes = |case: &Case| Some(case.task.problem().ok()?.computation().ok()?.bytes());
    let largest = cases.iter().filter_map(bytes).max().unwrap_or(0);
    let cores = rayon::current_num_threads() as u64;
    let usual = || fitting(cores, verify::host_memory::room().bytes, free, largest);
    let count = (jobs.map_or_else(usual, u64::from) as usize).min(cases.len());

    let others = (1..count).map(|_| new()).collect::<Result<Vec<_>>>()?;
    // A child ends with the thread that started it, and rayon's threads stay.
    let opened = others.into_par_iter().filter_map(|mut worker| room(&mut worker).map(|_| worker));
    Ok([first].into_iter().chain(opened.collect::<Vec<_>>()).collect())
}

/// Starts a worker if need be. Whatever keeps it from answering is reported with its next problem.
pub fn room(worker: &mut Worker) -> Option<u64> {
    match worker.ask(&Question::Room, drop) {
        Ok((Answer::Finished(free), _)) => Some(free),
        _ => None,
    }
}

/// A problem needs many times its tensors' bytes for references and workspaces, and gets them first.
fn fitting(cores: u64, on_host: u64, on_gpu: u64, largest: u64) -> u64 {
    let spare = |free: u64| free.saturating_sub(largest.saturating_mul(16));
    let limits = [cores * 3 / 4, spare(on_host) / ON_HOST, spare(on_gpu) / 8 / CONTEXT];
    limits.into_iter().fold(MOST, u64::min).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_cores_little_memory_or_a_large_problem_leave_fewer_workers() {
        let count = |cores, gib: [u64; 3]| fitting(cores, gib[0] << 30, gib[1] << 30, gib[2] << 30);
        assert_eq!([count(64, [128, 80, 0]), count(4, [128, 80, 0])], [12, 3]);
        assert_eq!([count(64, [4, 80, 0]), count(64, [128, 16, 0])], [2, 4]);
        assert_eq!([count(64, [128, 80, 5]), count(1, [128, 80, 0])], [1, 1]);
    }
}
