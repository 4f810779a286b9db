//! MPI calls that Belay must see.
