//! The commands that start a measuring job: `belay run`, or the MPI's own launcher.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use belay_control::Problem;
use belay_hosts::Host;
use belay_mpi_abi::Library;
use belay_mpi_abi::settings::provider_settings;

use super::Link;

/// Keeps the traffic of all MPIs and their launchers off the machine's other interfaces.
const ON_LOOPBACK: [&str; 6] = [
    "OMPI_MCA_oob_tcp_if_include",
    "OMPI_MCA_btl_tcp_if_include",
    "PRTE_MCA_prte_if_include",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
];
const OPEN_MPI_OVER_TCP: &[(&str, &str)] = &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "tcp,self")];
const MPICH_OVER_TCP: &[(&str, &str)] = &[
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
    ("FI_PROVIDER", "tcp"),
    ("UCX_TLS", "tcp,self"),
];

/// One measuring job.
pub struct Launch<'a> {
    pub belay: &'a Path,
    pub mpi: &'a Library,
    pub hosts: &'a [Host],
    pub ranks_per_host: u32,
    pub is_this_machine: bool,
    pub rsh: Option<&'a [String]>,
    /// For the offload link.
    pub provider: Option<&'a str>,
    /// An empty directory that all hosts see.
    pub scratch: &'a Path,
}

impl Launch<'_> {
    /// It lacks only the ranks' command.
    pub fn command(&self, link: Link) -> Result<Command, Problem> {
        let mut command = match link {
            Link::SharedMemory | Link::Tcp | Link::Offload => self.under_belay(link)?,
            Link::Mpi | Link::MpiTcp => self.under_own_launcher(link)?,
        };
        command.args(["-n", &(self.ranks_per_host as usize * self.hosts.len()).to_string()]);
        Ok(command)
    }

    fn under_belay(&self, link: Link) -> Result<Command, Problem> {
        self.mpi.protectable()?;
        let between = match (link, self.provider) {
            (Link::Offload, Some(provider)) => format!("offload:{provider}"),
            (Link::Offload, None) => "offload".into(),
            _ => "tcp".into(),
        };
        let entry = |Host { name, user, port, .. }: &Host| {
            let user = user.as_ref().map_or(String::new(), |user| format!(" user={user}"));
            let port = port.map_or(String::new(), |port| format!(" port={port}"));
            format!("{name} slots={}{user}{port}", self.ranks_per_host)
        };
        let mut command = Command::new(self.belay);
        // A checkpoint or a rollback would be timed with the messages.
        command.args(["run", "--every=never", "--max-restarts=0", "--link", &between]);
        command.arg("--dir").arg(self.scratch.join("job"));
        command.arg(format!("--hosts={}", Vec::from_iter(self.hosts.iter().map(entry)).join(" ")));
        command.args(self.rsh.map(|words| format!("--rsh={}", shell_words(words))));
        command
            .env("FI_BELAY_SHARED_MEMORY", if link == Link::SharedMemory { "yes" } else { "no" });
        // In a batch script, `run` would otherwise keep this job's end for a requeue to repeat.
        command.env_remove("ENVIRONMENT");
        Ok(command)
    }

    fn under_own_launcher(&self, link: Link) -> Result<Command, Problem> {
        let is_open_mpi = self.mpi.is_open_mpi() == Some(true);
        let mut command = Command::new(find_launcher(&self.mpi.path, is_open_mpi)?);
        // After `belay env`, the MPI's own transport would be Belay's.
        if env::var_os("FI_PROVIDER").is_some_and(|name| name == "belay") {
            for setting in provider_settings() {
                command.env_remove(setting.name);
            }
        }
        if self.is_this_machine {
            command.envs(ON_LOOPBACK.map(|name| (name, "lo")));
        }
        if link == Link::MpiTcp {
            let settings = if is_open_mpi { OPEN_MPI_OVER_TCP } else { MPICH_OVER_TCP };
            command.envs(settings.iter().copied());
        }
        let (hosts, rsh) = (self.host_names()?, self.rsh_script()?);
        if is_open_mpi {
            // The ranks bind themselves, within what the user may use.
            command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
            let entries = hosts.iter().map(|host| format!("{host}:{}", self.ranks_per_host));
            command.args(["--host", &Vec::from_iter(entries).join(",")]);
            for name in ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"] {
                command.envs(rsh.as_ref().map(|script| (name, script)));
            }
        } else {
            // Intel's takes no counts in the list.
            command.args(["-hosts", &hosts.join(","), "-ppn", &self.ranks_per_host.to_string()]);
            if self.is_this_machine {
                command.args(["-launcher", "fork", "-localhost", "127.0.0.1"]);
            } else if let Some(script) = rsh {
                command.args(["-launcher", "rsh", "-launcher-exec"]).arg(script);
            }
        }
        Ok(command)
    }

    fn host_names(&self) -> Result<Vec<&str>, Problem> {
        if self.is_this_machine {
            return Ok(vec!["localhost"]);
        }
        if self.hosts.iter().any(|host| host.user.is_some() || host.port.is_some()) {
            return Err(Problem::new(
                "the MPI's launcher is not given a user or a port for a host",
            )
            .hint("put them in ~/.ssh/config, and name only the hosts"));
        }
        Ok(self.hosts.iter().map(|host| host.name.as_str()).collect())
    }

    /// The launchers take one program, where `--rsh` is any command.
    fn rsh_script(&self) -> Result<Option<PathBuf>, Problem> {
        let Some(words) = self.rsh.filter(|_| !self.is_this_machine) else { return Ok(None) };
        let path = self.scratch.join("login");
        (fs::File::options().write(true).create_new(true).mode(0o700).open(&path))
            .and_then(|mut file| writeln!(file, "#!/bin/sh\nexec {} \"$@\"", shell_words(words)))
            .map_err(|error| Problem::new(format!("cannot write {}: {error}", path.display())))?;
        Ok(Some(path))
    }
}

fn shell_words(words: &[String]) -> String {
    shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
}

/// The one in the library's own installation: another on the `PATH` may belong to another MPI.
fn find_launcher(library: &Path, is_open_mpi: bool) -> Result<PathBuf, Problem> {
    // Debian's plain names lead to whichever MPI is its default.
    let names =
        if is_open_mpi { ["mpirun.openmpi", "mpirun"] } else { ["mpiexec.hydra", "mpiexec"] };
    let is_libraries =
        |directory: &&Path| ["lib", "lib64"].iter().any(|it| directory.ends_with(it));
    let prefixes = library.ancestors().filter(is_libraries).filter_map(Path::parent);
    let mut candidates = prefixes.flat_map(|it| names.map(|name| it.join("bin").join(name)));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        Problem::new(format!("no `{}` is installed with {}", names[1], library.display()))
            .hint("install the MPI's launcher, or name another MPI with --mpi")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launcher_is_that_of_the_librarys_own_installation() {
        let prefix = tempfile::tempdir().unwrap();
        let (bin, library) = (prefix.path().join("bin"), prefix.path().join("lib/x86/libmpi.so"));
        assert!(find_launcher(&library, true).unwrap_err().cause.starts_with("no `mpirun`"));
        fs::create_dir(&bin).unwrap();
        for name in ["mpirun", "mpirun.openmpi", "mpiexec"] {
            fs::write(bin.join(name), "").unwrap();
        }
        assert_eq!(find_launcher(&library, true), Ok(bin.join("mpirun.openmpi")));
        assert_eq!(find_launcher(&library, false), Ok(bin.join("mpiexec")));
    }
}
