//! `Job::rpc`.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use common::random::number;
use common::{ALL_LAYOUTS, assert_says, jobs, ring};
use futures::future::{Ready, pending, ready, select, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Barrier, mpsc};
use tokio::time::{sleep, timeout};
use tower::{Service, ServiceBuilder, ServiceExt};
use unisono::Error;

const AMPLE: Duration = Duration::from_secs(15);

#[test]
fn handlers_run_concurrently_and_each_caller_gets_its_own_reply() {
    jobs([1, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (job, size) = (comm.job(), comm.size());
        let (rank, echo) = (job.rank(), job.rpc::<usize, (usize, usize, Vec<u8>)>("echo"));
        // No handler ends before all have begun.
        let all = Arc::new(Barrier::new(100 * size));
        let serving = tokio::spawn(echo.serve(move |from, number| {
            let all = all.clone();
            async move {
                all.wait().await;
                (from, rank, vec![number as u8; number * 500])
            }
        }));
        let pairs = Vec::from_iter((0..100).flat_map(|it| (0..size).map(move |to| (to, it))));
        let replies = try_join_all(pairs.iter().map(|(to, number)| echo.call(*to, number)));
        for (reply, (to, number)) in replies.await.unwrap().into_iter().zip(pairs) {
            assert!(reply == (rank, to, vec![number as u8; number * 500]), "{number} to {to}");
        }
        comm.barrier().await.unwrap();
        comm.close().await.unwrap();
        serving.await.unwrap();
    });
}

#[test]
fn call_all_gives_every_ranks_result_and_a_late_rank_only_its_own_timeout() {
    jobs([3]).run(async |mut comm| {
        let job = comm.job();
        let (rank, square) = (job.rank(), job.rpc::<usize, usize>("square"));
        tokio::spawn(square.serve(move |_, base| async move {
            if rank == 1 { pending().await } else { (base + rank).pow(2) }
        }));
        let calls = square.call_all(&3).deadline(Duration::from_secs(2));
        let mut results = calls.collect::<Vec<_>>().await;
        let (late, error) = results.pop().unwrap();
        assert!(matches!(&error, Err(Error::Timeout { ranks, .. }) if *ranks == [1] && late == 1));
        assert_says(error.unwrap_err(), &["rpc \"square\" at tests/services/rpc.rs", "2s"]);
        results.sort_by_key(|it| it.0);
        assert_eq!(results, [(0, Ok(9)), (2, Ok(25))]);
        comm.barrier().await.unwrap();
    });
}

/// Sends on a channel when it is dropped.
struct Witness(mpsc::UnboundedSender<&'static str>);

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.0.send("dropped");
    }
}

