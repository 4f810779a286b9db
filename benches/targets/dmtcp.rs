//! Drives DMTCP, the peer for checkpoints.
//!
//! Its coordinator listens on every address, so all of it runs under a shell in a network
//! namespace of its own, which has only a loopback interface.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use crate::harness::{Job, Site, poll};

/// The settings that lose least time. The default, gzip, takes many times as long.
#[derive(Clone, Copy)]
pub enum Setting {
    Uncompressed,
    /// A forked child writes the image.
    Forked,
}

impl Setting {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uncompressed => "--no-gzip",
            Self::Forked => "--no-gzip, forked",
        }
    }
}

pub struct Dmtcp {
    pub shell: Job,
    input: ChildStdin,
    commands: Cell<u32>,
}

impl Dmtcp {
    pub fn start(programs: &Path, setting: Setting) -> Self {
        assert!(programs.join("dmtcp_launch").exists(), "no DMTCP in {}", programs.display());
        let site = Site::new();
        let path =
            format!("{}:{}:/usr/sbin", programs.display(), env::var("PATH").expect("a PATH"));
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-e"]).stdin(Stdio::piped());
        command.env("PATH", path).env("DMTCP_TMPDIR", site.root()).env("DMTCP_GZIP", "0");
        if let Setting::Forked = setting {
            command.env("DMTCP_FORKED_CHECKPOINT", "1");
        }
        // DMTCP's restart hangs if several processes have inherited a pipe from outside.
        // SAFETY: one system call, which touches no memory.
        unsafe {
            command.pre_exec(|| {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
                Ok(())
            });
        }
        let mut shell = site.spawn(&mut command);
        let dmtcp = Self { input: shell.stdin(), shell, commands: Cell::new(0) };
        dmtcp.execute("ip link set lo up; dmtcp_coordinator --daemon --quiet >&2;");
        dmtcp
    }

    /// Returns when the shell has run the commands, which end in `;` or `&`.
    fn execute(&self, commands: &str) {
        self.commands.update(|count| count + 1);
        let receipt = format!("command {} done", self.commands.get());
        writeln!(&self.input, "{commands} echo {receipt} >&2").expect("the shell is there");
        self.shell.wait_for_output(&receipt);
    }

    pub fn launch(&self, program: &Path, arguments: &[String]) {
        let (program, arguments) = (program.display(), arguments.join(" "));
        self.execute(&format!("dmtcp_launch --join-coordinator '{program}' {arguments} &"));
    }

    /// Returns once the images are written, which a forked checkpoint does not wait for.
    pub fn checkpoint(&self) {
        self.execute("dmtcp_command --bcheckpoint >&2;");
        let written = || {
            let names = fs::read_dir(self.shell.site.path("")).ok()?.flatten();
            let kinds: Vec<_> =
                names.filter_map(|it| Some(it.path().extension()?.to_owned())).collect();
            (kinds.contains(&"dmtcp".into()) && !kinds.contains(&"temp".into())).then_some(())
        };
        self.shell.wait_for("DMTCP's images", written);
    }

    pub fn kill_and_restart(&self) {
        self.execute("dmtcp_command --kill >&2; wait; dmtcp_restart --join-coordinator *.dmtcp &");
    }

    /// Whether a small program that prints all the time still does so after some checkpoints.
    pub fn survives_checkpoints(&self) -> bool {
        const AMPLE: Duration = Duration::from_secs(3);
        (0..3).all(|_| {
            self.execute("timeout 3 dmtcp_command --bcheckpoint >&2 || true;");
            let wanted = self.shell.stdout().lines().count() + 20;
            poll(AMPLE, || (self.shell.stdout().lines().count() > wanted).then_some(())).is_some()
        })
    }
}
