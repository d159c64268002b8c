//! cuDNN inside a candle program: on candle's context, stream and tensors, with no copy.
//!
//! Each result is checked against candle's own operations on the CPU.

use std::error::Error;
use std::ffi::c_void;

use candle_core::cuda::CudaDType;
use candle_core::{D, DType, Device, Storage, Tensor};
use cudnn::gpu::Gpu;
use cudnn::gpu::cudarc::driver::{CudaStream, DevicePtr};
use cudnn::{Attention, Conv, Cudnn, DataType, Graph, GraphBuilder, Handle, Layout};
use cudnn::{PlanCache, PlanFilter, Target, TensorSpec};
use half::bf16;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What a program keeps for each device.
struct Runner {
    handle: Handle,
    plans: PlanCache,
}

impl Runner {
    fn new(device: &Device) -> Result<Runner> {
        let gpu = Gpu::from_stream(device.as_cuda_device()?.cuda_stream())?;
        Ok(Runner { handle: Handle::new(Cudnn::find()?, &gpu)?, plans: PlanCache::in_memory() })
    }

    /// Computes one new bf16 tensor of these sizes. `name` stands for `operations` in the cache.
    fn run<const N: usize>(
        &mut self,
        name: &str,
        inputs: [&Tensor; N],
        sizes: &[usize],
        operations: impl FnOnce(&mut GraphBuilder, [cudnn::Tensor; N]) -> cudnn::Tensor,
    ) -> Result<Tensor> {
        let result = Tensor::zeros(sizes, DType::BF16, inputs[0].device())?;
        // Only the first call with these layouts describes the graph and plans it.
        let key = format!("{name} {:?}", inputs.map(|input| (input.dims(), input.stride())));
        let describe = || {
            let named: [_; N] = std::array::from_fn(|at| (format!("input {at}"), spec(inputs[at])));
            Graph::function("result", named.each_ref(), |graph, inputs| {
                let computed = operations(graph, inputs);
                graph.with_strides(computed, spec(&result).strides())
            })
        };
        let target = Target::from(self.handle.clone());
        let plan = self.plans.plan(&key, &target, &PlanFilter::new(), describe)?;

        let stream = self.handle.gpu().stream();
        let workspace =
            Tensor::zeros(plan.workspace_bytes().max(1) as usize, DType::U8, result.device())?;
        let mut pointers = Vec::new();
        for (described, tensor) in
            plan.graph().bound_tensors().zip(inputs.into_iter().chain([&result]))
        {
            assert_eq!(described.spec.bytes(), spec(tensor).bytes());
            pointers.push((described.uid, pointer::<bf16>(tensor, stream)?));
        }
        // SAFETY: each tensor has the size that the graph describes, and only the new one is written.
        // candle frees them on this same stream, and the cache keeps the plan.
        unsafe { plan.execute_raw(&self.handle, &pointers, pointer::<u8>(&workspace, stream)?) }?;
        Ok(result)
    }
}

fn spec(tensor: &Tensor) -> TensorSpec {
    let wide = |sizes: &[usize]| sizes.iter().map(|&size| size as u64).collect::<Vec<_>>();
    TensorSpec::new(DataType::Bf16, &wide(tensor.dims()), Layout::ChannelsFirst)
        .with_strides(&wide(tensor.stride()))
}

/// The address of a tensor's first element. cuDNN is told that it is aligned to 16 bytes.
fn pointer<T: CudaDType>(tensor: &Tensor, stream: &CudaStream) -> Result<*mut c_void> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { return Err("a tensor is not on the GPU".into()) };
    let address = storage.as_cuda_slice::<T>()?.slice(layout.start_offset()..).device_ptr(stream).0;
    if address % 16 == 0 {
        Ok(address as *mut c_void)
    } else {
        Err("a tensor is not aligned".into())
    }
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let mut runner = Runner::new(&device)?;
    println!("{:?}, on {}", runner.handle.cudnn(), runner.handle.gpu().info().name);
    let random = |sizes: &[usize]| {
        Tensor::randn(0f32, 1.0, sizes, &Device::Cpu)?.to_dtype(DType::BF16)?.to_device(&device)
    };

    let (x, w) = (random(&[4, 32, 28, 28])?, random(&[64, 32, 3, 3])?);
    let conv = Conv::new(2).pad(&[1, 1]);
    let y = runner.run("convolution", [&x, &w], &[4, 64, 28, 28], |graph, [x, w]| {
        graph.conv_fprop(x, w, conv)
    })?;
    check("the convolution", &y, &on_host(&x)?.conv2d(&on_host(&w)?, 1, 1, 1, 1)?)?;

    // q, k and v are views into one projection, as they are in a model. The second turn finds its plan.
    for _ in 0..2 {
        let projection = random(&[2, 128, 3, 4, 64])?;
        let part = |index| projection.narrow(2, index, 1)?.squeeze(2)?.transpose(1, 2);
        let (q, k, v) = (part(0)?, part(1)?, part(2)?);
        let o = runner.run("attention", [&q, &k, &v], q.dims(), |graph, qkv| {
            graph.attention(qkv, &Attention::default()).o
        })?;
        let powers = (on_host(&q)?.matmul(&on_host(&k)?.t()?)? / 8.0)?.exp()?;
        let weights = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?;
        check("attention", &o, &weights.matmul(&on_host(&v)?)?)?;
    }
    println!("passed: cuDNN agrees with candle on the CPU.");
    Ok(())
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()?)
}

fn check(what: &str, actual: &Tensor, expected: &Tensor) -> Result<()> {
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(on_host(actual)? - expected)?)? / norm(expected)?;
    println!("{what} has a relative error of {error:.1e}");
    if error < 5e-3 { Ok(()) } else { Err(format!("{what} is wrong").into()) }
}
