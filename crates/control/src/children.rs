//! The children of this process, adopted ones among them.

use std::fs;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// Dead ones are included.
pub fn list() -> Vec<Pid> {
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let lists = lists.collect::<String>();
    lists.split_whitespace().filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

/// Kills the chosen children and waits for them. To a subreaper, that hands the next generation.
pub fn kill_all(is_chosen: impl Fn(Pid) -> bool) {
    loop {
        let mut doomed = list();
        // An unreaped child's pid cannot have been reused. One that changed its user may refuse.
        doomed.retain(|&pid| is_chosen(pid) && kill_process(pid, Signal::KILL).is_ok());
        if doomed.is_empty() {
            return;
        }
        for pid in doomed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
