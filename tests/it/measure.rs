//! `belay measure network`. No test depends on how fast a link is.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Flavor, Mpi, Outcome, PATIENCE, Site};

fn network(site: &Site, flags: &[&str]) -> Command {
    let mut command = site.belay();
    command.args(["measure", "network"]).args(flags);
    command
}

fn quickly(site: &Site, mpi: &Mpi, flags: &[&str]) -> Command {
    let mut command = network(site, flags);
    command.args(["--quick", "--mpi"]).arg(&mpi.prefix);
    command
}

/// With loopback as the only network, since the MPIs' own launchers listen on all.
fn secluded(site: &Site, command: &Command) -> Command {
    let mut outer = site.command("unshare");
    outer.args(["--map-root-user", "--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]);
    outer.arg(command.get_program()).args(command.get_args());
    outer
}

/// One command is several jobs.
#[track_caller]
fn patiently(site: &Site, mut command: Command) -> Outcome {
    site.spawn(&mut command).finish_within(4 * PATIENCE).success()
}

fn link<'a>(network: &'a Value, link: &str, scope: &str) -> &'a Value {
    let mut links = network["links"].as_array().unwrap().iter();
    links.find(|it| it["link"] == link && it["scope"] == scope).expect("every link is listed")
}

#[track_caller]
fn assert_measured(link: &Value) {
    assert!(link.get("unavailable").is_none(), "{link}");
    let number = |of: &Value, key: &str| of[key].as_f64().unwrap_or_else(|| panic!("{key}: {of}"));
    assert!(number(link, "latency_us") > 0.0 && number(link, "bandwidth_gb_s") > 0.0, "{link}");
    assert!(link["overlap"].as_f64().is_none_or(|share| (0.0..=1.0).contains(&share)), "{link}");
    assert_eq!(link["overlaps"].as_array().unwrap().len(), 5);

    let sizes = link["sizes"].as_array().unwrap().iter().map(|size| number(size, "bytes"));
    assert!(sizes.eq((0..=20).map(|power| f64::from(1 << power))), "{link}");
    let mut next = 1.0;
    for segment in link["segments"].as_array().unwrap() {
        assert_eq!(number(segment, "from_bytes"), next, "{link}");
        assert!(number(segment, "g_us").is_finite() && segment.get("G_ns_per_byte").is_some());
        next = 2.0 * number(segment, "to_bytes");
    }
    assert_eq!(next, f64::from(2 << 20), "{link}");
    let first = &link["segments"][0];
    let modelled = number(first, "L_us") + 2.0 * number(first, "o_us");
    assert!((modelled - number(link, "latency_us")).abs() < 1e-6, "{link}");
}

#[track_caller]
fn assert_unavailable(link: &Value, reason: &str) {
    let cause = link["unavailable"]["cause"].as_str().unwrap_or_default();
    assert!(cause.contains(reason) && link.get("latency_us").is_none(), "{link}");
}

