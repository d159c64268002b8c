//! DeepBench's lists of C++ tuples.

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use super::described::numbers;
use super::found::{Format, Found, Line};
use crate::case::Case;

pub struct DeepBench;

impl Format for DeepBench {
    fn read(&mut self, line: &Line, found: &mut Found) {
        let code = line.own.split("//").next().unwrap_or_default();
        for tuple in code.split("make_tuple(").skip(1) {
            found.takes_types = true;
            match case(tuple, found) {
                Ok(case) if case.task.family == "conv" => found.without_op.push(case),
                case => found.add(line, case),
            }
        }
    }
}

fn case(tuple: &str, found: &Found) -> Result<Case> {
    let (tuple, base) =
        (tuple.split_once(')').context("the tuple is cut short")?.0, &found.given.base);
    if let Some((m, n, k, a @ ("true" | "false"), b)) =
        tuple.split(',').map(str::trim).collect_tuple()
    {
        // Its matrices lie column by column, which in our order is the product bᵀ·aᵀ.
        let which =
            ["none", "a", "b", "both"][usize::from(b == "true") + 2 * usize::from(a == "true")];
        let flags = format!("--m {n} --n {m} --k {k} --transpose {which} --dtype {}", base.dtype);
        return Ok(Case::parse("matmul", &flags)?);
    }
    let [w, h, c, n, k, s, r, pad_w, pad_h, stride_w, stride_h] = numbers(tuple)?[..] else {
        bail!(
            "the tuple is neither a convolution's eleven numbers nor a matmul's m, n, k and two flags"
        )
    };
    Ok(Case::of(&base.with(|problem| {
        (problem.input, problem.filter) = (vec![n, c, h, w], vec![k, c, r, s]);
        (problem.pad, problem.post_pad) = (vec![pad_h, pad_w], vec![pad_h, pad_w]);
        (problem.stride, problem.dilation) = (vec![stride_h, stride_w], vec![1]);
    })?))
}