#[test]
fn a_dropped_call_and_a_deadline_reach_the_handler() {
    jobs([1, 2]).run(async |mut comm| {
        let (wait, (peer, _)) = (comm.job().rpc::<(), ()>("wait"), ring(&comm));
        let (events, mut seen) = mpsc::unbounded_channel();
        tokio::spawn(wait.serve(move |_, ()| {
            events.send("started").unwrap();
            let witness = Witness(events.clone());
            async move {
                let _witness = witness;
                pending().await
            }
        }));
        assert!(timeout(Duration::from_millis(50), wait.call(peer, &())).await.is_err());
        assert!(wait.call(peer, &()).deadline(Duration::from_millis(50)).await.is_err());
        let mut events = Vec::new();
        while events.len() < 4 {
            events.push(seen.recv().await.unwrap());
        }
        events.sort();
        assert_eq!(events, ["dropped", "dropped", "started", "started"]);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_panic_a_stopped_server_and_other_types_are_the_callers_errors() {
    jobs([2]).variants(["UNISONO_MAX_MESSAGE=1KiB"]).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), ring(&comm));
        let repeat = job.rpc::<usize, String>("repeat");
        let (begun, mut has_begun) = mpsc::unbounded_channel();
        let serving = tokio::spawn(repeat.serve(move |_, count| {
            assert_ne!(count, 0, "before the future");
            let begun = begun.clone();
            async move {
                assert_ne!(count, 1, "inside the future");
                if count == 2 {
                    begun.send(()).unwrap();
                    pending::<()>().await;
                }
                "a".repeat(count)
            }
        }));
        for (count, words) in [(0, "before the future"), (1, "inside the future"), (5000, "limit")]
        {
            let error = repeat.call(peer, &count).await.unwrap_err();
            assert!(matches!(error, Error::HandlerFailed { rank, .. } if rank == peer), "{error}");
            assert_says(error, &[words]);
        }
        let error = job.rpc::<usize, Vec<u8>>("repeat").call(peer, &3).await.unwrap_err();
        assert_says(error, &["(usize, Vec<u8>)", "(usize, String)", "rpc \"repeat\""]);
        assert_eq!(repeat.call(peer, &3).await.unwrap(), "aaa");

        let unanswered = repeat.call(peer, &2);
        has_begun.recv().await.unwrap();
        serving.abort();
        assert_says(unanswered.await.unwrap_err(), &["stopped serving"]);
        comm.barrier().await.unwrap();

        // A call waits for the next server.
        let waiting = repeat.call(peer, &4);
        sleep(Duration::from_millis(50)).await;
        tokio::spawn(repeat.serve(async |_, count| "b".repeat(count)));
        assert_eq!(waiting.await.unwrap(), "bbbb");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn streamed_replies_come_in_order_at_the_readers_pace() {
    jobs([1, 2]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (tokens, (peer, _)) = (comm.job().rpc::<usize, usize>("tokens"), ring(&comm));
        let (made, (events, mut seen)) = (Arc::new(AtomicUsize::new(0)), mpsc::unbounded_channel());
        let counter = made.clone();
        tokio::spawn(tokens.serve_streaming(move |_, count| {
            let (counter, witness) = (counter.clone(), Witness(events.clone()));
            stream::iter(0..count).inspect(move |_| _ = (&witness, counter.fetch_add(1, Relaxed)))
        }));
        for count in [0, 1, 20_000] {
            let replies = tokens.call_streaming(peer, &count).try_collect::<Vec<_>>();
            assert!(replies.await.unwrap().into_iter().eq(0..count));
        }
        let mut endless = tokens.call_streaming(peer, &usize::MAX);
        assert_eq!(endless.next().await, Some(Ok(0)));
        sleep(Duration::from_millis(500)).await;
        assert!(made.load(Relaxed) < 40_000, "the handler is not held back");
        comm.barrier().await.unwrap();
        drop(endless);
        assert_eq!(tokens.call(peer, &usize::MAX).await.unwrap(), 0);
        assert_says(tokens.call(peer, &0).await.unwrap_err(), &["without a reply"]);
        for _ in 0..6 {
            seen.recv().await.unwrap();
        }
        comm.barrier().await.unwrap();
    });
}

#[derive(Clone)]
struct WhileTheHandlerFails;

impl tower::retry::Policy<usize, usize, Error> for WhileTheHandlerFails {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut usize, result: &mut Result<usize, Error>) -> Option<Ready<()>> {
        matches!(result, Err(Error::HandlerFailed { .. })).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &usize) -> Option<usize> {
        Some(*request)
    }
}

