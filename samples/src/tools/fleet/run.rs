//! What `run_fleet.sh` does: the smoke test on each of a Slurm's nodes, and then the summary.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use common::device::finding::Finding;
use common::report::output;
use common::run::flags;
use common::{Invalid, child, require};
use itertools::Itertools;

use crate::judge::{Limits, judge};
use crate::slurm::{Cluster, Request};
use crate::summary::Summary;
use crate::{hostlist, launch, node};

/// Run the smoke test on Slurm nodes, each through an srun of its own, and name the odd ones.
#[derive(Parser)]
#[command(
    name = "run_fleet.sh",
    args_override_self = true,
    override_usage = "run_fleet.sh [OPTIONS] [SRUN'S OPTIONS] [-- CUDNN_SMOKE'S OPTIONS]",
    after_help = "Any other option goes to srun. It exits 1 if a node is odd, 2 for a bad argument and 3 without Slurm.

Examples:
  run_fleet.sh -p gpu -w 'gpu[001-200]' --report-dir accept -- --expect-gpus 8 --level full
  run_fleet.sh -p gpu --report-dir accept --retry -- --expect-gpus 8 --level full"
)]
struct Args {
    /// The nodes, such as gpu[001-200], or a file of them [default: those of this allocation, or else of the partition, or else all]
    #[arg(short = 'w', long, value_name = "LIST")]
    nodelist: Option<String>,
    /// Leave these out. It may be repeated
    #[arg(short = 'x', long, value_name = "LIST")]
    exclude: Vec<String>,
    /// Take only the first N
    #[arg(short = 'N', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// The partition [default: each node's own]
    #[arg(short, long, value_name = "NAME")]
    partition: Option<String>,
    /// A folder that every node can write [default: fleet-DATE-TIME]
    #[arg(long, value_name = "DIR")]
    report_dir: Option<PathBuf>,
    /// Take only the nodes that did not pass in that folder
    #[arg(long, requires = "report_dir")]
    retry: bool,
    /// How long to wait for a node to be free
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    start_limit: u32,
    /// How long a node may take, its wait included
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = flags::time_limit)]
    node_limit: Duration,
    #[command(flatten)]
    limits: Limits,
    /// Prebuilt binaries, at a path that every node has
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// `words` are the script that starts a node's smoke test, and then what the user typed.
pub fn run(words: &[OsString]) -> Result<Summary> {
    let (script, typed) = words.split_first().ok_or(Invalid("--run is for run_fleet.sh".into()))?;
    let (before, for_smoke) =
        typed.split_at(typed.iter().position(|word| word == "--").unwrap_or(typed.len()));
    let (ours, options) = sort(before);
    if ours.iter().any(|word| word == "--json") {
        output::keep_stdout_for_json();
    }
    let args = Args::from_arg_matches(&common::run::entry::matches(Args::command(), ours)?)?;
    let (for_smoke, bin_dir) =
        (for_smoke.get(1..).unwrap_or_default(), std::env::current_exe()?.with_file_name(""));
    let bin_dir = std::path::absolute(args.bin_dir.as_ref().unwrap_or(&bin_dir))?;
    // A mistake in the smoke test's options is better found here than on every node.
    let mut list = Command::new(bin_dir.join("cudnn_smoke"));
    let listed = child::run(list.arg("--list").args(for_smoke), Duration::from_secs(60));
    let listed = listed.map_err(|cause| files::Error::new(&bin_dir.join("cudnn_smoke"), cause))?;
    require!(
        listed.ending.code() == Some(0),
        "{}",
        listed.stderr.trim().trim_start_matches("invalid: ")
    );

    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let dated = format!("fleet-{}", now.replace(['-', ':', 'Z'], "").replace('T', "-"));
    let folder = std::path::absolute(args.report_dir.clone().unwrap_or(dated.into()))?;
    let partition = args.partition.clone().or_else(|| variable("SLURM_PARTITION"));
    let request =
        Request { partition, start_limit: args.start_limit, node_limit: args.node_limit, options };
    let (nodes, cluster) = choose(&args, &request, &folder)?;
    let hosts = prepare(&folder, &nodes)?;

    output::aside(format_args!(
        "Nodes to test: {}. Reports and logs go to {}",
        nodes.len(),
        folder.display()
    ));
    launch::run_all(&nodes, &folder.join("logs"), args.node_limit, |node| {
        let mut srun = launch::tied_command("srun")?;
        cluster.ask_for(node, &request, &mut srun);
        srun.arg(script)
            .arg("--bin-dir")
            .arg(&bin_dir)
            .args(for_smoke)
            .arg("--report-dir")
            .arg(&folder);
        Ok(srun)
    })?;
    output::aside("");
    judge(&folder, &hosts, &args.limits, Some(&folder.join("fleet.html"))).inspect(Summary::print)
}

