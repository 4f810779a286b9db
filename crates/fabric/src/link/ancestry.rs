//! Lets peers copy to and from this process under Yama.
//!
//! With `kernel.yama.ptrace_scope` at 1 a process may reach only its descendants, and those that
//! have named it or one of its ancestors. A process can name just one, so it names the nearest
//! ancestor that it shares with all the peers it has admitted: the agent, or `mpirun`.

use std::iter::successors;

use rustix::fs::{Mode, OFlags};
use rustix::process::{PTracer, Pid, set_ptracer};

use super::process::own_pid;

#[derive(Default)]
pub struct Tracer {
    named: Option<u32>,
}

impl Tracer {
    pub fn admit(&mut self, peer: u32) {
        let Some(ancestor) = common_ancestor(self.named.unwrap_or_else(own_pid), peer) else {
            return;
        };
        self.named = Some(ancestor);
        if let Some(pid) = Pid::from_raw(ancestor.cast_signed()) {
            // Without Yama this fails, and is not needed.
            let _ = set_ptracer(PTracer::ProcessID(pid));
        }
    }
}

/// Never process 1, which would admit everybody.
fn common_ancestor(first: u32, second: u32) -> Option<u32> {
    let line = |pid| successors(Some(pid), |pid| parent(*pid)).take_while(|pid| *pid > 1);
    let others: Vec<u32> = line(second).collect();
    line(first).find(|pid| others.contains(pid))
}

fn parent(pid: u32) -> Option<u32> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open(format!("/proc/{pid}/stat"), flags, Mode::empty()).ok()?;
    let mut text = [0; 256];
    let length = rustix::io::read(&file, &mut text).ok()?;
    // The command's name comes first, and may hold any character.
    let fields = text[..length].rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn siblings_meet_at_their_parent() {
        let start = || Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let children = [start(), start()];
        assert_eq!(common_ancestor(children[0].id(), children[1].id()), Some(own_pid()));
        assert_eq!(common_ancestor(own_pid(), 1), None);
        for mut child in children {
            child.wait().unwrap();
        }
    }
}