#[test]
fn the_client_works_under_towers_layers() {
    jobs([2]).run(async |mut comm| {
        let (flaky, (peer, _)) = (comm.job().rpc::<usize, usize>("flaky"), ring(&comm));
        let mut attempts = 0;
        tokio::spawn(flaky.serve(move |_, milliseconds| {
            attempts += 1;
            assert!(attempts >= 3);
            async move {
                sleep(Duration::from_millis(milliseconds as u64)).await;
                attempts
            }
        }));
        let layers = ServiceBuilder::new().timeout(Duration::from_secs(3)).concurrency_limit(1);
        let mut client = layers.retry(WhileTheHandlerFails).service(flaky.client(peer));
        assert_eq!(client.ready().await.unwrap().call(0).await.unwrap(), 3);
        let error = client.oneshot(1_000_000).await.unwrap_err();
        assert!(error.is::<tower::timeout::error::Elapsed>(), "{error}");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_cancellation_reaches_its_handler_whichever_server_receives_it() {
    jobs([1, 2]).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), ring(&comm));
        let (events, mut seen) = mpsc::unbounded_channel();
        let server = || {
            let events = events.clone();
            Box::pin(job.rpc::<(), ()>("wait").serve(move |_, ()| {
                let witness = Witness(events.clone());
                async move {
                    let _witness = witness;
                    pending().await
                }
            }))
        };
        // The first server receives the request, but the second sees the cancellation before that.
        let (mut first, mut second) = (server(), server());
        for server in [&mut first, &mut second] {
            assert!(timeout(Duration::from_millis(10), server).await.is_err());
        }
        comm.barrier().await.unwrap();
        drop(job.rpc::<(), ()>("wait").call(peer, &()));
        comm.barrier().await.unwrap();
        assert!(timeout(Duration::from_millis(200), &mut second).await.is_err());
        tokio::spawn(first);
        tokio::spawn(second);
        // Now each request and its cancellation go to different servers in the usual order.
        let call = job.rpc::<(), ()>("wait").call(peer, &());
        assert!(call.deadline(Duration::from_millis(200)).await.is_err());
        for _ in 0..2 {
            timeout(AMPLE, seen.recv()).await.expect("a handler is still running");
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_deadline_ends_a_stream_whose_replies_are_always_ready() {
    jobs([2]).run(async |mut comm| {
        let (tokens, (peer, _)) = (comm.job().rpc::<(), u8>("tokens"), ring(&comm));
        tokio::spawn(tokens.serve_streaming(|_, ()| stream::repeat(7)));
        let mut replies = tokens.call_streaming(peer, &()).deadline(Duration::from_millis(500));
        let mut count = 0;
        let error = loop {
            sleep(Duration::from_millis(50)).await;
            match replies.next().await.unwrap() {
                Ok(_) => count += 1,
                Err(error) => break error,
            }
            assert!(count <= 10, "the stream has outlived its deadline");
        };
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        assert_eq!(replies.next().await, None);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn an_endless_stream_lets_other_handlers_run_outside_tokio() {
    let comms = unisono::Comm::local(2).unwrap();
    let [client, server] = [0, 1].map(|rank| comms[rank].job().rpc::<usize, usize>("tokens"));
    let made = AtomicUsize::new(0);
    let _endless = client.call_streaming(1, &usize::MAX);
    let mut short = None;
    let serving = server.serve_streaming(|_, count| {
        let made = &made;
        stream::iter(0..count).inspect(move |_| _ = made.fetch_add(1, Relaxed))
    });
    let calling = async { short = Some(client.call(1, &1).await) };
    futures::executor::block_on(select(pin!(calling), pin!(serving)));
    assert_eq!(short, Some(Ok(0)));
    assert!(made.into_inner() < 1000, "the stream ran until it had no credit left");
}

#[test]
fn calls_and_servers_end_when_the_last_comm_is_dropped() {
    jobs([2]).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), ring(&comm));
        let (wait, notes) = (job.rpc::<(), ()>("wait"), job.channel::<u8>("notes"));
        let serving = tokio::spawn(wait.serve(|_, ()| pending()));
        let (call, note, changes) = (wait.call(peer, &()), notes.recv(), job.membership());
        // This message has been received, but its receive is dropped only after the rank has gone.
        let unseen = job.channel::<u8>("unseen");
        unseen.send(job.rank(), &1).await.unwrap();
        let unseen = unseen.recv();
        comm.barrier().await.unwrap();
        drop(comm);
        assert!(call.await.is_err() && note.await.is_err());
        serving.await.unwrap();
        assert!(changes.count().await <= 1);
        drop(unseen);
        assert!(wait.call(peer, &()).await.is_err() && job.present_ranks().is_empty());
    });
}

#[test]
fn calls_that_wait_for_room_are_withdrawn_when_they_are_dropped_in_any_order() {
    jobs([1]).variants(["UNISONO_TRANSPORT=auto"]).run(async |comm| {
        let echo = comm.job().rpc::<usize, usize>("echo");
        let mut calls = Vec::from_iter((0..30_000).map(|it| (it, echo.call(0, &it))));
        calls.sort_by_key(|it| number(it.0));
        calls.truncate(100);
        let (started, mut numbers) = mpsc::unbounded_channel();
        tokio::spawn(echo.serve(move |_, number| {
            started.send(number).unwrap();
            ready(number)
        }));
        let mut kept = Vec::new();
        for (number, call) in calls {
            assert_eq!(call.await, Ok(number));
            kept.push(number);
        }
        // The allowance and the reserve let fewer than 12,000 requests go out.
        while let Ok(number) = numbers.try_recv() {
            assert!(number < 12_000 || kept.contains(&number), "{number} was not withdrawn");
        }
    });
}
