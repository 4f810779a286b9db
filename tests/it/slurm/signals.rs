//! What Slurm and its users do to a running job.

use super::{Batch, LINUXPROC};

const SCRIPT: &str = "echo 1 > state; belay run ./stage a 1; echo the next line";
const WHOLE: &str = "a 4\na 14\nthe next line\n";

fn cancel(settings: &[&str], nodes: &str, script: &str) {
    let Some(batch) = Batch::submit(2, settings, &[nodes], script) else { return };
    batch.wait_at("a0");
    batch.wait_for_a_step();
    batch.run("scancel", &["1"]).success();
    batch.wait_for_text("out", "was cancelled; go on with `belay resume belay/1`");
    batch.wait_for_state("1", "CANCELLED 0");
    assert!(!batch.read("out").contains("the next line"));
    batch.site.forbid_fresh_start();
    batch.site.open("a0");
    batch.run("belay", &["resume"]).success().prints("a 14\n");
}

#[test]
fn a_cancelled_job_checkpoints_although_every_process_is_signalled() {
    cancel(&LINUXPROC, "-N2", SCRIPT);
}

#[test]
fn a_cancelled_job_checkpoints_although_only_its_script_is_signalled() {
    cancel(&[], "-N1", &format!("trap 'wait; exit' TERM; {SCRIPT}"));
}

#[test]
fn a_preempted_job_uses_its_grace_time_and_comes_back() {
    let settings = [
        "PreemptType=preempt/partition_prio",
        "PreemptMode=CANCEL",
        "PartitionName=all Nodes=ALL Default=YES GraceTime=600\n\
         PartitionName=urgent Nodes=ALL PriorityTier=2",
    ];
    let Some(batch) = Batch::submit(1, &settings, &[], SCRIPT) else { return };
    batch.wait_at("a0");
    batch.run("sbatch", &["--partition=urgent", "-n4", "--wrap=true"]).success();
    batch.wait_for_state("2", "COMPLETED 0");
    batch.site.forbid_fresh_start();
    batch.site.open("a0");
    batch.wait_for_state("1", "COMPLETED 1");
    assert_eq!(batch.results("out"), WHOLE);
}

#[test]
fn neither_a_warning_to_the_script_nor_a_suspension_longer_than_a_lease_is_a_failure() {
    let script = "echo 1 > state; exec belay run ./stage a 1";
    let Some(batch) = Batch::submit(2, &[], &["-N2"], script) else { return };
    batch.wait_at("a0");
    batch.run("scancel", &["--batch", "--signal=USR1", "1"]).success();
    batch.cluster.administer("login", "scontrol suspend 1; sleep 6");
    assert_eq!(batch.run("belay", &["status", "--json"]).json()["state"], "running");
    batch.cluster.administer("login", "scontrol resume 1");
    batch.site.open("a0");
    batch.wait_for_state("1", "COMPLETED 0");
    assert_eq!(batch.results("out"), "a 4\na 14\n");
    assert_eq!(batch.run("belay", &["status", "--json"]).json()["restarts"], 0);
}

#[test]
fn a_step_that_cannot_start_because_its_allocation_is_over_does_not_return() {
    let script = r#"trap '' TERM; echo 1 > state
        [ -n "$SLURM_RESTART_COUNT" ] || { scontrol update JobId=1 EndTime=now+1; sleep 2; }
        belay run ./stage a 0; echo $? >> codes"#;
    let Some(batch) = Batch::submit(2, &[], &["-N2", "--time=10"], script) else { return };
    batch.wait_for_state("1", "COMPLETED 1");
    assert_eq!([batch.results("out"), batch.read("codes")], ["a 4\n", "0\n"]);
}
