//! Asking another program a question.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// What `command` prints, if it ends well within `limit`.
pub(crate) fn output_of(command: &mut Command, limit: Duration) -> io::Result<String> {
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn()?;
    let (mut stdout, (sender, receiver)) = (child.stdout.take(), mpsc::channel());
    std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        stdout.as_mut().map(|stdout| stdout.read_to_end(&mut bytes));
        sender.send(bytes).ok();
    })?;
    let Ok(bytes) = receiver.recv_timeout(limit) else {
        child.kill().and_then(|()| child.wait())?;
        return Err(io::Error::other(format!("it hung, and was stopped after {limit:?}")));
    };
    match child.wait()? {
        status if status.success() => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        status => Err(io::Error::other(format!("it ended with {status}"))),
    }
}
