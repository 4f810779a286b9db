//! The files that all hosts of a test cluster share: accounts, ssh keys and Slurm's settings.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use super::{USER, USER_ID, address, run};

pub fn write_common(state: &Path, hosts: &[String]) {
    for directory in ["etc/ssh", "etc/slurm", "log", "home", "slurmctld"] {
        fs::create_dir_all(state.join(directory)).expect("the state is writable");
    }
    fs::set_permissions(state, fs::Permissions::from_mode(0o755)).expect("it is ours");
    let put = |name: &str, text: &str| fs::write(state.join(name), text).expect("it is writable");
    let names =
        hosts.iter().enumerate().map(|(index, host)| format!("{} {host}\n", address(index)));
    put("etc/hosts", &format!("127.0.0.1 localhost\n{}", names.collect::<String>()));
    let home = state.join("home");
    put(
        "etc/passwd",
        &format!(
            "root:*:0:0::/:/bin/sh\nsshd:*:99:99::/run/sshd:/bin/false\n\
             {USER}:*:{USER_ID}:{USER_ID}::{}:/bin/bash\n",
            home.display()
        ),
    );
    put("etc/group", &format!("root:*:0:\ntty:*:5:\n{USER}:*:{USER_ID}:\n"));

    for key in ["host", "user"].map(|name| state.join("etc/ssh").join(name)) {
        run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(key));
    }
    for path in [home, state.join("etc/ssh/user")] {
        chown(path, Some(USER_ID), Some(USER_ID)).expect("root may give files away");
    }
    let host_key = fs::read_to_string(state.join("etc/ssh/host.pub")).expect("it was just made");
    put("etc/ssh/ssh_known_hosts", &format!("* {host_key}"));
    put("etc/ssh/ssh_config", "IdentityFile /etc/ssh/user\nKexAlgorithms curve25519-sha256\n");
    put("etc/ssh/sshd_config", "HostKey /etc/ssh/host\nAuthorizedKeysFile /etc/ssh/user.pub\n");
}

/// Each of `changes` replaces the line that begins with the same key.
pub fn write_slurm(state: &Path, nodes: usize, changes: &[&str]) {
    let place = state.display();
    let usual = format!(
        "ClusterName=belay
         SlurmctldHost=login
         SlurmUser=root
         StateSaveLocation={place}/slurmctld
         SlurmctldLogFile={place}/log/slurmctld
         SlurmdLogFile={place}/log/%n.slurmd
         SlurmdSpoolDir=/run/slurmd
         MailProg=/bin/true
         ProctrackType=proctrack/cgroup
         TaskPlugin=task/cgroup
         SelectType=select/cons_tres
         SelectTypeParameters=CR_Core_Memory
         DefMemPerCPU=1024
         SlurmdParameters=config_overrides
         SlurmdTimeout=10
         ReturnToService=2
         KillWait=5
         AuthInfo=cred_expire=5
         SchedulerParameters=sched_interval=1,batch_sched_delay=0
         NodeName=n[1-{nodes}] CPUs=4 Sockets=1 CoresPerSocket=4 RealMemory=4096
         PartitionName=all Nodes=ALL Default=YES"
    );
    let lines = usual.lines().map(str::trim).chain(changes.iter().copied());
    let by_key: BTreeMap<_, _> = lines.map(|line| (line.split('=').next(), line)).collect();
    let put = |name: &str, text: &str| fs::write(state.join(name), text).expect("it is writable");
    put(
        "etc/slurm/slurm.conf",
        &by_key.into_values().flat_map(|it| [it, "\n"]).collect::<String>(),
    );
    // Cores can be confined only on nodes that claim no more than the machine has.
    let cores = if changes.iter().any(|it| it.starts_with("NodeName=")) { "yes" } else { "no" };
    put(
        "etc/slurm/cgroup.conf",
        &format!("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainCores={cores}\n"),
    );
    put("munge.key", &format!("{place:-<64}"));
}
