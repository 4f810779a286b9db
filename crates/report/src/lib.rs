//! Tables, charts and self-contained HTML pages.
//!
//! Every string given to this crate is shown as text, never read as markup.

#![forbid(unsafe_code)]

mod axis;
mod chart;
mod page;
mod table;
pub mod units;

pub use axis::{Axis, Scale};
pub use chart::{Chart, Series, Style};
pub use page::{Block, Page};
pub use table::{Align, Row, Table};
