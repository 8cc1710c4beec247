//! [`Metrics`]: a rank's statistics for Prometheus.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use crate::{Job, Stats};

/// A rank's statistics for Prometheus, read anew at each scrape. See [`Job::metrics`].
///
/// It prints as a whole response in the OpenMetrics text format. To serve it beside other metrics, give
/// it to a `prometheus_client` registry as a [`Collector`].
///
/// | Metric, after `unisono_` | Type | Labels besides `rank` |
/// |---|---|---|
/// | `calls_total`, `call_bytes_total` | Counter | `scope`, `call` |
/// | `sent_messages_total`, `sent_bytes_total`, `received_messages_total`, `received_bytes_total`, `network_bytes_total` | Counter | `scope` |
/// | `algorithm_runs_total` | Counter | `rule` |
/// | `waited_seconds_total` | Counter | `for_rank` |
/// | `queued_collectives`, `posted_receives`, `blocked_sends`, `unexpected_messages`, `unexpected_bytes`, `internal_teams` | Gauge | `scope` |
/// | `ranks`, `present_ranks` | Gauge | |
#[derive(Clone, Debug)]
pub struct Metrics(Job);

impl Job {
    /// This rank's statistics for Prometheus. Any task can scrape them at any time, through any number
    /// of recoveries. The label `scope` is `job` for [`stats`](Self::stats), and `teams` for
    /// [`team_stats`](Self::team_stats).
    ///
    /// ```
    /// let mut comm = unisono::Comm::local(1)?.remove(0);
    /// let metrics = comm.job().metrics();
    /// comm.allreduce(vec![0_f32; 100], unisono::Reduce::Sum).wait()?;
    /// let line = r#"unisono_call_bytes_total{rank="0",scope="teams",call="allreduce"} 400"#;
    /// assert!(metrics.to_string().contains(line));
    /// # unisono::Result::<()>::Ok(())
    /// ```
    pub fn metrics(&self) -> Metrics {
        Metrics(self.clone())
    }
}

impl Metrics {
    /// The `Content-Type` of a response that holds the printed metrics.
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        text::encode(f, &registry)
    }
}

type Figure = fn(&Stats) -> u64;
type Labels<'a> = Vec<(&'a str, String)>;

/// The metrics that have one value in each scope.
#[rustfmt::skip]
const FIGURES: [(&str, &str, MetricType, Figure); 11] = [
    ("sent_messages", "Messages sent", Counter, |it| it.sent.count),
    ("sent_bytes", "Bytes of the messages sent", Counter, |it| it.sent.bytes),
    ("received_messages", "Messages received", Counter, |it| it.received.count),
    ("received_bytes", "Bytes of the messages received", Counter, |it| it.received.bytes),
    ("network_bytes", "Bytes of data sent over a network", Counter, |it| it.network_bytes),
    ("queued_collectives", "Collectives that have not ended", Gauge, |it| it.queues.collectives),
    ("posted_receives", "Receives without a message", Gauge, |it| it.queues.posted_receives),
    ("blocked_sends", "Sends that wait for credit", Gauge, |it| it.queues.blocked_sends),
    ("unexpected_messages", "Messages without a receive", Gauge, |it| it.queues.unexpected_messages),
    ("unexpected_bytes", "Bytes of the messages without a receive", Gauge, |it| it.queues.unexpected_bytes),
    ("internal_teams", "Teams that the library has for its own calls", Gauge, |it| it.internal_teams),
];

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (job, encoder) = (&self.0, &mut encoder);
        let (of_job, of_teams) = (job.stats(), job.team_stats());
        let scopes = [("job", &of_job), ("teams", &of_teams)];
        let labels = |more: &[(&'static str, &str)]| -> Labels {
            let more = more.iter().map(|&(key, value)| (key, value.to_owned()));
            [("rank", job.rank().to_string())].into_iter().chain(more).collect()
        };

        for (name, help, kind, figure) in FIGURES {
            let values = scopes.map(|(scope, stats)| (labels(&[("scope", scope)]), figure(stats)));
            whole_numbers(encoder, (name, help, kind), values)?;
        }
        let calls = scopes.iter().flat_map(|&(scope, stats)| {
            stats
                .calls
                .iter()
                .map(move |(call, it)| (labels(&[("scope", scope), ("call", call)]), it))
        });
        let counts = calls.clone().map(|(labels, usage)| (labels, usage.count));
        whole_numbers(encoder, ("calls", "Calls made", Counter), counts)?;
        let bytes = calls.map(|(labels, usage)| (labels, usage.bytes));
        whole_numbers(encoder, ("call_bytes", "Bytes of the calls made", Counter), bytes)?;
        let runs =
            of_teams.algorithms.iter().map(|(rule, &runs)| (labels(&[("rule", rule)]), runs));
        whole_numbers(encoder, ("algorithm_runs", "Runs of each algorithm", Counter), runs)?;
        for (name, help, ranks) in [
            ("ranks", "Ranks that the job has had", job.size()),
            ("present_ranks", "Ranks that are not known to have gone", job.present_ranks().len()),
        ] {
            whole_numbers(encoder, (name, help, Gauge), [(labels(&[]), ranks as u64)])?;
        }

        let help = "Time for which collectives have waited for each rank";
        let mut waits = encoder.encode_descriptor("unisono_waited_seconds", help, None, Counter)?;
        for (rank, wait) in of_teams.waited.iter().enumerate().filter(|(_, wait)| !wait.is_zero()) {
            let labels = labels(&[("for_rank", &rank.to_string())]);
            ConstCounter::new(wait.as_secs_f64()).encode(waits.encode_family(&labels)?)?;
        }
        Ok(())
    }
}

/// Writes one metric with all of its values.
fn whole_numbers<'a>(
    encoder: &mut DescriptorEncoder,
    (name, help, kind): (&str, &str, MetricType),
    values: impl IntoIterator<Item = (Labels<'a>, u64)>,
) -> fmt::Result {
    let name = format!("unisono_{name}");
    let mut metric = encoder.encode_descriptor(&name, help, None, kind)?;
    values.into_iter().try_for_each(|(labels, value)| match kind {
        Counter => ConstCounter::new(value).encode(metric.encode_family(&labels)?),
        _ => metric.encode_family(&labels)?.encode_gauge(&value),
    })
}
