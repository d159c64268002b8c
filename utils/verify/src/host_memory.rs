//! How much more memory this process may take, under every kind of limit.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The allocator reserves this much address space for each thread, beside its stack.
const PER_THREAD: u64 = 68 << 20;

/// The bytes that are left under one limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    /// What is left.
    pub bytes: u64,
    /// Such as "ulimit -v".
    pub limit: &'static str,
}

/// The tightest of the machine's memory and the limits that were set for this process.
pub fn room() -> Room {
    let bytes =
        field(Path::new("/proc/meminfo"), "MemAvailable:").map_or(u64::MAX, |kib| kib << 10);
    let machine = Room { bytes, limit: "this machine" };
    under_a_limit().map_or(machine, |room| room.min(machine))
}

/// The tightest of the limits that were set, if any was.
pub fn under_a_limit() -> Option<Room> {
    let used = |name| field(Path::new("/proc/self/status"), name).unwrap_or(0);
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
    let unstarted = (threads + 1).saturating_sub(used("Threads:"));
    let of = |resource, taken: u64, limit| {
        Some(Room { bytes: getrlimit(resource).current?.saturating_sub(taken), limit })
    };
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let rooms = [
        of(Resource::As, (used("VmSize:") << 10) + unstarted * PER_THREAD, "ulimit -v"),
        of(Resource::Data, used("VmData:") << 10, "ulimit -d"),
        in_cgroups(Path::new("/sys/fs/cgroup"), &membership),
    ];
    rooms.into_iter().flatten().min()
}

/// A job's limit may be on its own group or on any above it, in either version of cgroups.
fn in_cgroups(root: &Path, membership: &str) -> Option<Room> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, [limit, usage, cache]) = match controllers {
            "" => (root.to_owned(), ["memory.max", "memory.current", "inactive_file"]),
            _ if controllers.split(',').any(|name| name == "memory") => (
                root.join("memory"),
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            ),
            _ => return None,
        };
        let left_in = |group: &Path| {
            let folder = root.join(group);
            let number = |file| fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok();
            // The kernel drops cached files before it kills, whether they are active or not.
            let cached = [cache, &cache.replace("inactive", "active")]
                .map(|name| field(&folder.join("memory.stat"), name).unwrap_or(0));
            let used = number(usage).unwrap_or(0u64).saturating_sub(cached.iter().sum());
            number(limit).filter(|&limit| limit < 1 << 60).map(|limit| limit.saturating_sub(used))
        };
        Path::new(group).ancestors().filter_map(left_in).min()
    };
    let bytes = membership.lines().filter_map(of_line).min()?;
    Some(Room { bytes, limit: "this job's cgroup" })
}

/// The number after `name`, in a file of names and numbers.
fn field(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_own_cgroup_and_those_above_it_count() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("slurm/memory.max", "9000"),
            ("slurm/job_7/memory.max", "1000\n"),
            ("slurm/job_7/memory.current", "700\n"),
            ("slurm/job_7/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
            ("slurm/job_7/step_0/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "500\n"),
        ] {
            files::write(&root.path().join(file), text).unwrap();
        }
        let left = |membership| in_cgroups(root.path(), membership).map(|room| room.bytes);
        assert_eq!(left("0::/slurm/job_7/step_0\n"), Some(600));
        assert_eq!(left("5:cpu,cpuacct:/x\n4:memory:/job\n"), Some(500));
        assert_eq!(left("4:memory:/\n0::/\n"), None);
    }
}
