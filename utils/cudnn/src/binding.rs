//! What a tensor may be bound to, and the checks that make executing it safe.

use std::ops::Range;

use gpu::Buffer;
use zerocopy::IntoBytes;

use crate::error::require;
use crate::{DataType, GraphBuilder, Result, TensorInfo, TensorRole};

const WORKSPACE_ALIGNMENT: u64 = 128;

/// What a tensor is bound to. Each kind converts into this by itself.
///
/// | tensor | give |
/// | --- | --- |
/// | An input or an output | A [`Buffer`]. |
/// | A [scalar](GraphBuilder::scalar) | A number. It is converted to the scalar's type. |
/// | Lengths, offsets, experts' starts or a page table | Their values, as a `Vec<i32>` or a slice. They are checked and copied to the GPU. |
///
/// Values of the last kind steer a kernel's addresses, and so a wrong one could reach any memory.
/// Where they are already on the GPU, or change between executions, use [`Binding::trusted`].
#[derive(Debug, Clone)]
pub struct Binding(pub(crate) Given<Buffer>);

#[derive(Debug, Clone)]
pub(crate) enum Given<Memory> {
    Memory(Memory),
    Trusted(Memory),
    Real(f64),
    Whole(i64),
    Indices(Vec<i32>),
}

impl Binding {
    /// Binds lengths, offsets or a page table that lie in device memory, and does not look at them.
    ///
    /// # Safety
    /// Whenever the plan runs, each length must be from 0 to its tensor's, each page number must name
    /// a page of the cache, and the offsets must rise, be multiples of 16 bytes and keep every
    /// sequence inside its buffer. Experts' starts must rise from 0, and stay among the tokens.
    pub unsafe fn trusted(buffer: &Buffer) -> Binding {
        Binding(Given::Trusted(buffer.clone()))
    }

    /// What [`crate::Plan::execute_raw`] wants a scalar's pointer to point to, if this is a number that its type can hold.
    pub fn as_scalar(&self, dtype: DataType) -> Option<Vec<u8>> {
        self.0.as_scalar(dtype)
    }
}

macro_rules! conversions {
    ($($from:ty => $kind:ident, $convert:expr;)*) => {$(
        impl From<$from> for Binding {
            fn from(value: $from) -> Self {
                Binding(Given::$kind($convert(value)))
            }
        }
    )*};
}

conversions! {
    Buffer => Memory, Buffer::from;
    &Buffer => Memory, Buffer::clone;
    f32 => Real, f64::from;
    f64 => Real, f64::from;
    i32 => Whole, i64::from;
    i64 => Whole, i64::from;
    Vec<i32> => Indices, Vec::from;
    &[i32] => Indices, Vec::from;
}

impl<Memory> Given<Memory> {
    pub fn try_map<New>(&self, new: impl Fn(&Memory) -> Result<New>) -> Result<Given<New>> {
        Ok(match self {
            Given::Memory(memory) => Given::Memory(new(memory)?),
            Given::Trusted(memory) => Given::Trusted(new(memory)?),
            Given::Real(number) => Given::Real(*number),
            Given::Whole(number) => Given::Whole(*number),
            Given::Indices(values) => Given::Indices(values.clone()),
        })
    }

    /// The bytes of a number, if a scalar of this type can hold it.
    pub fn as_scalar(&self, dtype: DataType) -> Option<Vec<u8>> {
        match (self, dtype) {
            (Given::Whole(number), DataType::I64) => Some(number.as_bytes().to_vec()),
            (Given::Whole(number), DataType::I32) => {
                Some(i32::try_from(*number).ok()?.as_bytes().to_vec())
            }
            (Given::Whole(number), _) => Self::Real(*number as f64).as_scalar(dtype),
            (Given::Real(number), DataType::F32 | DataType::F64) => {
                crate::elements::encode(dtype, &[*number])
            }
            _ => None,
        }
    }
}

