//! Describes a parked rank, and plans its restoration.
