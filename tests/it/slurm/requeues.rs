//! A script that runs again from the top ends as if it had run once.

use super::{Batch, LINUXPROC};

const STEPS: &str = r#"
    mkdir -p bin; cp stage bin/; echo 1 > start; cp start state; rm -f trail
    echo begins
    belay run bin/stage a 1 > log
    cp state after-a
    answer=$(belay run bin/stage b 0 7); echo "b said $answer, with code $?"
    belay run bin/stage c 1 | tee -a teed
    belay run bin/stage d 1 >> log
    echo ends"#;

#[test]
fn a_job_that_needs_three_time_limits_finishes_after_one_sbatch() {
    let Some(batch) = Batch::submit(1, &[], &["-n2", "--time=10"], STEPS) else { return };
    batch.site.open("a0");
    batch.wait_at("c0");
    batch.bring_the_limit_near();
    batch.wait_for_state("1", "PENDING 1");
    assert!(!batch.read("log").contains('d'), "the script went on");
    batch.site.open("c0");
    batch.wait_for_state("1", "RUNNING 1");
    batch.wait_at("d0");
    batch.bring_the_limit_near();
    batch.wait_for_state("1", "PENDING 2");
    batch.site.forbid_fresh_start();
    batch.site.open("d0");
    batch.wait_for_state("1", "COMPLETED 2");

    assert_eq!(batch.results("out"), "begins\nb said b 43, with code 7\nc 130\nc 392\nends\n");
    assert_eq!(batch.read("out").matches("rank 1 waits").count(), 3);
    assert_eq!(batch.read("log"), "a 4\na 14\nd 1177\nd 3533\n");
    assert_eq!(batch.read("teed"), "c 130\nc 392\n");
    assert_eq!(batch.read("trail"), "a 4\na 14\nb 43\nc 130\nc 392\nd 1177\nd 3533\n");
    assert_eq!([batch.read("after-a"), batch.read("state")], ["14\n", "3533\n"]);
    assert!(batch.site.path("belay/1-4").exists() && !batch.site.path("belay/1-5").exists());

    assert!(batch.site.path("belay/.slurm-1").exists());
    batch.run("belay", &["clean"]).success();
    assert!(!batch.site.path("belay/.slurm-1").exists());
}

#[test]
fn steps_side_by_side_in_a_task_of_an_array_each_find_their_own_job() {
    // The last task has the array's own id.
    let script = r#"
        [ $SLURM_ARRAY_TASK_ID = 1 ] || exit 0
        step() { mkdir -p $1; cd $1; echo $2 > state; belay run -n 1 --dir job ../stage $1 1 > ../$1.log; touch over; }
        if [ -z "$SLURM_RESTART_COUNT" ]; then step x 1 & step y 2 & else step y 2 & sleep 0.2; step x 1 & fi
        wait"#;
    let flags = ["--array=0-1", "--open-mode=append"];
    let Some(batch) = Batch::submit(1, &LINUXPROC, &flags, script) else { return };
    batch.wait_at("x0");
    batch.wait_at("y0");
    let terminate_x =
        "kill -TERM $(ls x/job/belay.lock | sed -n 's/^supervisor,\\([0-9]*\\).*/\\1/p')";
    batch
        .run("ssh", &["n1", &format!("cd {}; {terminate_x}", batch.site.path("").display())])
        .success();
    batch.wait_for_state("1_1", "PENDING 1");
    assert!(!batch.site.path("x/over").exists() && !batch.site.path("y/over").exists());
    batch.site.forbid_fresh_start();
    ["x0", "y0"].into_iter().for_each(|gate| batch.site.open(gate));
    batch.wait_for_state("1_1", "COMPLETED 1");
    batch.wait_for_state("1_0", "COMPLETED 0");
    assert_eq!([batch.read("x.log"), batch.read("y.log")], ["x 4\nx 14\n", "y 7\ny 23\n"]);
    assert_eq!(batch.read("out").matches("waits at gate").count(), 2);
}

#[test]
fn a_job_that_may_not_be_requeued_says_how_to_go_on() {
    let script = "echo 1 > state; belay run ./stage a 1; echo code $?; belay run ./stage b 0";
    let flags = ["--no-requeue", "--time=10"];
    let Some(batch) = Batch::submit(1, &[], &flags, script) else { return };
    batch.wait_at("a0");
    batch.bring_the_limit_near();
    batch.wait_for_state("1", "FAILED 0");
    assert!(batch.read("out").contains("may not be requeued; go on with `belay resume belay/1`"));
    assert_eq!(batch.results("out"), "a 4\ncode 75\n");

    batch.site.forbid_fresh_start();
    batch.site.open("a0");
    let script = "belay run --dir belay/1 ./stage a 1; belay resume belay/1";
    batch.run("sbatch", &["--output=second", "--wrap", script]).success();
    batch.wait_for_state("2", "COMPLETED 0");
    assert!(batch.read("second").contains("holds an unfinished job"));
    assert_eq!(batch.results("second"), "a 14\n");
}

#[test]
fn a_job_that_commits_nothing_in_an_allocation_is_not_requeued() {
    let script = "set -e; belay run sh -c 'echo begun; exec sleep 600'; echo the next line";
    let Some(batch) = Batch::submit(1, &[], &["--time=10"], script) else { return };
    batch.wait_for_text("out", "begun");
    batch.bring_the_limit_near();
    batch.wait_for_state("1", "FAILED 0");
    assert!(batch.read("out").contains("committed nothing"));
    assert_eq!(batch.results("out"), "begun\n");
}

#[test]
fn a_changed_file_that_is_too_large_to_copy_must_not_be_overwritten() {
    let script =
        "echo 1 > state; truncate -s 200M state; belay run ./stage a 1; echo the next line";
    let Some(batch) = Batch::submit(1, &[], &[], script) else { return };
    batch.wait_at("a0");
    batch.wait_for_a_step();
    batch.run("scancel", &["--signal=TERM", "1"]).success();
    batch.wait_for_state("1", "FAILED 1");
    let said = batch.read("out");
    assert!(said.contains("has overwritten") && !said.contains("belay resume"), "{said}");
    assert_eq!(batch.results("out"), "a 4\n");
}

#[test]
fn a_finished_steps_file_that_is_too_large_to_copy_outlives_an_rm() {
    let script = "rm -rf first; mkdir first; cd first; echo 1 > state; truncate -s 200M state
        belay run --dir ../job ../stage a 0; cd ..
        head -n 1 first/state > state; belay run ./stage b 1; head -n 1 first/state
        stat -c '%h link' first/state";
    let Some(batch) = Batch::submit(1, &[], &[], script) else { return };
    batch.wait_at("b0");
    batch.wait_for_a_step();
    batch.run("scancel", &["--signal=TERM", "1"]).success();
    batch.wait_for_state("1", "PENDING 1");
    batch.site.open("b0");
    batch.wait_for_state("1", "COMPLETED 1");
    assert_eq!(batch.results("out"), "a 4\nb 13\nb 41\n4\n1 link\n");
}
