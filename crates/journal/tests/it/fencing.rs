//! A node without a lease changes nothing, and what it had on the way lands nowhere.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;
use std::time::Duration;

use belay_control::{layout, lease};
use belay_journal::{Change, Outcome, Span, Target};
use rustix::fs::OFlags;

use crate::cluster::Cluster;
use crate::job::{DISK, Job, entry};

#[test]
fn changes_and_rollbacks_wait_for_a_lease() {
    let job = Job::new();
    let log = job.open("log", OFlags::CREATE | OFlags::APPEND).unwrap();
    job.journal.extend_lease(lease::now());
    let name = job.c_path("log");
    let write = Change::Content(Target::open_file(log.as_fd()), Span::Cursor { length: 1 });
    for change in [write, Change::Remove(entry(&name))] {
        let outcome = job.recorder.perform(&change.examine().unwrap(), &mut || unreachable!());
        assert!(matches!(outcome, Outcome::Held(_)));
    }
    let waits = |work: &(dyn Fn() + Sync)| {
        job.journal.extend_lease(lease::now());
        let before = job.tree();
        thread::scope(|scope| {
            scope.spawn(work);
            thread::sleep(Duration::from_millis(50));
            let meanwhile = job.tree();
            job.journal.extend_lease(Duration::MAX);
            assert_eq!(meanwhile, before);
        });
        assert_ne!(job.tree(), before);
    };
    waits(&|| _ = job.write(&log, b"late").unwrap());
    waits(&|| job.roll_back(0));
}

#[test]
fn a_lost_nodes_late_writes_and_records_land_nowhere() {
    let mut cluster = Cluster::on(DISK, DISK, 2);
    ["log", "moved", "deleted", "idle"].iter().for_each(|name| cluster[0].plant(name, "before\n"));
    cluster.commit(1);
    let before = cluster[0].tree();
    let open = |name| cluster[1].open(name, OFlags::APPEND).unwrap();
    let files = ["log", "moved", "deleted", "idle"].map(open);
    files[..3].iter().for_each(|file| _ = cluster[1].write(file, b"lost\n").unwrap());
    cluster[0].rename("moved", "elsewhere").unwrap();
    cluster[0].remove("deleted").unwrap();
    let segment = layout::journal(&cluster.directory).join("1.undo");
    let segment = File::options().write(true).open(segment).unwrap();

    cluster.template.written = vec![(1, cluster[0].path("idle"))];
    cluster.lose(1);
    cluster.roll_back(1);
    files.iter().for_each(|mut file| file.write_all(b"late\n").unwrap());
    assert_eq!(cluster[0].tree(), before);
    cluster[0].append("log", "again\n");
    segment.write_all_at(&[9; 500], 24).unwrap();
    cluster.roll_back(1);
    assert_eq!(cluster[0].tree(), before);
}

#[test]
fn links_pinned_files_and_survivors_files_keep_their_inodes() {
    let mut cluster = Cluster::on(DISK, DISK, 2);
    let names = ["linked", "pinned", "survivors", "plain"];
    names.iter().for_each(|name| cluster[0].plant(name, "before\n"));
    fs::hard_link(cluster[0].path("linked"), cluster[0].path("link")).unwrap();
    let inodes = |cluster: &Cluster| names.map(|it| cluster[0].path(it).metadata().unwrap().ino());
    let (tree, before) = (cluster[0].tree(), inodes(&cluster));
    names.iter().zip([1, 1, 0, 1]).for_each(|(name, node)| cluster[node].append(name, "lost\n"));
    cluster.template.pinned = vec![cluster[0].path("pinned")];
    cluster.lose(1);
    cluster.roll_back(0);
    let after = inodes(&cluster);
    assert_eq!((&after[..3], after[3] == before[3]), (&before[..3], false));

    // As a wrapper script does between a recovery's two rollbacks.
    cluster[0].replace("plain", "again\n");
    cluster.roll_back(0);
    assert_eq!((inodes(&cluster), cluster[0].tree()), (after, tree));
}
