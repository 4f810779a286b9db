//! Nodes that fail under a batch job. An administrator stands in for Slurm's slow timeout.

use super::Batch;

const SCRIPT: &str =
    "echo 1 > state; belay run ./stage a 0 | tee teed; belay run ./stage b 2; echo ends";
const WHOLE: &str = "a 4\nb 13\nb 41\nb 126\nends\n";

impl Batch {
    /// Leaves the job with work that its checkpoint does not hold.
    fn get_past_a_checkpoint(&self) {
        self.wait_at("b0");
        self.checkpoint();
        self.site.forbid_fresh_start();
        self.site.open("b0");
        self.wait_at("b1");
    }

    fn mark_down(&self, node: &str) {
        let command = format!("scontrol update NodeName={node} State=DOWN Reason=test");
        self.cluster.administer("login", &command);
    }

    #[track_caller]
    fn ends_well(&self, state: &str) {
        self.site.open("b1");
        self.wait_for_state("1", state);
        assert_eq!(self.results("out"), WHOLE);
        assert_eq!(self.read("trail") + "ends\n", WHOLE);
        assert_eq!([self.read("state"), self.read("teed")], ["126\n", "a 4\n"]);
    }
}

#[test]
fn a_requeued_job_evicts_its_predecessor_on_a_node_that_is_cut_off() {
    let Some(batch) = Batch::submit(2, &[], &["--open-mode=append"], SCRIPT) else { return };
    batch.get_past_a_checkpoint();
    batch.cluster.cut_off("n1");
    batch.mark_down("n1");
    batch.wait_for_text("out", "resuming from checkpoint 1");
    batch.wait("the old script to end", || {
        !batch.cluster.administer("n1", "ps -e").contains("slurm_script")
    });
    batch.ends_well("COMPLETED 1");
}

#[test]
fn a_job_outlives_a_node_even_without_no_kill() {
    let Some(mut batch) = Batch::submit(3, &[], &["-N3"], SCRIPT) else { return };
    batch.get_past_a_checkpoint();
    batch.cluster.crash("n2");
    batch.wait("the job to shrink", || batch.field("1", "NodeList:") == "n[1,3]");
    batch.mark_down("n2");
    batch.ends_well("COMPLETED 0");
}

#[test]
fn a_supervisor_that_is_cut_off_resigns_and_its_job_goes_on_with_fewer_nodes() {
    let flags = ["--nodes=1-2", "--no-kill"];
    let Some(batch) = Batch::submit(2, &[], &flags, SCRIPT) else { return };
    batch.get_past_a_checkpoint();
    assert_eq!(batch.field("1", "NodeList:"), "n[1-2]");
    batch.cluster.cut_off("n1");
    batch.mark_down("n1");
    batch.wait("a requeue", || batch.field("1", "RestartCnt:") == "1");
    batch.wait_for_state("1", "RUNNING 1");
    batch.ends_well("COMPLETED 1");
}

#[test]
fn a_job_is_requeued_although_its_supervisor_finished_while_it_was_cut_off() {
    let Some(batch) = Batch::submit(2, &[], &["--nodes=1-2", "--no-kill"], SCRIPT) else { return };
    batch.get_past_a_checkpoint();
    batch.cluster.cut_off("n1");
    batch.site.open("b1");
    // On a slow machine it resigns first.
    batch.wait("the script to end", || {
        batch.read("out").contains("ends") || batch.field("1", "RestartCnt:") == "1"
    });
    batch.mark_down("n1");
    batch.ends_well("COMPLETED 1");
}

#[test]
fn a_job_outlives_the_crash_of_its_supervisors_node_with_and_without_no_kill() {
    for flags in [&["--nodes=1-2", "--no-kill"][..], &["--nodes=1-2"]] {
        let Some(mut batch) = Batch::submit(2, &[], flags, SCRIPT) else { return };
        batch.get_past_a_checkpoint();
        batch.cluster.crash("n1");
        batch.mark_down("n1");
        batch.wait("a requeue", || batch.field("1", "RestartCnt:") == "1");
        batch.wait_for_state("1", "RUNNING 1");
        batch.ends_well("COMPLETED 1");
    }
}
