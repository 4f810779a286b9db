//! The rank library's hooks, under programs that are not MPI. A thread stands in for the agent,
//! so that the test chooses the moment of each cut and sees the files right after a rollback.

use std::process::Command;
use std::thread;

use belay_control::node::Secret;
use belay_control::packet;
use belay_control::rank::{AGENT_VARIABLE, Call, RANK_VARIABLE, Reply, SECRET_VARIABLE};
use belay_journal::{Journal, Places};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::{CONTENT, TIMES, describe};
use crate::harness::{Flavor, Site};

struct Journalled {
    site: Site,
    journal: Journal,
}

impl Journalled {
    fn new() -> Self {
        let site = Site::new();
        let job = site.job_directory();
        let places = Places { job: &job, working_directory: &job, local_images: None };
        let journal = Journal::open(places, 1).unwrap();
        journal.roll_back(0).unwrap();
        let state = journal.state().to_owned();
        let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let name = site.root().as_os_str().as_encoded_bytes();
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(name).unwrap()).unwrap();
        net::listen(&listener, 16).unwrap();
        thread::spawn(move || {
            let mut buffer = vec![0; packet::MAX_BYTES];
            while let Ok(caller) = net::accept(&listener) {
                let reply = Reply::Journal { state: state.clone() };
                let _ = packet::receive::<Secret>(&caller, &mut buffer, drop)
                    .and_then(|_| packet::receive::<Call>(&caller, &mut buffer, drop))
                    .and_then(|_| packet::send(&caller, &mut buffer, &reply, &[]));
            }
        });
        Self { site, journal }
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-ec", script]).env("LD_PRELOAD", env!("BELAY_PAYLOAD"));
        command.env(AGENT_VARIABLE, self.site.root()).env(RANK_VARIABLE, "0");
        command.env(SECRET_VARIABLE, "00".repeat(size_of::<Secret>()));
        command
    }

    fn run(&self, script: &str) {
        let outcome = self.site.output(&mut self.shell(script)).success();
        assert_eq!(outcome.stderr, "");
    }
}

/// `change` must do what it does without Belay, and be undone exactly.
fn is_undone(prepare: &str, change: &str) {
    let plain = Site::new();
    plain.output(Command::new("bash").args(["-ec", &format!("{prepare}\n{change}")])).success();

    let job = Journalled::new();
    job.run(prepare);
    job.journal.begin_cut(1).unwrap();
    job.journal.finish_cut(1).sync().unwrap();
    let before = describe(&job.site, ".", TIMES);
    job.run(change);
    assert_eq!(describe(&job.site, ".", CONTENT), describe(&plain, ".", CONTENT));
    assert_eq!(job.journal.roll_back(1).unwrap(), []);
    assert_eq!(describe(&job.site, ".", TIMES), before);
    assert_eq!(job.journal.roll_back(0).unwrap(), []);
    assert_eq!(describe(&job.site, ".", CONTENT), "");
}

#[test]
fn every_function_of_the_c_library() {
    let program = need!(Flavor::OpenMpi4).compile("files/calls.c");
    is_undone(&format!("{} prepare", program.display()), program.to_str().unwrap());
}

#[test]
fn shell_tools() {
    is_undone(
        "mkdir -p tree/deep; seq 100000 >tree/deep/numbers; for name in a b c d e f g; do echo $name >$name; done",
        "exec 3>>a; echo more >&3; exec 3>&-
         cp tree/deep/numbers b; cp -a tree copy; mv copy/deep moved; sed -i s/c/changed/ c
         tar cf - tree | (mkdir unpacked; tar xf - -C unpacked); rm -r tree
         echo x | dd of=d bs=1 seek=1 conv=notrunc status=none; touch -d 2001-01-01 e
         chmod -R a-w moved; chmod u+w moved; ln -sf a f; (echo again >/dev/stdout) >>g
         seq 9 | tee new | sort -r -o a",
    );
}

#[test]
fn python() {
    let python = need!(Flavor::OpenMpi4).python();
    let script = "import mmap, os, shutil, subprocess
print('more', file=open('a', 'a'))
shutil.copy2('a', 'b'); shutil.rmtree('tree'); os.replace('c', 'd')
with open('e', 'r+b') as file: mmap.mmap(file.fileno(), 0)[0] = 33
subprocess.run(['echo', 'child'], stdout=open('f', 'w'))";
    is_undone(
        "mkdir -p tree/deep; for name in a b c d e f tree/deep/g; do echo $name >$name; done",
        &format!("{} -B <<'END'\n{script}\nEND", python.display()),
    );
}

#[test]
fn a_size_limit_spoils_the_journal_and_not_the_job() {
    let job = Journalled::new();
    job.site.write("big", vec![b'x'; 1 << 20]);
    job.run("ulimit -f 100; echo small >big");
    assert_eq!(job.site.read("big"), "small\n");
    let error = job.journal.roll_back(0).unwrap_err().to_string();
    assert!(error.contains("big was not journalled: File too large"), "{error}");
}
