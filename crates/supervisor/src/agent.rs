//! The agent's process, and whatever it leaves behind.

use std::io::{self, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use belay_control::node::{Job, Order};
use belay_control::stream;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};

use crate::driver::{Inbox, Message};
use crate::process;

pub struct Agent {
    child: Child,
    orders: Option<Sender<Order>>,
    /// Set once the supervisor has let go of it, so that its end is no news.
    is_dropped: Arc<AtomicBool>,
}

impl Agent {
    /// Its events arrive in the inbox, and then [`Message::AgentGone`].
    pub fn spawn(job: Job, inbox: Inbox) -> io::Result<Self> {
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
            stream::send(&mut input, &(job, 0_u32))?;
            queue.iter().try_for_each(|order: Order| stream::send(&mut input, &order))
        });
        let is_dropped = Arc::new(AtomicBool::new(false));
        let is_expected = is_dropped.clone();
        thread::spawn(move || {
            while let Ok(event) = stream::receive(&mut output) {
                inbox.post(Message::Agent(event));
            }
            if !is_expected.load(Ordering::SeqCst) {
                inbox.post(Message::AgentGone);
            }
        });
        Ok(Self { child, orders: Some(orders), is_dropped })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn order(&self, order: Order) {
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
        self.is_dropped.store(true, Ordering::SeqCst);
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
        Ok(Self { strangers: process::children() })
    }

    /// Only while there is no agent. Killing one generation hands us the next.
    pub fn kill_orphans(&self) {
        loop {
            let mut orphans = process::children();
            // An unreaped child's pid cannot have been reused. One that changed its user may refuse.
            orphans.retain(|pid| {
                !self.strangers.contains(pid) && kill_process(*pid, Signal::KILL).is_ok()
            });
            if orphans.is_empty() {
                return;
            }
            for pid in orphans {
                let _ = waitpid(Some(pid), WaitOptions::empty());
            }
        }
    }
}
