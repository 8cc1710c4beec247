//! Looking at running jobs from outside.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::timeout;

use crate::bootstrap::{ask_status, live_ranks};
use crate::control::Address;
use crate::engine::progress_thread::ProgressThread;
use crate::error::{Error, Result};
use crate::fault::Activity;
use crate::team::{Report, TeamReport};

/// How long a rank gets to answer.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many ranks are asked at once.
const AT_ONCE: usize = 256;

/// What the ranks of one job on this machine are doing. It displays as `unisono status` shows it.
pub struct JobStatus {
    reports: Vec<Report>,
    unanswered: usize,
}

/// Asks this user's ranks on this machine what they are doing: those of the named
/// [job](crate::Config::job), or all. A rank that is stopped holds this up for two seconds.
///
/// # Errors
/// [`Error::System`] if the system's list of sockets cannot be read.
///
/// # Cancel safety
/// It only asks, so it is safe to drop at any time.
pub async fn status(job: Option<&str>) -> Result<Vec<JobStatus>> {
    let failed = |error| Error::system("looking for ranks", error);
    let (listeners, progress_thread) =
        (live_ranks(job).map_err(failed)?, ProgressThread::get().map_err(failed)?);
    let asking = stream::iter(listeners).map(ask).buffered(AT_ONCE).collect::<Vec<_>>();
    let (asking, answers) = asking.remote_handle();
    progress_thread.runtime.spawn(asking);
    let mut jobs = BTreeMap::new();
    for (job, report) in answers.await.into_iter().flatten() {
        let job = jobs.entry(job).or_insert(JobStatus { reports: Vec::new(), unanswered: 0 });
        job.unanswered += usize::from(report.is_none());
        job.reports.extend(report);
    }
    Ok(jobs.into_values().collect())
}

/// Returns a key for the listener's job, and its rank's report if one comes in time. Returns `None`
/// if no rank listens at the address any more.
async fn ask(listener: Address) -> Option<(String, Option<Report>)> {
    let report = timeout(TIMEOUT, ask_status(&listener)).await.ok().transpose().ok()?;
    Some((listener.to_string().rsplit_once('/')?.0.into(), report))
}

impl JobStatus {
    /// How many processes wait for the team to [grow](crate::Comm::grow).
    pub fn newcomers(&self) -> usize {
        self.reports.iter().filter(|report| report.is_joiner).count()
    }

    fn lines(&self) -> Vec<String> {
        let name = self.reports.first().map_or("of unknown name", |report| &report.info.job);
        let mut lines = vec![match self.unanswered {
            0 => format!("job {name}"),
            count => format!("job {name}: no answer from {count} of its ranks"),
        }];
        let mut teams = BTreeMap::<_, BTreeMap<_, _>>::new();
        for team in self.reports.iter().flat_map(|report| &report.teams) {
            let largest_first = (std::cmp::Reverse(team.members.len()), team.id);
            teams.entry(largest_first).or_default().insert(team.rank, team);
        }
        lines.extend(teams.values().flat_map(describe_team));
        for Report { info, is_joiner, .. } in self.reports.iter().filter(|it| it.teams.is_empty()) {
            let state = if *is_joiner { "waiting to join" } else { "in no team yet" };
            lines.push(format!("  process {}, started as rank {}: {state}", info.pid, info.rank));
        }
        lines
    }
}

/// Describes a team from the reports, by rank, of those members that have answered.
fn describe_team(reports: &BTreeMap<usize, &TeamReport>) -> Vec<String> {
    let Some(first) = reports.values().next() else { return Vec::new() };
    let (id, size) = (first.id, first.members.len());
    let owner = first.owner.map(|owner| format!(", which the library runs for team {owner:016x}"));
    let mut lines = vec![format!("  team {id:016x} of {size} ranks{}", owner.unwrap_or_default())];
    for (rank, member) in first.members.iter().enumerate() {
        let state = match reports.get(&rank).map(|report| &report.activity.current) {
            Some(Some((call, time))) => {
                format!("for {:.1} s in {call}", time.as_secs_f32())
            }
            Some(None) => "in no collective".into(),
            None if member.is_gone => "has left or died".into(),
            None => match member.completed {
                Some(count) => format!("does not answer; it has finished {count} collectives"),
                None => "does not answer on this machine".into(),
            },
        };
        lines.push(format!(
            "    rank {} (process {} on {}): {state}",
            member.job_rank, member.pid, member.hostname
        ));
        let details = reports.get(&rank).into_iter().flat_map(|report| describe_rank(report));
        lines.extend(details.map(|line| format!("      {line}")));
    }
    lines
}

fn describe_rank(report: &TeamReport) -> impl Iterator<Item = String> {
    let TeamReport { activity, queued, recent, .. } = report;
    let Activity { current, awaited, messages, failure } = activity;
    let is_waiting = current.is_some() && !awaited.is_empty();
    let summary = [
        failure.as_ref().map(|failure| format!("failed: {failure}")),
        is_waiting.then(|| format!("waits for ranks {awaited:?}")),
        (*queued > 0).then(|| format!("{queued} more calls in line")),
    ];
    let messages = messages.iter().map(|message| format!("pending: {message}"));
    let recent = recent.iter().rev().map(|call| format!("finished: {call}"));
    summary.into_iter().flatten().chain(messages).chain(recent)
}

impl Display for JobStatus {
    /// Names and reasons come from other programs, so control characters in them are spelled out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.lines() {
            line.chars().try_for_each(|it| match it.is_control() {
                true => it.escape_default().fmt(f),
                false => it.fmt(f),
            })?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Debug for JobStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.lines()).finish()
    }
}
