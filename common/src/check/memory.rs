//! Device memory that shows what a kernel did wrong.

use gpu::{Buffer, Gpu};

const GUARD_BYTES: usize = 4096;
const GUARD: u8 = 0xa5;

/// NaN in every floating-point type.
pub const POISON: u8 = 0xff;
/// Integers have no NaN, so such outputs are written again over this second value.
pub const OTHER_POISON: u8 = 0x55;

/// A poisoned buffer with room for a guard band on each side.
pub fn guarded(gpu: &Gpu, bytes: u64) -> gpu::Result<Buffer> {
    let whole = gpu.alloc((bytes as usize).saturating_add(2 * GUARD_BYTES))?;
    whole.fill(POISON)?;
    whole.slice(GUARD_BYTES..GUARD_BYTES + bytes as usize)
}

/// Fills a buffer with `poison`, and the bands around it with a pattern.
pub fn poison(buffer: &Buffer, poison: u8) -> gpu::Result<()> {
    buffer.fill(poison)?;
    buffer.margins(GUARD_BYTES).iter().try_for_each(|band| band.fill(GUARD))
}

/// Says where the bands that [`poison`] wrote have changed, if they have.
pub fn damage_around(name: &str, buffer: &Buffer) -> gpu::Result<Option<String>> {
    for (band, side) in buffer.margins(GUARD_BYTES).iter().zip(["before the start", "past the end"])
    {
        let changed = band.read()?.iter().filter(|&&byte| byte != GUARD).count();
        if changed > 0 {
            return Ok(Some(format!("{changed} bytes were written {side} of {name}")));
        }
    }
    Ok(None)
}
