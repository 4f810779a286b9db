//! Offers one MPI to a program that was built for another with the same interface.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use belay_control::Problem;

use crate::forwarder::forwarder;
use crate::parts::{OPEN_MPI_INNER, crays_part};
use crate::product::Interface;
use crate::program::{Binary, Libraries};
use crate::surroundings::Surroundings;
use crate::{Launch, Library};

/// These would lead a substitute to the components and files of the Open MPI that it replaces.
const LOCATE_OPEN_MPI: [&str; 12] = [
    "OPAL_PREFIX",
    "OPAL_EXEC_PREFIX",
    "OPAL_LIBDIR",
    "OPAL_PKGLIBDIR",
    "OPAL_DATAROOTDIR",
    "OPAL_DATADIR",
    "OPAL_PKGDATADIR",
    "OPAL_SYSCONFDIR",
    "OMPI_MCA_mca_base_component_path",
    "OMPI_MCA_mca_component_path",
    "PMIX_PREFIX",
    "PMIX_INSTALL_PREFIX",
];

/// Where a Cray's loader finds its MPICH with no module loaded.
const CRAYS_LIBRARIES: &str = "/opt/cray/pe/lib64";

pub struct Substitute<'a> {
    pub mpi: &'a Library,
    pub interface: Interface,
    pub surroundings: Surroundings<'a>,
    pub links_directory: &'a Path,
}

impl Substitute<'_> {
    /// Puts it under `binary`, which would load `libraries`, or says why it does not fit.
    pub fn under(&self, binary: &Binary, libraries: &Libraries) -> Result<Launch, Problem> {
        let Self { mpi, interface, surroundings, .. } = *self;
        let name = &binary.name;
        let rebuild =
            format!("name a newer or fuller {interface}, or build the program with this one");
        if let Some(own) = libraries.mpi()
            && interface == Interface::OpenMpi
            && own.series() > mpi.series()
        {
            let cause = format!("{mpi} is older than {}, which `{name}` uses", own.name());
            return Err(Problem::new(cause).hint(rebuild));
        }
        let is_part = |name: &&str| interface.part_named(name).is_some();
        let used: Vec<_> = libraries.names().filter(is_part).collect();
        if let Some(lacking) = used.iter().find(|name| self.target(name).is_none()) {
            let cause = format!("{mpi} has nothing in place of {lacking}, which `{name}` needs");
            return Err(Problem::new(cause).hint(match lacking.starts_with("libmpi_cxx") {
                true => {
                    "name an Open MPI 4.1 built with `--enable-mpi-cxx`, or build the program \
                    again with `-DOMPI_SKIP_MPICXX`"
                }
                false => &rebuild,
            }));
        }

        let (mut launch, directory) = self.offer(self.usual_names().chain(used.iter().copied()))?;
        let mut loaded = binary.libraries(surroundings, &launch.environment)?;
        let is_replaced = |name: &&str| is_part(name) || OPEN_MPI_INNER.contains(name);
        let is_bypassed = |name: &&str| !loaded.includes(&directory.join(name));
        if libraries
            .names()
            .filter(is_replaced)
            .any(|name| loaded.names().any(|other| other == name) && is_bypassed(&name))
        {
            // The program's RPATH comes before LD_LIBRARY_PATH, but not before a preloaded library.
            let files = libraries.names().filter(is_replaced).map(|name| directory.join(name));
            let files: Vec<_> = files.map(PathBuf::into_os_string).collect();
            launch.environment.push(surroundings.prepend("LD_PRELOAD", files.join(":".as_ref())));
            loaded = binary.libraries(surroundings, &launch.environment)?;
        }
        loaded.check_complete(name)?;
        if let Some(symbol) = binary.undefined_mpi_symbol(surroundings, &launch.environment)? {
            return Err(
                Problem::new(format!("{mpi} lacks `{symbol}`, which `{name}` needs")).hint(rebuild)
            );
        }
        Ok(Launch { mpi: Some(mpi.to_string()), ..launch })
    }

    /// Puts it under whichever program of its interface a script or interpreter goes on to load.
    pub fn under_any(&self) -> Result<Launch, Problem> {
        let directories = self.surroundings.directories("LD_LIBRARY_PATH");
        let crays: Vec<_> = (directories.chain([CRAYS_LIBRARIES.into()]))
            .flat_map(|directory| file_names(&directory))
            .filter(|name| crays_part(name).is_some())
            .collect();
        Ok(self.offer(self.usual_names().chain(crays.iter().map(String::as_str)))?.0)
    }

    /// Gives it these names, and nothing else of its prefix, in a directory on `LD_LIBRARY_PATH`.
    pub fn offer<'n>(
        &self,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<(Launch, PathBuf), Problem> {
        let files: BTreeMap<_, _> = (names.map(str::to_owned).chain(self.components_libraries()))
            .filter_map(|name| Some((forwarder(&name, &self.target(&name)?), name)))
            .collect();
        let hash = xxhash_rust::xxh3::xxh3_64(&files.keys().flatten().copied().collect::<Vec<_>>());
        let directory = self.links_directory.join(format!("{hash:016x}"));
        for (contents, name) in &files {
            write_once(&directory.join(name), contents).map_err(|error| {
                Problem::new(format!("cannot write to {}: {error}", directory.display()))
                    .hint("make it writable, and check that its disk has room")
            })?;
        }
        let mut launch = Launch::default();
        launch.environment.push(self.surroundings.prepend("LD_LIBRARY_PATH", &directory));
        if self.interface == Interface::OpenMpi {
            launch.unset = &LOCATE_OPEN_MPI;
            launch.environment.extend(self.opal_prefix());
        }
        Ok((launch, directory))
    }

    fn usual_names<'n>(&self) -> impl Iterator<Item = &'n str> + use<'n> {
        let inner = if self.interface == Interface::OpenMpi { &OPEN_MPI_INNER[..] } else { &[] };
        self.interface.parts().iter().copied().flatten().chain(inner).copied()
    }

    /// What Open MPI's components link to, lest they find the replaced MPI's on `LD_LIBRARY_PATH`.
    fn components_libraries(&self) -> impl Iterator<Item = String> {
        let beside = self.mpi.path.parent().filter(|_| self.interface == Interface::OpenMpi);
        let is_common = |name: &String| name.starts_with("libmca_common_") && name.contains(".so.");
        beside.into_iter().flat_map(file_names).filter(is_common)
    }

    fn target(&self, name: &str) -> Option<PathBuf> {
        if let Some(part) = self.interface.part_named(name) {
            return self.mpi.part(part);
        }
        let is_open_mpi = self.interface == Interface::OpenMpi;
        // Another version's inner library must not load, for it would take over this one's symbols.
        let instead = || OPEN_MPI_INNER.contains(&name).then(|| self.mpi.path.clone());
        self.mpi.part(&[name]).or_else(instead).filter(|_| is_open_mpi)
    }

    /// An Open MPI that has been moved since it was built finds its files only by this.
    fn opal_prefix(&self) -> Option<(OsString, OsString)> {
        let prefix = self.mpi.path.parent()?.parent()?;
        prefix.join("share/openmpi").is_dir().then(|| ("OPAL_PREFIX".into(), prefix.into()))
    }
}

fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Leaves a right file alone, since images of other jobs may refer to it.
pub fn write_once(path: &Path, contents: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(contents)?;
    match file.persist_noclobber(path) {
        Err(clash) if fs::read(path)? != contents => clash.file.persist(path).map(drop)?,
        _ => {}
    }
    Ok(())
}
