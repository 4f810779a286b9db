//! Each MPI from each language, the MPIs that need a substitute, and programs that are refused.

mod intel;
mod substitutes;
mod vendors;

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Flavor, Job, Launch, Mpi, Outcome, PATIENCE, Site, program_source};

/// What every `sum` program prints on two ranks.
const TOTAL: &str = "total 6\n";
/// Leads to no MPI but the distribution's.
const PLAIN_PATH: &str = "/usr/bin:/bin";

/// Restores the job at its gate "restore", and lets it go on.
fn restored(launch: Launch) -> Outcome {
    let job = checkpointed(launch);
    job.kill_and_recover(1);
    job.open("restore");
    job.finish()
}

fn checkpointed(launch: Launch) -> Job {
    let job = launch.start();
    job.wait_at("restore");
    job.site.forbid_fresh_start();
    job.checkpoint();
    job
}

/// A site where no program waits.
fn open_site() -> Site {
    let site = Site::new();
    site.open("restore");
    site
}

fn fortran(mpi: &Mpi, binding: u32) -> PathBuf {
    mpi.compile_with("mpis/sum.f90", &["-cpp", &format!("-DBINDING={binding}")])
}

fn executable(site: &Site, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    site.write(name, contents);
    fs::set_permissions(site.path(name), Permissions::from_mode(0o755)).unwrap();
    site.path(name)
}

fn wrapper(site: &Site) -> PathBuf {
    executable(site, "wrapper", "#!/bin/sh\n\"$@\" || exit\necho \"rank $PMI_RANK is done\" >&2\n")
}

fn with_only_debians_mpis(launch: Launch) -> Launch {
    let unset = ["CONDA_PREFIX", "VIRTUAL_ENV", "LD_LIBRARY_PATH"].into_iter();
    unset.fold(launch.env("PATH", PLAIN_PATH), |launch, name| launch.env(name, ""))
}

fn on(mpi: &Mpi, launch: Launch) -> Launch {
    launch.flags([Path::new("--mpi"), &mpi.prefix])
}

on_each_mpi!(fortran_in_each_binding);
fn fortran_in_each_binding(mpi: &Mpi) {
    // Debian's gfortran cannot read the modules of conda's MPICH; `debians_mpich_runs_on_the_named_one`
    // runs those two bindings on it. Intel has `mpi_f08` only for its own compiler.
    let bindings: &[_] = match mpi.flavor {
        Flavor::Mpich5 => &[77],
        Flavor::Intel => &[77, 90],
        _ => &[77, 90, 2008],
    };
    for &binding in bindings {
        restored(Site::new().run(fortran(mpi, binding))).success().prints(TOTAL);
    }
}

on_each_mpi!(python);
fn python(mpi: &Mpi) {
    let launch = Site::new().run(mpi.python()).args([program_source("mpis/sum.py")]);
    restored(launch).success().prints(TOTAL);
}

on_each_mpi!(c_behind_a_script);
fn c_behind_a_script(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(wrapper(&site)).args([mpi.compile("mpis/sum.c")]);
    restored(launch).success().prints(TOTAL).says("rank 0 is done").says("rank 1 is done");
}

on_each_mpi!(communicators_files_and_windows);
fn communicators_files_and_windows(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(mpi.compile("mpis/features.c")).ranks(3);
    restored(launch).success().prints("intact\n");
    assert_eq!([site.read("early.txt"), site.read("late.txt")], ["abcABC", "012"]);
}

on_each_mpi!(abort_after_a_restore);
fn abort_after_a_restore(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(mpi.compile("mpis/ending.c")).args(["abort"]);
    assert!(restored(launch).code(7).stdout.starts_with("last words"));
    assert_eq!(site.status().restarts, 1);
}

on_each_mpi!(fatal_error_after_a_restore);
fn fatal_error_after_a_restore(mpi: &Mpi) {
    let site = Site::new();
    let launch = site.run(mpi.compile("mpis/ending.c")).args(["error"]);
    restored(launch).failure().says("MPI_Send").says("nvalid rank");
    assert_eq!(site.status().restarts, 1);
}

on_each_mpi!(spawning_is_refused);
fn spawning_is_refused(mpi: &Mpi) {
    let outcome = open_site().run(mpi.compile("mpis/ending.c")).args(["spawn"]).finish();
    outcome.failure().says("MPI_Comm_spawn").says("hint:");
}

#[test]
fn sessions_before_mpi_init_are_refused() {
    for mpi in [need!(Flavor::OpenMpi5), need!(Flavor::Mpich5)] {
        let outcome = open_site().run(mpi.compile("mpis/ending.c")).args(["session"]).finish();
        outcome.failure().says("MPI_Session_init before MPI_Init");
    }
}

on_each_mpi!(profiling_tools_still_work);
fn profiling_tools_still_work(mpi: &Mpi) {
    let tool = mpi.compile_with("mpis/tool.c", &["-shared", "-fPIC"]);
    let program = mpi.compile_with("mpis/sum.c", &[tool.to_str().unwrap()]);
    restored(Site::new().run(program)).success().prints(TOTAL).says("the tool saw 2 ranks start");
}

