//! Starts, watches, images and restores the ranks of one node.
