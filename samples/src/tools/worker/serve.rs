//! The worker's side.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use cudnn::{PlanTag, Target};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{Assignment, Event, IS_WORKER, Suspect};
use common::child;
use common::device::open;
use common::report::json::Environment;
use common::report::output;
use common::report::sheet::Sheet;
use common::run::flags::Flags;
use common::run::stop;

/// The line to the parent. The default one has no parent, and only runs what it is given.
#[derive(Default)]
pub struct Watch {
    parent: Option<UnixStream>,
    /// Plans of this problem that killed an earlier worker.
    pub quarantined: Vec<Suspect>,
    /// Those among them that only outlasted its patience.
    pub abandoned: Vec<Suspect>,
}

impl Watch {
    fn tell<R: Serialize>(&self, event: Event<R>) -> Result<()> {
        let line = || format!("{}\n", serde_json::json!(event));
        Ok(self.parent.iter().try_for_each(|mut parent| parent.write_all(line().as_bytes()))?)
    }

    /// Runs `work` on behalf of a plan, unless it has killed a worker. The parent reports those.
    pub fn attempt<T>(
        &self,
        sheet: &Sheet,
        tag: &PlanTag,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let suspect = Suspect { tag: tag.clone(), form: sheet.name.clone() };
        if self.quarantined.contains(&suspect) {
            return Ok(None);
        }
        self.tell(Event::<()>::Trying(Some(suspect)))?;
        let value = work()?;
        self.show_life().map(|()| Some(value))
    }

    /// Tells the parent that no plan is running, and that the worker does not hang.
    pub fn show_life(&self) -> Result<()> {
        self.tell(Event::<()>::Trying(None))
    }

    /// Within an attempt, asks to be stopped after this long. A kernel ends only with its process.
    pub fn stop_after(&self, patience: Duration) -> Result<()> {
        self.tell(Event::<()>::Patience(patience))
    }

    /// Gives the parent what to keep if the answer never comes.
    pub fn share(&self, so_far: impl Serialize) -> Result<()> {
        self.tell(Event::Partial(so_far))
    }

    pub fn has_parent(&self) -> bool {
        self.parent.is_some()
    }
}

/// In a worker, opens the device, answers the parent's questions and exits. Elsewhere it does nothing.
pub fn serve_if_worker<Q: DeserializeOwned, R: Serialize>(
    flags: &Flags,
    mut answer: impl FnMut(Q, &Target, &Watch) -> Result<R>,
) {
    let mut serve = || {
        let mut watch = Watch {
            parent: Some(io::stdin().as_fd().try_clone_to_owned()?.into()),
            ..Watch::default()
        };
        let target = match open::open_target(&flags.device, flags.cudnn.as_deref()) {
            Ok(target) => target,
            Err(error) => {
                return watch
                    .tell(Event::<R>::Stopped(stop::classify(&error).0, format!("{error:#}")));
            }
        };
        watch.tell(Event::<R>::Opened(Environment::of(Some(&target))))?;
        for line in io::stdin().lines() {
            let Assignment { question, quarantined, abandoned } = serde_json::from_str(&line?)?;
            (watch.quarantined, watch.abandoned) = (quarantined, abandoned);
            let result = output::silently(|| answer(question, &target, &watch))?;
            // After a kernel's fault every later plan would be blamed too.
            if let Some(Err(error)) = target.handle().map(|handle| handle.gpu().synchronize()) {
                bail!(error);
            }
            watch.tell(Event::Finished(result))?;
        }
        Ok(())
    };
    if std::env::var_os(IS_WORKER).is_some() {
        // Another thread may still be inside the compiler.
        child::exit_now(
            serve().map_err(|error| output::aside(format_args!("{error:#}"))).is_err().into(),
        );
    }
}
