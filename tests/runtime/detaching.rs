//! Operations that nobody polls: dropped, forgotten, timed out, or merely left alone.

use std::sync::Arc;
use std::time::Duration;

use common::process::eventually;
use common::{jobs, ring, shared_folder};
use futures::FutureExt;
use unisono::{Buffer, Comm, Op, Reduce};

const CANARY: u64 = 0xca_11a2;
const LENGTHS: [usize; 3] = [2, 1500, 200_000];

#[derive(Clone, Copy, Debug)]
enum Fate {
    Dropped,
    Forgotten,
    TimedOut,
    PolledAndForgotten,
}

impl Fate {
    const ALL: [Fate; 4] =
        [Fate::Dropped, Fate::Forgotten, Fate::TimedOut, Fate::PolledAndForgotten];

    /// The operation cannot end yet, as its peer has not been let in.
    async fn befall<T>(self, mut op: Op<T>) {
        match self {
            Fate::Dropped => drop(op),
            Fate::Forgotten => std::mem::forget(op),
            Fate::TimedOut => {
                assert!(tokio::time::timeout(Duration::from_millis(3), op).await.is_err())
            }
            Fate::PolledAndForgotten => {
                assert!(futures::poll!(&mut op).is_pending());
                std::mem::forget(op);
            }
        }
    }
}

/// Rank 0 gives up an allreduce of `first`, and an exchange of `send` for `recv`.
async fn give_up<B: Buffer<Item = u64>>(comm: &mut Comm, fate: Fate, [first, send, recv]: [B; 3]) {
    fate.befall(comm.allreduce(first, Reduce::Sum)).await;
    fate.befall(comm.sendrecv(send, 1, recv, 1, 0)).await;
}

/// Lets rank 1 do its part, and checks that it got rank 0's and that the next operations are right.
async fn catch_up(comm: &mut Comm, gate: &mut Comm, fate: Fate, len: usize) {
    gate.barrier().await.unwrap();
    if comm.rank() == 1 {
        assert!(comm.allreduce(vec![10_u64; len], Reduce::Sum).await.unwrap() == vec![11; len]);
        let exchange = comm.sendrecv(vec![10_u64; len], 0, vec![0; len], 0, 0);
        assert!(exchange.await.unwrap().1 == vec![1; len]);
    } else if matches!(fate, Fate::Dropped | Fate::TimedOut) {
        // The dropped `sendrecv` has sent its message, and has taken none.
        assert!(comm.recv(vec![0_u64; len], 1, 0).await.unwrap() == vec![10; len]);
    }
    assert!(comm.allreduce(vec![3_u64; len], Reduce::Sum).await.unwrap() == vec![6; len]);
    let (peer, _) = ring(comm);
    assert_eq!(comm.sendrecv(vec![5_u64], peer, vec![0], peer, 0).await.unwrap().1, [5]);
}

#[test]
fn a_borrowed_buffer_may_be_reused_as_soon_as_its_operation_is_given_up() {
    jobs([2]).run(async |mut comm| {
        let mut gate = comm.duplicate().await.unwrap();
        for (fate, len) in Fate::ALL.into_iter().flat_map(|fate| LENGTHS.map(|len| (fate, len))) {
            let mut memory = [(); 3].map(|()| vec![1; len]);
            if comm.rank() == 0 {
                give_up(&mut comm, fate, memory.each_mut().map(|it| &mut it[..])).await;
            }
            memory.iter_mut().for_each(|buffer| buffer.fill(CANARY));
            catch_up(&mut comm, &mut gate, fate, len).await;
            assert!(memory.concat() == vec![CANARY; 3 * len], "{fate:?} at {len}");
        }
        comm.close().await.unwrap();
    });
}

