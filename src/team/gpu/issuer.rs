//! The one thread that makes a team's calls to CUDA and NCCL.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::future::LocalBoxFuture;

use super::device::Device;
use crate::cuda::OffHelper;
use crate::engine::Doorbell;
use crate::error::{Error, Fallible, Fault, Result};
use crate::team::Team;

type Order = Box<dyn for<'a> FnOnce(&'a mut Result<Device>) -> LocalBoxFuture<'a, ()> + Send>;

/// The engine's handle on the thread.
pub(super) struct Issuer {
    rank: usize,
    orders: mpsc::UnboundedSender<Order>,
    doorbell: Arc<Doorbell>,
    /// Dropping this stops the thread, in the middle of an order too.
    keep_going: Cell<Option<oneshot::Sender<()>>>,
    /// The thread drops the other end once the GPU has finished with all that it was given.
    ended: RefCell<oneshot::Receiver<()>>,
}

impl Issuer {
    pub fn start(team: &Team, context: OffHelper<Arc<CudaContext>>) -> Fallible<Issuer> {
        let (orders, inbox) = mpsc::unbounded();
        let ((keep_going, stopped), (alive, ended)) =
            (oneshot::channel(), oneshot::channel::<()>());
        let (config, doorbell) =
            (team.world.config.clone(), team.executor().alarm.doorbell.clone());
        let thread = {
            let doorbell = doorbell.clone();
            move || {
                // Declared first, so that a panic too drops it after the device.
                let alive = alive;
                let mut device = Device::open(&context, config);
                serve(&mut device, inbox, stopped);
                drop((device, context, alive));
                doorbell.ring();
            }
        };
        let spawned = std::thread::Builder::new().name("unisono-gpu".into()).spawn(thread);
        spawned.map_err(|error| Fault::system("start a thread", error))?;
        let (keep_going, ended) = (Some(keep_going).into(), ended.into());
        Ok(Issuer { rank: team.rank, orders, doorbell, keep_going, ended })
    }

    /// Has the thread do `work`, which is dropped unfinished if this future is.
    pub async fn ask<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&mut Device) -> Fallible<T> + Send + 'static,
    ) -> Fallible<T> {
        let (doorbell, (mut reply, answer)) = (self.doorbell.clone(), oneshot::channel());
        let order: Order = Box::new(move |device| {
            Box::pin(async move {
                let work = async { work(device.as_mut().map_err(|it| it.clone())?).await };
                tokio::select! {
                    biased;
                    () = reply.cancellation() => {}
                    outcome = work => {
                        let _ = reply.send(outcome);
                        doorbell.ring();
                    }
                }
            })
        });
        let _ = self.orders.unbounded_send(order);
        let panicked = |_| Err(Fault::system("use the GPU", "its thread has panicked"));
        answer.await.unwrap_or_else(panicked).map_err(|fault| self.attribute(*fault).into())
    }

    /// All ranks will report this fault, so it must say whose it is.
    fn attribute(&self, mut fault: Fault) -> Fault {
        match &mut fault {
            Fault::Other(Error::Unavailable { problem, .. }) => {
                *problem = format!("as rank {} found, {problem}", self.rank)
            }
            Fault::Other(Error::System { operation, .. }) => {
                *operation = format!("{operation} on rank {}", self.rank)
            }
            _ => {}
        }
        fault
    }

    /// Has the thread abort NCCL, wait for the GPU, free all that it holds and end.
    pub fn stop(&self) {
        self.keep_going.take();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.borrow_mut().try_recv().is_err()
    }
}

fn serve(
    device: &mut Result<Device>,
    mut inbox: mpsc::UnboundedReceiver<Order>,
    stopped: oneshot::Receiver<()>,
) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    let orders = async {
        while let Some(order) = inbox.next().await {
            order(device).await;
        }
    };
    runtime.expect("a runtime without I/O asks nothing of the system").block_on(async {
        tokio::select! {
            biased;
            _ = stopped => {}
            () = orders => {}
        }
    });
}
