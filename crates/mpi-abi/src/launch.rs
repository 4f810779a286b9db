//! Decides, before a job starts, whether its program can be protected and on which MPI.

use std::ffi::OsString;
use std::path::Path;

use belay_control::Problem;

use crate::parts::{crays_part, debians_names};
use crate::product::{Interface, Product};
use crate::program::{Binary, Libraries, Program};
use crate::settings::AT_LOAD;
use crate::substitute::Substitute;
use crate::surroundings::Surroundings;
use crate::{Library, container, installed};

/// What must change for a command to run under protection.
#[derive(Debug, Default)]
pub struct Launch {
    /// Variables to add or override.
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) unset: &'static [&'static str],
    /// The MPI that the program will run on, where its files show that.
    pub mpi: Option<String>,
    /// Something that the user should know.
    pub notice: Option<String>,
    /// The program, or a library of its own, that calls `MPI_Win_allocate_shared`.
    pub maker_of_shared_windows: Option<String>,
}

impl Launch {
    pub fn change(&self, environment: &mut Vec<(OsString, OsString)>) {
        environment.retain(|(name, _)| {
            self.unset.iter().all(|other| name != other)
                && self.environment.iter().all(|(other, _)| name != other)
        });
        environment.extend_from_slice(&self.environment);
    }
}

/// Refuses a command that cannot be protected, as far as its files show that; what a script or an
/// interpreter goes on to load is checked in `MPI_Init`.
///
/// `substitute` is the prefix of an MPI to run on. Small files that offer it to the program are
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
    container::check_file(&word.to_string_lossy(), &working_directory.join(word))?;
    let program = Program::find(word, surroundings);
    // An MPI program may have any name and any arguments.
    if !matches!(&program, Ok(Program::Binary(binary)) if binary.calls_mpi()) {
        container::check_command(command)?;
    }
    let program = program?;
    let chosen = substitute.map(|prefix| named_mpi(&working_directory.join(prefix))).transpose()?;
    let planner = Planner { surroundings, chosen, links_directory };
    let mut launch = match program {
        Program::Script => planner.unseen()?,
        Program::Binary(binary) => {
            let libraries = binary.libraries(surroundings, &[])?;
            let maker_of_shared_windows = binary.maker_of_shared_windows(&libraries);
            Launch { maker_of_shared_windows, ..planner.binary(&binary, libraries)? }
        }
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
            .hint("name the directory that holds `lib/libmpi.so.12` or `lib/libmpi.so.40`")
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
    fn binary(&self, binary: &Binary, libraries: Libraries) -> Result<Launch, Problem> {
        let name = &binary.name;
        let own = libraries.mpi();
        let is_chosen = |own: &Library| self.chosen.as_ref().is_none_or(|mpi| mpi.path == own.path);
        let stays = own.as_ref().is_some_and(|own| is_chosen(own) && own.protectable().is_ok());
        if !stays && let Some(interface) = libraries.interface(own.as_ref()) {
            return match &self.chosen {
                Some(mpi) if mpi.interface() == Some(interface) => {
                    self.substitute(mpi, interface).under(binary, &libraries)
                }
                Some(mpi) => {
                    let own = own.map_or(interface.to_string(), |own| own.name());
                    let cause = format!("{mpi} cannot stand in for {own}, which `{name}` uses");
                    Err(Problem::new(cause).hint(format!(
                        "their binary interfaces differ: give `--mpi` an {interface}, or leave it out"
                    )))
                }
                None => self.on_another(binary, &libraries, interface, own),
            };
        }
        libraries.check_complete(name)?;
        let Some(own) = own else {
            binary.check_may_reach_mpi(&libraries)?;
            return self.unseen();
        };
        own.protectable()?;
        if !is_chosen(&own) {
            return Err(Problem::new(format!("`--mpi` cannot replace {own}, which `{name}` uses"))
                .hint(
                    "leave it out: the program asks for its MPI by a name that Belay does not know",
                ));
        }
        Ok(Launch { mpi: Some(own.to_string()), ..Launch::default() })
    }

    /// Looks for an MPI for a program whose `own` one is missing or unusable.
    fn on_another(
        &self,
        binary: &Binary,
        libraries: &Libraries,
        interface: Interface,
        own: Option<Library>,
    ) -> Result<Launch, Problem> {
        let name = &binary.name;
        let is_crays = libraries.names().any(|name| crays_part(name).is_some());
        let mut problem = match (&own, libraries.check_complete(name)) {
            (Some(own), _) => own.protectable().expect_err("a usable MPI stays"),
            (None, _) if is_crays => {
                Problem::new(format!("`{name}` was built for Cray MPICH")).hint(interface.remedy())
            }
            (None, Err(missing)) => Problem::new(missing.cause).hint(format!(
                "add them to LD_LIBRARY_PATH, or name an {interface} with `--mpi PREFIX`"
            )),
            (None, Ok(())) => {
                Problem::new(format!("`{name}` has an unknown MPI")).hint(interface.remedy())
            }
        };
        // A vendor's MPI is there for its network, so giving it up is left to the user.
        let is_vendors =
            |own: &Library| matches!(own.product, Product::CrayMpich | Product::Mvapich);
        if is_crays || own.as_ref().is_some_and(is_vendors) {
            return Err(problem);
        }
        // Where only a binding was found, its own MPI is likely to be beside it.
        let beside = libraries.directories_of(interface);
        for mpi in installed::usable(interface, beside, self.surroundings) {
            match self.substitute(&mpi, interface).under(binary, libraries) {
                Ok(launch) => {
                    let notice = match &own {
                        Some(own) => format!("{} cannot load Belay's provider", own.name()),
                        None => format!("`{name}` does not find its MPI"),
                    };
                    return Ok(Launch { notice: Some(format!("{notice}; using {mpi}")), ..launch });
                }
                Err(misfit) => problem.cause = format!("{}; {}", problem.cause, misfit.cause),
            }
        }
        Err(problem)
    }

    /// For a script, wrapper or interpreter, which may go on to start a program on Debian's MPICH.
    fn unseen(&self) -> Result<Launch, Problem> {
        if let Some(mpi) = &self.chosen {
            let interface = mpi.interface().expect("a usable MPI has one");
            return self.substitute(mpi, interface).under_any();
        }
        match installed::usable(Interface::Mpich, Vec::new(), self.surroundings).next() {
            Some(mpi) => Ok(self.substitute(&mpi, Interface::Mpich).offer(debians_names())?.0),
            None => Ok(Launch::default()),
        }
    }

    fn substitute<'s>(&'s self, mpi: &'s Library, interface: Interface) -> Substitute<'s> {
        let Self { surroundings, links_directory, .. } = *self;
        Substitute { mpi, interface, surroundings, links_directory }
    }
}
