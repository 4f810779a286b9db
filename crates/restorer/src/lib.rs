//! Turns a fresh process into an imaged one.
