//! Running plans on made-up inputs, in guarded memory of their own.

use gpu::Buffer;

use crate::{Binding, Graph, Plan, Result, TensorInfo, TensorRole, elements};

/// Bytes of this value make a NaN in every floating-point type, and no arithmetic gives that one.
pub(crate) const POISON: u8 = 0xff;
/// An overrun starts next to its tensor, so only this much of each guard is read.
const GUARD_READ: usize = 1 << 16;
/// Primes, so that no two inputs repeat in step with each other or with a tensor's rows.
const PERIODS: [usize; 4] = [65_521, 65_519, 65_497, 65_479];

/// What an input holds in a trial.
pub(crate) enum Input {
    /// These values, over and over, in the order of memory.
    Repeating(Vec<f64>),
    /// The caller's own, which no plan writes.
    Given(Binding),
}

/// −1, 0 and 1 in no order, and others for each tensor. Engines sum them without rounding. A small
/// tensor may be the factor of a whole result, and so gets no zeros.
pub(crate) fn signs(tensor: &TensorInfo) -> Vec<f64> {
    let (uid, choices) = (tensor.uid as usize, if tensor.spec.elements() < 16 { 2 } else { 3 });
    let sign = |at| [-1.0, 1.0, 0.0][scramble((uid << 32 | at) as u64) as usize % choices];
    (0..PERIODS[uid % PERIODS.len()]).map(sign).collect()
}

/// A number that looks random, and is the same each time.
pub(crate) fn scramble(number: u64) -> u64 {
    let mix = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(number + 1))) >> 16
}

/// Memory for the tensors of one graph.
pub(crate) struct Trial {
    bindings: Vec<(i64, Binding)>,
    /// What plans write, and for an input that is updated, the bytes that repeat in it.
    written: Vec<(TensorInfo, Buffer, Option<Vec<u8>>)>,
}

/// What one run left.
pub(crate) struct Outcome {
    pub wrote_outside: bool,
    pub outputs: Vec<Output>,
}

pub(crate) struct Output {
    pub tensor: TensorInfo,
    pub bytes: Vec<u8>,
}

impl Trial {
    /// Lengths, offsets and page tables that `input` does not give leave no part of a tensor out.
    pub fn new(graph: &Graph, input: impl Fn(&TensorInfo) -> Input) -> Result<Trial> {
        let gpu = graph.handle()?.gpu();
        let mut trial = Trial { bindings: Vec::new(), written: Vec::new() };
        for tensor @ TensorInfo { spec, role, .. } in graph.bound_tensors() {
            let (bytes, steering) = (spec.bytes() as usize, graph.source().steering(tensor.uid));
            let binding = match (input(tensor), steering.first()) {
                (Input::Given(binding), _) if !graph.writes(tensor) => binding,
                (_, Some(steering)) => {
                    let values = elements::encode(spec.dtype(), &steering.fullest());
                    let buffer = gpu.alloc(bytes)?;
                    repeat(&values.unwrap_or(vec![0]), &buffer)?;
                    // SAFETY: those values are in range, and no one else has the buffer.
                    unsafe { Binding::trusted(&buffer) }
                }
                _ if *role == TensorRole::Scalar => 1.into(),
                (input, _) => {
                    let values =
                        if let Input::Repeating(values) = input { values } else { vec![0.0] };
                    let pattern = elements::encode(spec.dtype(), &values).unwrap_or(vec![0]);
                    // One defect writes twice as much as it should, and that too must stay in here.
                    let after =
                        if graph.writes(tensor) { bytes.max(GUARD_READ) } else { GUARD_READ };
                    let whole = gpu.alloc(GUARD_READ + bytes.saturating_add(after))?;
                    let start = GUARD_READ - (whole.address() % spec.alignment()) as usize;
                    let buffer = whole.slice(start..start + bytes)?;
                    whole.fill(POISON)?;
                    let pattern = (*role == TensorRole::Input).then_some(pattern);
                    match graph.writes(tensor) {
                        true => trial.written.push((tensor.clone(), buffer.clone(), pattern)),
                        false => pattern.iter().try_for_each(|pattern| repeat(pattern, &buffer))?,
                    }
                    buffer.into()
                }
            };
            trial.bindings.push((tensor.uid, binding));
        }
        Ok(trial)
    }

    /// Runs a plan of the graph once, on outputs whose bytes were all `blank`.
    pub fn run(&self, plan: &Plan, workspace: &Buffer, blank: u8) -> Result<Outcome> {
        for (_, buffer, pattern) in &self.written {
            buffer.margins(GUARD_READ).iter().try_for_each(|guard| guard.fill(POISON))?;
            pattern
                .as_ref()
                .map_or_else(|| Ok(buffer.fill(blank)?), |bytes| repeat(bytes, buffer))?;
        }
        let pack = plan.bind_by_uid(self.bindings.clone(), workspace)?;
        pack.workspace().fill(POISON)?;
        pack.execute(plan.graph().handle()?)?;
        let mut outcome = Outcome { wrote_outside: false, outputs: Vec::new() };
        for (tensor, buffer, _) in &self.written {
            for guard in buffer.margins(GUARD_READ) {
                outcome.wrote_outside |= !is_poison(&guard.read()?);
            }
            outcome.outputs.push(Output { tensor: tensor.clone(), bytes: buffer.read()? });
        }
        Ok(outcome)
    }
}

fn is_poison(bytes: &[u8]) -> bool {
    bytes.iter().fold(POISON, |all, byte| all & byte) == POISON
}

fn repeat(pattern: &[u8], buffer: &Buffer) -> Result<()> {
    let mut done = pattern.len().min(buffer.len());
    buffer.slice(0..done)?.write(&pattern[..done])?;
    while done < buffer.len() {
        let more = done.min(buffer.len() - done);
        buffer.slice(done..done + more)?.copy_from(&buffer.slice(0..more)?)?;
        done += more;
    }
    Ok(())
}

impl Output {
    /// Its elements in the order of memory, with any gaps between them. A type of bits has none.
    pub fn values(&self) -> impl Iterator<Item = f64> + Clone {
        let dtype = self.tensor.spec.dtype();
        let each = self.bytes.chunks_exact(dtype.bytes() as usize);
        each.take_while(move |_| dtype.holds_numbers()).map(move |bytes| dtype.decode(bytes))
    }

    /// How many elements still hold the poison. In an integer that is −1, which may be a result.
    pub fn unwritten(&self) -> u64 {
        let (spec, size) = (&self.tensor.spec, self.tensor.spec.dtype().bytes());
        let poisoned = self.bytes.chunks_exact(size as usize).filter(|bytes| is_poison(bytes));
        let gaps = (spec.bytes() / size).saturating_sub(spec.elements());
        if spec.dtype().is_wide_float() {
            (poisoned.count() as u64).saturating_sub(gaps)
        } else {
            0
        }
    }
}
