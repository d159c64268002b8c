//! The greatest or the mean of each window, and its gradient.

use cudnn::{DataType, Pool, Pooling, Result, Step};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{Accuracy, Exactness, Precision, Scale};
use crate::draw::{Draw, Draws};

/// For each window in turn, the pixels of an image that it covers.
fn windows(
    Pooling { window, stride, pad, .. }: &Pooling,
    x: &[u64],
    y: &[u64],
) -> impl Iterator<Item = impl Iterator<Item = usize>> {
    let spans = |axis: Option<usize>| match axis {
        None => (1, std::iter::once(0..1).collect_vec()),
        Some(axis) => {
            let span = |step: u64| {
                let start = step * stride[axis];
                start.saturating_sub(pad[axis])..(start + window[axis] - pad[axis]).min(x[axis + 2])
            };
            (x[axis + 2], (0..y[axis + 2]).map(span).collect())
        }
    };
    let [(_, depths), (height, rows), (width, columns)] =
        [3, 2, 1].map(|back| spans(window.len().checked_sub(back)));
    iproduct!(depths, rows, columns).map(move |(depths, rows, columns)| {
        iproduct!(depths, rows, columns)
            .map(move |(d, h, w)| ((d * height + h) * width + w) as usize)
    })
}

fn pixels(dims: &[u64]) -> usize {
    dims[2..].iter().product::<u64>() as usize
}

fn taps(pooling: &Pooling) -> u64 {
    pooling.window.iter().product()
}

fn accuracy(
    pooling: &Pooling,
    exactness: Exactness,
    operand: &Accuracy,
) -> Result<Option<Accuracy>> {
    require!(
        pooling.window.len() <= 3,
        "a window of {:?} has more than three axes",
        pooling.window
    );
    Ok(Some(Accuracy::new(taps(pooling), DataType::F32, exactness).after(&[*operand], false)))
}

fn scales(pooling: &Pooling, at: &Operands) -> Result<Vec<Scale>> {
    Ok(vec![Scale { uncancelled: at.value(0).size()? / taps(pooling) as f64, ..at.value(0).scale }])
}

pub struct Forward<'a>(pub &'a Step, pub &'a Pooling);

impl Formula for Forward<'_> {
    fn draws(&self, _: usize, sources: &Sources) -> Result<Draws> {
        Ok(Draws::new(Draws::plain(sources.dtypes[0]).usual, None))
    }

    /// How cuDNN counts its indices is its own affair. The backward pass shows whether they are right.
    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let only_picks =
            self.1.pool == Pool::Max && input(self.0, 0).role == cudnn::TensorRole::Input;
        Ok(vec![
            accuracy(
                self.1,
                if only_picks { Exactness::Always } else { Exactness::Near },
                &operands[0],
            )?,
            None,
        ])
    }

    /// Of several equal maxima, the first wins.
    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (x_dims, y_dims) = (input(self.0, 0).spec.dims(), self.0.outputs[0].spec.dims());
        let summed_in =
            if at.precision == Precision::Working { DataType::F32 } else { DataType::F64 };
        let planes = at.host(0)?.par_chunks(pixels(x_dims)).flat_map_iter(|x| {
            windows(self.1, x_dims, y_dims).map(move |pixels| match self.1.pool {
                Pool::Max => {
                    let best =
                        pixels.reduce(|best, next| if x[next] > x[best] { next } else { best });
                    best.map_or((0.0, 0.0), |best| (x[best], best as f64))
                }
                Pool::Average => (
                    pixels.fold(0.0, |sum, pixel| summed_in.round(sum + x[pixel]))
                        / taps(self.1) as f64,
                    0.0,
                ),
            })
        });
        Ok(<[Vec<f64>; 2]>::from(planes.unzip::<_, _, Vec<_>, Vec<_>>()).into())
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        scales(self.1, at)
    }
}

pub struct Backward<'a>(pub &'a Step, pub &'a Pooling);

impl Formula for Backward<'_> {
    fn draws(&self, port: usize, _: &Sources) -> Result<Draws> {
        require!(
            port == 0,
            "only cuDNN can make {}, so check this graph after its forward one",
            input(self.0, port).name
        );
        Ok(Draws::new(Draw::Normal(1.0), Draw::Signs))
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(vec![accuracy(self.1, Exactness::Near, &operands[0])?])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (x, y_dims, dy, winners) =
            (&self.0.outputs[0].spec, input(self.0, 0).spec.dims(), at.host(0)?, at.optional(1)?);
        let mut dx = vec![0.0; x.elements() as usize];
        dx.par_chunks_mut(pixels(x.dims())).enumerate().for_each(|(plane, dx)| {
            for (covered, place) in windows(self.1, x.dims(), y_dims).zip(plane * pixels(y_dims)..)
            {
                match winners {
                    Some(winners) => dx[winners[place] as usize] += dy[place],
                    None => covered.for_each(|pixel| dx[pixel] += dy[place] / taps(self.1) as f64),
                }
            }
        });
        Ok(vec![dx])
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        scales(self.1, at)
    }

    fn is_saved(&self, port: usize) -> bool {
        port == 1
    }
}
