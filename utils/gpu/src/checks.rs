//! What a kernel asks of the memory that it is given. Addresses alone decide it, so no GPU is needed.

use std::ops::Range;

use crate::{Error, Result};

/// The first `bytes` of `memory`, if it has them and is so aligned. `name` is for the error.
pub fn require_room(
    name: &str,
    memory: &Range<u64>,
    bytes: u64,
    alignment: u64,
) -> Result<Range<u64>> {
    let fault = match memory.end - memory.start {
        size if size < bytes => format!("has {size} bytes and needs {bytes}"),
        _ if bytes > 0 && !memory.start.is_multiple_of(alignment) => {
            format!("is not aligned to {alignment} bytes")
        }
        _ => return Ok(memory.start..memory.start + bytes),
    };
    Err(Error::Invalid(format!("the buffer for {name} {fault}")))
}

/// Checks that no memory that a kernel writes overlaps other. Each is (name, addresses, written).
pub fn require_separate(uses: &[(&str, Range<u64>, bool)]) -> Result<()> {
    for (index, (name, memory, written)) in uses.iter().enumerate() {
        for (other_name, other, other_written) in &uses[..index] {
            if (*written || *other_written) && overlap(memory, other) {
                return Err(Error::Invalid(format!("{name} overlaps {other_name}")));
            }
        }
    }
    Ok(())
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
