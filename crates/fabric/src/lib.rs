//! The libfabric provider and its links.
