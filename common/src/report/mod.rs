//! What a run found: as data, as it is being recorded, and as text.

pub mod blame;
pub mod epilogue;
pub mod json;
pub mod output;
pub mod plan_table;
pub mod sheet;
pub mod status;
