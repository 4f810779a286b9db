//! A test host's control groups, of version 1, below those of the test itself.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{PATIENCE, poll};

const CONTROLLERS: [&str; 6] = ["cpu", "cpuacct", "cpuset", "devices", "freezer", "memory"];
/// Short, so that a throttled host is evenly slow.
const PERIOD_US: u32 = 10_000;

pub struct Cgroup {
    directories: Vec<PathBuf>,
}

impl Cgroup {
    pub fn is_available() -> bool {
        CONTROLLERS.iter().all(|controller| own(controller).is_some_and(|it| it.exists()))
    }

    pub fn new(name: &str) -> Self {
        let make = |controller| {
            let parent = own(controller).expect("it is available");
            let directory = parent.join(name);
            fs::create_dir(&directory).expect("root may make groups");
            // A new cpuset is empty, and so admits nobody.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(all) = fs::read(parent.join(file)) {
                    fs::write(directory.join(file), all).expect("a child may have as much");
                }
            }
            directory
        };
        Self { directories: CONTROLLERS.map(make).into() }
    }

    /// The words before a command that is to run in the group.
    pub fn entry(&self) -> Vec<String> {
        let join =
            r#"while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@""#;
        let directories = self.directories.iter().map(|it| it.display().to_string());
        ["sh", "-c", join, "sh"]
            .map(String::from)
            .into_iter()
            .chain(directories)
            .chain(["--".into()])
            .collect()
    }

    fn file(&self, name: &str) -> PathBuf {
        let controller = CONTROLLERS.iter().position(|it| name.split('.').next() == Some(it));
        self.directories[controller.expect("it is one of ours")].join(name)
    }

    pub fn set(&self, name: &str, value: impl ToString) {
        fs::write(self.file(name), value.to_string()).unwrap_or_else(|it| panic!("{name}: {it}"));
    }

    pub fn get(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Allows this many hundredths of a core.
    pub fn throttle(&self, percent: u32) {
        self.set("cpu.cfs_period_us", PERIOD_US);
        self.set("cpu.cfs_quota_us", PERIOD_US / 100 * percent);
    }

    /// Frozen processes do not even die. Slurm freezes those of a suspended job.
    pub fn thaw(&self) {
        let thaw = |directory: &Path| drop(fs::write(directory.join("freezer.state"), "THAWED"));
        innermost_first(self.file("freezer.state").parent().expect("it is in the group"), &thaw);
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for directory in &self.directories {
            poll(PATIENCE, || {
                innermost_first(directory, &|group| drop(fs::remove_dir(group)));
                (!directory.exists()).then_some(())
            });
        }
    }
}

fn own(controller: &str) -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = memberships.lines().find_map(|line| line.split_once(&format!(":{controller}:")))?.1;
    Some(format!("/sys/fs/cgroup/{controller}{path}").into())
}

fn innermost_first(directory: &Path, visit: &dyn Fn(&Path)) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            innermost_first(&entry.path(), visit);
        }
    }
    visit(directory);
}
