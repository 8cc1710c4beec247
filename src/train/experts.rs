//! [`Routing`]: rows to their experts and back.
//!
//! The ranks first tell each other how many rows they have for each expert. A dispatch then sorts the
//! rows by expert, exchanges them with one `alltoallv`, and sorts what arrives by expert and then by
//! sender. That is a permutation of all ranks' rows, so its inverse, the combine, is also its adjoint.

use std::ops::Range;
use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::Either;

use super::checks::{invalid, refuse, share};
use crate::permute::bounds::part;
use crate::{Comm, Element, Result};

/// Far more experts than any model has, and few enough that their counts fit in memory.
const MOST_EXPERTS: usize = 1 << 20;

/// Where each row of one batch goes in a mixture of experts, which are divided among the ranks of a
/// team as [`Parameter::experts`](super::Parameter::experts) divides them. It is cheap to clone.
///
/// [`dispatch`](Self::dispatch) and [`combine`](Self::combine) are each other's adjoints: in the
/// backward pass, `dispatch` takes the gradients of `combine`'s result to the experts, and `combine`
/// brings those of their inputs back. A token that goes to k experts is k rows. No row is dropped or
/// padded, and an expert or a rank may get none.
///
/// ```
/// # use unisono::train::Routing;
/// # futures::executor::block_on(async {
/// let ranks = unisono::Comm::local(2)?.into_iter().map(async |mut comm| {
///     let routing = Routing::new(&mut comm, 2, &[1, 0, 1]).await?;
///     let rows = routing.dispatch(&mut comm, &[1, 2, 3], 1).await?;
///     let factor = [10, 100][routing.experts().start]; // this rank's expert
///     routing.combine(&mut comm, &Vec::from_iter(rows.iter().map(|it| factor * it)), 1).await
/// });
/// assert_eq!(futures::future::try_join_all(ranks).await?, [[100, 20, 300]; 2]);
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Routing {
    experts: Range<usize>,
    counts: Arc<[usize]>,
    /// The rows in the order of their choices, and in the order of this rank's experts.
    sides: [Arc<Side>; 2],
}

#[derive(Debug)]
struct Side {
    /// For each row as it travels, its place in the user's array.
    places: Vec<usize>,
    /// How many rows go to, or come from, each rank.
    rows: Vec<usize>,
}

impl Routing {
    /// `choices` has the number of the expert for each of this rank's rows. Collective.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if any rank chooses an expert that
    /// does not exist, and [`Error::Mismatch`](crate::Error::Mismatch) if the ranks' numbers of
    /// `experts` differ. All ranks get those, and the team stays usable.
    ///
    /// # Cancel safety
    /// Dropping it detaches the call in which the ranks exchange their counts.
    pub async fn new(team: &mut Comm, experts: usize, choices: &[usize]) -> Result<Routing> {
        let own = Routing::count(team, experts, choices);
        let all = share(team, own).await?;
        Routing::of_counts(team, &all, choices)
    }

    /// How many of `choices` name each expert.
    fn count(team: &Comm, experts: usize, choices: &[usize]) -> Result<Vec<usize>> {
        let refuse = |problem| invalid(team, "Routing::new", problem);
        if experts > MOST_EXPERTS {
            return Err(refuse(format!("got {experts} experts. Keep to 2^20")));
        }
        let mut counts = vec![0; experts];
        for &choice in choices {
            let missing =
                || refuse(format!("there is no expert {choice}. Choose one below {experts}"));
            *counts.get_mut(choice).ok_or_else(missing)? += 1;
        }
        Ok(counts)
    }

    /// `all` has each rank's [`count`](Self::count).
    fn of_counts(team: &Comm, all: &[Vec<usize>], choices: &[usize]) -> Result<Routing> {
        if let Some(other) = all.iter().position(|it| it.len() != all[0].len()) {
            let calls =
                [0, other].map(|rank| format!("Routing::new with {} experts", all[rank].len()));
            return Err(team.mismatch([0, other], calls));
        }
        let held_by = |rank| part(all[0].len(), team.size(), rank);
        let experts = held_by(team.rank());
        let mut places = Vec::from_iter(0..choices.len());
        places.sort_by_key(|&row| choices[row]);
        let rows =
            (0..team.size()).map(|rank| all[team.rank()][held_by(rank)].iter().sum()).collect();
        let chosen = Side { places, rows };

        let counts = Arc::from_iter(experts.clone().map(|it| all.iter().map(|own| own[it]).sum()));
        let mut starts = Vec::from_iter(
            counts.iter().scan(0, |end, count: &usize| Some(std::mem::replace(end, *end + count))),
        );
        let mut served = Side { places: Vec::new(), rows: Vec::new() };
        for sent in all.iter().map(|own| &own[experts.clone()]) {
            for (start, count) in starts.iter_mut().zip(sent) {
                served.places.extend(*start..*start + count);
                *start += count;
            }
            served.rows.push(sent.iter().sum());
        }
        Ok(Routing { experts, counts, sides: [chosen, served].map(Arc::new) })
    }

    /// The numbers of this rank's experts.
    pub fn experts(&self) -> Range<usize> {
        self.experts.clone()
    }

    /// How many rows each of this rank's experts gets.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// Sends each of `rows`, of `width` elements, to its expert. The result has the rows of this
    /// rank's first expert, then those of its second, and so on, each in the order of the ranks. It is
    /// a collective in the routing's team, and takes its place in the order at the call.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping the future detaches it.
    #[track_caller]
    pub fn dispatch<T: Element>(
        &self,
        team: &mut Comm,
        rows: &[T],
        width: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        exchange(team, "Routing::dispatch", &self.sides[0], self.sides[1].clone(), rows, width)
    }

    /// The inverse of [`dispatch`](Self::dispatch): it returns each of the experts' `rows` to the
    /// place of its choice. The width need not be that of the dispatch.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping the future detaches it.
    #[track_caller]
    pub fn combine<T: Element>(
        &self,
        team: &mut Comm,
        rows: &[T],
        width: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        exchange(team, "Routing::combine", &self.sides[1], self.sides[0].clone(), rows, width)
    }
}

#[track_caller]
fn exchange<T: Element>(
    team: &mut Comm,
    call: &'static str,
    from: &Side,
    into: Arc<Side>,
    rows: &[T],
    width: usize,
) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
    let (given, count) = (rows.len(), from.places.len());
    if count.checked_mul(width) != Some(given) || into.places.len().saturating_mul(width) >= 1 << 48
    {
        let problem = format!("got {given} values. Give {count} rows of {width}");
        return Either::Left(std::future::ready(Err(refuse(team, call, problem))));
    }
    let row = move |place: usize| place * width..(place + 1) * width;
    let mut send = Vec::with_capacity(given);
    from.places.iter().for_each(|&place| send.extend_from_slice(&rows[row(place)]));
    let counts = |side: &Side| Vec::from_iter(side.rows.iter().map(|rows| rows * width));
    let recv = vec![T::zeroed(); into.places.len() * width];
    // Otherwise one rank's dispatch could pair with another's combine.
    team.mark_order(call);
    let exchanging = team.alltoallv(send, counts(from), recv, counts(&into));
    Either::Right(exchanging.map_ok(move |(_, received)| {
        let mut sorted = vec![T::zeroed(); received.len()];
        for (number, &place) in into.places.iter().enumerate() {
            sorted[row(place)].copy_from_slice(&received[row(number)]);
        }
        sorted
    }))
}
