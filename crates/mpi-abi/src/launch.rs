//! Decides, before a job starts, whether its program can be protected and on which MPI.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, slice};

use belay_control::Problem;

use crate::forwarder::forwarder;
use crate::installed::{self, MPICH_NAMES};
use crate::library::INSTALL_MPICH;
use crate::program::{Binary, Libraries, Program};
use crate::settings::AT_LOAD;
use crate::surroundings::Surroundings;
use crate::{Family, Library};

/// MPICH's libraries, each by MPICH's own name and by Debian's.
const PARTS: [[&str; 2]; 3] = [
    MPICH_NAMES,
    ["libmpifort.so.12", "libmpichfort.so.12"],
    ["libmpicxx.so.12", "libmpichcxx.so.12"],
];

/// What must change for a command to run under protection.
#[derive(Debug, Default)]
pub struct Launch {
    /// Variables to add or override.
    pub environment: Vec<(OsString, OsString)>,
    /// The MPI that the program will run on, where its files show that.
    pub mpi: Option<String>,
    /// Something that the user should know.
    pub notice: Option<String>,
}

/// Refuses a command that cannot be protected, as far as its files show that; what a script or an
/// interpreter goes on to load is checked in `MPI_Init`.
///
/// `substitute` is the prefix of an MPICH to run on. Small files that offer it to the program are
/// kept in `links_directory`, and must stay there as long as the job's images do.
pub fn plan_launch(
    command: &[OsString],
    environment: &[(OsString, OsString)],
    working_directory: &Path,
    substitute: Option<&Path>,
    links_directory: &Path,
) -> Result<Launch, Problem> {
    let surroundings = Surroundings { environment, working_directory };
    let word = command.first().ok_or_else(|| {
        Problem::new("no program was named").hint("write `belay run -n N -- PROGRAM`")
    })?;
    let program = Program::find(word, surroundings)?;
    let chosen = substitute.map(|prefix| named_mpi(&working_directory.join(prefix))).transpose()?;
    let planner = Planner { surroundings, chosen, links_directory };
    let mut launch = match program {
        Program::Script => planner.unseen()?,
        Program::Binary(binary) => planner.binary(&binary)?,
    };
    launch.environment.extend(AT_LOAD.map(|(name, value)| (name.into(), value.into())));
    Ok(launch)
}

/// The usable MPI under the `prefix` that `--mpi` names.
pub fn named_mpi(prefix: &Path) -> Result<Library, Problem> {
    let mut libraries = installed::under(prefix);
    libraries.sort_by_key(|library| library.protectable().is_err());
    let library = libraries.into_iter().next().ok_or_else(|| {
        Problem::new(format!("`--mpi`: there is no MPI library under {}", prefix.display()))
            .hint(format!("name the directory that holds `lib/libmpi.so.12`; {INSTALL_MPICH}"))
    })?;
    library.protectable().map(|_| library)
}

struct Planner<'a> {
    surroundings: Surroundings<'a>,
    /// The MPI that `--mpi` names.
    chosen: Option<Library>,
    links_directory: &'a Path,
}

