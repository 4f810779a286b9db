//! Tells the MPIs apart. Those derived from MPICH share its symbols, so they are known by the text
//! that `MPI_Get_library_version` would give.

use std::fmt;

use memchr::memmem;

use crate::elf::Elf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    OpenMpi,
    Mpich,
    IntelMpi,
    CrayMpich,
    Mvapich,
    /// Any MPI's `libmpi_abi`, whose handles are those of the MPI 5 standard.
    StandardAbi,
    Unknown,
}

/// A binary interface: a program built for one MPI runs on others that have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    OpenMpi,
    Mpich,
}

const INTEL_MARK: &str = "Intel(R) MPI Library ";
const CRAY_MARK: &str = "CRAY MPICH";
const MVAPICH_MARKS: [&str; 2] = ["MVAPICH Version", "MVAPICH2 Version"];

impl Product {
    /// Also gives the version, where the file shows it.
    pub fn of(elf: &Elf) -> (Self, Option<String>) {
        if let Some(version) = elf.exported_text("ompi_version_string") {
            return (Self::OpenMpi, Some(version));
        }
        let text = elf.constants().unwrap_or_default();
        let has = |mark: &str| memmem::find(&text, mark.as_bytes()).is_some();
        let exported = || {
            let names = ["MPII_Version_string", "MPIR_Version_string"];
            names.into_iter().find_map(|name| elf.exported_text(name))
        };
        if has(INTEL_MARK) {
            (Self::IntelMpi, number_after(&text, INTEL_MARK).or_else(|| year_release(&text)))
        } else if has(CRAY_MARK) {
            (Self::CrayMpich, number_after(&text, "CRAY MPICH version "))
        } else if MVAPICH_MARKS.into_iter().any(has) {
            (Self::Mvapich, exported())
        } else if elf.exports("MPIR_Dup_fn") {
            (Self::Mpich, exported())
        } else {
            (Self::Unknown, None)
        }
    }

    pub fn interface(self) -> Option<Interface> {
        match self {
            Self::OpenMpi => Some(Interface::OpenMpi),
            Self::StandardAbi | Self::Unknown => None,
            _ => Some(Interface::Mpich),
        }
    }
}

fn number_after(text: &[u8], mark: &str) -> Option<String> {
    memmem::find_iter(text, mark.as_bytes()).find_map(|at| number(&text[at + mark.len()..]))
}

/// Intel MPI's version, such as `2021.18.1`, is a string of its own. The one that it exports is
/// that of the MPICH that it came from.
fn year_release(text: &[u8]) -> Option<String> {
    memmem::find_iter(text, b"\x0020").find_map(|at| {
        let found = number(&text[at + 1..])?;
        (found.find('.') == Some(4) && text.get(at + 1 + found.len()) == Some(&0)).then_some(found)
    })
}

fn number(text: &[u8]) -> Option<String> {
    let digits = text.iter().take_while(|&&byte| byte.is_ascii_digit() || byte == b'.');
    text.first()?.is_ascii_digit().then(|| digits.map(|&byte| char::from(byte)).collect())
}

impl fmt::Display for Product {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::IntelMpi => "Intel MPI",
            Self::CrayMpich => "Cray MPICH",
            Self::Mvapich => "MVAPICH",
            Self::StandardAbi | Self::Unknown => "MPI",
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OpenMpi => Product::OpenMpi.fmt(out),
            Self::Mpich => Product::Mpich.fmt(out),
        }
    }
}