/// Refuses bindings with which a plan of `graph` could touch memory that is not its own.
pub(crate) fn check(
    graph: &GraphBuilder,
    bindings: &[(&TensorInfo, Given<Range<u64>>)],
    (workspace, workspace_bytes): (Range<u64>, u64),
) -> Result<()> {
    let scratch =
        gpu::require_room("the workspace", &workspace, workspace_bytes, WORKSPACE_ALIGNMENT)?;
    let mut uses = vec![("the workspace", scratch, true)];
    let values = |uid| {
        bindings.iter().find_map(|(tensor, given)| match given {
            Given::Indices(values) if tensor.uid == uid => Some(&values[..]),
            _ => None,
        })
    };
    for (at, (tensor, given)) in bindings.iter().enumerate() {
        let TensorInfo { name, spec, role, uid, overwrites, constant, .. } = tensor;
        let is_new = bindings[..at].iter().all(|(other, _)| other.uid != *uid);
        require!(is_new && constant.is_none(), "{name} is bound twice");
        require!(overwrites.is_none(), "{name} is written to the buffer of what it updates");
        let (steering, is_written) = (graph.steering(*uid), graph.writes(tensor));
        match (role, given) {
            (TensorRole::Virtual, _) => require!(false, "{name} is virtual, and has no memory"),
            (TensorRole::Scalar, _) => require!(
                given.as_scalar(spec.dtype()).is_some(),
                "{name} is a scalar, and takes a number that {:?} can hold",
                spec.dtype()
            ),
            (_, Given::Memory(_)) if !steering.is_empty() => require!(
                false,
                "{name} steers the kernel's addresses: bind its values as a Vec<i32>, or its buffer through Binding::trusted"
            ),
            (_, Given::Memory(memory) | Given::Trusted(memory)) => {
                let bytes = graph.ragged_bytes(tensor, values).unwrap_or(spec.bytes());
                let used = gpu::require_room(name, memory, bytes, spec.alignment())?;
                uses.push((name, used, is_written));
            }
            (_, Given::Indices(values)) if spec.dtype() == DataType::I32 && !is_written => {
                let count = spec.bytes() / 4;
                require!(
                    values.len() as u64 == count,
                    "{name} takes {count} values, not {}",
                    values.len()
                );
                steering.iter().try_for_each(|steering| steering.check(name, values))?;
            }
            _ => require!(false, "{name} takes a buffer"),
        }
    }
    for TensorInfo { name, uid, .. } in graph.bound_tensors() {
        require!(bindings.iter().any(|(tensor, _)| tensor.uid == *uid), "{name} is not bound");
    }
    Ok(gpu::require_separate(&uses)?)
}

#[cfg(test)]
mod tests {
    use super::Given::{Indices, Memory, Real, Trusted, Whole};
    use super::*;
    use crate::{Attention, Graph, Layout, Pointwise, TensorSpec};

