//! The libraries that an MPI consists of, and the names by which programs ask for them.

use crate::product::Interface;

/// One library, by each of its names.
pub type Part = &'static [&'static str];

/// By MPICH's own name, by Debian's, and by MVAPICH 4's.
const MPICH: [Part; 3] = [
    &["libmpi.so.12", "libmpich.so.12", "libmpi.so.0"],
    &["libmpifort.so.12", "libmpichfort.so.12", "libmpifort.so.0"],
    &["libmpicxx.so.12", "libmpichcxx.so.12", "libmpicxx.so.0"],
];

/// Open MPI 3 to 5 use the same names.
const OPEN_MPI: [Part; 6] = [
    &["libmpi.so.40"],
    &["libmpi_mpifh.so.40"],
    &["libmpi_usempi_ignore_tkr.so.40"],
    &["libmpi_usempi.so.40"],
    &["libmpi_usempif08.so.40"],
    &["libmpi_cxx.so.40"],
];

/// Open MPI's inner libraries, which its compiler wrappers may link a program to as well.
pub const OPEN_MPI_INNER: [&str; 3] =
    ["libopen-pal.so.40", "libopen-rte.so.40", "libopen-pal.so.80"];

/// Cray adds the compiler to each name, as in `libmpifort_gnu_123.so.12`.
const CRAY_COMPILERS: [&str; 7] = ["gnu", "cray", "intel", "nvidia", "aocc", "amd", "pgi"];
const CRAY_STEMS: [(&str, Part); 6] = [
    ("libmpi", MPICH[0]),
    ("libmpich", MPICH[0]),
    ("libmpifort", MPICH[1]),
    ("libmpichf90", MPICH[1]),
    ("libmpicxx", MPICH[2]),
    ("libmpichcxx", MPICH[2]),
];

impl Interface {
    pub const ALL: [Self; 2] = [Self::Mpich, Self::OpenMpi];

    /// The first is the MPI itself, the others are its bindings.
    pub fn parts(self) -> &'static [Part] {
        match self {
            Self::Mpich => &MPICH,
            Self::OpenMpi => &OPEN_MPI,
        }
    }

    pub fn part_named(self, name: &str) -> Option<Part> {
        let listed = self.parts().iter().copied().find(|part| part.contains(&name));
        listed.or_else(|| crays_part(name).filter(|_| self == Self::Mpich))
    }
}

/// The part that `name` stands for, if it is one of Cray MPICH's names.
pub fn crays_part(name: &str) -> Option<Part> {
    let mut words = name.split_once(".so.")?.0.split('_');
    let (stem, compiler) = (words.next()?, words.next()?);
    let (_, part) = CRAY_STEMS.into_iter().find(|&(known, _)| known == stem)?;
    CRAY_COMPILERS.contains(&compiler).then_some(part)
}

/// Debian's names for its MPICH, by which no program asks for another.
pub fn debians_names() -> impl Iterator<Item = &'static str> {
    MPICH.into_iter().map(|part| part[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crays_names_are_told_from_their_neighbours() {
        for name in ["libmpi_gnu_123.so.12", "libmpi_cray.so.12", "libmpich_gnu_82.so.3"] {
            assert_eq!(crays_part(name), Some(MPICH[0]), "{name}");
        }
        assert_eq!(crays_part("libmpifort_gnu_112.so.12"), Some(MPICH[1]));
        for name in ["libmpi_gtl_cuda.so.0", "libmpi_mpifh.so.40", "libsci_gnu.so.6", "libmpi.so"] {
            assert_eq!(crays_part(name), None, "{name}");
        }
    }
}
