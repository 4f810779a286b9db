//! Checks what works on this machine for a program, and says how to mend what does not.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

use belay_control::Problem;
use belay_control::link::Link;
use belay_mpi_abi::{Library, installed_mpis, named_mpi, plan_launch};
use procfs::{Current, Meminfo};
use rustix::process::{Resource, getrlimit, virtual_memory_map_config_struct_size};
use rustix::thread::get_clear_child_tid_address;
use serde::Serialize;

use crate::payload::substitutes_directory;
use crate::{Bytes, Payload, Placing, fleet};

#[derive(Serialize)]
pub struct Findings {
    /// Whether no check has failed.
    pub protected: bool,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    pub finding: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Jobs are protected, but slower or with fewer choices.
    Warning,
    Failed,
}

type Finding = Result<String, Problem>;

impl Check {
    fn new(name: &'static str, otherwise: Verdict, finding: Finding) -> Self {
        match finding {
            Ok(finding) => Self { name, verdict: Verdict::Ok, finding, remedy: None },
            Err(Problem { cause, hint }) => {
                Self { name, verdict: otherwise, finding: cause, remedy: hint }
            }
        }
    }
}

/// Checks the machine and, if one is named, the program, on the MPI under `mpi` if that is given.
/// Where a job would have other hosts, they are checked as at its start.
pub fn examine(
    command: &[OsString],
    mpi: Option<&Path>,
    link: &Link,
    placing: &Placing,
    payload: &Payload,
) -> Findings {
    let mut environment: Vec<_> = env::vars_os().collect();
    let here = env::current_dir().unwrap_or_else(|_| ".".into());
    let extracted = payload.extract();
    let unpacked =
        extracted.clone().map(|directory| format!("unpacked in {}", directory.display()));
    let without_link = if *link == Link::Auto { Verdict::Warning } else { Verdict::Failed };
    let mut checks = vec![
        Check::new("restore", Verdict::Failed, restore()),
        Check::new("library", Verdict::Failed, unpacked),
        Check::new("direct copies", Verdict::Warning, direct_copies()),
        Check::new("memory", Verdict::Warning, memory()),
        Check::new("link", without_link, belay_offload::describe(link, &environment)),
    ];

    let installed = installed_mpis(&environment, &here);
    let usable = |library: &Library| library.protectable().map(|_| library.to_string());
    checks.extend(installed.iter().map(|it| Check::new("mpi", Verdict::Warning, usable(it))));
    if let Some(prefix) = mpi {
        let named = named_mpi(&here.join(prefix)).map(|library| library.to_string());
        checks.push(Check::new("--mpi", Verdict::Failed, named));
    } else if command.is_empty() && installed.iter().all(|library| usable(library).is_err()) {
        let problem = Problem::new("no MPI that Belay can protect was found")
            .hint("run `apt install openmpi-bin libopenmpi-dev`, or load your site's Open MPI");
        checks.push(Check::new("mpi", Verdict::Failed, Err(problem)));
    }

    if let (Some(program), Ok(directory)) = (command.first(), extracted) {
        let links = substitutes_directory(&directory);
        let launch = plan_launch(command, &environment, &here, mpi, &links);
        launch.iter().for_each(|launch| launch.change(&mut environment));
        let name = program.display();
        let maker = launch.as_ref().ok().and_then(|it| it.maker_of_shared_windows.as_deref());
        let windows = maker.map(crate::windows::reason);
        let finding = launch.map(|launch| match launch.mpi {
            Some(mpi) => format!("`{name}` runs on {mpi}"),
            None => format!("`{name}` may start or load an MPI, which MPI_Init will then check"),
        });
        checks.push(Check::new("program", Verdict::Failed, finding));
        checks.extend(windows.map(|reason| Check::new("windows", Verdict::Warning, Ok(reason))));
    }
    let hosts = fleet::survey(placing, command, environment, &here, payload).transpose();
    checks.extend(hosts.map(|finding| Check::new("hosts", Verdict::Failed, finding)));
    Findings { protected: checks.iter().all(|check| check.verdict != Verdict::Failed), checks }
}

fn restore() -> Finding {
    let lacks = |feature: &str, error| {
        Problem::new(format!("the kernel refuses {feature}: {error}")).hint(
            "use a kernel built with CONFIG_CHECKPOINT_RESTORE, in a sandbox that allows `prctl`",
        )
    };
    virtual_memory_map_config_struct_size().map_err(|error| lacks("PR_SET_MM_MAP", error))?;
    get_clear_child_tid_address().map_err(|error| lacks("PR_GET_TID_ADDRESS", error))?;
    fs::File::open("/proc/self/pagemap").map_err(|error| {
        Problem::new(format!("cannot open /proc/self/pagemap: {error}"))
            .hint("mount /proc, on a kernel built with CONFIG_PROC_PAGE_MONITOR")
    })?;
    Ok("the kernel has PR_SET_MM_MAP, PR_GET_TID_ADDRESS and page maps".to_owned())
}

fn direct_copies() -> Finding {
    let slower = "so long messages are copied twice";
    read_own_memory().map_err(|error| {
        Problem::new(format!("process_vm_readv is refused ({error}), {slower}"))
            .hint("allow it in the container's seccomp profile, or add `--cap-add SYS_PTRACE`")
    })?;
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match scope.trim() {
        "" | "0" | "1" => Ok("ranks may copy straight from each other".to_owned()),
        scope => Err(Problem::new(format!("kernel.yama.ptrace_scope is {scope}, {slower}"))
            .hint("ask the administrator to set it to 1 or 0")),
    }
}

#[allow(unsafe_code, reason = "rustix has no process_vm_readv")]
fn read_own_memory() -> io::Result<()> {
    let mut bytes = [0_u8; 2];
    let [from, to] = bytes
        .each_mut()
        .map(|byte| libc::iovec { iov_base: std::ptr::from_mut(byte).cast(), iov_len: 1 });
    // SAFETY: it copies one byte of `bytes` to the other.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    if copied < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn memory() -> Finding {
    if let Some(limit) = getrlimit(Resource::As).current {
        return Err(Problem::new(format!("a process may map only {}", Bytes(limit)))
            .hint("a rank also maps the copy of its memory: run `ulimit -v unlimited`"));
    }
    let available = Meminfo::current().ok().and_then(|memory| memory.mem_available).map(Bytes);
    let available =
        available.ok_or_else(|| Problem::new("cannot read /proc/meminfo").hint("mount /proc"))?;
    Ok(format!("{available} available; checkpoints are quickest while the job takes under half"))
}
