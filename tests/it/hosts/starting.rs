//! Logins and their failures, on pretended hosts.

use std::fs;

use rustix::process::Signal;

use super::{RING_OF_FOUR, assert_nothing_is_left, ring, take_down};
use crate::harness::{Flavor, Site};

#[test]
fn a_login_may_chatter_and_read_its_input() {
    let (mpi, site) = (need!(Flavor::OpenMpi4), Site::new());
    site.write("login-a", "echo Welcome; echo no newline >&2; printf '$ \\377'");
    site.write("login-b", "timeout 0.1 cat >/dev/null");
    site.open("0");
    let outcome = ring(&mpi, &site).hosts("a:2,b:2").finish().success().prints(RING_OF_FOUR);
    assert!(!outcome.stderr.contains("Welcome"), "{outcome}");
    assert_nothing_is_left(&site);
}

#[test]
fn ranks_get_the_users_umask_and_limits_however_many_hosts_there_are() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    site.write("login-n1", "umask 022; ulimit -Ss 2048");
    let wrapper = format!(
        "echo $(umask) $(ulimit -s) $(ulimit -n); exec {}",
        mpi.compile("empty.c").display()
    );
    let shell = ["sh", "-c", r#"umask 027; ulimit -Ss 4096; ulimit -Sn 100; exec "$@""#, "sh"];
    let launch = site.run("sh").args(["-c", &wrapper]).hosts("n[1-60]:1").ranks(1);
    launch.under(&shell).finish().success().prints("0027 4096 100\n");
}

#[test]
fn controllers_and_agents_outlive_signals_and_keep_the_secret_off_command_lines() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let job = ring(&mpi, &site).hosts("a:2,b:2").start();
    job.wait_at("0");
    let processes = site.host_processes("b");
    let commands = processes.iter().map(|it| it.command_line());
    let arguments: Vec<_> =
        commands.map(|it| it.trim().split_once(' ').unwrap().1.to_owned()).collect();
    assert_eq!(arguments, ["node", "agent"]);
    for signal in [Signal::TERM, Signal::HUP, Signal::INT, Signal::USR1, Signal::USR2] {
        assert!(processes.iter().all(|process| process.signal(signal)));
    }
    job.checkpoint();
    assert_eq!(job.status().restarts, 0);
    job.open("0");
    job.finish().success().prints(RING_OF_FOUR);
}

#[test]
fn every_bad_host_is_named_at_once_and_nothing_is_left() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    take_down(&site, "b");
    take_down(&site, "c");
    site.write("login-d", "sleep 600");
    site.write("login-e", r#"echo '@belay-node  {"Hello":{"build":"old"}}.'; exec cat >heard"#);
    let launch = ring(&mpi, &site).hosts("a:1,b:1,c:1,d:1,e:1").env("BELAY_START_TIMEOUT", "4");
    (launch.finish().failure())
        .says("b, c: unreachable: No route to host\n")
        .says("d: unreachable: no answer within 4 s\n")
        .says("e: its `belay` is another build\n");
    assert_nothing_is_left(&site);
    assert!(fs::read(site.path("heard")).unwrap_or_default().is_empty());
}

#[test]
fn an_interrupted_start_leaves_nothing_running_and_the_directory_usable() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    site.write("login-b", "touch reached; read _");
    let job = ring(&mpi, &site).hosts("a:2,b:2").start();
    job.wait_for("the login", || site.path("reached").exists().then_some(()));
    job.signal(Signal::INT);
    job.finish();
    assert_nothing_is_left(&site);
    site.open("0");
    ring(&mpi, &site).finish().success();
    assert!(site.job_directory().join("job.json").exists());
}

#[test]
fn mistakes_in_the_flags_are_explained() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let refused =
        |flags: &[&str], text| ring(&mpi, &site).flags(flags).finish().failure().says(text);
    site.write("hosts", "localhost max_slots=2\n");
    refused(&["--hosts", "a:two"], "`two` is not a count");
    refused(&["--hosts=-oProxyCommand"], "is not a host name");
    refused(&["--hostfile", "missing"], "cannot read the host file missing");
    refused(&["--hostfile", "hosts"], "4 ranks are too many");
    refused(&["--hosts", "a,b", "--spares", "2"], "leaves no host to work");
    refused(&["--hosts", "a,b", "--rsh", "./missing"], "cannot start on a, b: cannot run");
    ring(&mpi, &site).ranks(5000).finish().failure().says("at most 4096");
}

#[test]
fn doctor_checks_each_host() {
    let (mpi, site) = (need!(Flavor::Mpich5), Site::new());
    let doctor = || {
        let flags = ["doctor", "--hosts", "a,b", "--rsh", &site.local_rsh()];
        site.output(site.belay().args(flags).arg(mpi.compile("ring.c")))
    };
    assert!(doctor().success().stdout.contains("a, b answer"));
    take_down(&site, "b");
    assert!(doctor().failure().stdout.contains("b: unreachable"));
    assert_eq!(fs::read_dir(site.path("")).unwrap().count(), 1, "only the login is left");
}
