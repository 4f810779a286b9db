//! What a rank finds on its node, and nodes whose ranks have ended.

use super::storage::kill_rank;
use crate::harness::{Cluster, Flavor, LOCAL_DISK, Mpi};

on_each_mpi!(ranks_learn_their_place_on_their_own_node);
fn ranks_learn_their_place_on_their_own_node(mpi: &Mpi) {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let site = cluster.site();
    site.open("restore");
    let script = "echo $PMI_RANK $HOSTNAME $OMPI_COMM_WORLD_LOCAL_RANK/$MPI_LOCALNRANKS \
        $SLURM_LOCALID $(ls -d $TMPDIR) > place-$PMI_RANK; exec \"$0\"";
    let launch = site.run("sh").args(["-c", script]).args([site.import(mpi.compile("mpis/sum.c"))]);
    let launch = launch.env("HOSTNAME", "login").env("SLURM_LOCALID", "0");
    let launch = launch.env("TMPDIR", "/dev/shm/mine").env("PMIX_NAMESPACE", "slurm.pmix.1.0");
    launch.ranks(3).flags(["--hosts", "n1:1,n2:2"]).finish().success();
    let places = [0, 1, 2].map(|rank| site.read(&format!("place-{rank}")));
    let expected = ["0 n1 0/1 0", "1 n2 0/2 0", "2 n2 1/2 1"];
    assert_eq!(places, expected.map(|place| format!("{place} /dev/shm/mine\n")));
}

#[test]
fn nodes_that_are_the_same_cores_share_them_out() {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let site = cluster.site();
    site.open("restore");
    let script = "grep Cpus_allowed_list /proc/self/status > cores-$PMI_RANK; exec \"$0\"";
    let program = site.import(need!(Flavor::OpenMpi4).compile("mpis/sum.c"));
    let launch = site.run("sh").args(["-c", script]).args([program]);
    launch.flags(["--hosts", "n1:1,n2:1"]).finish().success();
    let is_shareable = belay_control::cores::usable().concat().len() > 1;
    assert_eq!(site.read("cores-0") != site.read("cores-1"), is_shareable);
}

on_each_mpi!(a_node_whose_ranks_have_exited_still_takes_part);
fn a_node_whose_ranks_have_exited_still_takes_part(mpi: &Mpi) {
    let Some(cluster) = Cluster::with_ssh(2) else { return };
    let site = cluster.site();
    site.open("together");
    let launch = site.run(site.import(mpi.compile("early_exit.c")));
    let job = launch.flags(["--hosts", "n1:1,n2:1", "--local-dir", LOCAL_DISK]).start();
    job.wait_for_output("rank 0 waits at gate alone");
    job.wait_until("rank 1 to exit", |status| status.ranks.len() == 1);
    site.forbid_fresh_start();
    for _ in 0..2 {
        let epoch = job.checkpoint();
        assert_eq!(kill_rank(&cluster, &job, 0), epoch);
    }
    job.open("alone");
    job.finish().success().prints("the answer is 42\n");
}

#[test]
fn slurms_variables_describe_the_rank_and_not_the_batch_script() {
    let Some(cluster) = Cluster::with_slurm(2, &[]) else { return };
    let site = cluster.site();
    site.open("restore");
    let program = site.import(need!(Flavor::OpenMpi5).compile("mpis/sum.c"));
    let report = "echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_LOCALID > place-$SLURM_PROCID";
    let script = format!("belay run -- sh -c '{report}; exec \"$0\"' {}", program.display());
    let flags = ["--wait", "--nodes=2", "--ntasks-per-node=2", "--wrap", &script];
    site.output(site.command("sbatch").args(flags)).success();
    let places = [0, 1, 2, 3].map(|rank| site.read(&format!("place-{rank}")));
    assert_eq!(places, ["n1 0 0\n", "n1 0 1\n", "n2 1 0\n", "n2 1 1\n"]);
}
