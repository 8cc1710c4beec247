//! candle's tensors, on the CPU and on a GPU.

/// For each `async fn(Comm, Device)`: a test on the CPU, and one on a GPU on both of its paths.
macro_rules! on_each_device {
    ($($body:ident: $sizes:expr,)*) => {
        mod on_the_cpu {$(
            #[test]
            fn $body() {
                for size in $sizes {
                    crate::ranks(size, async |comm| {
                        super::$body(comm, candle_core::Device::Cpu).await.unwrap()
                    });
                }
            }
        )*}

        #[cfg(feature = "candle-cuda")]
        mod on_a_gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $body() {
                crate::candle::on_a_gpu(super::$body);
            }
        )*}
    };
}

mod data_parallel;
mod mesh;
mod steps;
mod tensor_parallel;
mod tensors;

use candle_core::{DType, Device, Result, Tensor};

/// Three ranks on the native path, and two that NCCL takes for different hosts.
#[cfg(feature = "candle-cuda")]
fn on_a_gpu(body: impl AsyncFn(unisono::Comm, Device) -> Result<()>) {
    let nccl = "UNISONO_GPU=nccl NCCL_HOSTID=host{rank} NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0";
    for (size, path) in [(3, "UNISONO_GPU=native"), (2, nccl)] {
        common::jobs([size]).variants([path]).run(async |comm| {
            // One is on CUDA's per-thread stream, and the other on a stream of its own.
            let open = [Device::new_cuda, Device::new_cuda_with_stream][comm.rank() % 2];
            body(comm, open(0).unwrap()).await.unwrap();
        });
    }
}

pub fn random(seed: usize, shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::from_vec(crate::noise(seed as u64, shape.iter().product()), shape, device)
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    let tensor = tensor.to_device(&Device::Cpu).and_then(|it| it.to_dtype(DType::F32));
    tensor.and_then(|it| it.flatten_all()?.to_vec1()).unwrap()
}

#[track_caller]
pub fn assert_like(got: &Tensor, expected: &Tensor, tolerance: f32) {
    assert_eq!((got.dims(), got.dtype()), (expected.dims(), expected.dtype()));
    assert!(got.device().same_device(expected.device()));
    crate::assert_close(&values(got), &values(expected), tolerance);
}

fn sum(terms: impl IntoIterator<Item = Result<Tensor>>) -> Result<Tensor> {
    terms.into_iter().reduce(|sum, term| sum? + term?).expect("there is a term")
}
