//! Giving each rank a workspace that all the others have mapped, and trying that they can use it.
//!
//! This takes four steps, after each of which the ranks agree whether all have succeeded. If one has
//! not, the team goes on without these kernels. The last step is an allgather of random values,
//! because a GPU can be granted access to a peer's memory that it does not really reach.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;

use super::backend::TeamKernels;
use super::board::Board;
use super::launcher::{Launcher, Sharing};
use super::layout::{MAX_LANES, PACK, Range};
use super::plan::{Geometry, Plan};
use super::resources::Resources;
use crate::call::{Call, Collective};
use crate::coll::Operation;
use crate::error::{Error, Fallible, Fault, Rank, Result};
use crate::gpu::cuda::{self, CollectiveVariant, DeferredDrop, DeviceMapping};
use crate::gpu::cuda::{MemoryKind, PoolBuffer, Shareable, SharedId, gpu_error};
use crate::gpu::device::Device;
use crate::gpu::stream_backend::Outcome;
use crate::gpu::thread::{LaunchThread, name_rank};
use crate::gpu::topology::GpuTopology;
use crate::os::{self, Mailbox, MailboxName, Segment};

/// The size of all of a workspace's slots. Each meeting costs processes on one GPU a turn there, and
/// with this much two of them need only two meetings for 64 MiB.
const SLOTS_LEN: usize = 64 << 20;
/// A GPU of its own leaves a rank most multiprocessors for other work, and for other teams' kernels.
const LANES_ON_OWN_GPU: usize = 32;
/// The label under which rank 0 sends the board.
const BOARD_LABEL: u64 = 0;
/// The headers of the trial are in place before anybody waits for them, or else they never come.
const TRIAL_LIMIT: Duration = Duration::from_millis(50);

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    mailbox: MailboxName,
    workspace: SharedId,
    multiprocessors: usize,
    trial_value: [u8; PACK],
}

/// What a rank holds until it has mapped its peers' workspaces.
struct Prepared {
    offer: Offer,
    mailbox: Mailbox,
    workspace: Option<Shareable>,
    board: Option<Segment>,
}

/// Installs the kernels in `thread`. The inner error says why the team cannot have them.
pub(crate) async fn connect(
    host: &Operation<'_>,
    thread: &LaunchThread,
    topology: &GpuTopology,
) -> Fallible<Result<()>> {
    let (group, size) = (host.group, host.group.size());
    let (rank, is_one_context) = (group.rank, topology.is_one_context);
    macro_rules! on_all_ranks {
        ($step:expr) => {
            match attempt(host, thread, $step).await? {
                Ok(result) => result,
                Err(error) => {
                    let shared = thread.shared.clone();
                    thread.submit(move |_| {
                        shared.close_kernels();
                        Ok(())
                    });
                    return Ok(Err(error));
                }
            }
        };
    }
    let mut prepared = on_all_ranks!(move |device| prepare(device, (rank, size), is_one_context));
    let offers: Arc<[Offer]> = host.allgather(prepared.offer).await?.into();
    let all = offers.clone();
    prepared = on_all_ranks!(move |_| prepared.send(&all, rank).map(|()| prepared));

    let multiprocessors = offers.iter().map(|it| it.multiprocessors).fold(MAX_LANES, usize::min);
    let lanes = match topology.take_turns {
        // The blocks of all ranks must fit on the GPU at once.
        _ if is_one_context => (multiprocessors / size).max(1),
        true => multiprocessors,
        false => multiprocessors.min(LANES_ON_OWN_GPU),
    };
    let slot_len = SLOTS_LEN / (2 * lanes * (size - 1).max(1)) / 128 * 128;
    let team = Geometry { rank, size, lanes, slot_len, is_one_context };
    let GpuTopology { take_turns, shares_a_process, .. } = *topology;
    let (names, all) = (Vec::from_iter((0..size).map(|it| group.named(it))), offers.clone());
    let shared = thread.shared.clone();
    let (kernels, values) = on_all_ranks!(move |device| {
        let sharing = Sharing { take_turns, shares_a_process };
        let kernels = Arc::new(prepared.finish(device, &all, (team, sharing), names)?);
        shared.set_kernels(kernels.clone());
        let values = begin_trial(device, &kernels, team, all[rank].trial_value)?;
        Ok((kernels, values))
    });
    on_all_ranks!(move |device| end_trial(device, &kernels, team, (&values, &offers)));
    Ok(Ok(()))
}

/// Runs `step` on the launch thread. The inner error is this rank's, or names a rank that had one.
async fn attempt<T: Send + 'static>(
    host: &Operation<'_>,
    thread: &LaunchThread,
    step: impl FnOnce(&mut Device) -> Fallible<T> + Send + 'static,
) -> Fallible<Result<T>> {
    let own = thread.call(|device| Ok(step(device))).await?;
    let failed = host.allgather(u8::from(own.is_err())).await?.iter().position(|&it| it != 0);
    Ok(match (own, failed) {
        (Ok(result), None) => Ok(result),
        (Ok(_), Some(rank)) => {
            let problem = format!("rank {} could not set them up", host.group.job_rank(rank));
            Err(Error::unavailable("the library's kernels", problem))
        }
        (Err(fault), _) => {
            Err(host.group.error_for(*name_rank(fault, host.group.rank), "connecting the GPUs"))
        }
    })
}

