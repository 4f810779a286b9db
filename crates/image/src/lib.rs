//! The format of a rank's image.