fn files(site: &Site) -> Vec<String> {
    let entries = fs::read_dir(site.path("")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// These keep both cores busy.
mod timing {
    use super::*;

    on_each_mpi!(every_link_of_one_machine_is_measured);
    fn every_link_of_one_machine_is_measured(mpi: &Mpi) {
        let site = Site::new();
        let command = quickly(&site, mpi, &["--json", "--provider=tcp", "--html=page.html"]);
        let network = patiently(&site, secluded(&site, &command)).json();
        for name in ["shared_memory", "tcp", "offload", "mpi", "mpi_tcp"] {
            assert_measured(link(&network, name, "within_node"));
        }
        assert_eq!(link(&network, "tcp", "within_node")["structure"], "plain");
        assert_eq!(link(&network, "offload", "within_node")["structure"], "intelligent");
        assert_unavailable(link(&network, "tcp", "between_nodes"), "only one host");

        let page = site.read("page.html");
        assert_eq!(page.matches("<svg").count(), 3 + 5 * 3);
        assert!(["<script", "src=", "href=", "NaN"].iter().all(|text| !page.contains(text)));
        assert_eq!(files(&site), ["page.html"]);
    }

    #[test]
    fn links_between_hosts_are_measured_under_both_launchers() {
        let mpi = need!(Flavor::Mpich5);
        let Some(cluster) = Cluster::with_ssh(2) else { return };
        let site = cluster.site();
        let flags = ["--json", "--hosts=n1,n2", "--only=tcp,offload,mpi", "--rsh=ssh -x"];
        let network = patiently(&site, quickly(&site, &mpi, &flags)).json();
        for name in ["tcp", "offload", "mpi"] {
            assert_measured(link(&network, name, "within_node"));
            assert_measured(link(&network, name, "between_nodes"));
            assert_eq!(link(&network, name, "between_nodes")["hosts"], Value::from(["n1", "n2"]));
        }
    }

    #[test]
    fn the_table_has_figures_or_a_reason_and_users_words_stay_text() {
        let (site, mpi) = (Site::new(), need!(Flavor::Mpich5));
        let login = "--rsh=sh -c 'echo \"<b>closed</b>\" >&2; exit 255'";
        let flags = ["--hosts=localhost,far", login, "-n6", "--only=tcp", "--html=page.html"];
        let table = patiently(&site, quickly(&site, &mpi, &flags)).stdout;
        let row = table.lines().find(|line| line.starts_with("TCP ")).unwrap();
        assert!(row.split_whitespace().nth(2).unwrap().parse::<f64>().unwrap() > 0.0, "{table}");
        assert!(table.contains("unavailable: cannot start on far: unreachable: <b>"), "{table}");
        let page = site.read("page.html");
        assert!(page.contains("&#60;b&#62;closed") && !page.contains("<b>"));
    }

    #[test]
    fn an_interrupted_measurement_leaves_nothing_behind() {
        let (site, _) = (Site::new(), need!(Flavor::OpenMpi4));
        for only in ["shared_memory", "mpi"] {
            let command = network(&site, &["--repeats=10000", "--html=page.html", "--only", only]);
            let job = site.spawn(secluded(&site, &command).env("TMPDIR", site.path("")));
            job.wait_for("the ranks", || {
                let mut processes = site.processes();
                processes.retain(|it| it.command_line().contains("measuring-rank"));
                (processes.len() == 3).then_some(())
            });
            job.signal(Signal::TERM);
            job.finish().code(130).prints("");
            assert!(
                files(&site)
                    .iter()
                    .all(|name| !name.contains("belay-measure") && name != "page.html")
            );
        }
    }

    #[test]
    fn the_measuring_ranks_survive_a_rollback_like_any_program() {
        let (site, mpi) = (Site::new(), need!(Flavor::Mpich5));
        let brief = serde_json::json!({
            "library": mpi.prefix.join("lib/libmpi.so.12"),
            "schedule": belay_measure::network::Schedule::QUICK.repeating(10_000),
        });
        let launch = site.run(env!("CARGO_BIN_EXE_belay"));
        let job = launch.args(["measuring-rank", &brief.to_string()]).start();
        job.wait_running();
        let epoch = job.checkpoint();
        job.kill_and_recover(1);
        assert!(job.checkpoint() > epoch);
        job.stop();
    }
}

#[test]
fn one_core_is_a_reason_and_not_a_figure() {
    let (site, _) = (Site::new(), need!(Flavor::OpenMpi4));
    let core = belay_control::cores::usable()[0][0].to_string();
    let mut command = site.command("taskset");
    command.args(["-c", &core, env!("CARGO_BIN_EXE_belay"), "measure", "network", "--json"]);
    let network = site.output(&mut command).code(1).says("no link could be measured").json();
    for name in ["shared_memory", "tcp", "offload", "mpi", "mpi_tcp"] {
        assert_unavailable(link(&network, name, "within_node"), "share one core");
    }

    // On other hosts, only the ranks can tell.
    let rsh = site.local_rsh();
    command.args(["--only=tcp", "--hosts=a,b", "--rsh", &rsh]);
    let network = site.output(&mut command).code(1).json();
    assert_unavailable(link(&network, "tcp", "between_nodes"), "share one core");
}

#[test]
fn what_is_not_installed_is_a_reason_and_not_a_figure() {
    let (site, _, mpich) = (Site::new(), need!(Flavor::OpenMpi4), need!(Flavor::Mpich4));
    let without = |hidden: &[PathBuf]| {
        let script = r#"for file; do mount --bind /dev/null "$file" || exit; done
            exec env -i PATH=/usr/bin "$0" measure network --json"#;
        let mut command = site.command("unshare");
        command.args(["--map-root-user", "--mount", "--net", "sh", "-c", script]);
        site.output(command.arg(env!("CARGO_BIN_EXE_belay")).args(hidden)).code(1).json()
    };
    let installed = belay_mpi_abi::installed_mpis(&[], site.root());
    let (usable, unusable): (Vec<_>, Vec<_>) =
        installed.into_iter().partition(|mpi| mpi.protectable().is_ok());

    let mut hidden = Vec::from_iter(usable.into_iter().map(|mpi| mpi.path));
    hidden.extend(["bin/mpiexec.hydra", "bin/mpiexec"].map(|name| mpich.prefix.join(name)));
    let network = without(&hidden);
    assert_unavailable(link(&network, "shared_memory", "within_node"), "libfabric");
    assert_unavailable(link(&network, "mpi", "within_node"), "no `mpiexec` is installed");

    hidden.extend(unusable.into_iter().map(|mpi| mpi.path));
    let network = without(&hidden);
    assert_eq!(network["mpi"], Value::Null);
    assert_unavailable(link(&network, "tcp", "within_node"), "no MPI library");
}

#[test]
fn an_offload_link_without_libfabric_is_unavailable() {
    let (site, mpi) = (Site::new(), need!(Flavor::Mpich5));
    let mut command = quickly(&site, &mpi, &["--json", "--only=offload"]);
    let network = site.output(command.env("BELAY_LIBFABRIC", site.path("absent.so"))).code(1);
    assert_unavailable(link(&network.json(), "offload", "within_node"), "libfabric");
}

#[test]
fn bad_flags_are_refused_before_anything_is_measured() {
    let site = Site::new();
    let refusals: [(&[&str], i32, &str); 9] = [
        (&["--only", "ether"], 2, "shared_memory, tcp, offload, mpi, mpi_tcp"),
        (&["--repeats", "0"], 2, "1..=10000"),
        (&["--provider", "^tcp"], 2, "fi_info"),
        (&["-n", "1"], 1, "hint: leave out -n"),
        (&["--mpi", "nowhere"], 1, "there is no MPI library under"),
        (&["--hosts", "a:x"], 1, "--hosts: "),
        (&["--spares", "1"], 1, "leaves no host"),
        (&["--html", "missing/page.html"], 1, "cannot write missing/page.html"),
        (&["--html", "."], 1, "hint: give --html a file"),
    ];
    for (flags, code, text) in refusals {
        site.output(&mut network(&site, flags)).code(code).says(text).prints("");
    }
}