fn prepare(
    device: &mut Device,
    (rank, size): (usize, usize),
    is_one_context: bool,
) -> Fallible<DeferredDrop<Prepared>> {
    if !is_one_context {
        cuda::check_peer_access()?;
    }
    cuda::describe_nvrtc(device.config.nvrtc_library.as_deref())?;
    let (slots_at, stream) = (CollectiveVariant::slots_at(size), device.stream());
    let workspace =
        Shareable::new(device.context(), slots_at + if size > 1 { SLOTS_LEN } else { 0 })?;
    // SAFETY: the workspace is that long, and is kept until the stream has cleared it.
    unsafe { result::memset_d8_async(workspace.mapping.address, 0, slots_at, stream.cu_stream()) }
        .and_then(|()| stream.synchronize())
        .map_err(gpu_error)?;
    let multiprocessors = device.context().attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let (mailbox, board) = (cuda::new_mailbox()?, (rank == 0).then(Board::create).transpose());
    let offer = Offer {
        mailbox: mailbox.name,
        workspace: workspace.id,
        multiprocessors: multiprocessors.map_err(gpu_error)? as usize,
        trial_value: os::random(),
    };
    let (workspace, board) = (Some(workspace), board.map_err(board_failure)?);
    Ok(DeferredDrop::new(Prepared { offer, mailbox, workspace, board }))
}

fn board_failure(error: std::io::Error) -> Box<Fault> {
    Fault::system("share a page of memory", error)
}

impl Prepared {
    fn send(&self, offers: &[Offer], rank: usize) -> Fallible {
        for (peer, Offer { mailbox, .. }) in offers.iter().enumerate() {
            if let Some(workspace) = self.workspace.as_ref().filter(|_| peer != rank) {
                workspace.share(*mailbox)?;
            }
            if let Some(board) = &self.board {
                mailbox.send(BOARD_LABEL, board.as_fd()).map_err(board_failure)?;
            }
        }
        Ok(())
    }

    fn finish(
        &mut self,
        device: &Device,
        offers: &[Offer],
        (team, sharing): (Geometry, Sharing),
        names: Vec<Rank>,
    ) -> Fallible<TeamKernels> {
        let (context, config, place) = (device.context(), &device.config, (team.rank, team.size));
        let board = self.mailbox.take(BOARD_LABEL).and_then(|file| Board::open(file, place));
        let board = Arc::new(board.map_err(board_failure)?);
        let map =
            |(rank, offer): (usize, &Offer)| match self.workspace.take_if(|_| rank == team.rank) {
                Some(own) => Ok(own.mapping),
                None => DeviceMapping::import(context, &mut self.mailbox, offer.workspace),
            };
        let workspaces = offers.iter().enumerate().map(map).collect::<Result<_>>()?;
        let resources = Resources::new((context, config), board.clone(), workspaces)?;
        // SAFETY: no peer looks before the trial has ended, and this thread closes the kernels.
        unsafe { board.presence().lock_new() };
        let launcher = Some(Launcher::new(resources, board.clone(), team, sharing)).into();
        Ok(TeamKernels { board, launcher, names, deadline: config.deadline })
    }
}

/// Pushes this rank's `value` to all. Returns the buffer in which the ranks' values are to arrive.
fn begin_trial(
    device: &mut Device,
    kernels: &TeamKernels,
    team: Geometry,
    value: [u8; PACK],
) -> Fallible<PoolBuffer> {
    let values = device.allocate(MemoryKind::Pinned, team.size * PACK)?;
    let place = |rank: usize| Range { at: values.address + (rank * PACK) as u64, len: PACK };
    // SAFETY: the buffer is pinned memory of that length, which nothing else uses.
    unsafe { (place(team.rank).at as *mut [u8; PACK]).write(value) };
    let mut launcher = kernels.launcher()?;
    launcher.arguments.limit_ns = TRIAL_LIMIT.as_nanos() as u64;
    for (rank, into) in launcher.arguments.ranks[..team.size].iter_mut().enumerate() {
        (into.send, into.recv) = (place(team.rank), place(rank));
    }
    run_trial(device, &mut launcher, team, [0, 0]).map(|()| values)
}

fn end_trial(
    device: &mut Device,
    kernels: &TeamKernels,
    team: Geometry,
    (values, offers): (&PoolBuffer, &[Offer]),
) -> Fallible {
    run_trial(device, &mut *kernels.launcher()?, team, [1, u64::MAX])?;
    // SAFETY: the buffer is pinned memory of that length, and the kernel has ended.
    let values =
        unsafe { std::slice::from_raw_parts(values.address as *const [u8; PACK], team.size) };
    let have_arrived = values.iter().eq(offers.iter().map(|it| &it.trial_value));
    if have_arrived && matches!(kernels.read_report(0), Outcome::Succeeded) {
        return Ok(());
    }
    let problem = "what this GPU's peers write to its memory does not arrive. \
                   Look at the IOMMU and at PCIe's access control services";
    let error = Error::unavailable("peer access", problem);
    os::warn_user(&error);
    Err(error.into())
}

fn run_trial(
    device: &mut Device,
    launcher: &mut Launcher,
    team: Geometry,
    steps: [u64; 2],
) -> Fallible {
    let variant = CollectiveVariant { ranks: team.size, operator: None };
    let (kernels, stream) = (launcher.resources.kernels(variant)?, device.stream());
    let plan = Plan::new(&Call::signal(Collective::Allgather), team, true);
    // SAFETY: the device's pool keeps the trial's buffer.
    unsafe { launcher.launch_steps(&stream, (kernels, &plan), steps) }?;
    Ok(stream.synchronize().map_err(gpu_error)?)
}