on_each_mpi!(foreign_settings_are_overridden);
fn foreign_settings_are_overridden(mpi: &Mpi) {
    let settings = [
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "^tcp"),
        ("MPIR_CVAR_CH4_NETMOD", "ucx"),
        ("I_MPI_FABRICS", "shm"),
        ("I_MPI_OFI_PROVIDER", "tcp"),
        ("I_MPI_PMI", "pmix"),
        ("I_MPI_PMI_LIBRARY", "/nonexistent/libpmi2.so"),
        ("FI_PROVIDER", "shm"),
        ("FI_PROVIDER_PATH", "/nonexistent"),
        ("PMI_FD", "99"),
        ("PMIX_NAMESPACE", "slurm.pmix.1.0"),
        ("PMIX_RANK", "5"),
    ];
    let settings = settings.map(|(name, value)| format!("{name}={value}"));
    let launch = Site::new().run("env").args(settings).args([mpi.compile("mpis/sum.c")]);
    restored(launch).success().prints(TOTAL);
}

on_each_mpi!(a_launcher_inside_the_job_is_refused);
fn a_launcher_inside_the_job_is_refused(mpi: &Mpi) {
    let site = open_site();
    let mpirun = mpi.mpirun(1);
    let launch = site.run(wrapper(&site)).ranks(1).args([mpirun.get_program()]);
    let launch = mpirun
        .get_envs()
        .fold(launch, |launch, (name, value)| launch.env(name.to_str().unwrap(), value.unwrap()));
    let outcome = launch.args(mpirun.get_args()).args([mpi.compile("mpis/sum.c")]).finish();
    outcome.failure().says("started through `mpirun`");
}

#[test]
fn debians_mpich_runs_on_the_named_one() {
    let (debian, conda) = (need!(Flavor::Mpich4), need!(Flavor::Mpich5));
    let with_rpath = ["-Wl,--disable-new-dtags,-rpath,/usr/lib/x86_64-linux-gnu"];
    let in_c = [debian.compile("mpis/sum.c"), debian.compile_with("mpis/sum.c", &with_rpath)];
    for program in in_c.into_iter().chain([77, 90, 2008].map(|binding| fortran(&debian, binding))) {
        restored(on(&conda, Site::new().run(program))).success().prints(TOTAL);
    }
}

#[test]
fn debians_mpich_runs_on_one_that_is_found() {
    let (debian, conda) = (need!(Flavor::Mpich4), need!(Flavor::Mpich5));
    let program = debian.compile("mpis/sum.c");
    let path = format!("{PLAIN_PATH}:{}", conda.prefix.join("bin").display());
    let direct = with_only_debians_mpis(open_site().run(&program)).env("PATH", path);
    direct.finish().success().prints(TOTAL).says("cannot load Belay's provider; using MPICH");

    let site = Site::new();
    let wrapped = with_only_debians_mpis(site.run(wrapper(&site))).args([&program]);
    restored(wrapped.env("CONDA_PREFIX", &conda.prefix)).success().prints(TOTAL);
}

#[test]
fn debians_mpich_alone_is_refused() {
    let program = need!(Flavor::Mpich4).compile("mpis/sum.c");
    let site = open_site();
    for launch in [open_site().run(&program), site.run(wrapper(&site)).args([&program])] {
        let outcome = with_only_debians_mpis(launch).finish().failure().prints("");
        outcome.says("cannot load Belay's provider").says("--mpi PREFIX");
    }
}

#[test]
fn a_wrong_mpi_prefix_is_refused() {
    let launch = open_site().run(need!(Flavor::Mpich5).compile("mpis/sum.c"));
    launch.flags(["--mpi", "/nonexistent"]).finish().failure().says("no MPI library under");
}

#[test]
fn programs_that_cannot_be_protected_are_refused_at_once() {
    let site = Site::new();
    let build = |name: &str, source: &str, flags: &[&str]| {
        site.write("source.c", source);
        site.output(Command::new("cc").args(["source.c", "-o", name]).args(flags)).success();
    };
    let empty = "int main(void) { return 0; }";
    build("static", empty, &["-static"]);
    build("embedded", &format!("int PMPI_Init(void) {{ return 0; }} {empty}"), &[]);
    build("libgone.so", "", &["-shared"]);
    build("incomplete", empty, &["-L.", "-Wl,--no-as-needed", "-lgone"]);
    build("setuid", empty, &[]);
    fs::set_permissions(site.path("setuid"), Permissions::from_mode(0o4755)).unwrap();
    site.write("data", "#!/bin/sh\n");
    executable(&site, "orphan", "#!/nonexistent/shell\n");
    executable(&site, "unknown", "#!/usr/bin/env nonexistent-shell\n");
    executable(&site, "windows", "#!/bin/sh\r\n");
    executable(&site, "text", "echo\n");
    executable(&site, "cut", &fs::read(site.path("setuid")).unwrap()[..100]);

    for (program, cause) in [
        ("./absent", "was not found"),
        ("static", "write `./static`"),
        ("/", "is a directory"),
        ("./data", "is not executable"),
        ("./orphan", "interpreter `/nonexistent/shell`"),
        ("./unknown", "interpreter `nonexistent-shell`"),
        ("./windows", "Windows line endings"),
        ("./text", "neither a compiled program nor a script"),
        ("./cut", "is damaged"),
        ("./static", "is statically linked"),
        ("./embedded", "MPI statically linked"),
        ("./incomplete", "not found: libgone.so"),
        ("./setuid", "setuid"),
        ("sleep", "not an MPI program"),
        ("mpirun", "is a launcher"),
    ] {
        site.run(program).finish().failure().says(cause).says("hint:");
    }
}

