//! Collectives on tensors, against candle's own arithmetic on all ranks' inputs.

use candle_core::{D, DType, Device, Result, Tensor};
use unisono::train::candle::team_error;
use unisono::{Comm, Error, Reduce};

use super::{assert_like, random, sum, values};
use crate::assert_says;

on_each_device! {
    any_view_gives_the_right_result: [1, 2, 3],
    any_type_and_length_can_be_sent: [2],
    ranks_that_differ_get_an_error: [2],
}

/// Views of shape `[size, 2 * size, 3 * size]`.
fn views(rank: usize, size: usize, device: &Device) -> Result<Vec<Tensor>> {
    let [a, b, c] = [size, 2 * size, 3 * size];
    let fresh = |shape: [usize; 3]| random(rank, &shape, device);
    Ok(vec![
        fresh([a, b, c])?,
        fresh([a + 3, b, c])?.narrow(0, 2, a)?,
        fresh([a, b + 1, c + 2])?.narrow(1, 1, b)?.narrow(2, 1, c)?,
        fresh([c + 1, a, b])?.narrow(0, 1, c)?.permute((1, 2, 0))?,
        fresh([a, 1, c])?.broadcast_as((a, b, c))?,
    ])
}

async fn any_view_gives_the_right_result(mut comm: Comm, device: Device) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let everyone = (0..size).map(|rank| views(rank, size, &device)).collect::<Result<Vec<_>>>()?;
    for (index, own) in everyone[rank].iter().enumerate() {
        let all = Vec::from_iter(everyone.iter().map(|views| views[index].clone()));
        let (total, before) = (sum(all.iter().cloned().map(Ok))?, values(own));
        let block = |whole: &Tensor, dim| Result::Ok(whole.chunk(size, dim)?.remove(rank));

        let first = comm.allreduce_tensor(own, Reduce::Sum);
        assert_like(&comm.broadcast_tensor(own, size - 1).wait()?, &all[size - 1], 0.0);
        assert_like(&first.await?, &total, 1e-6);
        for dim in 0..3 {
            assert_like(&comm.allgather_tensor(own, dim).await?, &Tensor::cat(&all, dim)?, 0.0);
            let scattered = comm.reduce_scatter_tensor(own, dim, Reduce::Sum).wait()?;
            assert_like(&scattered, &block(&total, dim)?, 1e-6);
            let blocks = all.iter().map(|it| block(it, dim)).collect::<Result<Vec<_>>>()?;
            let exchanged = comm.alltoall_tensor(own, dim, D::Minus2).await?;
            assert!(exchanged.is_contiguous());
            assert_like(&exchanged, &Tensor::cat(&blocks, 1)?, 0.0);
        }
        assert_eq!(values(own), before);
    }
    Ok(())
}

async fn any_type_and_length_can_be_sent(mut comm: Comm, device: Device) -> Result<()> {
    use DType::*;
    let own = Tensor::new(&[comm.rank() as f32 + 1.0, 0.0], &Device::Cpu)?;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
        let own = own.to_dtype(dtype)?.to_device(&device)?;
        drop(comm.allreduce_tensor(&own, Reduce::Min));
        let largest = comm.allreduce_tensor(&own, Reduce::Max).await?;
        assert_eq!((largest.dtype(), values(&largest)), (dtype, vec![comm.size() as f32, 0.0]));
    }
    let total = comm.allreduce_tensor(&Tensor::new(2.0, &device)?, Reduce::Sum).await?;
    assert_eq!(total.to_scalar::<f64>()?, 2.0 * comm.size() as f64);
    let nothing = comm.allgather_tensor(&Tensor::zeros((0, 2), F32, &device)?, 1).await?;
    assert_eq!(nothing.dims(), [0, 2 * comm.size()]);
    Ok(())
}

async fn ranks_that_differ_get_an_error(mut comm: Comm, device: Device) -> Result<()> {
    let own = random(0, &[5, 7], &device)?;
    assert_says(comm.allgather_tensor(&own, 2).await.unwrap_err(), &["allgather_tensor", "2"]);
    let uneven = comm.reduce_scatter_tensor(&own, 0, Reduce::Sum);
    assert_says(uneven.await.unwrap_err(), &["dimension 0 of [5, 7]"]);

    let turned = if comm.rank() == 1 { own.t()? } else { own.clone() };
    assert_says(
        comm.allreduce_tensor(&turned, Reduce::Sum).await.unwrap_err(),
        &["[5, 7]", "[7, 5]"],
    );
    let deep = turned.reshape([&[1; 12], turned.dims()].concat())?;
    assert_says(comm.allreduce_tensor(&deep, Reduce::Sum).await.unwrap_err(), &["disagree"]);
    let gathered = comm.allgather_tensor(&own, comm.rank() % 2);
    assert_says(gathered.await.unwrap_err(), &["dimension 0", "dimension 1"]);

    // One rank's mistake must not pair its next call with the others' present one.
    let mistaken = comm.allgather_tensor(&own, if comm.rank() == 0 { 9 } else { 0 }).await;
    let next = comm.allgather_tensor(&own, 0).await.unwrap_err();
    assert!(
        mistaken.is_err() && matches!(team_error(&next), Some(Error::Mismatch { .. })),
        "{next}"
    );
    assert_says(next, &[file!()]);
    Ok(())
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_task_that_wakes_on_another_thread_sees_its_earlier_work() {
    super::on_a_gpu(async |mut comm, device| {
        let (one, mut count) =
            (Tensor::new(1_f32, &device)?, Tensor::zeros(1, DType::F32, &device)?);
        // A team's first call, and the first of each kernel, would wait for the whole GPU.
        comm.allreduce_tensor(&one, Reduce::Sum).await?;
        count = count.affine(1.0, 0.0)?.broadcast_as(1 << 28)?.contiguous()?;
        if comm.rank() > 0 {
            comm.recv(vec![0], 0, 0).await?;
            return comm.allreduce_tensor(&one, Reduce::Sum).await.map(drop);
        }
        let mut sum = comm.allreduce_tensor(&one, Reduce::Sum);
        for _ in 0..500 {
            count = count.affine(1.0, 1.0)?;
        }
        assert!(futures::poll!(&mut sum).is_pending());
        for rank in 1..comm.size() {
            comm.send(vec![0], rank, 0).await?;
        }
        let elsewhere =
            move || sum.wait().and_then(|_| count.get(0)?.affine(1.0, 0.0)?.to_scalar());
        assert_eq!(std::thread::spawn(elsewhere).join().unwrap().ok(), Some(500_f32));
        Ok(())
    });
}
