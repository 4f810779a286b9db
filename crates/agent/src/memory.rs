//! How much memory the job could still take, on the node and within its cgroups.

use std::fs;
use std::path::Path;

use belay_imager::proc::bytes_field;

/// A hierarchy's mount point, and its names for the limit, the use, and cache that is easy to drop.
const VERSION_1: [&str; 4] = [
    "/sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file ",
];
const VERSION_2: [&str; 4] = ["/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "];

/// Version 1 has a number above this in place of `max`.
const NO_LIMIT: u64 = 1 << 62;

pub fn available_bytes() -> u64 {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let on_node = bytes_field(&read("/proc/meminfo"), "MemAvailable").unwrap_or(0);
    let memberships = read("/proc/self/cgroup");
    let in_cgroups = memberships.lines().filter_map(|line| {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let names = match controllers {
            "" => VERSION_2,
            _ if controllers.split(',').any(|name| name == "memory") => VERSION_1,
            _ => return None,
        };
        room_in_cgroup(Path::new(names[0]), group, names)
    });
    in_cgroups.fold(on_node, u64::min)
}

/// The least room in `group` and the groups above it; `None` if none has a limit.
fn room_in_cgroup(mount: &Path, group: &str, [_, limit, usage, cache]: [&str; 4]) -> Option<u64> {
    let room = |group: &Path| {
        let read = |name| fs::read_to_string(mount.join(group).join(name)).ok();
        let number = |name| read(name)?.trim().parse::<u64>().ok();
        let limit = number(limit).filter(|&limit| limit < NO_LIMIT)?;
        let cache =
            read("memory.stat")?.lines().find_map(|line| line.strip_prefix(cache)?.parse().ok());
        Some(limit.saturating_sub(number(usage)?.saturating_sub(cache.unwrap_or(0))))
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(room).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_limit_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (group, limit) in [("job", "1000\n"), ("job/step", "max\n")] {
            let directory = mount.path().join(group);
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("memory.max"), limit).unwrap();
            fs::write(directory.join("memory.current"), "700\n").unwrap();
            fs::write(directory.join("memory.stat"), "anon 500\ninactive_file 100\n").unwrap();
        }
        assert_eq!(room_in_cgroup(mount.path(), "/job/step", VERSION_2), Some(400));
        assert_eq!(room_in_cgroup(mount.path(), "/other", VERSION_2), None);
    }
}