#[test]
fn script_that_changes_the_preloads() {
    let program = need!(Flavor::OpenMpi4).compile("mpis/sum.c");
    for change in ["unset LD_PRELOAD", "export LD_PRELOAD=libm.so.6"] {
        let script = format!("{change}; \"$0\"; true");
        open_site()
            .run("sh")
            .args(["-c", &script])
            .args([&program])
            .finish()
            .success()
            .prints(TOTAL);
    }
}

#[test]
fn wrappers_are_let_through() {
    let program = need!(Flavor::OpenMpi4).compile("mpis/sum.c");
    for [wrapper, argument] in [["env", "A=1"], ["nice", "-1"], ["timeout", "600"]] {
        open_site().run(wrapper).args([argument]).args([&program]).finish().success().prints(TOTAL);
    }
}

#[test]
fn doctor_names_the_mpi_or_the_remedy() {
    let (debian, conda) = (need!(Flavor::Mpich4), need!(Flavor::Mpich5));
    let (site, program) = (Site::new(), debian.compile("mpis/sum.c"));
    let doctor = |flags: &[&str]| {
        let mut belay = site.belay();
        belay.env_clear().env("HOME", site.root()).env("PATH", PLAIN_PATH);
        site.output(belay.arg("doctor").arg(&program).args(flags))
    };
    assert!(doctor(&[]).failure().stdout.contains("--mpi PREFIX"));

    let report = doctor(&["--json", "--mpi", conda.prefix.to_str().unwrap()]).success().json();
    assert_eq!(report["protected"], true);
    let checks = report["checks"].as_array().unwrap();
    let program = checks.iter().find(|check| check["name"] == "program").unwrap();
    let prefix = conda.prefix.to_str().unwrap();
    assert!(program["finding"].as_str().unwrap().contains(prefix), "{program}");
}

on_each_mpi!(env_puts_the_provider_under_mpirun);
fn env_puts_the_provider_under_mpirun(mpi: &Mpi) {
    let site = open_site();
    let exports = site.output(site.belay().arg("env")).success().stdout;
    let mpirun = mpi.mpirun(2);
    let run = |then: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{exports}\n{then}\nexec \"$@\""), "sh"]);
        shell.arg(mpirun.get_program()).args(mpirun.get_args()).arg(mpi.compile("mpis/sum.c"));
        shell.envs(mpirun.get_envs().filter_map(|(name, value)| Some((name, value?))));
        site.output(&mut shell)
    };
    run("").success().prints(TOTAL);
    // With the provider taken away, nothing else carries the messages.
    assert!(!run("unset FI_PROVIDER_PATH").status.success());
}

/// The agent's PMIx port, from the listening sockets among its descriptors.
fn pmix_port(job: &Job) -> Option<u16> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", job.agent().pid)).ok()?.flatten();
    let held: Vec<_> = descriptors.filter_map(|it| fs::read_link(it.path()).ok()).collect();
    fs::read_to_string("/proc/net/tcp").ok()?.lines().find_map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        let is_ours = words[3] == "0A" && held.contains(&format!("socket:[{}]", words[9]).into());
        u16::from_str_radix(words[1].split_once(':').filter(|_| is_ours)?.1, 16).ok()
    })
}

mod strays_at_the_pmix_port_are_turned_away {
    on_each_mpi!(strays_at_the_pmix_port_are_turned_away: openmpi4 = OpenMpi4, openmpi5 = OpenMpi5);
}
fn strays_at_the_pmix_port_are_turned_away(mpi: &Mpi) {
    // Rank 0 stays in `MPI_Init`, so the port is in use.
    let script = "[ $PMI_RANK = 0 ] || until [ -e gate-start ]; do sleep 0.01; done; exec \"$0\"";
    let launch = open_site().run("sh").args(["-c", script]).args([mpi.compile("mpis/sum.c")]);
    let job = launch.start();
    let port = job.wait_for("the PMIx server", || pmix_port(&job));
    let strays = [&b""[..], b"\x01", &[0xff; 300]].map(|greeting| {
        let mut stray = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        stray.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stray.write_all(greeting);
        stray
    });
    for mut stray in &strays {
        let answer = stray.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(answer, Ok(0) | Err(ErrorKind::ConnectionReset)), "{answer:?}");
    }
    job.open("start");
    assert_eq!(job.finish().success().prints(TOTAL).stderr.matches("PMIX").count(), 0);
}