    type Named = (&'static str, Given<Range<u64>>);

    fn spec(dtype: DataType, dims: &[u64]) -> TensorSpec {
        TensorSpec::new(dtype, dims, Layout::ChannelsFirst)
    }

    /// A mebibyte of its own.
    fn place(number: u64) -> Range<u64> {
        number << 20..(number + 1) << 20
    }

    /// The refusal, or nothing, after `change` has replaced the binding of its name.
    fn refusal(graph: &GraphBuilder, sound: &[Named], change: Named) -> String {
        let others = sound.iter().filter(|(name, _)| *name != change.0).cloned();
        let all = others.chain([change.clone()]).collect::<Vec<_>>();
        refusal_of(graph, &all, place(0))
    }

    fn refusal_of(graph: &GraphBuilder, all: &[Named], workspace: Range<u64>) -> String {
        let resolve = |(name, given): &Named| (graph.find((*name).into()).unwrap(), given.clone());
        let checked = check(graph, &all.iter().map(resolve).collect::<Vec<_>>(), (workspace, 256));
        checked.err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn memory_must_be_whole_aligned_and_apart_from_what_is_written() {
        let mut graph = Graph::builder();
        let [a, b] = ["a", "b"].map(|name| graph.tensor(name, spec(DataType::F32, &[1, 8, 8])));
        let (sum, n) = (graph.pointwise(Pointwise::Add, &[a, b]), graph.scalar("n", 3));
        graph.with_type(n, DataType::I32);
        let y = graph.pointwise(Pointwise::Mul, &[sum, n]);
        graph.output("y", y);
        let sound = [
            ("a", Memory(place(1))),
            ("b", Memory(place(2))),
            ("y", Memory(place(3))),
            ("n", Whole(7)),
        ];
        let start = place(1).start;
        for (change, expected) in [
            (("b", Memory(place(1))), ""),
            (("y", Memory(start + 256..start + 512)), ""),
            (("y", Memory(start + 240..start + 512)), "y overlaps a"),
            (("a", Memory(0..256)), "a overlaps the workspace"),
            (("a", Memory(start..start + 255)), "the buffer for a has 255 bytes and needs 256"),
            (("a", Memory(start + 4..start + 512)), "the buffer for a is not aligned to 16 bytes"),
            (("a", Real(1.0)), "a takes a buffer"),
            (("a", Indices(vec![0; 64])), "a takes a buffer"),
            (("n", Whole(1 << 31)), "n is a scalar, and takes a number that I32 can hold"),
            (("n", Real(0.5)), "n is a scalar, and takes a number that I32 can hold"),
            (("n", Memory(place(4))), "n is a scalar, and takes a number that I32 can hold"),
            (("ADD#2", Memory(place(4))), "ADD#2 is virtual, and has no memory"),
        ] {
            assert_eq!(refusal(&graph, &sound, change), expected);
        }
        assert_eq!(refusal_of(&graph, &sound[1..], place(0)), "a is not bound");
        assert_eq!(
            refusal_of(&graph, &[&sound[..], &sound[..1]].concat(), place(0)),
            "a is bound twice"
        );
        assert!(refusal_of(&graph, &sound, 0..255).contains("the workspace has 255 bytes"));
        assert!(refusal_of(&graph, &sound, 64..512).contains("the workspace is not aligned"));
    }

    #[test]
    fn lengths_offsets_and_pages_must_stay_inside_their_tensors() {
        let mut graph = Graph::builder();
        let mut indices = |name, dims: [u64; 4]| graph.tensor(name, spec(DataType::I32, &dims));
        let (offsets, table) = (indices("offsets", [3, 1, 1, 1]), indices("table", [2, 1, 2, 1]));
        let options = Attention {
            lengths: Some(["queries", "keys"].map(|name| indices(name, [2, 1, 1, 1]))),
            pages: Some([table; 2]),
            ..Attention::default()
        };
        let q = graph.ragged("q", spec(DataType::F16, &[2, 1, 4, 8]), offsets);
        let [k, v] = ["k", "v"].map(|name| graph.tensor(name, spec(DataType::F16, &[5, 1, 16, 8])));
        let o = graph.attention([q, k, v], &options).o;
        graph.output("o", o).validate().unwrap();

        let memory =
            ["q", "k", "v", "o"].into_iter().zip(1..).map(|(name, at)| (name, Memory(place(at))));
        let mut sound = memory.collect::<Vec<_>>();
        sound.extend([("offsets", Indices(vec![0, 32, 32])), ("table", Indices(vec![4, 0, 1, 2]))]);
        sound.extend([("queries", Indices(vec![4, 0])), ("keys", Indices(vec![32, 1]))]);
        for (change, expected) in [
            (("keys", Trusted(place(9))), ""),
            (("q", Memory(1 << 20..(1 << 20) + 64)), ""),
            (("q", Memory(1 << 20..(1 << 20) + 63)), "the buffer for q has 63 bytes and needs 64"),
            (("keys", Trusted(place(4))), "keys overlaps o"),
            (("keys", Memory(place(9))), "keys steers the kernel's addresses"),
            (("table", Memory(place(9))), "table steers the kernel's addresses"),
            (("offsets", Memory(place(9))), "offsets steers the kernel's addresses"),
            (("keys", Indices(vec![33, 1])), "keys holds 33, and may hold 0 to 32"),
            (("keys", Indices(vec![1])), "keys takes 2 values, not 1"),
            (("queries", Indices(vec![5, 1])), "queries holds 5, and may hold 0 to 4"),
            (("queries", Indices(vec![1, -1])), "queries holds -1, and may hold 0 to 4"),
            (("table", Indices(vec![0, 1, 2, 5])), "table holds 5, and may hold 0 to 4"),
            (("offsets", Indices(vec![0, 8, 8])), ""),
            (("offsets", Indices(vec![8, 40, 48])), "offsets holds 40, and may hold 0 to 32"),
            (("offsets", Indices(vec![0, 32, 72])), "offsets must rise by 0 to 32 elements"),
            (("offsets", Indices(vec![16, 8, 24])), "offsets must rise"),
            (("offsets", Indices(vec![0, 4, 8])), "offsets must rise"),
            (("offsets", Indices(vec![0, 8, -8])), "offsets must rise"),
        ] {
            let refusal = refusal(&graph, &sound, change);
            assert!(
                refusal.starts_with(expected) && refusal.is_empty() == expected.is_empty(),
                "{refusal}"
            );
        }
    }
}
