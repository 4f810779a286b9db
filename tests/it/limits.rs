//! Jobs under `ulimit`.

use crate::harness::{Flavor, Launch, Site};
use crate::state::restore_twice;

fn limited(launch: Launch, limit: &str) -> Launch {
    launch.under(&["bash", "-c", &format!("ulimit {limit} && exec \"$@\""), "bash"])
}

#[test]
fn a_checkpoint_takes_none_of_the_address_space() {
    let program = need!(Flavor::OpenMpi4).compile("state/address_space.c");
    let job = limited(Site::new().run(program), "-v 700000").start();
    job.wait_at("full");
    job.checkpoint();
    job.open("full");
    job.wait_at("restore");
    restore_twice(job);
}

#[test]
fn few_open_files_are_enough() {
    let program = need!(Flavor::OpenMpi4).compile("state/umask.c");
    let job = limited(Site::new().run(program), "-n 128").start();
    job.wait_at("restore");
    restore_twice(job);
}

#[test]
fn output_past_the_file_size_limit_does_not_kill_the_supervisor() {
    let (site, program) = (Site::new(), need!(Flavor::OpenMpi4).compile("ring.c"));
    std::fs::File::create(site.path("full")).unwrap().set_len(1 << 30).unwrap();
    let script = "ulimit -f 1000000 && exec \"$@\" >>full";
    let launch = site.run(program).args(["1", "0"]).under(&["bash", "-c", script, "bash"]);
    launch.finish().code(1).says("File too large");
}

#[test]
fn a_limit_that_stops_the_start_is_named() {
    let program = need!(Flavor::OpenMpi4).compile("empty.c");
    // This leaves the library unpacked, which a limit on file size would prevent.
    let site = Site::new();
    site.run(&program).finish().success();
    for (flag, value) in [("-f", 100), ("-n", 24)] {
        let outcome = limited(site.run(&program), &format!("{flag} {value}")).finish();
        outcome.code(1).says(&format!("ulimit {flag}"));
    }
}
