//! What Slurm says of its nodes, and the `srun` that gets one of them whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use common::child;
use itertools::Itertools;

use crate::hostlist;

/// An allocation exports these for steps that span it. A step on one node must not inherit them.
const OF_THE_WHOLE_JOB: [&str; 12] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_EXCLUSIVE",
    "SLURM_EXACT",
];

#[derive(Debug)]
struct Partition {
    name: String,
    is_default: bool,
    /// Its longest job.
    minutes: u64,
}

/// Each node's partitions, in the order that `sinfo` lists the nodes.
#[derive(Debug, Default)]
pub struct Cluster {
    nodes: Vec<String>,
    partitions: HashMap<String, Vec<Partition>>,
    /// How many a run can have on each node.
    gpus: HashMap<String, u32>,
}

/// What the caller asks of every `srun`.
pub struct Request {
    pub partition: Option<String>,
    pub start_limit: u32,
    pub node_limit: Duration,
    /// Options that are srun's own.
    pub options: Vec<OsString>,
}

/// The job that this process is part of.
fn allocation() -> Option<OsString> {
    std::env::var_os("SLURM_JOB_ID").filter(|id| !id.is_empty())
}

/// An error has what the command said.
fn output_of(command: &mut Command) -> Result<String, String> {
    let finished =
        child::run(command, Duration::from_secs(120)).map_err(|error| error.to_string())?;
    match finished.ending.code() {
        Some(0) => Ok(finished.stdout),
        _ => Err(format!("it {}: {}", finished.ending, finished.stderr.trim())),
    }
}

impl Cluster {
    pub fn ask() -> Result<Cluster, String> {
        let mut sinfo = Command::new("sinfo");
        sinfo.args(["--noheader", "--Node", "--all", "--format=%N %P %l %G"]);
        let mut cluster = Cluster::read(&output_of(sinfo.env_remove("SINFO_PARTITION"))?);
        if let Some(job) = allocation() {
            let details =
                output_of(Command::new("scontrol").args(["--details", "show", "job"]).arg(job));
            cluster.gpus =
                details.iter().flat_map(|text| text.lines()).filter_map(held).flatten().collect();
        }
        Ok(cluster)
    }

    fn read(listing: &str) -> Cluster {
        let mut cluster = Cluster::default();
        for (node, name, limit, resources) in
            listing.lines().filter_map(|line| line.split_whitespace().collect_tuple())
        {
            let (is_default, minutes) = (name.ends_with('*'), minutes(limit).unwrap_or(u64::MAX));
            cluster.gpus.insert(node.to_owned(), gpus(resources));
            let known = cluster.partitions.entry(node.to_owned()).or_default();
            cluster.nodes.extend(known.is_empty().then(|| node.to_owned()));
            known.push(Partition { name: name.trim_end_matches('*').into(), is_default, minutes });
        }
        cluster
    }

    /// All nodes, or those in one of these partitions.
    pub fn nodes(&self, partitions: Option<&str>) -> Vec<String> {
        let is_wanted =
            |node: &&String| partitions.is_none() || !self.through(node, partitions).is_empty();
        self.nodes.iter().filter(is_wanted).cloned().collect()
    }

    /// The partitions to reach a node through: those named, or else the default, or else any of its own.
    fn through(&self, node: &str, named: Option<&str>) -> Vec<&Partition> {
        let all = self.partitions.get(node).into_iter().flatten();
        let has_default = all.clone().any(|partition| partition.is_default);
        let is_way = |partition: &&Partition| match named {
            Some(names) => names.split(',').any(|name| name == partition.name),
            None => partition.is_default || !has_default,
        };
        all.filter(is_way).collect()
    }

    /// Adds to `srun` all that comes before the program that it starts.
    pub fn ask_for(&self, node: &str, request: &Request, srun: &mut Command) {
        srun.args(["--job-name=cudnn-smoke", "--quit-on-interrupt", "--cpu-bind=none"]);
        srun.arg(format!("--immediate={}", request.start_limit));
        OF_THE_WHOLE_JOB.iter().for_each(|name| _ = srun.env_remove(name));
        let mut options = request.options.iter().collect_vec();
        if allocation().is_some() {
            // On a step this means only as many cores as tasks.
            options.retain(|option| *option != "--exclusive");
            srun.args(["--whole", "--ntasks=1"]);
        } else {
            let ways = self.through(node, request.partition.as_deref());
            let own = (!ways.is_empty()).then(|| ways.iter().map(|way| &way.name).join(","));
            srun.args(
                own.or(request.partition.clone()).map(|names| format!("--partition={names}")),
            );
            // A partition's default time may be shorter than the run, and it refuses more than its longest.
            let wanted = request.node_limit.as_secs().div_ceil(60).max(1);
            let minutes =
                ways.iter().map(|way| way.minutes).max().map_or(wanted, |most| most.min(wanted));
            // It runs one task anyway, and would give a task that was asked for only one core.
            srun.arg("--exclusive").arg(format!("--time={minutes}"));
        }
        // A step would else ask for as many as the whole job has, and a job would get none.
        let names_gpus = options.iter().any(|option| {
            ["--gres", "--gpus", "-G"].iter().any(|flag| option.to_string_lossy().starts_with(flag))
        });
        let gpus = self.gpus.get(node).filter(|&&count| count > 0 && !names_gpus);
        srun.args(gpus.map(|count| format!("--gres=gpu:{count}")));
        srun.args(options).arg("--nodes=1").arg(format!("--nodelist={node}"));
    }
}

/// The GPUs that a job holds on each of the nodes in a line such as `Nodes=n[1-2] Mem=0 GRES=gpu:2(IDX:0-1)`.
fn held(line: &str) -> Option<impl Iterator<Item = (String, u32)>> {
    let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
    let (nodes, count) = (hostlist::expand(field("Nodes=")?).ok()?, gpus(field("GRES=")?));
    Some(nodes.into_iter().map(move |node| (node, count)))
}

/// The GPUs among generic resources such as `gpu:h100:8(S:0-1),nic:2`.
fn gpus(resources: &str) -> u32 {
    let kinds = resources.split(',').filter(|kind| kind.starts_with("gpu:"));
    kinds.filter_map(|kind| kind.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok()).sum()
}

/// The whole minutes in `[days-][hours:]minutes:seconds`.
fn minutes(time: &str) -> Option<u64> {
    let parts = time.rsplit([':', '-']).skip(1).zip([1, 60, 1440]);
    let total: u64 = parts
        .map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit))
        .sum::<Option<_>>()?;
    (total > 0).then_some(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_times_are_read_in_every_form() {
        let times = ["5:00", "2:30:00", "1-02:00:00", "infinite", "n/a"].map(minutes);
        assert_eq!(times, [Some(5), Some(150), Some(1560), None, None]);
        assert_eq!(["(null)", "gpu:8", "gpu:a:2(S:0,1),gpu:b:4(S:1),nic:2"].map(gpus), [0, 8, 6]);
    }
}
