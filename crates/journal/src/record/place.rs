//! Decides whether a change is journalled, and where.

use rustix::io::{Errno, Result};

use super::Change;
use super::name::Name;
use crate::facts::Medium;
use crate::locality::Scope;
use crate::shared::Shared;

/// Where a change happens.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Journalled(Medium, Scope),
    Excluded,
    /// The call will fail, unless another process changes the path first.
    Unreachable,
}

impl Place {
    /// Fills `names` with the change's paths.
    pub fn of(change: Change<'_>, shared: &Shared, names: &mut [Name; 2]) -> Result<Self> {
        let [first, second] = names;
        let mut second_matters = false;
        let located = match change {
            Change::Content(target, _) | Change::Attributes(target) => first.locate_file(target),
            Change::Open { target, .. } => match first.locate_file(target) {
                Err(Errno::NOENT) => first.locate_entry(target),
                located => located,
            },
            Change::Create(target)
            | Change::MakeDirectory(target)
            | Change::Remove(target)
            | Change::Link { to: target, .. } => first.locate_entry(target),
            Change::Rename { from, to } | Change::Exchange(from, to) => {
                second.locate_entry(to).and_then(|_| {
                    second_matters = !second.is_excluded(shared);
                    first.locate_entry(from)
                })
            }
        };
        match located {
            Ok(_) if first.is_excluded(shared) && !second_matters => Ok(Self::Excluded),
            Ok(medium) => {
                let device = if shared.locality.goes_by_device() { first.device() } else { 0 };
                let scope = shared.locality.scope(first.path.bytes(), device, medium);
                Ok(Self::Journalled(medium, scope))
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::BADF) => {
                Ok(Self::Unreachable)
            }
            Err(cause) => Err(cause),
        }
    }
}
