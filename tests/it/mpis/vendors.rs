//! MVAPICH, Cray MPICH and containers. Those that no registry has are imitated by their marks.

use super::*;

/// What `doctor` finds and advises for `command`; `run` must refuse it in the same words.
fn refusal(site: &Site, command: &[&str]) -> String {
    let doctor = site.output(site.belay().args(["doctor", "--json", "--"]).args(command));
    let report = doctor.failure().json();
    let checks = report["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["name"] == "program").unwrap();
    let [finding, remedy] = ["finding", "remedy"].map(|field| check[field].as_str().unwrap());
    site.run(command[0]).args(&command[1..]).finish().failure().says(finding).says(remedy);
    format!("{finding}: {remedy}")
}

/// Builds `./program` on a library of that name, which has MPICH's interface but does nothing.
fn build_on_imitation(site: &Site, mpich: &Mpi, library: &str, marks: &str, flags: &[&str]) {
    let functions = ["PMPI_Init", "MPIR_Dup_fn", "MPI_Init_thread", "MPI_Finalize"].into_iter();
    let functions = functions.chain(["MPI_Comm_rank", "MPI_Comm_size", "MPI_Allreduce"]);
    let code: String =
        functions.map(|name| format!("int {name}(void) {{ return 1; }}\n")).collect();
    site.write("library.c", format!("{code}{marks}\n"));
    let mut cc = site.command("cc");
    cc.args(["-shared", "-fPIC", "library.c", "-o", library, &format!("-Wl,-soname,{library}")]);
    site.output(cc.arg("-Wl,--no-as-needed").args(flags)).success();
    let mut cc = site.command("cc");
    cc.arg(program_source("mpis/sum.c")).args([library, "-o", "program"]);
    cc.args(
        [program_source(""), mpich.prefix.join("include")].map(|it| format!("-I{}", it.display())),
    );
    site.output(cc.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN")).success();
}

#[test]
fn vendors_mpis_are_named_and_their_remedy_works() {
    let mpich = need!(Flavor::Mpich5);
    let cray = r#"char *text = "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)";"#;
    let mvapich = |name, symbol, version| {
        format!(r#"char *text = "{name} Version      :\t%s"; const char {symbol}[] = "{version}";"#)
    };
    let libfabric = &["-l:libfabric.so.1"][..];
    for (library, marks, flags, named, why) in [
        ("libmpi_gnu_123.so.12", cray, libfabric, "Cray MPICH 8.1.25.17 (", "Cray's own PMI"),
        ("libmpi.so.12", cray, libfabric, "Cray MPICH 8.1.25.17 (", "Cray's own PMI"),
        ("libmpich_intel.so.3", "", &[], "Cray MPICH (", "Cray's own PMI"),
        (
            "libmpi.so.12",
            &mvapich("MVAPICH2", "MPIR_Version_string", "2.3.7"),
            &[],
            "MVAPICH 2.3.7 (",
            "without a shared libfabric",
        ),
        (
            "libmpi.so.12",
            &mvapich("MVAPICH", "MPII_Version_string", "3.0"),
            libfabric,
            "MVAPICH 3.0 (",
            "too old",
        ),
    ] {
        let site = Site::new();
        build_on_imitation(&site, &mpich, library, marks, flags);
        let said = refusal(&site, &["./program"]);
        assert!([named, why, "--mpi PREFIX"].iter().all(|it| said.contains(it)), "{said}");
        restored(on(&mpich, Site::new().run(site.path("program")))).success().prints(TOTAL);
    }
}

#[test]
fn a_program_from_a_cray_is_known_without_its_library() {
    let (mpich, site) = (need!(Flavor::Mpich5), Site::new());
    build_on_imitation(&site, &mpich, "libmpi_cray.so.12", "", &[]);
    fs::remove_file(site.path("libmpi_cray.so.12")).unwrap();
    assert!(refusal(&site, &["./program"]).contains("was built for Cray MPICH"));
}

#[test]
fn the_standard_abi_is_not_taken_for_its_vendors_own() {
    for mpi in [need!(Flavor::Intel), need!(Flavor::Mpich5)] {
        let (site, libraries) = (Site::new(), mpi.prefix.join("lib"));
        site.write("program.c", "int MPI_Init(int *, char ***); int main() { MPI_Init(0, 0); }");
        let mut cc = site.command("cc");
        cc.args(["program.c", "-o", "program"]).arg(libraries.join("libmpi_abi.so.1"));
        site.output(cc.arg(format!("-Wl,-rpath,{}", libraries.display()))).success();
        assert!(refusal(&site, &["./program"]).contains("has the standard ABI"));
    }
}

#[test]
fn mvapich_4_runs_as_it_is_or_on_mpich() {
    let (mvapich, mpich, site) = (need!(Flavor::Mvapich), need!(Flavor::Mpich5), Site::new());
    let program = mvapich.compile("mpis/sum.c");
    let report = site.output(site.belay().arg("doctor").arg(&program)).success().stdout;
    assert!(report.contains("runs on MVAPICH"), "{report}");
    restored(on(&mpich, site.run(program))).success().prints(TOTAL);
    communicators_files_and_windows(&mvapich);
    crate::messages::survives_kills(Site::new().run(mvapich.compile("messages.c")).ranks(2));
}

#[test]
fn containers_are_told_to_hold_belay_too() {
    let site = Site::new();
    let header = "#!/usr/bin/env run-singularity\n\0SIF_MAGIC\0";
    executable(&site, "runnable.sif", header);
    site.write("plain.sif", header);
    site.write("image.sqfs", "hsqs");
    for (command, remedy) in [
        ("apptainer exec image.sif simulate", "`apptainer exec IMAGE belay run"),
        ("/usr/bin/singularity run image.sif", "`singularity exec IMAGE belay run"),
        ("env A=1 apptainer exec image.sif simulate", "`apptainer exec IMAGE belay run"),
        ("docker run --rm image simulate", "`docker run -v"),
        ("podman run image simulate", "`podman run -v"),
        ("shifter --image=image simulate", "`shifter --image=IMAGE belay run"),
        ("ch-run image -- simulate", "`ch-run IMAGE -- belay run"),
        ("enroot start name simulate", "`enroot start NAME belay run"),
        ("./runnable.sif", "`apptainer exec IMAGE belay run"),
        ("plain.sif", "`apptainer exec IMAGE belay run"),
        ("./image.sqfs", "`ch-run IMAGE -- belay run"),
    ] {
        let said = refusal(&site, &command.split(' ').collect::<Vec<_>>());
        assert!(said.contains("container") && said.contains(remedy), "{command}: {said}");
    }
}

#[test]
fn an_mpi_program_may_have_the_name_of_a_container_runtime() {
    let site = open_site();
    fs::copy(need!(Flavor::Mpich5).compile("mpis/sum.c"), site.path("shifter")).unwrap();
    site.run("./shifter").args(["docker", "run"]).finish().success().prints(TOTAL);
}
