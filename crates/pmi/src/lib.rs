//! The PMIx and PMI-1 services that MPI libraries start from.
