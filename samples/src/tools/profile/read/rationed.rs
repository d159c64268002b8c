//! Reading a stream only as long as there is memory for what is made of it.

use std::cell::{Cell, OnceCell};
use std::io::{self, Read};

use common::report::output::bytes;
use verify::host_memory;

/// Memory is looked at again after so many bytes.
const STRETCH: u64 = 1 << 18;
/// What one stretch can turn into, with room to spare.
const RESERVE: u64 = 48 << 20;
/// No trace or log packs this well. Small files are not held to it.
const MOST_PACKED: u64 = 500;
const SMALL: u64 = 8 << 20;

/// What has been read of one source.
#[derive(Default)]
pub struct Ration {
    packed: Cell<u64>,
    unpacked: Cell<u64>,
    first_room: OnceCell<u64>,
    /// Why reading was stopped. The readers would take that for a file that is cut short.
    pub refusal: OnceCell<String>,
}

pub struct Counted<'a, R>(R, &'a Cell<u64>, Option<&'a Ration>);

impl Ration {
    /// Counts the bytes as they are stored.
    pub fn packed<R>(&self, stream: R) -> Counted<'_, R> {
        Counted(stream, &self.packed, None)
    }

    /// Counts them as they are read, and fails once they are too many.
    pub fn unpacked<R>(&self, stream: R) -> Counted<'_, R> {
        Counted(stream, &self.unpacked, Some(self))
    }

    fn objection(&self) -> Option<String> {
        let (read, room) = (self.unpacked.get(), host_memory::room());
        if read > SMALL && read / MOST_PACKED > self.packed.get() {
            return Some(format!(
                "it unpacks to over {MOST_PACKED} times its size, as no trace or log does"
            ));
        }
        // A list that grows is copied to twice its size.
        let taken = self.first_room.get_or_init(|| room.bytes).saturating_sub(room.bytes);
        (room.bytes < 2 * taken + RESERVE).then(|| {
            format!("it needs more memory than {} leaves, after {}", room.limit, bytes(read))
        })
    }
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Counted(stream, count, ration) = self;
        let length = stream.read(buffer)?;
        let before = count.replace(count.get() + length as u64);
        let Some(ration) = ration else { return Ok(length) };
        let objection = (before / STRETCH != count.get() / STRETCH).then(|| ration.objection());
        match objection.flatten().or_else(|| ration.refusal.get().cloned()) {
            Some(why) => Err(io::Error::other(ration.refusal.get_or_init(|| why).clone())),
            None => Ok(length),
        }
    }
}
