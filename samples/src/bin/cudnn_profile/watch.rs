//! A worker's line to its parent, which learns of each plan before it runs.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;

use anyhow::Result;
use common::report::sheet::Sheet;
use cudnn::{Engine, Plan};

use crate::result::{Event, Suspect};

pub struct Watch {
    pub events: File,
    /// Plans of the current problem that killed an earlier worker.
    pub quarantined: RefCell<Vec<Suspect>>,
}

impl Watch {
    pub fn tell(&self, event: &Event) -> Result<()> {
        Ok((&self.events).write_all(format!("{}\n", serde_json::json!(event)).as_bytes())?)
    }

    /// Runs `work` on behalf of a plan, unless it has killed a worker. The parent reports those.
    pub fn attempt<T>(
        &self,
        sheet: &Sheet,
        plan: &Plan,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let suspect = Suspect { tag: plan.tag().clone(), form: sheet.name.clone() };
        if self.quarantined.borrow().contains(&suspect) {
            return Ok(None);
        }
        self.tell(&Event::Trying(Some(suspect)))?;
        let value = work()?;
        self.show_life()?;
        Ok(Some(value))
    }

    /// Tells the parent that no plan is running, and that the worker does not hang.
    pub fn show_life(&self) -> Result<()> {
        self.tell(&Event::Trying(None))
    }

    /// Whether a plan of this engine has killed a worker. Its other knobs are likely to do so too.
    pub fn has_crashed(&self, sheet: &Sheet, engine: &Engine) -> bool {
        let known = self.quarantined.borrow();
        known.iter().any(|plan| plan.form == sheet.name && plan.tag.engine == engine.index())
    }

    /// Whether so many tuned plans have crashed that the tuner should stop.
    pub fn is_crashing(&self) -> bool {
        self.quarantined.borrow().len() >= 6
    }
}
