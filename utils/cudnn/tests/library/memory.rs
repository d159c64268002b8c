//! Binding owned, borrowed and raw memory.

use std::alloc::{GlobalAlloc, System};
use std::cell::Cell;

use cudnn::gpu::cudarc::driver::{CudaContext, DevicePtr};
use cudnn::gpu::{Buffer, Recording};
use cudnn::*;

use crate::support::{floats, graph, handle, plans, upload};

/// The elements of x, w and y in `graph(_, 8)`, and what each of y is when x and w hold ones.
const X: usize = 8 * 32 * 28 * 28;
const W: usize = 64 * 32 * 3 * 3;
const Y: usize = 8 * 64 * 26 * 26;
const SUM: f32 = 288.0;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it forwards to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A plan that uses its workspace, and sums ones exactly.
fn plan(handle: &Handle) -> (Plan, Buffer) {
    let exact = PlanFilter::new().without(NumericalNote::FFT).without(NumericalNote::WINOGRAD);
    let plans = plans(&graph(&handle.clone().into(), 8), &exact);
    let plan = plans.into_iter().find(|plan| plan.workspace_bytes() > 0).unwrap();
    let workspace = handle.gpu().alloc(plan.workspace_bytes() as usize).unwrap();
    (plan, workspace)
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_bad_buffers_are_refused_and_execution_allocates_nothing() {
    let (handle, elsewhere) = (handle(), handle());
    let graph = graph(&handle.clone().into(), 8);
    let plan = plans(&graph, &PlanFilter::new())
        .into_iter()
        .find(|plan| plan.workspace_bytes() > 0)
        .unwrap();
    let alloc = |bytes: u64| handle.gpu().upload(&vec![0; bytes as usize]).unwrap();
    let [x, w, y] = ["x", "w", "y"].map(|name| alloc(graph.tensor(name).unwrap().spec.bytes()));
    let workspace = alloc(plan.workspace_bytes());
    let refusal = |x: &gpu::Buffer, workspace| {
        plan.bind([("x", x), ("w", &w), ("y", &y)], workspace).unwrap_err().to_string()
    };

    assert!(refusal(&w, &workspace).contains("for x has"));
    assert!(
        refusal(&alloc(1 << 21).slice(4..1 << 21).unwrap(), &workspace).contains("not aligned")
    );
    assert!(refusal(&y, &workspace).contains("overlaps"));
    assert!(
        refusal(&elsewhere.gpu().alloc(x.len()).unwrap(), &workspace).contains("another stream")
    );
    assert!(refusal(&x, &alloc(1)).contains("for the workspace has"));
    assert!(
        plan.bind([("x", &x), ("w", &w)], &workspace)
            .unwrap_err()
            .to_string()
            .contains("y is not bound")
    );

    let pack = plan.bind([("x", &x), ("w", &w), ("y", &y)], &workspace).unwrap();
    pack.execute(&handle).unwrap();
    let raw = |buffer: &Buffer| buffer.address() as *mut std::ffi::c_void;
    let pointers = [("x", raw(&x)), ("w", raw(&w)), ("y", raw(&y))];
    let allocations = |_| {
        let before = ALLOCATIONS.get();
        for _ in 0..20 {
            pack.execute(&handle).unwrap();
            // SAFETY: the pack has checked the same memory, and keeps it.
            unsafe { plan.execute_raw(&handle, &pointers, raw(&workspace)) }.unwrap();
        }
        ALLOCATIONS.get() - before
    };
    // While another test is recording, an execution does allocate, to keep its memory alive.
    assert_eq!((0..50).map(allocations).min(), Some(0));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_pack_alone_keeps_its_memory_from_being_reused() {
    let handle = handle();
    let (plan, workspace) = plan(&handle);
    let ones = |count| upload(&handle, vec![1.0; count]);
    let y = upload(&handle, vec![f32::NAN; Y]);
    let pack = plan.bind([(1, ones(X)), (2, ones(W)), (3, y.clone())], &workspace).unwrap();
    drop(workspace);

    // Freed memory is handed out again at once, so these would take its place.
    let sizes = [X, W, pack.workspace().len().div_ceil(4)];
    let others = sizes.repeat(4).into_iter().map(|count| upload(&handle, vec![-7.0; count]));
    let others: Vec<Buffer> = others.collect();
    pack.execute(&handle).unwrap();
    assert_eq!(floats(&y), vec![SUM; Y]);
    assert!(others.iter().flat_map(floats).all(|value| value == -7.0));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_borrowed_slices_and_views_are_written_in_place_on_any_stream() {
    let handle = handle();
    let ((plan, workspace), ours) = (plan(&handle), handle.gpu().stream());
    for stream in
        [ours.clone(), ours.context().new_stream().unwrap(), ours.context().default_stream()]
    {
        let ones = stream.clone_htod(&vec![1f32; X + W]).unwrap();
        let mut padded = stream.clone_htod(&vec![-1f32; Y + 8]).unwrap();
        let (w, mut y) = (ones.slice(X..), padded.slice_mut(4..Y + 4));
        let loan = plan.lend().read("x", &ones).read("w", &w).write("y", &mut y);
        let mut pack = loan.bind(&workspace).unwrap();
        (0..200).for_each(|_| pack.execute(&handle).unwrap());
        drop(pack);
        // Nothing has waited for the kernels yet, and the inputs' memory is up for reuse.
        drop(ones);
        let _reused = stream.clone_htod(&vec![-7f32; X + W]).unwrap();
        let expected = [vec![-1.0; 4], vec![SUM; Y], vec![-1.0; 4]].concat();
        assert!(stream.clone_dtoh(&padded).unwrap() == expected);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_loan_refuses_what_it_cannot_keep_safe() {
    let handle = handle();
    let ((plan, workspace), stream) = (plan(&handle), handle.gpu().stream());
    let [x, w, mut y] = [X, W, Y].map(|count| stream.alloc_zeros::<f32>(count).unwrap());
    let untracked = CudaContext::new(0).unwrap().default_stream().alloc_zeros::<f32>(X).unwrap();
    let refusal = |loan: Loan| loan.bind(&workspace).err().unwrap().to_string();
    let inputs = || plan.lend().read("x", &x).read("w", &w);
    assert!(refusal(inputs().read("y", &y)).contains("lend it with `write`"));
    assert!(refusal(plan.lend().read("x", &w)).contains("for x has"));
    assert!(refusal(plan.lend().read("x", &untracked)).contains("Gpu::from_stream"));

    let pack = std::cell::RefCell::new(inputs().write("y", &mut y).bind(&workspace).unwrap());
    let work = || pack.borrow_mut().execute(&handle);
    let captured = Recording::capture(handle.gpu(), 1, &work);
    assert!(captured.err().unwrap().to_string().contains("cannot be captured"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_raw_pointers_are_bound_and_captured() {
    let handle = handle();
    let ((plan, workspace), stream) = (plan(&handle), handle.gpu().stream());
    let theirs = [X, W, Y].map(|count| stream.clone_htod(&vec![1f32; count]).unwrap());
    let buffers = theirs.each_ref().map(|slice| {
        // SAFETY: the slices outlive the recording, and all work is on their stream.
        unsafe { Buffer::from_raw(handle.gpu(), slice.device_ptr(stream).0, slice.num_bytes()) }
    });
    let pack = plan.bind(["x", "w", "y"].into_iter().zip(buffers), &workspace).unwrap();
    let work = || pack.execute(&handle);
    Recording::capture(handle.gpu(), 1, &work).unwrap().replay().unwrap();
    assert!(stream.clone_dtoh(&theirs[2]).unwrap() == vec![SUM; Y]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_recording_is_stored_and_replayed_by_a_thread_that_has_nothing_else() {
    struct Stored(Recording<'static>, Buffer);
    let record = || {
        let handle = handle();
        let ((plan, workspace), ones) = (plan(&handle), |count| upload(&handle, vec![1.0; count]));
        let y = upload(&handle, vec![f32::NAN; Y]);
        let pack = plan.bind([(1, ones(X)), (2, ones(W)), (3, y.clone())], &workspace).unwrap();
        let gpu = handle.gpu().clone();
        Stored(Recording::capture_owned(&gpu, move || pack.execute(&handle)).unwrap(), y)
    };
    let Stored(recording, y) = std::thread::spawn(record).join().unwrap();
    let _reused = [X, W, X, W].map(|count| upload(&handle(), vec![-7.0; count]));
    recording.replay().unwrap();
    assert!(floats(&y) == vec![SUM; Y]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_only_raw_pointers_go_into_a_capture_that_keeps_nothing_alive() {
    use cudnn::gpu::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
    let handle = handle();
    let ((plan, workspace), stream) = (plan(&handle), handle.gpu().stream());
    let buffers = [X, W, Y].map(|count| upload(&handle, vec![1.0; count]));
    let pack = plan.bind((1..).zip(&buffers), &workspace).unwrap();
    let raw = |buffer: &Buffer| buffer.address() as *mut std::ffi::c_void;
    let pointers = [1, 2, 3].map(|uid| (uid, raw(&buffers[uid as usize - 1])));

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert!(pack.execute(&handle).unwrap_err().to_string().contains("could outlive"));
    // SAFETY: the pack has checked the same memory, and outlives the graph.
    let execute = |pointers| unsafe { plan.execute_raw(&handle, pointers, raw(&workspace)) };
    assert_eq!(execute(&pointers[..2]).unwrap_err().to_string(), "y is not bound");
    execute(&pointers).unwrap();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    assert!(floats(&buffers[2]) == vec![1.0; Y]);
    graph.launch().unwrap();
    assert!(floats(&buffers[2]) == vec![SUM; Y]);
}
