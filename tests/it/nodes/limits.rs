//! The test cluster's limits bite.

use crate::harness::Cluster;

const HOG: &str = "head -c 300M /dev/zero | tail -c 300M | wc -c";

#[test]
fn a_hosts_processor_quota_and_memory_limit_bite() {
    let Some(cluster) = Cluster::with_ssh(1) else { return };
    let (site, cgroup) = (cluster.site(), cluster.cgroup("n1"));
    let on_node = |script: &str| site.output(site.command("ssh").args(["n1", script]));
    on_node(HOG).success().prints("314572800\n");
    cgroup.set("memory.limit_in_bytes", "100M");
    on_node(HOG).success().prints("0\n");

    cgroup.throttle(10);
    let used_ns = || cgroup.get("cpuacct.usage").trim().parse::<u128>().unwrap();
    let (before, began) = (used_ns(), std::time::Instant::now());
    on_node("timeout 1 sh -c 'while :; do :; done'").code(124);
    assert!(used_ns() - before < began.elapsed().as_nanos() / 5);
}

#[test]
fn slurm_confines_a_step_to_its_cores_and_memory() {
    let cores = std::thread::available_parallelism().unwrap();
    let node = format!("NodeName=n1 CPUs={cores} RealMemory=4096");
    let Some(cluster) = Cluster::with_slurm(1, &[&node]) else { return };
    let site = cluster.site();
    let step = |flag, script| site.output(site.command("srun").args([flag, "sh", "-c", script]));
    step("--cpus-per-task=1", "nproc").success().prints("1\n");
    step("--mem=1G", HOG).success().prints("314572800\n");
    assert_ne!(step("--mem=100M", HOG).stdout, "314572800\n");
}
