//! The check itself: what it must catch, what it must pass, and the references behind it.

mod gradients;
mod new_family;
mod planted;
mod verdicts;
mod wiring;

use std::sync::Arc;

use common::check::checker::{Checker, Source};
use common::check::inputs::Fill;
use common::ops::workload::Workload;

fn checker(workload: Arc<dyn Workload>) -> Checker {
    Checker::new(workload, Source { seed: 1, fill: Fill::Normal, load: None })
}
