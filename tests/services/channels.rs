//! `Job::channel`.

use std::time::Duration;

use bytes::Bytes;
use common::case::assert_same;
use common::random::{bytes, length};
use common::{ALL_LAYOUTS, assert_says, jobs, ring};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use unisono::service::Channel;
use unisono::{Error, Job, Reduce, SharedBuf};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Query {
    number: usize,
    text: String,
}

fn query(number: usize) -> Query {
    Query { number, text: "x".repeat(length(number, 1, 100_000)) }
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn is_shareable<T: Clone + Send + Sync + 'static>() {}
    is_shareable::<Job>();
    is_shareable::<Channel<Query>>();
    is_shareable::<unisono::service::Rpc<Query, Query>>();
    let comms = unisono::Comm::local(1).unwrap();
    let channel = comms[0].job().channel::<usize>("numbers");
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let channel = &channel;
            scope.spawn(move || {
                (0..500).for_each(|it| channel.send(0, &(thread * 500 + it)).wait().unwrap())
            });
        }
        let mut received = Vec::from_iter((0..2000).map(|_| channel.recv().wait().unwrap().1));
        received.sort();
        assert!(received.into_iter().eq(0..2000));
    });
}

#[test]
fn every_rank_gets_each_senders_messages_in_order_although_receives_are_cancelled() {
    jobs([1, 4]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (job, size) = (comm.job(), comm.size());
        let queries = job.channel::<Query>("queries");
        let sender = queries.clone();
        let sending = tokio::spawn(async move {
            for (number, to) in (0..200).flat_map(|it| (0..size).map(move |to| (it, to))) {
                sender.send(to, &query(number)).await.unwrap();
            }
        });
        let mut counts = vec![0; size];
        while counts.iter().any(|&count| count < 200) {
            tokio::select! {
                received = queries.recv() => {
                    let (from, received) = received.unwrap();
                    assert!(received == query(counts[from]), "{} from {from}", received.number);
                    counts[from] += 1;
                }
                () = async {} => tokio::task::yield_now().await,
            }
        }
        sending.await.unwrap();
        comm.barrier().await.unwrap();
        assert!(queries.recv().now_or_never().is_none());
    });
}

#[test]
fn a_job_keeps_the_launchers_ranks_through_split_and_shrink() {
    jobs([3]).run(async |mut comm| {
        let rank = comm.rank();
        let mut reversed = comm.split(0, 2 - rank as u32).await.unwrap();
        let channel = reversed.job().channel::<usize>("ranks");
        channel.send((rank + 1) % 3, &rank).await.unwrap();
        comm.close().await.unwrap();
        reversed.abort_handle().abort("for the test");
        let mut shrunk = reversed.shrink().await.unwrap();
        drop(reversed);
        assert_eq!((shrunk.job().rank(), shrunk.job().size()), (rank, 3));
        assert_eq!(channel.recv().await.unwrap(), ((rank + 2) % 3, (rank + 2) % 3));
        shrunk.barrier().await.unwrap();
    });
}

