//! One Open MPI in place of another.

use super::*;

const DEBIANS_LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

/// Restores the job, and checks that it had nothing of any Open MPI but the one under `prefix`.
fn runs_only_on(prefix: &Path, launch: Launch) -> Outcome {
    let job = checkpointed(launch);
    job.kill_and_recover(1);
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.rank_process(1).unwrap().pid));
    let files: Vec<_> = (maps.as_ref().unwrap().lines())
        .filter_map(|line| line.split_whitespace().nth(5))
        .filter(|file| ["/libmpi", "/libopen-", "mca_"].iter().any(|it| file.contains(it)))
        // Belay's forwarders are tiny.
        .filter(|file| fs::metadata(file).unwrap().len() > 4096)
        .collect();
    let is_its = |file: &&str| Path::new(file).starts_with(prefix);
    assert!(!files.is_empty() && files.iter().all(is_its), "{files:#?}");
    job.open("restore");
    job.finish().success().prints(TOTAL)
}

#[test]
fn a_program_of_open_mpi_4_runs_on_5() {
    let (debian, conda) = (need!(Flavor::OpenMpi4), need!(Flavor::OpenMpi5));
    let in_c = ["--enable-new-dtags", "--disable-new-dtags"].map(|tags| {
        let path = format!("-Wl,{tags},-rpath,{DEBIANS_LIBRARIES}");
        debian.compile_with("mpis/sum.c", &[&path, "-Wl,--no-as-needed", "-lopen-pal"])
    });
    for program in in_c.into_iter().chain([77, 90, 2008].map(|binding| fortran(&debian, binding))) {
        runs_only_on(&conda.prefix, on(&conda, Site::new().run(program)));
    }
}

#[test]
fn the_named_open_mpi_serves_behind_a_script_and_on_other_hosts() {
    let (debian, conda, site) = (need!(Flavor::OpenMpi4), need!(Flavor::OpenMpi5), Site::new());
    let launch = site.run(wrapper(&site)).args([debian.compile("mpis/sum.c")]);
    runs_only_on(&conda.prefix, on(&conda, launch.hosts("a:1,b:1")));
}

#[test]
fn an_open_mpi_without_libfabric_gives_way_to_one_that_is_found() {
    let (plain, _) = (need!(Flavor::PlainOpenMpi4), need!(Flavor::OpenMpi4));
    // As after `module load`.
    let launch = with_only_debians_mpis(Site::new().run(plain.compile("mpis/sum.c")))
        .env("LD_LIBRARY_PATH", plain.prefix.join("lib"))
        .env("OPAL_PREFIX", &plain.prefix)
        .env("OPAL_LIBDIR", plain.prefix.join("lib"));
    runs_only_on(Path::new(DEBIANS_LIBRARIES), launch)
        .says("Open MPI 4.1.6 cannot load Belay's provider; using Open MPI 4.1");
}

#[test]
fn an_open_mpi_without_libfabric_is_refused_behind_a_script() {
    let (plain, site) = (need!(Flavor::PlainOpenMpi4), open_site());
    let outcome = site.run(wrapper(&site)).args([plain.compile("mpis/sum.c")]).finish().failure();
    outcome.says("without a shared libfabric").says("conda-forge openmpi` and pass `--mpi PREFIX`");
}

#[test]
fn a_substitute_that_does_not_fit_is_refused() {
    let (old, new) = (need!(Flavor::OpenMpi4), need!(Flavor::OpenMpi5));
    let (mpich, plain) = (need!(Flavor::Mpich5), need!(Flavor::PlainOpenMpi4));
    let needing = |flags| old.compile_with("mpis/sum.c", flags);
    for (program, named, cause) in [
        (mpich.compile("mpis/sum.c"), &new, "cannot stand in for MPICH"),
        (new.compile("mpis/sum.c"), &mpich, "cannot stand in for Open MPI 5"),
        (new.compile("mpis/sum.c"), &old, "is older than Open MPI 5"),
        (old.compile("mpis/sum.c"), &plain, "without a shared libfabric"),
        (needing(&["-Wl,--no-as-needed", "-lmpi_cxx"]), &new, "in place of libmpi_cxx.so.40"),
        // An extension that version 5 has under its standard name.
        (needing(&["-DMPI_Finalize=MPIX_Barrier_init"]), &new, "lacks `MPIX_Barrier_init`"),
    ] {
        on(named, open_site().run(program)).finish().failure().says(cause).says("hint:");
    }
}
