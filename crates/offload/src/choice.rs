//! Decides whether a job tries the offload link, and over which provider.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::path::Path;
use std::{env, fs};

use belay_control::Problem;
use belay_control::link::Link;

use crate::provider::{Library, Offer};

const LIBRARY_VARIABLE: &str = "BELAY_LIBFABRIC";
const LIBRARY_NAME: &str = "libfabric.so.1";
/// Best first: an EFA is also a `verbs` device, though of no use as one.
const RDMA_PROVIDERS: [&str; 3] = ["cxi", "efa", "verbs;ofi_rxm"];

type Environment = [(OsString, OsString)];

/// What a node's choice of provider depends on.
pub struct Site<'a> {
    pub link: &'a Link,
    /// The job's.
    pub environment: &'a Environment,
    /// This node's address on the network that the others reach best.
    pub ip: Option<IpAddr>,
}

pub fn has_rdma_device() -> bool {
    lists_rdma_device(Path::new("/sys/class"))
}

fn lists_rdma_device(classes: &Path) -> bool {
    let has_device =
        |class| fs::read_dir(classes.join(class)).is_ok_and(|mut it| it.next().is_some());
    ["infiniband", "cxi"].into_iter().any(has_device)
}

pub fn tries_offload(link: &Link, has_rdma_device: bool) -> bool {
    matches!(link, Link::Offload(_)) || *link == Link::Auto && has_rdma_device
}

/// What to tell the user when the link cannot be had: a notice if TCP will do, or else an error.
pub fn fall_back(link: &Link, Problem { cause, hint }: Problem) -> Result<Problem, Problem> {
    let hint = hint.map_or(String::new(), |hint| format!("{hint}; or "));
    match link {
        Link::Auto => Ok(Problem::new(format!("using TCP in spite of an RDMA device: {cause}"))
            .hint(format!("{hint}choose TCP with `--link tcp`"))),
        _ => Err(Problem::new(format!("cannot use `--link {link}`: {cause}"))
            .hint(format!("{hint}use `--link tcp`"))),
    }
}

/// The link that a job on several nodes like this one would use. It opens no endpoint.
pub fn describe(link: &Link, environment: &Environment) -> Result<String, Problem> {
    match link {
        _ if tries_offload(link, has_rdma_device()) => {
            let provider = Site { link, environment, ip: None }.open(|offer| Ok(offer.provider()));
            let provider =
                provider.map_err(|problem| fall_back(link, problem).unwrap_or_else(|it| it))?;
            Ok(format!("between nodes, the offload link over {provider}"))
        }
        Link::Auto => Ok("between nodes, TCP: there is no RDMA device".into()),
        _ => Ok("between nodes, TCP".into()),
    }
}

/// The variables to set, or with none to remove, in a process before it loads libfabric.
pub fn settings(environment: &Environment) -> Vec<(&OsStr, Option<&OsStr>)> {
    // The agent forks its ranks, and the libraries behind `psm` would take over its signals.
    let own = ["RDMAV_FORK_SAFE", "IPATH_NO_BACKTRACE", "HFI_NO_BACKTRACE"];
    let own = own.into_iter().map(|name| (OsStr::new(name), Some(OsStr::new("1"))));
    let jobs = environment.iter().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FI_"));
    // In a job's environment this one names Belay's own provider.
    let filter = (OsStr::new("FI_PROVIDER"), None);
    own.chain(jobs.map(|(name, value)| (&**name, Some(&**value)))).chain([filter]).collect()
}

impl Site<'_> {
    /// Tries each provider that may be meant, and reports the first failure if none works.
    pub(crate) fn open<T>(
        &self,
        mut open: impl FnMut(Offer) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let path = self.library_path();
        let library = Library::load(&path).map_err(|error| {
            Problem::new(format!("cannot load libfabric: {error}"))
                .hint(format!("install libfabric, or give its path in {LIBRARY_VARIABLE}"))
        })?;
        let names = match self.link {
            Link::Offload(Some(name)) => vec![name.as_str()],
            Link::Offload(None) => [&RDMA_PROVIDERS[..], &["tcp"]].concat(),
            _ => RDMA_PROVIDERS.to_vec(),
        };
        let mut failure = None;
        for offer in names.iter().filter_map(|name| library.offer(name, self.source_for(name))) {
            match open(offer) {
                Ok(opened) => return Ok(opened),
                Err(problem) => failure = failure.or(Some(problem)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let is_alone = self.ip.is_some_and(|ip| ip.is_loopback());
            let place =
                if is_alone { " on loopback, to which a job on one machine keeps" } else { "" };
            let (path, names) = (path.display(), names.join(" or "));
            Problem::new(format!("{path} has no reliable endpoint of {names}{place}")).hint(format!(
                "see what `fi_info -t FI_EP_RDM` lists, and name a libfabric that has the provider \
                 in {LIBRARY_VARIABLE}"
            ))
        }))
    }

    /// A provider of RDMA picks its own device, unless the job must keep to loopback.
    fn source_for(&self, name: &str) -> Option<IpAddr> {
        let is_over_ip = matches!(name.split(';').next(), Some("tcp" | "net" | "udp" | "sockets"));
        self.ip.filter(|ip| is_over_ip || ip.is_loopback())
    }

    /// The agent may have been started without the job's search path.
    fn library_path(&self) -> OsString {
        let variable = |wanted: &str| {
            let found = self.environment.iter().rfind(|(name, _)| name == wanted);
            found.map(|(_, value)| value).filter(|value| !value.is_empty())
        };
        let searched = || {
            let directories = env::split_paths(variable("LD_LIBRARY_PATH")?);
            let mut files = directories.map(|directory| directory.join(LIBRARY_NAME));
            files.find(|file| file.is_absolute() && file.is_file()).map(OsString::from)
        };
        variable(LIBRARY_VARIABLE).cloned().or_else(searched).unwrap_or(LIBRARY_NAME.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_driver_is_no_device() {
        for (class, device) in [("infiniband", "mlx5_0"), ("cxi", "cxi0")] {
            let classes = tempfile::tempdir().unwrap();
            assert!(!lists_rdma_device(classes.path()));
            fs::create_dir(classes.path().join(class)).unwrap();
            assert!(!lists_rdma_device(classes.path()));
            fs::create_dir(classes.path().join(class).join(device)).unwrap();
            assert!(lists_rdma_device(classes.path()));
        }
    }
}
