//! Equivalent forms of a convolution that cuDNN may run faster.

use check_kernels::Folding;
use itertools::Itertools;

use super::problem::{Mode, Problem};
use crate::numbers::dims::Layout;

pub struct Form {
    pub name: String,
    pub problem: Problem,
    /// The pixels along H and W that become channels of x and w.
    fold: [u64; 2],
}

pub fn forms(original: &Problem) -> Vec<Form> {
    let Ok(last) = original.with(|problem| problem.layout = Layout::Nhwc) else {
        return Vec::new();
    };
    if original.layout.lanes() > 1 {
        return Vec::new();
    }
    let form = |name: String, problem: Result<Problem, _>| {
        Some(Form { name, problem: problem.ok()?, fold: [1, 1] })
    };
    let mut forms = vec![form("channels last".into(), Ok::<_, crate::Invalid>(last.clone()))];
    if original.groups == 1 {
        // Tensor cores load 16 bytes of channels at a time. For a few channels, half of that is enough.
        let lanes = 16 / original.dtype.bytes() as u64;
        let padded = |multiple: u64| {
            last.with(|problem| {
                problem.input[1] = problem.input[1].next_multiple_of(multiple);
                (problem.filter[0], problem.filter[1]) =
                    (problem.filter[0].next_multiple_of(lanes), problem.input[1]);
            })
        };
        let few = original.input[1] <= 4;
        for multiple in [lanes]
            .into_iter()
            .chain(few.then_some(4))
            .chain((original.input[1] > 128).then_some(64))
        {
            forms.push(form(
                format!("channels padded to a multiple of {multiple}"),
                padded(multiple),
            ));
        }
        forms.push(padded(4).ok().filter(|_| few).and_then(|padded| folded(&padded)));
    }
    forms
        .into_iter()
        .flatten()
        .filter(|form| form.problem != *original)
        .unique_by(|form| form.problem.to_string())
        .collect()
}

/// A strided convolution as a dense one on an image whose stride×stride blocks are channels.
fn folded(problem: &Problem) -> Option<Form> {
    let fold: [u64; 2] = problem.stride.clone().try_into().ok()?;
    let is_plain = problem.mode == Mode::Correlation && problem.dilation == [1, 1];
    let problem = problem.with(|dense| {
        dense.input[1] *= fold[0] * fold[1];
        dense.filter[1] = dense.input[1];
        for axis in 2..4 {
            dense.filter[axis] = problem.filter[axis].div_ceil(fold[axis - 2]);
            // The padding is written into the folded image.
            dense.input[axis] = problem.output[axis] + dense.filter[axis] - 1;
        }
        (dense.pad, dense.post_pad, dense.stride) = (vec![0], vec![0], vec![1]);
    });
    (is_plain && fold != [1, 1]).then_some(Form {
        name: format!("{}×{} pixels folded into channels", fold[0], fold[1]),
        problem: problem.ok()?,
        fold,
    })
}

impl Form {
    /// How one tensor is converted, or `None` if it stays as it is.
    pub fn folding(&self, original: &Problem, name: &str) -> Option<Folding> {
        let (from, to) = (original.storage(name), self.problem.storage(name));
        let four = |dims: &[u64]| {
            [dims[0], dims[1], dims[2..dims.len() - 1].iter().product(), dims[dims.len() - 1]]
        };
        let is_folded = name != "y" && self.fold != [1, 1];
        let element = original.dtype.element()?;
        (from != to).then(|| Folding {
            element,
            original: four(&from.dims),
            channels_last: original.layout == Layout::Nhwc,
            folded: four(&to.dims),
            fold: if is_folded { self.fold } else { [1, 1] },
            shift: if is_folded && name == "x" {
                [original.pad[0], original.pad[1]]
            } else {
                [0, 0]
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::family::Family;

    #[test]
    fn a_stem_is_padded_and_folded_and_a_tidy_layer_is_left_alone() {
        let of = |flags: &str| {
            forms(&Problem::parse(flags).unwrap())
                .iter()
                .map(|form| (form.problem.input.clone(), form.problem.filter.clone()))
                .collect_vec()
        };
        let stem = of("--input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2");
        assert_eq!(stem.iter().map(|(input, _)| input[1]).collect_vec(), [8, 4, 16]);
        assert_eq!(stem[2], (vec![32, 16, 115, 115], vec![64, 16, 4, 4]));
        assert_eq!(of("--input 8,64,9,9 --filter 64,64,3,3"), []);
        assert_eq!(of("--input 8,64,9,9 --filter 64,64,3,3 --layout nchw").len(), 1);
    }
}
