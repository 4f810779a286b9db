//! A real cluster on one machine: `login` and `n1`, `n2`, ... with sshd and, if wanted, Slurm.
//!
//! Each host has its own network, processes, control groups, `/dev/shm` and [`LOCAL_DISK`]. Other
//! files are shared, and stay reachable from a host that is cut off. The switch is in a namespace of
//! its own, so nothing leaves the cluster. Everything ends with the test, even one that is killed.
//!
//! ```ignore
//! let Some(mut cluster) = Cluster::with_ssh(3) else { return };
//! let job = cluster.site().run(program).flags(["--hosts", "n1:1,n2:1,n3:1"]).ranks(3).start();
//! cluster.crash("n2");
//! ```

mod cgroup;
mod configuration;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

pub use self::cgroup::Cgroup;
use super::{PATIENCE, Site, installed, mpi, poll, skip};

/// A directory that each host has for itself, and loses in a crash.
pub const LOCAL_DISK: &str = "/run/local";
const USER: &str = "scientist";
const USER_ID: u32 = super::site::NOBODY;
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Cluster {
    running: BTreeMap<String, Host>,
    switch: Child,
    /// The login host first.
    names: Vec<String>,
    state: TempDir,
}

struct Host {
    unshare: Child,
    /// Its process 1, as seen from here.
    init: String,
    cgroup: Cgroup,
}

impl Cluster {
    /// `None` if the test is to be skipped.
    pub fn with_ssh(nodes: usize) -> Option<Self> {
        Self::start(nodes, None)
    }

    /// `changes` are lines of `slurm.conf`. By default each node claims four processors, and a
    /// job's memory is confined; with a `NodeName` line its cores are too.
    pub fn with_slurm(nodes: usize, changes: &[&str]) -> Option<Self> {
        let cluster = installed("sbatch").then(|| Self::start(nodes, Some(changes)))??;
        let site = cluster.site();
        let idle = || site.output(site.command("sinfo").args(["-hNpall", "-tidle", "-o%T"]));
        let is_ready = || (idle().stdout == "idle\n".repeat(nodes)).then_some(());
        assert!(poll(PATIENCE, is_ready).is_some(), "Slurm did not start\n{}", cluster.logs());
        Some(cluster)
    }

    fn start(nodes: usize, slurm: Option<&[&str]>) -> Option<Self> {
        let has_tools = Path::new("/usr/sbin/sshd").exists() && installed("ip");
        if !(rustix::process::geteuid().is_root() && Cgroup::is_available() && has_tools) {
            skip("a test cluster needs root, sshd, and control groups of version 1");
            return None;
        }
        let state = TempDir::with_prefix("belay-cluster-").expect("there is a temporary directory");
        let names: Vec<_> = ["login".to_owned()]
            .into_iter()
            .chain((1..=nodes).map(|it| format!("n{it}")))
            .collect();
        configuration::write_common(state.path(), &names);
        slurm.inspect(|changes| configuration::write_slurm(state.path(), nodes, changes));
        let mut switch = Command::new("unshare");
        switch.args([
            "--net",
            "sh",
            "-c",
            "ip link add switch up type bridge && echo up && read _",
        ]);
        let mut switch = spawn_piped(&mut switch);
        assert_eq!(read_line(&mut switch), "up");
        let mut cluster = Self { running: BTreeMap::new(), switch, names: names.clone(), state };
        names.iter().for_each(|host| cluster.boot(host));
        Some(cluster)
    }

    /// A place whose commands run on the login host as an ordinary user, with `belay` on the `PATH`.
    pub fn site(&self) -> Site {
        self.on("login", &Site::unprivileged())
    }

    /// The same place, with its commands running on `host`.
    pub fn on(&self, host: &str, site: &Site) -> Site {
        let (work, root, state) =
            (site.path(""), site.root().display(), self.state.path().display());
        let as_user = [
            "setpriv".to_owned(),
            format!("--reuid={USER_ID}"),
            format!("--regid={USER_ID}"),
            "--clear-groups".to_owned(),
            "env".to_owned(),
            format!("--chdir={}", work.display()),
            format!("HOME={state}/home"),
            format!("USER={USER}"),
            format!("PATH={root}:{SYSTEM_PATH}"),
        ];
        site.entered_by(self.entry(host).into_iter().chain(as_user).collect())
    }

