//! The bandwidth of kernels/reduce.cu, against a copy on the device. It needs NVRTC on the loader's
//! path, and the checkout as its working folder.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use unisono::cuda::cudarc::driver::{
    CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use unisono::cuda::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

/// Of each vector. It is far more than the GPU's cache holds.
const BYTES: usize = 256 << 20;
const REPEATS: u32 = 30;

#[repr(C)]
struct Inputs<const N: usize>([u64; N]);

// SAFETY: it is laid out as in the kernel.
unsafe impl<const N: usize> DeviceRepr for Inputs<N> {}

fn main() -> Result<()> {
    let stream = unisono::cuda::open(0)?.default_stream();
    println!("type  operator  inputs  GB/s  copy  share");
    for (element, operator) in [("F32", "Sum"), ("Bf16", "Sum"), ("F32", "Avg"), ("Bf16", "Avg")] {
        compare::<2>(&stream, element, operator)?;
        compare::<8>(&stream, element, operator)?;
    }
    Ok(())
}

fn compare<const N: usize>(stream: &Arc<CudaStream>, element: &str, operator: &str) -> Result<()> {
    let (major, minor) = stream.context().compute_capability()?;
    let options = format!(
        "-Ikernels -DINPUTS={N} -DELEMENT={element} -DOPERATOR={operator} --std=c++17 --fmad=false \
         --gpu-architecture=compute_{major}{minor} --device-as-default-execution-space \
         --device-int128"
    );
    let options = options.split(' ').map(String::from).collect();
    let options = CompileOptions { options, ..Default::default() };
    let code = compile_ptx_with_opts("#include \"reduce.cu\"", options)?;
    let kernel = stream.context().load_module(code)?.load_function("fold")?;

    // Random numbers near 1, whether read as one `f32` or as two `bf16`.
    let values =
        Vec::from_iter((0..BYTES / 4).map(|_| fastrand::u32(..) & 0x807F_807F | 0x3F80_3F80));
    let mut output = stream.clone_htod(&values)?;
    let vectors = [(); N].map(|()| output.clone());
    let copy = bandwidth(stream, 2, || Ok(stream.memcpy_dtod(&vectors[0], &mut output)?))?;
    let inputs = Inputs(vectors.each_ref().map(|it| it.device_ptr(stream).0));
    let (grid_dim, block_dim) = ((BYTES as u32 / (256 * 16), 1, 1), (256, 1, 1));
    let fold = bandwidth(stream, N + 1, || {
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&mut output).arg(&BYTES).arg(&inputs);
        // SAFETY: these are the kernel's parameters, and all vectors are that long.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        Ok(())
    })?;
    println!(
        "{element:<5} {operator:<9} {N:<7} {fold:<5.0} {copy:<5.0} {:.0}%",
        100.0 * fold / copy
    );
    Ok(())
}

/// In GB/s, for work that reads or writes so many vectors.
fn bandwidth(
    stream: &CudaStream,
    vectors: usize,
    mut work: impl FnMut() -> Result<()>,
) -> Result<f64> {
    work()?;
    stream.synchronize()?;
    let start = Instant::now();
    (0..REPEATS).try_for_each(|_| work())?;
    stream.synchronize()?;
    Ok((vectors * BYTES) as f64 / (start.elapsed() / REPEATS).as_secs_f64() / 1e9)
}