/// Were a buffer freed too soon, the canaries of its size would be given its memory.
#[test]
fn an_owned_buffer_is_kept_until_its_operation_ends() {
    jobs([2]).run(async |mut comm| {
        let mut gate = comm.duplicate().await.unwrap();
        for (fate, len) in Fate::ALL.into_iter().flat_map(|fate| LENGTHS.map(|len| (fate, len))) {
            let shared = |comm: &Comm, value| {
                let mut buffer = comm.alloc(len).unwrap();
                buffer.fill(value);
                buffer
            };
            for is_shared in [false, true] {
                if comm.rank() == 0 && is_shared {
                    let buffers = [(); 3].map(|()| shared(&comm, 1));
                    give_up(&mut comm, fate, buffers).await;
                } else if comm.rank() == 0 {
                    give_up(&mut comm, fate, [(); 3].map(|()| vec![1; len])).await;
                }
                let canaries = [(); 3].map(|()| (vec![CANARY; len], shared(&comm, CANARY)));
                catch_up(&mut comm, &mut gate, fate, len).await;
                for (private, shared) in canaries {
                    assert!(
                        private == vec![CANARY; len] && private == *shared,
                        "{fate:?} at {len}"
                    );
                }
            }
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn the_buffers_of_a_dropped_operation_are_freed_when_it_ends() {
    jobs([2]).run(async |mut comm| {
        let send = Arc::<[u8]>::from(vec![1; 100_000]);
        drop(comm.allgather(send.clone(), vec![0; 200_000]));
        eventually("the buffer is let go", || Arc::strong_count(&send) == 1);
    });
}

#[test]
fn an_operation_that_timed_out_can_still_be_awaited() {
    jobs([2]).run(async |mut comm| {
        let (mut gate, mut values) = (comm.duplicate().await.unwrap(), [1; 5000]);
        if comm.rank() == 1 {
            gate.barrier().await.unwrap();
        }
        let mut op = comm.allreduce(&mut values, Reduce::Sum);
        if comm.rank() == 0 {
            assert!(tokio::time::timeout(Duration::from_millis(5), &mut op).await.is_err());
            gate.barrier().await.unwrap();
        }
        assert_eq!(*op.await.unwrap(), [2; 5000]);
    });
}

#[test]
fn operations_end_while_the_caller_never_polls() {
    const LEN: usize = 1 << 20;
    jobs([2]).run(async |mut comm| {
        let ((folder, _kept), (peer, _)) = (shared_folder(&mut comm).await, ring(&comm));
        let (sign, mut borrowed) = (folder.join("done"), vec![1_u64; LEN]);
        let owned = comm.allreduce(vec![1_u64; LEN], Reduce::Sum);
        let borrowing = comm.allreduce(&mut borrowed, Reduce::Sum);
        let exchange = comm.sendrecv(vec![peer; LEN], peer, vec![0; LEN], peer, 0);
        let (team, last) = (comm.duplicate(), comm.barrier());
        if comm.rank() == 1 {
            assert!(exchange.await.unwrap().1 == vec![1; LEN]);
            last.await.unwrap();
            std::fs::write(&sign, "").unwrap();
        }
        eventually("rank 1 has all its results", || sign.exists());
        assert!(owned.now_or_never().unwrap().unwrap() == vec![2; LEN]);
        assert!(*borrowing.now_or_never().unwrap().unwrap() == vec![2; LEN]);
        team.now_or_never().unwrap().unwrap().barrier().await.unwrap();
    });
}

/// Its destructor panics, or drops a `Comm` of the rank whose engine has it.
struct Hostile(Option<Comm>);

impl Drop for Hostile {
    fn drop(&mut self) {
        assert!(self.0.is_some(), "on purpose");
    }
}

#[test]
fn an_operator_may_own_anything_and_panic_when_it_is_dropped() {
    jobs([2]).run(async |mut comm| {
        let owning = |hostile: Hostile| {
            unisono::Operator::new("sum", move |a: u8, b| a + b + u8::from(hostile.0.is_some()))
        };
        let twin = comm.duplicate().await.unwrap();
        assert!(comm.reduce(vec![1], owning(Hostile(Some(twin))), 99).await.is_err());

        let sum = comm.allreduce(vec![1], owning(Hostile(None)));
        let (peer, mut received) = (1 - comm.rank(), [0]);
        comm.sendrecv(&[7], peer, &mut received, peer, 0).await.unwrap();
        assert_eq!((sum.await.unwrap(), received), (vec![2], [7]));
        comm.barrier().await.unwrap();
    });
}
