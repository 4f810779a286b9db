//! Parks the rank for a snapshot.

/// While one lives, this thread is not parked for a snapshot. They nest.
pub struct Delay(());

pub fn delay() -> Delay {
    Delay(())
}
