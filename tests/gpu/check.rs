//! Making a case's call on some kind of device buffer, and comparing it with the host's reference.

use std::sync::{Arc, LazyLock};

use common::case::{Case, Form, Values, assert_same};
use common::random::number;
use unisono::Reduce::{self, Sum};
use unisono::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use unisono::{Comm, Result};

use crate::{download, upload};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Owned,
    /// From `alloc_device`.
    Mappable,
    Registered,
    /// These are launched on the caller's stream.
    Borrowed,
}

static VALUES: LazyLock<Values<u64>> = LazyLock::new(|| Values::new(|random| random as u64));

/// `by` is a sum, which NCCL has, or an exclusive or, which it has not.
pub async fn check(comm: &mut Comm, stream: &Arc<CudaStream>, kind: Kind, case: Case, by: Reduce) {
    let (rank, context) = (comm.rank(), (case, kind, by));
    let inputs = case.inputs(rank, &VALUES);
    let found = call(comm, stream, context, &inputs).await;
    let [send, recv] = found.unwrap_or_else(|error| panic!("{context:?}: {error}"));
    let combine = if by == Sum { u64::wrapping_add } else { std::ops::BitXor::bitxor };
    let fold = |column: &[u64]| column.iter().copied().reduce(combine).unwrap();
    assert_same(&send, &inputs[0], ("send", context));
    assert_same(&recv, &case.expected(rank, &VALUES, &fold), ("recv", context));
}

async fn call(
    comm: &mut Comm,
    stream: &Arc<CudaStream>,
    (case, kind, by): (Case, Kind, Reduce),
    inputs: &[Vec<u64>; 2],
) -> Result<[Vec<u64>; 2]> {
    let inputs = inputs.each_ref();
    if let Kind::Registered = kind {
        let [send, recv] = inputs.map(|it| filled(comm.alloc_registered(stream, it.len()), it));
        let (send, recv) = case.call_on(comm, send, recv, by.into()).await?;
        return Ok([download(&send), download(&recv)]);
    }
    let [mut send, mut recv] = inputs.map(|values| match kind {
        Kind::Mappable => filled(comm.alloc_device(stream, values.len()), values),
        _ => upload(stream, values),
    });
    match kind {
        Kind::Borrowed => _ = case.call_on(comm, &send, recv.as_view_mut(), by.into()).await?,
        _ => (send, recv) = case.call_on(comm, send, recv, by.into()).await?,
    }
    Ok([download(&send), download(&recv)])
}

fn filled<B: DevicePtrMut<u64> + DevicePtr<u64>>(zeros: Result<B>, values: &[u64]) -> B {
    let mut buffer = zeros.unwrap();
    let stream = buffer.stream().clone();
    assert!(stream.clone_dtoh(&buffer).unwrap().iter().all(|&it| it == 0));
    stream.memcpy_htod(values, &mut buffer).unwrap();
    buffer
}

/// Sums, in which each rank now and then takes another kind of owned buffer.
pub async fn check_all(
    comm: &mut Comm,
    stream: &Arc<CudaStream>,
    cases: impl Iterator<Item = Case>,
) {
    for case in cases {
        let is_mappable = number((case, comm.rank())).is_multiple_of(4);
        check(comm, stream, if is_mappable { Kind::Mappable } else { Kind::Owned }, case, Sum)
            .await;
    }
}

/// Every form at one length.
pub async fn sweep(comm: &mut Comm, stream: &Arc<CudaStream>, kind: Kind, len: usize, by: Reduce) {
    for &form in if by == Sum { Form::ALL } else { Form::FOLDING } {
        check(comm, stream, kind, Case::new(form, comm.size(), len, number(len) % 7), by).await;
    }
}