    /// Runs a shell command as root, and gives its output.
    #[track_caller]
    pub fn administer(&self, host: &str, script: &str) -> String {
        let entry = self.entry(host);
        run(Command::new(&entry[0]).args(&entry[1..]).args(["sh", "-c", script]))
    }

    fn entry(&self, host: &str) -> Vec<String> {
        let Host { init, cgroup, .. } = &self.running[host];
        let namespaces = [
            "nsenter", "--target", init, "--net", "--uts", "--mount", "--ipc", "--pid", "--cgroup",
        ];
        cgroup.entry().into_iter().chain(namespaces.map(String::from)).collect()
    }

    /// All that runs on the host is in it.
    pub fn cgroup(&self, host: &str) -> &Cgroup {
        &self.running[host].cgroup
    }

    /// Starts a host that has crashed.
    pub fn boot(&mut self, host: &str) {
        let index = self.names.iter().position(|name| name == host).expect("it is a host");
        let cluster = self.state.path().file_name().expect("it has a name").display();
        let cgroup = Cgroup::new(&format!("{cluster}-{host}"));
        let entry = cgroup.entry();
        let mut unshare = Command::new(&entry[0]);
        unshare.args(&entry[1..]).env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
        unshare.args([
            "unshare",
            "--net",
            "--uts",
            "--mount",
            "--ipc",
            "--pid",
            "--cgroup",
            "--kill-child",
        ]);
        unshare
            .args(["bash", "-c", include_str!("boot.sh"), "boot"])
            .arg(self.state.path())
            .arg(host);
        let mut unshare = spawn_piped(unshare.args(mpi::directories()));
        let init = read_line(&mut unshare).trim_start_matches("booting ").to_owned();
        // The hardware address outlasts a crash, or the others' ARP caches would hide the host.
        self.on_switch(&format!(
            "link add {host} up master switch type veth \
             peer name eth0 address 02:00:00:00:00:{index:02x} netns {init}"
        ));
        let plug = format!(
            "ip address add {}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            address(index)
        );
        run(Command::new("nsenter").args(["--target", &init, "--net", "sh", "-ec", &plug]));
        writeln!(unshare.stdin.as_ref().expect("it is piped")).expect("it is waiting");
        assert_eq!(read_line(&mut unshare), "up", "{}", self.logs());
        self.running.insert(host.to_owned(), Host { unshare, init, cgroup });
    }

    /// A power cut: the others hear nothing more from it, not even a reset.
    pub fn crash(&mut self, host: &str) {
        self.on_switch(&format!("link delete {host}"));
        self.running.remove(host).expect("it is running");
    }

    /// The host runs on, and still reaches the shared files.
    pub fn cut_off(&self, host: &str) {
        self.on_switch(&format!("link set {host} nomaster"));
    }

    pub fn reconnect(&self, host: &str) {
        self.on_switch(&format!("link set {host} master switch"));
    }

    /// Joins two hosts directly. Each gets an interface called `name`, which is down.
    pub fn add_cable(&self, hosts: [&str; 2], name: &str) {
        let [near, far] = hosts.map(|host| &self.running[host].init);
        self.on_switch(&format!("link add {name} netns {near} type veth peer {name} netns {far}"));
    }

    fn on_switch(&self, words: &str) {
        let target = self.switch.id().to_string();
        run(Command::new("nsenter")
            .args(["--target", &target, "--net", "ip"])
            .args(words.split_whitespace()));
    }

    /// The ends of the daemons' logs, for a failed test.
    pub fn logs(&self) -> String {
        run(Command::new("sh").args(["-c", "tail -n 25 log/*"]).current_dir(self.state.path()))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.unshare.stdin = None;
        poll(PATIENCE, || {
            self.cgroup.thaw();
            self.unshare.try_wait().ok()?
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.logs());
        }
        self.running.values_mut().for_each(|host| host.unshare.stdin = None);
        self.running.clear();
        let _ = self.switch.wait();
    }
}

fn address(host: usize) -> String {
    format!("10.66.0.{}", host + 1)
}

fn spawn_piped(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("util-linux is installed")
}

/// The child says nothing more until it is told something, so no buffered bytes are lost.
fn read_line(child: &mut Child) -> String {
    let lines = BufReader::new(child.stdout.as_mut().expect("it is piped")).lines();
    lines.map_while(Result::ok).next().unwrap_or_default()
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
