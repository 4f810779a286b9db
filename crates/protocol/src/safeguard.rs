//! Parts of the protocol that the simulator takes out, to show that it would notice.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Safeguard {
    /// Rule 2.
    FramesForceSnapshots,
    /// Rule 3.
    AcknowledgementsForceSnapshots,
    /// Rule 3.
    UnacknowledgedFramesAreSaved,
    RingsAreReturnedEmpty,
    SendersWithoutCreditAnnounce,
    DirectCopiesRestart,
    GapsAreSentAgain,
    LeadsReleaseBuffers,
    #[cfg(test)]
    ExitWaitsForAcknowledgements,
    #[cfg(test)]
    FileChangesWaitForTheCut,
}

#[cfg(test)]
thread_local! {
    pub static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    /// Always true outside this crate's own tests.
    #[inline(always)]
    pub fn holds(self) -> bool {
        #[cfg(test)]
        return REMOVED.get() != Some(self);
        #[cfg(not(test))]
        true
    }
}
