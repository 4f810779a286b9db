//! Recognises MPI libraries and knows their settings.
