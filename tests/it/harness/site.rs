//! A temporary place for one job: its working directory, job directory and captured output.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Job, Launch, Outcome, PATIENCE, Process, Status, process};

/// Inherited by all that is started at a site, so that strays can be told from strangers.
const MARKER: &str = "BELAY_TEST_SITE";
pub(super) const NOBODY: u32 = 65534;

/// Clones share the place. When the last one goes, so do its processes and files.
#[derive(Clone)]
pub struct Site(Arc<Place>, Entry);

/// The words before each command that take it into a test cluster, if there is one.
type Entry = Vec<String>;

struct Place {
    root: TempDir,
    belay: PathBuf,
    user: Option<u32>,
}

impl Site {
    pub fn new() -> Self {
        Self::for_user(None)
    }

    /// Commands run as `nobody` if the tests run as root. [`Site::import`] what they need.
    pub fn unprivileged() -> Self {
        Self::for_user(rustix::process::geteuid().is_root().then_some(NOBODY))
    }

    fn for_user(user: Option<u32>) -> Self {
        let root = TempDir::with_prefix("belay-test-").expect("there is a temporary directory");
        let work = root.path().join("work");
        fs::create_dir(&work).expect("the site is writable");
        let mut belay = PathBuf::from(env!("CARGO_BIN_EXE_belay"));
        if user.is_some() {
            for directory in [root.path(), &work] {
                std::os::unix::fs::chown(directory, user, user).expect("root may give files away");
            }
            belay = copy_into(root.path(), &belay);
        }
        Self(Arc::new(Place { root, belay, user }), Entry::new())
    }

    pub(super) fn entered_by(&self, entry: Entry) -> Self {
        Self(self.0.clone(), entry)
    }

    /// Holds the two directories below, and anything else that a test wants out of the job's way.
    pub fn root(&self) -> &Path {
        self.0.root.path()
    }

    /// A path in the working directory of every command.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join("work").join(name)
    }

    /// What `--dir` is given.
    pub fn job_directory(&self) -> PathBuf {
        self.root().join("job")
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect("the site is writable");
    }

    /// Copies a file into the working directory.
    pub fn import(&self, file: impl AsRef<Path>) -> PathBuf {
        copy_into(&self.path(""), file.as_ref())
    }

    /// Lets the ranks pass `gate(name)` of `testing.h`, now and after any rollback.
    pub fn open(&self, gate: &str) {
        self.write(&format!("gate-{gate}"), "");
    }

    /// From now on `start()` of `testing.h` fails, so a job that ends well was truly restored.
    pub fn forbid_fresh_start(&self) {
        self.write("no-fresh-start", "");
    }

    /// `belay run`, by default with two ranks and `--every never`.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Launch {
        Launch::new(self.clone(), program.as_ref())
    }

    /// An `--rsh` that runs its command here, with `BELAY_TEST_HOST` set. It first sources the
    /// working directory's `login-HOST`, if there is one.
    pub fn local_rsh(&self) -> String {
        let script = r#"export BELAY_TEST_HOST=$1; shift; login=$BELAY_TEST_SITE/work/login-$BELAY_TEST_HOST
            [ ! -e "$login" ] || . "$login"; eval exec "$*""#;
        format!("sh -c '{script}' rsh")
    }

    /// The controller and agent of a host of [`Site::local_rsh`], the controller first.
    pub fn host_processes(&self, host: &str) -> Vec<Process> {
        let setting = format!("BELAY_TEST_HOST={host}");
        let mut found = self.processes();
        found.retain(|it| process::inherited(it.pid, setting.as_bytes()));
        found.sort_by_key(|it| !it.command_line().contains("belay node"));
        found
    }

    /// `belay resume`, with these flags.
    pub fn resume(&self, flags: &[&str]) -> Job {
        self.spawn(self.belay().arg("resume").arg(self.job_directory()).args(flags))
    }

    /// `belay` with no arguments and no input yet.
    pub fn belay(&self) -> Command {
        self.command(&self.0.belay)
    }

    /// Any program, with no arguments and no input yet. In a cluster only these can be started.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut words = self.1.iter().map(OsStr::new).chain([program.as_ref()]);
        let mut command = Command::new(words.next().expect("there is the program"));
        command.args(words);
        command.stdin(Stdio::null());
        command
    }

    /// Runs `belay SUBCOMMAND DIR FLAGS` to its end.
    #[track_caller]
    pub fn ask(&self, subcommand: &str, flags: &[&str]) -> Outcome {
        self.output(self.belay().arg(subcommand).arg(self.job_directory()).args(flags))
    }

    /// `None` until the job has set up its directory.
    pub fn try_status(&self) -> Option<Status> {
        let outcome = self.ask("status", &["--json"]);
        let parse = || serde_json::from_value(outcome.json()).expect("the documented keys");
        outcome.status.success().then(parse)
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.try_status().unwrap_or_else(|| panic!("{}", self.ask("status", &["--json"])))
    }

    /// Runs any command here to its end.
    #[track_caller]
    pub fn output(&self, command: &mut Command) -> Outcome {
        self.spawn(command).finish()
    }

    /// Starts any command here, with its output captured.
    pub fn spawn(&self, command: &mut Command) -> Job {
        if command.get_current_dir().is_none() {
            command.current_dir(self.path(""));
        }
        command.env(MARKER, self.root());
        if let Some(user) = self.0.user {
            command.env("HOME", self.root()).env_remove("XDG_CACHE_HOME");
            if self.1.is_empty() {
                command.uid(user).gid(user);
            }
        }
        Job::spawn(self.clone(), command)
    }

    /// The living processes that were started here, orphans included.
    pub fn processes(&self) -> Vec<Process> {
        self.0.processes()
    }

    pub(super) fn log(&self) -> String {
        let entries = fs::read_dir(self.job_directory()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().contains("log"))
            .filter_map(|entry| fs::read_to_string(entry.path()).ok())
            .collect()
    }
}

impl Place {
    fn processes(&self) -> Vec<Process> {
        let setting = [MARKER.as_bytes(), self.root.path().as_os_str().as_bytes()].join(&b'=');
        Process::all(|pid| process::inherited(pid, &setting))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        for stray in self.processes() {
            stray.signal(Signal::KILL);
            stray.ends_within(PATIENCE);
        }
        if std::thread::panicking() && std::env::var_os("BELAY_TEST_KEEP").is_some() {
            self.root.disable_cleanup(true);
            eprintln!("kept {}", self.root.path().display());
        }
    }
}

fn copy_into(directory: &Path, file: &Path) -> PathBuf {
    let copy = directory.join(file.file_name().expect("a file has a name"));
    fs::copy(file, &copy).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    copy
}
