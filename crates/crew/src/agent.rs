//! The agent's process, and whatever it leaves behind.

use std::io::{self, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use belay_control::node::{Event, Job, Order};
use belay_control::{NodeId, children, stream};
use rustix::process::{Pid, getpgid, getpgrp, getpid, set_child_subreaper};

pub struct Agent {
    child: Child,
    orders: Option<Sender<Arc<Order>>>,
}

impl Agent {
    /// `tell` gets each of its events, and `None` once it has gone.
    pub fn spawn(
        job: Job,
        node: NodeId,
        tell: impl Fn(Option<Event>) + Send + 'static,
    ) -> io::Result<Self> {
        // Once the file has been replaced, only /proc still leads to the build that is running.
        let program = env::current_exe().ok().filter(|path| path.exists());
        let mut child = Command::new(program.unwrap_or_else(|| PathBuf::from("/proc/self/exe")))
            .arg("agent")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Ctrl-C must reach the supervisor alone, or it would look like ranks dying.
            .process_group(0)
            .spawn()?;
        let mut input = child.stdin.take().expect("it was piped");
        let mut output =
            BufReader::with_capacity(1 << 16, child.stdout.take().expect("it was piped"));
        let (orders, queue) = mpsc::channel();
        // A failed write means that the agent has gone, which the other thread reports.
        thread::spawn(move || {
            stream::send(&mut input, &(job, node))?;
            queue.iter().try_for_each(|order: Arc<Order>| stream::send(&mut input, &order))
        });
        thread::spawn(move || {
            while let Ok(event) = stream::receive(&mut output) {
                tell(Some(event));
            }
            tell(None);
        });
        Ok(Self { child, orders: Some(orders) })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn order(&self, order: Arc<Order>) {
        self.orders.as_ref().map(|orders| orders.send(order));
    }

    /// Closes the agent's input, which tells it to clean up and exit.
    pub fn dismiss(&mut self) {
        self.orders = None;
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}

/// Inherits the processes of an agent that dies.
pub struct Reaper {
    /// Children from before `exec`, such as the `tee` of `exec belay run ... > >(tee log)`.
    strangers: Vec<Pid>,
}

impl Reaper {
    pub fn install() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { strangers: children::list() })
    }

    /// Only while there is no agent. The job's processes are never in this process's own group.
    pub fn kill_orphans(&self) {
        children::kill_all(|pid| {
            !self.strangers.contains(&pid) && getpgid(Some(pid)) != Ok(getpgrp())
        });
    }
}
