//! The figures on messages and queues, and their export.

use std::time::Duration;

use bytes::Bytes;
use common::jobs;
use common::process::eventually;
use serde_json::json;
use unisono::{Comm, Queues, Reduce, Usage};

fn pair(usage: Usage) -> (u64, u64) {
    (usage.count, usage.bytes)
}

#[test]
fn each_message_counts_once_on_each_side_whatever_its_protocol() {
    const LENGTHS: [usize; 4] = [0, 8, 100_000, 3 << 20];
    jobs([2]).run(async |mut comm| {
        let (job, other) = (comm.job(), 1 - comm.rank());
        for len in LENGTHS {
            comm.sendrecv(vec![0u8; len], other, vec![0; len], other, 0).await.unwrap();
            let sent = comm.send(vec![0u8; len], other, 1);
            let dropped = comm.recv(vec![0u8; len], other, 1);
            sent.await.unwrap();
            comm.barrier().await.unwrap();
            drop(dropped);
            comm.recv(vec![0u8; len], other, 1).await.unwrap();
        }
        let (stats, all) = (comm.stats(), (8, 2 * LENGTHS.iter().sum::<usize>() as u64));
        assert_eq!((pair(stats.sent), pair(stats.received)), (all, all));
        assert_eq!(stats.queues, Queues::default());

        let notes = job.channel::<Bytes>("notes");
        notes.send(other, &vec![0; 1000].into()).await.unwrap();
        notes.recv().await.unwrap();
        assert_eq!((pair(job.stats().sent), pair(job.stats().received)), ((1, 1000), (1, 1000)));
        assert_eq!(comm.stats().sent, stats.sent);
    });
}

#[test]
fn the_queues_show_what_waits_and_serialise() {
    let [mut first, mut second] = Comm::local(2).unwrap().try_into().unwrap();
    let barriers = [first.barrier(), first.barrier()];
    let receives = Vec::from_iter((0..3).map(|tag| second.recv(vec![0u8; 1], 0, 10 + tag)));
    let sends = Vec::from_iter((0..400).map(|_| first.send(vec![0u8; 10_000], 1, 0)));
    let held = |comm: &Comm| comm.stats().queues.unexpected_messages;
    let sent = first.stats().sent.count;
    assert!((200..400).contains(&sent), "{sent}");
    eventually("all that was sent has arrived", || held(&second) == sent);

    let stats = serde_json::to_value(second.stats()).unwrap();
    let queues = json!({
        "collectives": 0, "posted_receives": 3, "blocked_sends": 0,
        "unexpected_messages": sent, "unexpected_bytes": sent * 10_000,
    });
    assert_eq!((&stats["queues"], &stats["calls"]["recv"]["count"]), (&queues, &json!(3)));
    assert_eq!(serde_json::from_value::<Queues>(queues).unwrap(), second.stats().queues);
    let queues = first.stats().queues;
    assert_eq!((queues.collectives, queues.blocked_sends), (2, 400 - sent));

    drop(receives);
    (0..400).for_each(|_| drop(second.recv(vec![0u8; 10_000], 0, 0).wait().unwrap()));
    let rest = sends.into_iter().map(|send| send.wait().map(drop));
    let barriers = barriers.into_iter().chain([second.barrier(), second.barrier()]);
    rest.chain(barriers.map(|it| it.wait())).for_each(Result::unwrap);
    assert_eq!([first.stats().queues, second.stats().queues], [Queues::default(); 2]);
}

#[test]
fn the_figures_of_all_teams_outlast_each_of_them() {
    jobs([2]).run(async |mut comm| {
        let job = comm.job();
        for round in 1..4 {
            comm.duplicate().await.unwrap().allreduce(vec![0u32], Reduce::Sum).await.unwrap();
            comm.keyed().team(7).allreduce(vec![0u32], Reduce::Sum).await.unwrap();
            comm = comm.recover(Duration::ZERO).await.unwrap();
            assert_eq!(pair(job.team_stats().calls["allreduce"]), (2 * round, 8 * round));
        }
    });
}

#[cfg(feature = "prometheus")]
#[test]
fn another_thread_scrapes_the_text_alone_or_in_a_registry() {
    use prometheus_client::registry::Registry;

    let [mut first, mut second] = Comm::local(2).unwrap().try_into().unwrap();
    let metrics = second.job().metrics();
    let mut registry = Registry::with_prefix("app");
    registry.register_collector(Box::new(metrics.clone()));
    let sums = [&mut first, &mut second].map(|comm| comm.allreduce(vec![0f32; 100], Reduce::Sum));
    sums.into_iter().for_each(|sum| drop(sum.wait().unwrap()));
    let _pending = second.recv(vec![0u8; 1], 0, 0);
    let notes = second.job().channel::<Bytes>("notes");
    let sent = notes.send(0, &vec![0; 70].into());
    futures::executor::block_on(sent).unwrap();

    let text = std::thread::spawn(move || metrics.to_string()).join().unwrap();
    for line in [
        "# TYPE unisono_calls counter",
        r#"unisono_calls_total{rank="1",scope="teams",call="allreduce"} 1"#,
        r#"unisono_call_bytes_total{rank="1",scope="teams",call="allreduce"} 400"#,
        r#"unisono_sent_bytes_total{rank="1",scope="job"} 70"#,
        r#"unisono_sent_bytes_total{rank="1",scope="teams"} 0"#,
        "# TYPE unisono_posted_receives gauge",
        r#"unisono_posted_receives{rank="1",scope="teams"} 1"#,
        r#"unisono_present_ranks{rank="1"} 2"#,
    ] {
        assert!(text.lines().any(|it| it == line), "{line} is not in\n{text}");
    }
    assert!(text.ends_with("# EOF\n"));

    drop((_pending, second));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    assert!(text.contains(r#"app_unisono_calls_total{rank="1",scope="teams",call="allreduce"} 1"#));
}
