//! The checks that only calls on device memory need, after those that all calls have had.

use std::rc::Rc;
use std::sync::Arc;

use super::call::{DeviceCounts, Extents, GpuCall, Locations};
use super::collective::QueuedCall;
use super::cuda::{DeferredDrop, DeviceLocation};
use super::enqueue::Capture;
use super::p2p::TaggedCall;
use super::permute::GpuPermute;
use super::team::TeamGpu;
use crate::buffer::{BufferLocation, Memory, RawBuffer, Span};
use crate::call::{Call, Signature};
use crate::engine::RequestId;
use crate::p2p::DeviceTransfer;
use crate::permute::Schedule;
use crate::reduce::{OperatorName, Reducer};

/// The device buffers of a call that is being issued.
pub(crate) struct DeviceBuffers {
    extents: Extents,
    locations: Locations,
    counts: Option<DeviceCounts>,
    has_host_buffer: bool,
    is_captured: bool,
}

/// The send counts and the receive counts of an alltoall, on their way to its [`DeviceBuffers`].
pub(crate) struct DeviceCountBuffers(DeviceBuffers);

impl DeviceCountBuffers {
    /// An error is the message for the user. This calls CUDA, so the engine must not be locked.
    pub fn take(counts: [RawBuffer; 2], ranks: usize) -> Result<DeviceCountBuffers, String> {
        let is_borrowed = |it: &DeviceBuffers| !it.locations.iter().any(DeviceLocation::is_owned);
        let counts = DeviceBuffers::take(&mut counts.map(Some))
            .filter(|it| !it.has_host_buffer && is_borrowed(it))
            .ok_or("the counts must be borrowed buffers on a GPU. For counts on the host, use alltoallv")?;
        match counts.extents.0.iter().map(|it| it.1 / size_of::<u32>()).find(|&len| len != ranks) {
            Some(len) => {
                Err(format!("there are {len} counts. It needs one for each of {ranks} ranks"))
            }
            None => Ok(DeviceCountBuffers(counts)),
        }
    }
}

/// A collective whose arguments have passed the common checks.
pub(crate) enum Work {
    Call(Call, Option<Reducer>),
    /// With the input and the output.
    Permute(Arc<Schedule>, [Span; 2]),
}

/// What is to become of an accepted collective.
pub(crate) enum Accepted {
    Queue(QueuedCall),
    /// The stream is being captured. An error is the message for the user.
    Capture(Result<Capture, &'static str>),
}

impl DeviceBuffers {
    /// Takes the locations out of the buffers that are on a GPU. Returns `None` if there are none.
    /// This calls CUDA, so the engine must not be locked.
    pub fn take(buffers: &mut [Option<RawBuffer>; 2]) -> Option<DeviceBuffers> {
        buffers.iter().flatten().find(|buffer| buffer.is_on_device())?;
        let has_host_buffer = !buffers.iter().flatten().all(RawBuffer::is_on_device);
        let extent =
            |it: &Option<RawBuffer>| it.as_ref().map_or((0, 0), |it| (it.address as _, it.len));
        let extents = Extents(buffers.each_ref().map(extent));
        let locations = buffers.iter_mut().flatten().filter_map(|buffer| {
            let BufferLocation::Device(location) = &mut buffer.location else { return None };
            Some(*std::mem::replace(location, Box::new(())).downcast::<DeviceLocation>().ok()?)
        });
        let locations: Locations = Arc::new(DeferredDrop::new(locations.collect()));
        // Each stream is asked once.
        let streams = locations.chunk_by(|one, next| one.stream == next.stream);
        let is_captured = streams.clone().any(|on_one_stream| on_one_stream[0].is_being_captured());
        // Querying a stream would invalidate its capture. Owned buffers are refused there anyway.
        for on_one_stream in streams.filter(|_| !is_captured) {
            on_one_stream.iter().find(|it| it.is_owned()).inspect(|it| it.follow_earlier_work());
        }
        Some(DeviceBuffers { extents, locations, counts: None, has_host_buffer, is_captured })
    }

    /// Makes these the buffers of an alltoall whose `counts` are of rows of `row_len` bytes.
    pub fn add_counts(
        &mut self,
        DeviceCountBuffers(mut counts): DeviceCountBuffers,
        row_len: usize,
    ) {
        let [all, more] = [&mut self.locations, &mut counts.locations]
            .map(|it| Arc::get_mut(it).expect("no call has been made of them yet"));
        all.insert_many(0, more.drain(..));
        self.is_captured |= counts.is_captured;
        self.counts = Some(DeviceCounts { addresses: counts.extents.0.map(|it| it.0), row_len });
    }

    /// Such a call must be enqueued on its stream, or else have ended, before it returns.
    pub fn has_borrowed(&self) -> bool {
        !self.locations.iter().all(DeviceLocation::is_owned)
    }

    /// Accepts a collective, or returns the message for the user. `place` has the call's request
    /// and its fingerprint, if that is known yet.
    pub fn collective(
        &self,
        gpu: &Rc<TeamGpu>,
        place: (RequestId, Option<u64>),
        signature: &Signature,
        work: Work,
    ) -> Result<Accepted, String> {
        self.check_place(gpu)?;
        if let Some(name @ OperatorName::Own(_)) = signature.operator {
            return Err(format!(
                "operator {name} is a Rust function, which cannot run on a GPU. \
                 Use a Reduce, or copy the buffer to the host"
            ));
        }
        let (work, reducer) = match work {
            Work::Call(call, reducer) => ((call, None), reducer),
            Work::Permute(schedule, arrays) => {
                let permute = GpuPermute::new(&schedule, signature, arrays)?;
                ((permute.placeholder_call(), Some(permute.into())), None)
            }
        };
        let buffers = (self.extents, self.locations.clone(), self.counts);
        let call = Arc::new(GpuCall::new(&gpu.group, place, signature, work, buffers));
        Ok(match self.is_captured {
            true => Accepted::Capture(Capture::new(gpu, call, signature)),
            false => Accepted::Queue(QueuedCall::new(gpu, call, reducer)),
        })
    }

    /// Accepts a send or a receive with these `peers`, or returns the message for the user.
    pub fn message(
        &self,
        gpu: &Rc<TeamGpu>,
        memory: &Rc<Memory>,
        mut peers: impl Iterator<Item = usize>,
    ) -> Result<Rc<dyn DeviceTransfer>, String> {
        self.check_place(gpu)?;
        if self.is_captured {
            Err("a message cannot be captured into a graph. Pass it outside the capture".into())
        } else if self.has_borrowed() {
            Err("a message takes no borrowed buffer on a GPU. Move a CudaSlice in".into())
        } else if peers.any(|peer| peer == gpu.group.rank) {
            Err("a rank cannot send to itself on a GPU. Copy on its stream".into())
        } else {
            let (extents, locations) = (self.extents, self.locations.clone());
            Ok(Rc::new(TaggedCall { gpu: gpu.clone(), memory: memory.clone(), extents, locations }))
        }
    }

    fn check_place(&self, gpu: &TeamGpu) -> Result<(), &'static str> {
        if self.has_host_buffer {
            Err("one buffer is on a GPU and the other is not. Put both in the same place")
        } else if !gpu.accepts(&self.locations) {
            Err("a buffer is on another GPU, or in another context, than this team's first. \
                 Use one Comm for each, from Comm::duplicate")
        } else {
            Ok(())
        }
    }
}
