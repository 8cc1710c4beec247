//! The ways to get a first [`Comm`].

use std::fmt::Display;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::Comm;
use crate::bootstrap::{AddressBook, MemberList, check_place, decode_infos, encode_info};
use crate::config::Config;
use crate::engine::block_on;
use crate::error::{Error, Result};
use crate::team::StartingRank;

/// Each rank of a process keeps a table of all the others.
const MOST_LOCAL_RANKS: usize = 256;

/// # Starting
impl Comm {
    /// Joins the job that this process was started in, with settings from the `UNISONO_*` variables.
    ///
    /// It works under `unisono run`, torchrun, srun, and Open MPI's and MPICH's launchers. A process
    /// that was started alone is a team of one. A rank that is started again while its job runs waits
    /// until the others call [`recover`](Self::recover) or [`grow`](Self::grow), and then
    /// [is a joiner](Self::is_joiner).
    ///
    /// # Errors
    /// [`Error::Config`] for a bad setting, if another job holds the rendezvous, or if another process
    /// has this rank, as a program that a rank starts finds. [`Error::Unavailable`] if UCX is needed
    /// and absent. [`Error::Timeout`] with the ranks that have not come within [`Config::start_timeout`].
    ///
    /// # Cancel safety
    /// Dropping the future gives up, and the other ranks get an error, or wait for this rank to be
    /// started again.
    pub async fn from_env() -> Result<Comm> {
        Comm::connect(Config::from_env()?).await
    }

    /// As [`from_env`](Self::from_env), with the given settings. The rank and the size of the job
    /// come from the launcher, unless [`Config::rank`] and [`Config::size`] give them.
    ///
    /// # Cancel safety
    /// As for [`from_env`](Self::from_env): dropping the future gives up.
    pub async fn connect(config: Config) -> Result<Comm> {
        Comm::launched(config).await
    }

    /// As [`connect`](Self::connect), but blocks this thread until the team has formed. It needs no
    /// async runtime.
    ///
    /// ```
    /// use unisono::{Comm, Config, Reduce};
    ///
    /// let rank = |rank| {
    ///     let mut config = Config::from_env()?;
    ///     (config.rank, config.size) = (Some(rank), Some(2));
    ///     config.job = Some(format!("example-{}", std::process::id()));
    ///     let mut comm = Comm::connect_blocking(config)?;
    ///     comm.allreduce(vec![rank as u32 + 1], Reduce::Sum).wait()
    /// };
    /// let other = std::thread::spawn(move || rank(1));
    /// assert_eq!(rank(0)?, [3]);
    /// assert_eq!(other.join().unwrap()?, [3]);
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// As [`from_env`](Self::from_env).
    pub fn connect_blocking(config: Config) -> Result<Comm> {
        block_on(Comm::launched(config))
    }

    /// Boxed, so that the user's crate does not compile all of connecting again.
    fn launched(config: Config) -> BoxFuture<'static, Result<Comm>> {
        async {
            let (rank, mut list) = StartingRank::launch(config).await?;
            let succession =
                list.survivors.take().map(|it| it.in_job_order(&mut list.infos, |it| it.rank));
            Ok(rank.form(&list, Comm::of)?.succeeding(succession, list.vacancies))
        }
        .boxed()
    }

    /// Forms a team through an allgather of your own, such as MPI's or a key-value store's, in place
    /// of a launcher and a rendezvous.
    ///
    /// `allgather` is called twice. It takes this rank's bytes and returns all ranks', in rank
    /// order; their lengths differ. `rank` and `size` count, whatever `config` says.
    /// Such a team has no rendezvous, so it cannot [`grow`](Self::grow).
    ///
    /// # Errors
    /// As [`from_env`](Self::from_env), and [`Error::System`] with the message of an error from
    /// `allgather`.
    ///
    /// # Cancel safety
    /// Dropping the future gives up. The other ranks then wait in `allgather` for as long as that lets
    /// them, or fail to connect.
    pub async fn connect_through<F, E>(
        config: Config,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(Vec<u8>) -> F,
    ) -> Result<Comm>
    where
        F: Future<Output = Result<Vec<Vec<u8>>, E>>,
        E: Display,
    {
        check_place(rank, size).map_err(|it| Error::invalid(rank, "connect_through", it))?;
        let mut exchange = |info: Result<_>| {
            let own_error = info.as_ref().err().cloned();
            let gathered = allgather(encode_info(info));
            async move {
                let infos = decode_infos(gathered.await.map_err(|it| it.to_string()), rank, size);
                // This rank's own error is returned as it was made, with its source.
                infos.map_err(|first| own_error.filter(|own| *own == first).unwrap_or(first))
            }
        };
        // A rank that cannot go on still takes part, so that all get its error and none waits.
        let starting = StartingRank::new(config.clone(), rank, size);
        let infos =
            exchange(starting.as_ref().map(StartingRank::info).map_err(Clone::clone)).await?;
        let starting = starting?;
        // Only now do the ranks know whether they span machines, and so need TCP listeners.
        let addresses = AddressBook::without_rendezvous(&infos, &config);
        let list = MemberList::first(exchange(addresses.and_then(|it| starting.listen(it))).await?);
        starting.connect(&list, false).await?;
        starting.form(&list, Comm::of)
    }

    /// A team of `size` ranks in this process, to be used from its tasks or threads, with settings
    /// from the `UNISONO_*` variables.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless `size` is 1 to 256, and as [`from_env`](Self::from_env).
    pub fn local(size: usize) -> Result<Vec<Comm>> {
        Comm::local_with(vec![Config::from_env()?; size.min(MOST_LOCAL_RANKS + 1)])
    }

    /// As [`local`](Self::local), with one rank for each of `configs`.
    pub fn local_with(configs: impl IntoIterator<Item = Config>) -> Result<Vec<Comm>> {
        let configs = Vec::from_iter(configs);
        let size = configs.len();
        if !(1..=MOST_LOCAL_RANKS).contains(&size) {
            let problem = format!(
                "a process takes 1 to {MOST_LOCAL_RANKS} ranks. Start more with `unisono run`"
            );
            return Err(Error::invalid(0, "Comm::local", problem));
        }
        let (ranks, list) = StartingRank::in_process(configs)?;
        ranks.into_iter().map(|rank| rank.form(&list, Comm::of)).collect()
    }
}