/// Our own options, after a name for the parser, and srun's.
fn sort(words: &[OsString]) -> (Vec<OsString>, Vec<OsString>) {
    let (mut command, mut words) = (Args::command(), words.iter().cloned());
    let (mut ours, mut theirs) = (vec![command.get_name().into()], Vec::new());
    command.build();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy().into_owned();
        let found = command.get_arguments().find_map(|option| {
            let long =
                option.get_long().and_then(|name| text.strip_prefix("--")?.strip_prefix(name));
            let short =
                option.get_short().and_then(|letter| text.strip_prefix('-')?.strip_prefix(letter));
            let rest = long.filter(|rest| rest.is_empty() || rest.starts_with('=')).or(short)?;
            Some(rest.is_empty() && option.get_action().takes_values())
        });
        match found {
            Some(has_value) => {
                ours.extend([word].into_iter().chain(has_value.then(|| words.next()).flatten()))
            }
            None => theirs.push(word),
        }
    }
    (ours, theirs)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The names in a list, or in the file that it names.
fn names(flag: &str, list: &str) -> Result<Vec<String>> {
    let is_file = list.contains('/') || Path::new(list).is_file();
    let names = if is_file {
        hostlist::read(list.as_ref())?
    } else {
        hostlist::expand(list).map_err(|Invalid(cause)| Invalid(format!("{flag}: {cause}")))?
    };
    for name in &names {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        require!(is_plain && !name.starts_with(['.', '-']), "{flag}: {name:?} is no node's name");
    }
    Ok(names)
}

fn choose(args: &Args, request: &Request, folder: &Path) -> Result<(Vec<String>, Cluster)> {
    let (hosts_file, allocated) = (folder.join("hosts.txt"), variable("SLURM_JOB_NODELIST"));
    require!(
        !args.retry || hosts_file.is_file(),
        "--retry needs the --report-dir of an earlier run"
    );
    let earlier = args.retry.then(|| hosts_file.to_string_lossy().into_owned());
    let named = args
        .nodelist
        .clone()
        .or(earlier)
        .or(allocated)
        .map(|list| names("--nodelist", &list))
        .transpose()?;
    let excluded: Vec<String> =
        args.exclude.iter().map(|list| names("--exclude", list)).flatten_ok().try_collect()?;

    let path = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&path).any(|folder| folder.join("srun").is_file()) {
        let fix = "Run this where Slurm's commands are. docs/fleet.md shows other ways to reach the nodes.";
        return Err(Finding::error("slurm_missing", "there is no srun", fix).into());
    }
    let cluster = match Cluster::ask() {
        Err(cause) if named.is_none() => {
            return Err(Finding::error(
                "slurm_missing",
                format!("sinfo failed: {cause}"),
                "Name the nodes with --nodelist.",
            )
            .into());
        }
        cluster => cluster.unwrap_or_default(),
    };
    let mut nodes = named.unwrap_or_else(|| cluster.nodes(request.partition.as_deref()));
    let known: HashSet<String> = cluster.nodes(None).into_iter().chain(nodes.clone()).collect();
    let stray = excluded.iter().find(|name| !known.contains(*name));
    require!(stray.is_none(), "--exclude: Slurm has no node {}", stray.iter().join(""));

    let mut left_out: HashSet<String> = excluded.into_iter().collect();
    if args.retry {
        let earlier = hostlist::read(&hosts_file)?;
        let unpassed: HashSet<String> =
            judge(folder, &earlier, &args.limits, None)?.unpassed().into_iter().collect();
        left_out.extend(earlier.into_iter().filter(|host| !unpassed.contains(host)));
    }
    nodes.retain(|node| !left_out.contains(node));
    nodes.sort_by_cached_key(|node| hostlist::order(node));
    nodes.truncate(args.nodes.map_or(usize::MAX, |count| count as usize));
    require!(args.retry || !nodes.is_empty(), "no node was chosen");
    Ok((nodes, cluster))
}

/// Adds the nodes to the folder's list, and returns all of that. Their old reports go to the logs,
/// because one would stand for a node that never starts.
fn prepare(folder: &Path, nodes: &[String]) -> Result<Vec<String>> {
    let (logs, list) = (folder.join("logs"), folder.join("hosts.txt"));
    fs::create_dir_all(&logs).map_err(|cause| files::Error::new(&logs, cause))?;
    let text = if list.exists() { files::read_text(&list)? } else { String::new() };
    let listed = hostlist::expand(&text).map_err(|cause| files::Error::new(&list, cause))?;
    let known: HashSet<&String> = listed.iter().collect();
    let new = nodes.iter().filter(|node| !known.contains(node)).cloned().collect_vec();
    let lines = text.lines().chain(new.iter().map(String::as_str));
    files::write(&list, lines.map(|line| format!("{line}\n")).join(""))?;

    let again: HashSet<String> = nodes.iter().map(|node| node.to_lowercase()).collect();
    for report in node::files_in(folder)?
        .iter()
        .filter(|file| again.contains(&node::host_of(file).to_lowercase()))
    {
        let name = report.file_name().unwrap_or_default().display().to_string();
        let mut places = (1u64..).map(|number| logs.join(format!("{name}.{number}")));
        let free = places.find(|place| !place.exists()).unwrap_or_default();
        fs::rename(report, free).map_err(|cause| files::Error::new(report, cause))?;
    }
    Ok([listed, new].concat())
}