#[test]
fn bytes_and_shared_buffers_travel_as_they_are_through_sinks_and_streams() {
    jobs([1, 2]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), ring(&comm));
        let (plain, shared) =
            (job.channel::<Bytes>("plain"), job.channel::<SharedBuf<u8>>("shared"));
        let messages = [0, 1, 20_000, 5 << 20].map(|len| bytes(len, len));
        let buffer = |message: &Vec<u8>| {
            let mut buffer = comm.alloc(message.len()).unwrap();
            buffer.copy_from_slice(message);
            buffer
        };
        let sending = async {
            let mut all = futures::stream::iter(messages.clone()).map(|it| Ok(it.into()));
            plain.sink(peer).send_all(&mut all).await?;
            for message in &messages {
                shared.send(peer, &buffer(message)).await?;
                shared.sink(peer).send(buffer(message)).await?;
            }
            Ok(())
        };
        let plains = plain.clone().take(4).try_collect::<Vec<_>>();
        let shareds = shared.clone().take(8).try_collect::<Vec<_>>();
        let ((), plains, shareds) = tokio::try_join!(sending, plains, shareds).unwrap();
        for (index, message) in messages.iter().enumerate() {
            assert_same(&plains[index].1, message, index);
            shareds[2 * index..][..2].iter().for_each(|it| assert_same(&it.1, message, index));
        }
        let sent: usize = messages.iter().map(Vec::len).sum();
        assert_eq!(job.stats().calls["send"].bytes, 3 * sent as u64, "nothing was added");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn both_ends_hear_that_they_disagree_on_the_type() {
    jobs([2]).run(async |mut comm| {
        let job = comm.job();
        if job.rank() == 0 {
            let (numbers, raw) = (job.channel::<u32>("queries"), job.channel::<Bytes>("queries"));
            raw.send(1, &Bytes::from("abc")).await.unwrap();
            let error = loop {
                match numbers.send(1, &7).await {
                    Ok(()) => sleep(Duration::from_millis(5)).await,
                    Err(error) => break error,
                }
            };
            assert!(matches!(error, Error::Undecodable { .. }), "{error}");
            assert_says(&error, &["Query", "u32", "channel \"queries\"", "rank 1"]);
            job.channel::<Query>("queries").send(1, &query(3)).await.unwrap();
        } else {
            let queries = job.channel::<Query>("queries");
            for sent in ["Bytes", "u32"] {
                let error = queries.recv().await.unwrap_err();
                assert_says(&error, &["Query", sent, "channel \"queries\"", "rank 0"]);
            }
            let mut readable = queries.filter_map(|it| std::future::ready(it.ok()));
            assert_eq!(readable.next().await, Some((0, query(3))));
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_full_channel_makes_its_sender_wait_and_holds_up_nothing_else() {
    jobs([2]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), ring(&comm));
        let (full, other) = (job.channel::<Vec<u8>>("full"), job.channel::<usize>("other"));
        let mut sent = 1;
        while timeout(Duration::from_millis(500), full.send(peer, &vec![1; 1000])).await.is_ok() {
            sent += 1;
        }
        assert!((1000..4000).contains(&sent), "{sent} sends ended");
        other.send(peer, &sent).await.unwrap();
        assert_eq!(comm.allreduce(vec![1], Reduce::Sum).await.unwrap(), [2]);
        // The send that timed out was detached, and so it arrives too.
        let (_, expected) = other.recv().await.unwrap();
        assert_eq!(full.take(expected).try_collect::<Vec<_>>().await.unwrap().len(), expected);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn bad_sends_are_refused_and_the_channel_goes_on() {
    jobs([1]).variants(["UNISONO_MAX_MESSAGE=1KiB"]).run(async |comm| {
        let channel = comm.job().channel::<String>("texts");
        let error = channel.send(1, &"a".into()).await.unwrap_err();
        assert_says(error, &["channel \"texts\" at tests/services", "rank 1 is not in this job"]);
        let error = channel.send(0, &"a".repeat(2000)).await.unwrap_err();
        assert!(matches!(error, Error::TooLarge { limit: 1024, .. }), "{error}");
        channel.send(0, &"b".into()).await.unwrap();
        assert_eq!(channel.recv().await.unwrap().1, "b");
    });
}

#[test]
fn close_waits_for_no_receive_and_loses_no_message_that_was_sent() {
    jobs([2]).variants(ALL_LAYOUTS).run(async |comm| {
        let job = comm.job();
        let (mut numbers, unread) = (job.channel::<usize>("numbers"), job.channel("unread"));
        if job.rank() == 0 {
            let pending = tokio::spawn(numbers.recv());
            for number in 0..3000 {
                numbers.send(1, &number).await.unwrap();
            }
            let stuck = unread.send(1, &Bytes::from(vec![0; 3 << 20]));
            comm.close().await.unwrap();
            let later = numbers.send(1, &0).await;
            for error in
                [pending.await.unwrap().map(drop), stuck.await, later].map(Result::unwrap_err)
            {
                assert!(matches!(error, Error::Unavailable { .. }), "{error}");
            }
            assert!(numbers.next().await.is_none());
        } else {
            assert_eq!(job.membership().next().await.unwrap().rank(), 0);
            sleep(Duration::from_millis(700)).await;
            for number in 0..3000 {
                assert_eq!(numbers.recv().await.unwrap(), (0, number));
            }
            assert_says(numbers.send(0, &0).await.unwrap_err(), &["lost rank 0", "left the job"]);
        }
    });
}