impl Planner<'_> {
    fn binary(&self, binary: &Binary) -> Result<Launch, Problem> {
        let name = &binary.name;
        let libraries = binary.libraries(self.surroundings, &[])?;
        let own = libraries.mpi();
        let is_chosen = |own: &Library| self.chosen.as_ref().is_none_or(|mpi| mpi.path == own.path);
        let stays = own.as_ref().is_some_and(|own| is_chosen(own) && own.protectable().is_ok());
        if !stays && MPICH_NAMES.iter().any(|name| libraries.includes(name)) {
            return self.substituted(binary, &libraries, own);
        }
        libraries.check_complete(name)?;
        let Some(own) = own else {
            binary.check_may_reach_mpi(&libraries)?;
            return self.unseen();
        };
        if !is_chosen(&own) {
            return Err(Problem::new(format!("`--mpi` cannot replace {own}, which `{name}` uses"))
                .hint("leave it out: only an MPICH can be replaced, by another MPICH"));
        }
        own.protectable()?;
        Ok(Launch { mpi: Some(own.to_string()), ..Launch::default() })
    }

    /// For a program built for MPICH whose `own` one is missing, unusable or not the chosen one.
    fn substituted(
        &self,
        binary: &Binary,
        libraries: &Libraries,
        own: Option<Library>,
    ) -> Result<Launch, Problem> {
        let name = &binary.name;
        let used = PARTS.iter().filter(|names| names.iter().any(|name| libraries.includes(name)));
        let parts_of = |mpich: &Library| -> Option<Vec<_>> {
            used.clone().map(|names| part(mpich, names)).collect()
        };
        let found = || self.usable_mpichs().find(|mpich| parts_of(mpich).is_some());
        let Some(mpich) = self.chosen_mpich()?.or_else(found) else {
            own.as_ref().map(Library::protectable).transpose()?;
            let missing = libraries.check_complete(name).err();
            let cause = missing.map_or(format!("`{name}` has an unknown MPI"), |it| it.cause);
            return Err(Problem::new(cause).hint("name an MPICH for it with `--mpi PREFIX`"));
        };
        let parts = parts_of(&mpich).ok_or_else(|| {
            Problem::new(format!("{mpich} lacks the Fortran or C++ library that `{name}` needs"))
                .hint("use conda-forge's `mpich`, which has both")
        })?;

        let mut environment = vec![self.offer(&mpich, Names::All)?];
        let mut libraries = binary.libraries(self.surroundings, &environment)?;
        if libraries.mpi().is_none_or(|loaded| loaded.path != mpich.path) {
            // The program's RPATH comes before LD_LIBRARY_PATH, but not before a preloaded library.
            let parts: Vec<_> = parts.into_iter().map(PathBuf::into_os_string).collect();
            environment.push(self.surroundings.prepend("LD_PRELOAD", parts.join(":".as_ref())));
            libraries = binary.libraries(self.surroundings, &environment)?;
        }
        libraries.check_complete(name)?;
        let notice = self.chosen.is_none().then(|| match own {
            Some(own) => format!("{} cannot load Belay's provider; using {mpich}", own.name()),
            None => format!("`{name}` does not find its MPICH; using {mpich}"),
        });
        Ok(Launch { environment, mpi: Some(mpich.to_string()), notice })
    }

    /// For a script, wrapper or interpreter, which may go on to start a program on Debian's MPICH.
    fn unseen(&self) -> Result<Launch, Problem> {
        let offer = match self.chosen_mpich()? {
            Some(mpich) => Some(self.offer(&mpich, Names::All)),
            None => self.usable_mpichs().next().map(|mpich| self.offer(&mpich, Names::Debian)),
        };
        Ok(Launch { environment: offer.transpose()?.into_iter().collect(), ..Launch::default() })
    }

    fn chosen_mpich(&self) -> Result<Option<Library>, Problem> {
        match &self.chosen {
            Some(mpi) if mpi.family != Some(Family::Mpich) => {
                Err(Problem::new(format!("`--mpi` names {mpi}, which cannot stand in for another"))
                    .hint("name an MPICH, or leave it out: a program finds its Open MPI by itself"))
            }
            chosen => Ok(chosen.clone()),
        }
    }

    fn usable_mpichs(&self) -> impl Iterator<Item = Library> {
        installed::mpichs(self.surroundings).filter(|mpich| mpich.protectable().is_ok())
    }

    /// The `LD_LIBRARY_PATH` on which `mpich`, and nothing else of its prefix, has these names.
    fn offer(&self, mpich: &Library, names: Names) -> Result<(OsString, OsString), Problem> {
        let hash = xxhash_rust::xxh3::xxh3_64(mpich.path.as_os_str().as_bytes());
        let directory = self.links_directory.join(format!("mpich-{hash:016x}-{}", names as u8));
        for both @ [_, debian] in &PARTS {
            let Some(target) = part(mpich, both) else { continue };
            let offered = if names == Names::All { both } else { slice::from_ref(debian) };
            for name in offered {
                write_once(&directory.join(name), &forwarder(&target)).map_err(|error| {
                    Problem::new(format!("cannot write to {}: {error}", directory.display()))
                        .hint("make it writable, and check that its disk has room")
                })?;
            }
        }
        Ok(self.surroundings.prepend("LD_LIBRARY_PATH", directory))
    }
}

/// Under which names an MPICH is offered. Debian's alone leave other programs on their own MPICH.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Names {
    All,
    Debian,
}

/// One of the libraries that come with `mpich`.
fn part(mpich: &Library, names: &[&str; 2]) -> Option<PathBuf> {
    names.iter().map(|name| mpich.path.with_file_name(name)).find(|path| path.is_file())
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
