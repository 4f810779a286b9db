//! The processor time that control groups allow. The standard library rounds it to whole processors.

use std::fs;
use std::path::Path;

use procfs::process::Process;

/// In processors; none if there is no limit, or none that can be seen.
pub fn processors() -> Option<f64> {
    let process = Process::myself().ok()?;
    let mounts = process.mountinfo().ok()?;
    let limits = process.cgroups().ok()?.into_iter().filter_map(|group| {
        let is_unified = group.hierarchy == 0;
        if !is_unified && !group.controllers.iter().any(|name| name == "cpu") {
            return None;
        }
        mounts.iter().find_map(|mount| {
            let fits = match is_unified {
                true => mount.fs_type == "cgroup2",
                false => mount.fs_type == "cgroup" && mount.super_options.contains_key("cpu"),
            };
            let inner = Path::new(&group.pathname).strip_prefix(&mount.root).ok();
            tightest(&mount.mount_point, inner.filter(|_| fits)?)
        })
    });
    limits.reduce(f64::min)
}

/// A group is also held to the limits of those above it.
fn tightest(mount: &Path, group: &Path) -> Option<f64> {
    group.ancestors().filter_map(|group| limit(&mount.join(group))).reduce(f64::min)
}

fn limit(group: &Path) -> Option<f64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let text = read("cpu.max").or_else(|| {
        Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?))
    })?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u32>().ok().map(f64::from));
    Some(numbers.next()?? / numbers.next()??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_of_either_version_counts() {
        let mount = tempfile::tempdir().unwrap();
        fs::create_dir_all(mount.path().join("job/step")).unwrap();
        let write = |name, text| fs::write(mount.path().join(name), text).unwrap();
        let found = || tightest(mount.path(), Path::new("job/step"));
        write("cpu.max", "max 100000\n");
        write("job/cpu.cfs_period_us", "100000\n");
        write("job/cpu.cfs_quota_us", "-1\n");
        assert_eq!(found(), None);
        write("job/step/cpu.max", "150000 100000\n");
        assert_eq!(found(), Some(1.5));
        write("job/cpu.cfs_quota_us", "50000\n");
        assert_eq!(found(), Some(0.5));
    }
}
