//! Passing NCCL's communicator on to a team that is split or shrunk from this one.
//!
//! What a team inherits is only an offer. It [connects](super::connect) anew unless every rank has
//! an heirloom, and on the GPU of its buffers.

use std::rc::Rc;
use std::thread::JoinHandle;

use cudarc::driver::sys::CUcontext;
use futures::channel::oneshot;

use super::Risk;
use super::device::{Device, failed};
use super::issuer::{Issuer, Pace, spawn};
use crate::error::Fallible;
use crate::gpu::nccl::Communicator;
use crate::os::nvidia::enter;
use crate::team::{Operation, Team};

/// A communicator on its way from one team's thread to another's. Aborting one blocks, so a
/// bequest that is dropped has a thread do that.
pub(super) struct Bequest(oneshot::Receiver<Communicator>);

impl Bequest {
    pub fn pending() -> (oneshot::Sender<Communicator>, Bequest) {
        let (sender, receiver) = oneshot::channel();
        (sender, Bequest(receiver))
    }

    /// Returns the thread that is aborting the communicator, if that had come.
    pub fn renounce(&mut self) -> Option<JoinHandle<()>> {
        self.0.close();
        let communicator = self.0.try_recv().ok()??;
        spawn(|| drop(communicator)).ok()
    }
}

impl Drop for Bequest {
    fn drop(&mut self) {
        self.renounce();
    }
}

pub(crate) struct Heirloom {
    pub(super) bequest: Bequest,
    context: CUcontext,
    descent: Descent,
}

pub(super) enum Descent {
    Split,
    /// It is still the old team's, in which this was `rank`.
    Shrunk {
        rank: usize,
        lost: Vec<usize>,
    },
}

/// A `split` that has been called and has not ended. NCCL must get it in its place in the order.
pub(crate) struct Division(Rc<Team>);

impl Drop for Division {
    fn drop(&mut self) {
        self.0.gpu.divisions_ended.update(|count| count + 1);
    }
}

impl Team {
    pub fn begin_division(self: &Rc<Self>) -> Division {
        self.gpu.divisions.update(|count| count + 1);
        Division(self.clone())
    }

    pub fn inherit(&self, heirloom: Option<Heirloom>) {
        self.gpu.heirloom.set(heirloom);
    }

    /// Ends this team's use of its GPU, and leaves its communicator to the team of `survivors`.
    pub fn bequeath(&self, survivors: &[usize]) -> Option<Heirloom> {
        self.gpu.issuer.get()?.stop();
        let lost = (0..self.size()).filter(|rank| survivors.binary_search(rank).is_err());
        let descent = Descent::Shrunk { rank: self.rank, lost: lost.collect() };
        let (bequest, context) = (self.gpu.estate.take()?, *self.gpu.context.get()?);
        Some(Heirloom { bequest, context, descent })
    }
}

impl Operation<'_> {
    /// Splits the team's communicator, if it has one. `ranks` are those of this rank's new team, in
    /// their new order, and none if it is to have no team.
    pub async fn split_nccl(&self, ranks: &[usize]) -> Fallible<Option<Heirloom>> {
        let gpu = &self.team.gpu;
        let can_split = gpu.layout.get().is_some_and(|layout| layout.can_split);
        let Some((issuer, &context)) =
            gpu.issuer.get().zip(gpu.context.get()).filter(|_| can_split)
        else {
            return Ok(None);
        };
        let rank = ranks.iter().position(|&rank| rank == self.team.rank);
        let place = ranks.first().copied().zip(rank);
        let (heir, bequest) = Bequest::pending();
        let team = self.team.context.team_named(self.team.id).expect("it is running");
        let mut risk = Risk::new(&team);
        let split = issuer.ask(move |device| {
            let child = device.communicator.call(|parent| parent.split(place))?;
            child.map(|child| heir.send(child));
            Ok(())
        });
        self.unless_an_echo(split.await).await?;
        risk.pass();
        Ok(place.map(|_| Heirloom { bequest, context, descent: Descent::Split }))
    }

    /// Hands the heirloom to the device. Returns how to [take it over](Device::take_over), if it is
    /// fit for that.
    pub(super) async fn receive_heirloom(&self, issuer: &Issuer) -> Fallible<Option<Descent>> {
        let Some(Heirloom { mut bequest, context, descent }) = self.team.gpu.heirloom.take() else {
            return Ok(None);
        };
        let is_fit = self.team.gpu.context.get() == Some(&context);
        let received = issuer.watch(Pace::Eager, move |station| {
            let mut device = station.device()?;
            match bequest.0.try_recv() {
                Ok(None) => return Ok(None),
                Ok(Some(mut communicator)) => {
                    communicator.is_stopped = device.is_stopped.clone();
                    device.heirloom = Some(communicator);
                }
                Err(oneshot::Canceled) => {}
            }
            Ok(Some(is_fit && device.heirloom.is_some()))
        });
        Ok(received.await?.then_some(descent))
    }
}

impl Device {
    /// Makes the team's communicator of the heirloom, which all ranks then do, or else drops that.
    pub(super) fn take_over(&mut self, descent: Option<Descent>) -> Fallible {
        match (self.heirloom.take(), descent) {
            (Some(old), Some(Descent::Shrunk { rank, lost })) => {
                self.communicator.set(old.shrink(rank, &lost)?)
            }
            (Some(child), Some(Descent::Split)) => self.communicator.set(child),
            (unfit, _) => drop(unfit),
        }
        // One that was dropped may have been of another GPU.
        Ok(enter(self.context()).map_err(failed)?)
    }
}
