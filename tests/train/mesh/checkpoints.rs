//! Saving and loading on any mesh, with kills, damage, full disks and hosts that share no files.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::{assert_says, jobs, shared_folder};
use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};
use unisono::train::{Checkpoint, Checkpoints, Part};
use unisono::{Comm, Result, bf16};

use super::random_shape;
use super::reshard::{random_layout, sources, targets, values};

/// A state of one tensor, whose rows are divided among the ranks.
struct State {
    shapes: [Vec<usize>; 1],
    parts: [Part; 1],
}

impl State {
    fn new(comm: &Comm, columns: usize) -> State {
        let start = |rank| 6 * rank / comm.size();
        let bounds = [start(comm.rank())..start(comm.rank() + 1), 0..columns];
        State { shapes: [vec![6, columns]], parts: [Part::new("0", [6, columns], bounds).unwrap()] }
    }

    async fn save(&self, checkpoints: &mut Checkpoints, step: u64) -> Result<()> {
        let values = values(&self.parts, &self.shapes, step);
        checkpoints.save(step, &sources(&self.parts, &values), []).await?;
        checkpoints.flush().await
    }

    /// Loads the latest checkpoint, checks its values, and gives its step.
    async fn resume(&self, comm: &mut Comm, folder: &Path) -> Result<u64> {
        let Some(latest) = Checkpoints::open(comm, folder).await?.latest().await? else {
            return Ok(0);
        };
        let mut loaded = vec![vec![0; self.parts[0].len()]];
        latest.load(comm, &mut targets(&self.parts, &mut loaded)).await?;
        assert!(loaded == values(&self.parts, &self.shapes, latest.step()));
        Ok(latest.step())
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    paths
}

/// Has rank 0 do something while the others wait.
async fn alone(comm: &mut Comm, work: impl FnOnce()) {
    comm.barrier().await.unwrap();
    (comm.rank() == 0).then(work);
    comm.barrier().await.unwrap();
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_random_layout_loads_in_any_other_and_is_written_once() {
    jobs([6]).variants(["UNISONO_HOST={quad}"]).run(async |mut comm| {
        let (root, _kept) = shared_folder(&mut comm).await;
        for seed in 0..8 {
            let is_common = seed % 2 == 0;
            let folder =
                root.join(format!("{seed}-{}", if is_common { 0 } else { comm.rank() / 2 }));
            let random = &mut fastrand::Rng::with_seed(seed);
            let shapes = Vec::from_iter((0..8).map(|_| random_shape(random)));
            let parts = random_layout(&mut comm, random, &shapes).await;
            let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
            let (mut state, notes) =
                (values(&parts, &shapes, seed), [("rate".into(), "0.1".into())]);
            checkpoints.save(seed, &sources(&parts, &state), notes).await.unwrap();
            state.iter_mut().for_each(|values| values.fill(0));

            let latest = checkpoints.latest().await.unwrap().unwrap();
            assert_eq!((latest.step(), &*latest.notes()["rate"]), (seed, "0.1"));
            assert!(
                latest
                    .tensors()
                    .map(|it| (it.1, it.2))
                    .eq(shapes.iter().map(|it| (&it[..], "U32")))
            );
            if is_common {
                let files = &entries(&entries(&folder)[0])[1..];
                let data = files.iter().map(|path| {
                    let bytes = fs::read(path).unwrap();
                    bytes.len() - 8 - usize::from_le_bytes(bytes[..8].try_into().unwrap())
                });
                let elements: usize = shapes.iter().map(|it| it.iter().product::<usize>()).sum();
                assert_eq!((files.len(), data.sum()), (6, 4 * elements), "seed {seed}");
            }
            // Without a common file system, the ranks that are left out take a folder with them.
            let ranks = Vec::from_iter(random.usize(..if is_common { 6 } else { 3 })..6);
            if let Some(mut team) = comm.subteam(&ranks).await.unwrap() {
                let parts = random_layout(&mut team, random, &shapes).await;
                let mut loaded = values(&parts, &shapes, 99);
                latest.load(&mut team, &mut targets(&parts, &mut loaded)).await.unwrap();
                assert_eq!(loaded, values(&parts, &shapes, seed), "seed {seed}");
            }
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn without_a_common_file_system_any_host_may_be_lost_or_damaged() {
    jobs([5]).variants(["UNISONO_HOST={pair}"]).run(async |mut comm| {
        let (root, _kept) = shared_folder(&mut comm).await;
        let (host, of) = (comm.rank() / 2, |host: usize| root.join(host.to_string()));
        let (state, folder) = (State::new(&comm, 50), of(host));
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        for step in 1..=3 {
            state.save(&mut checkpoints, step).await.unwrap();
        }
        assert_eq!(entries(&folder).len(), 2);
        for lost in 0..3 {
            let empty = root.join("replacement");
            let folder = if host == lost { &empty } else { &folder };
            assert_eq!(state.resume(&mut comm, folder).await, Ok(3));
        }
        let alone_folder = if host == 0 { of(0) } else { root.join("replacement") };
        let error = state.resume(&mut comm, &alone_folder).await.unwrap_err();
        assert_says(error, &["rank-00002.safetensors", "no rank finds"]);

        let damage = |path: PathBuf| edit(&path, |bytes| *bytes.last_mut().unwrap() ^= 1);
        alone(&mut comm, || entries(&entries(&of(0))[1]).into_iter().for_each(damage)).await;
        assert_eq!(state.resume(&mut comm, &folder).await, Ok(3));
        comm.barrier().await.unwrap();
    });
}

#[test]
fn damage_is_an_error_that_names_the_file_and_the_previous_checkpoint_stays() {
    jobs([3]).variants([""]).run(async |mut comm| {
        let (folder, _kept) = shared_folder(&mut comm).await;
        let state = State::new(&comm, 50);
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        state.save(&mut checkpoints, 1).await.unwrap();
        let replace = |from: &'static str, to: &'static str| {
            move |path: &Path| {
                edit(path, |it| *it = str::from_utf8(it).unwrap().replace(from, to).into())
            }
        };
        let (index, file) = ("index.json", "rank-00001.safetensors");
        type Damage<'a> = &'a dyn Fn(&Path);
        let cases: [(_, Damage, _); 7] = [
            (file, &|path| edit(path, |it| *it.last_mut().unwrap() ^= 1), "have changed"),
            (file, &|path| edit(path, |it| it[12] ^= 1), "have changed"),
            (file, &|path| edit(path, |it| it.truncate(100)), "it has 100 bytes"),
            (file, &|path| fs::remove_file(path).unwrap(), "no rank finds"),
            (index, &|path| edit(path, |it| it.truncate(100)), "it is damaged"),
            (index, &replace("\"step\":2", "\"step\":3"), "its checksum is wrong"),
            (index, &replace("\"format\":2", "\"format\":3"), "it has format 3"),
        ];
        for (name, damage, words) in cases {
            state.save(&mut checkpoints, 2).await.unwrap();
            let latest = folder.join(&checkpoints.list().await.unwrap()[0]);
            alone(&mut comm, || damage(&latest.join(name))).await;
            let error = state.resume(&mut comm, &folder).await.unwrap_err();
            assert_says(error, &[latest.join(name).to_str().unwrap(), words]);
            alone(&mut comm, || fs::remove_dir_all(&latest).unwrap()).await;
            assert_eq!(state.resume(&mut comm, &folder).await, Ok(1));
        }
        comm.barrier().await.unwrap();
    });
}

/// A limit on the length of this rank's files stands for its full disk. The ranks must be apart, so
/// that the limit does not hit shared memory too.
fn limit_files(current: Option<u64>) {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    setrlimit(Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
}

#[test]
fn a_full_disk_fails_the_save_on_all_ranks_and_leaves_nothing() {
    jobs([2]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        let (folder, _kept) = shared_folder(&mut comm).await;
        let state = State::new(&comm, 20_000);
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        state.save(&mut checkpoints, 1).await.unwrap();
        limit_files((comm.rank() == 1).then_some(100_000));
        let error = state.save(&mut checkpoints, 2).await.unwrap_err();
        assert_says(error, &["-step-2-", "rank-00001.safetensors\" on rank 1", "too large"]);
        assert_eq!(entries(&folder).len(), 1);

        // A failure that nobody has awaited comes from the next save.
        let values = values(&state.parts, &state.shapes, 3);
        checkpoints.save(3, &sources(&state.parts, &values), []).await.unwrap();
        assert_says(state.save(&mut checkpoints, 4).await.unwrap_err(), &["-step-3-"]);
        assert_eq!(state.resume(&mut comm, &folder).await, Ok(1));
        limit_files(None);
        checkpoints.save(3, &sources(&state.parts, &values), []).await.unwrap();
        drop(checkpoints);
        assert_eq!(state.resume(&mut comm, &folder).await, Ok(3));
        comm.barrier().await.unwrap();
    });
}

/// Rank 1's own file fits its disk, and its copy of rank 0's does not.
#[test]
fn a_disk_that_is_too_full_for_a_copy_fails_the_save() {
    jobs([2]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        let (folder, rank) = (tempfile::tempdir().unwrap(), comm.rank());
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        let part = Part::new("long", [9 << 20], [[8..9 << 20, 0..8][rank].clone()]).unwrap();
        let values = vec![0_u8; part.len()];
        limit_files((rank == 1).then_some(100_000));
        checkpoints.save(1, &[part.source(&values)], []).await.unwrap();
        let error = checkpoints.flush().await.unwrap_err();
        assert_says(error, &["rank-00000.safetensors\" on rank 1", "too large"]);
        assert!(entries(folder.path()).is_empty());
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_save_outlasts_the_team_that_began_it() {
    jobs([3]).variants(["", "UNISONO_HOST={rank}"]).run(async |mut comm| {
        let (state, folder) = (State::new(&comm, 100_000), tempfile::tempdir().unwrap());
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        let values = values(&state.parts, &state.shapes, 1);
        checkpoints.save(1, &sources(&state.parts, &values), []).await.unwrap();
        comm.close().await.unwrap();
        drop(checkpoints);
        assert!(entries(folder.path())[0].join("index.json").exists());
    });
}

/// Each job resumes from the one before, and saves in a loop until one of its ranks is killed.
#[test]
fn a_kill_at_any_moment_loses_no_checkpoint_that_was_reported() {
    let root = (!common::is_rank()).then(|| tempfile::tempdir().unwrap());
    let variants = (0..12).map(|seed| {
        let (root, host) = (root.as_ref().map(|it| it.path()), ["0", "{rank}"][seed % 2]);
        let root = root.unwrap_or(Path::new("")).join((seed % 2).to_string());
        format!("TEST_SEED={seed} TEST_FOLDER={}/{host} UNISONO_HOST={host}", root.display())
    });
    let body = common::on_tokio(async |mut comm| {
        let folder = PathBuf::from(std::env::var("TEST_FOLDER").unwrap());
        let mut random =
            fastrand::Rng::with_seed(std::env::var("TEST_SEED").unwrap().parse().unwrap());
        let (state, report) =
            (State::new(&comm, 50), |step: u64| folder.with_file_name(format!("saved-{step}")));
        let resumed = state.resume(&mut comm, &folder).await.unwrap();
        assert!(!report(resumed + 1).exists(), "a reported checkpoint is gone");
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        let (start, victim) = (std::time::Instant::now(), random.usize(..3));
        state.save(&mut checkpoints, resumed + 1).await.unwrap();
        assert!(entries(&folder).len() <= 2, "what a kill has left is still there");
        if comm.barrier().await.is_ok() && comm.rank() == victim {
            let delay = start.elapsed().min(Duration::from_secs(1)).mul_f64(2.0 * random.f64());
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                kill_process(getpid(), Signal::KILL)
            });
        }
        for step in resumed + 2.. {
            fs::write(report(step - 1), "").unwrap();
            if let Err(error) = state.save(&mut checkpoints, step).await {
                return assert!(matches!(error, unisono::Error::PeerLost { .. }), "{error}");
            }
        }
    });
    jobs([3]).variants(variants).run_and_check(body, |endings| {
        let killed = |it: &&common::Ending| it.status.code().is_none();
        assert_eq!(endings.iter().filter(killed).count(), 1);
        assert_eq!(endings.iter().filter(|it| it.status.success()).count(), 2);
    });
}

#[test]
fn files_of_several_segments_load_by_columns() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let (root, _kept) = shared_folder(&mut comm).await;
        let (rank, len) = (comm.rank(), (5 << 20) + 3);
        let row = Part::new("long", [2, len], [rank..rank + 1, 0..len]).unwrap();
        let mut checkpoints =
            Checkpoints::open(&mut comm, root.join(rank.to_string())).await.unwrap();
        checkpoints.save(1, &[row.source(&common::random::bytes(rank, len))], []).await.unwrap();
        let columns = [0..1000, 1000..len][rank].clone();
        let own = Part::new("long", [2, len], [0..2, columns.clone()]).unwrap();
        let (latest, mut got) =
            (checkpoints.latest().await.unwrap().unwrap(), vec![0_u8; own.len()]);
        latest.load(&mut comm, &mut [own.target(&mut got)]).await.unwrap();
        let rows = [0_usize, 1].map(|it| common::random::bytes(it, len)[columns.clone()].to_vec());
        assert!(got == rows.concat());
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_job_removes_no_checkpoint_that_it_does_not_know_of() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let ((folder, _kept), state) = (shared_folder(&mut comm).await, State::new(&comm, 2));
        let mut first = Checkpoints::open(&mut comm, &folder).await.unwrap();
        let mut second = Checkpoints::open(&mut comm, &folder).await.unwrap();
        state.save(&mut first, 900).await.unwrap();
        // The second job has forgotten to resume.
        for _ in 0..2 {
            let error = state.save(&mut second, 100).await.unwrap_err();
            assert_says(error, &["-step-900-", "from step 100", "Resume"]);
        }
        assert_eq!(entries(&folder).len(), 1);

        // Having looked, it may go back. The first job then finds that it is not alone.
        assert_eq!(second.latest().await.unwrap().unwrap().step(), 900);
        state.save(&mut second, 100).await.unwrap();
        assert_says(
            state.save(&mut first, 1000).await.unwrap_err(),
            &["-step-100-", "another job"],
        );
        assert_eq!(state.resume(&mut comm, &folder).await, Ok(100));
        assert_eq!(entries(&folder).len(), 2);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn mistakes_in_saving_are_refused_on_all_ranks() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let (folder, _kept) = shared_folder(&mut comm).await;
        let mut checkpoints = Checkpoints::open(&mut comm, &folder).await.unwrap();
        let half = Part::new("weight", [2], [0..1; 1]).unwrap();
        let gap = checkpoints.save(1, &[half.source(&[0_u8])], []).await;
        assert_says(gap.unwrap_err(), &["no rank has [1..2] of \"weight\""]);
        let steps = checkpoints.save(comm.rank() as u64, &[], []).await;
        assert_says(steps.unwrap_err(), &["step 0", "step 1"]);
        assert!(checkpoints.latest().await.unwrap().is_none());

        alone(&mut comm, || fs::write(folder.join("file"), "").unwrap()).await;
        let mut checkpoints = Checkpoints::open(&mut comm, folder.join("file")).await.unwrap();
        assert_says(checkpoints.latest().await.unwrap_err(), &["file\"", "Not a directory"]);
        comm.barrier().await.unwrap();
    });
}

/// Only rank 1 sees the file, as only one host has a checkpoint of format 1.
#[test]
fn a_plain_safetensors_file_loads_in_parts() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("checkpoint.safetensors");
        let header = r#"{"__metadata__":{"step":"7"},
            "weight":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},
            "mask":{"dtype":"BOOL","shape":[1],"data_offsets":[8,9]}}"#;
        let whole = [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32);
        let bytes =
            [&header.len().to_le_bytes(), header.as_bytes(), bytemuck::cast_slice(&whole), &[1]];
        let (bytes, rank) = (bytes.concat(), comm.rank());
        let write = |len| (rank == 1).then(|| fs::write(&path, &bytes[..len]).unwrap());
        write(bytes.len());
        let checkpoint = Checkpoint::of_safetensors(&mut comm, &[&path]).await.unwrap();
        assert_eq!(checkpoint.notes()["step"], "7");
        assert_eq!(Vec::from_iter(checkpoint.tensors()), [("weight", &[2, 2][..], "BF16")]);
        let (column, mut got) =
            (Part::new("weight", [2, 2], [0..2, rank..rank + 1]), [bf16::ZERO; 2]);
        checkpoint.load(&mut comm, &mut [column.unwrap().target(&mut got)]).await.unwrap();
        assert_eq!(got, [whole[rank], whole[rank + 2]]);

        for (len, words) in [(bytes.len() - 3, "beyond its data"), (20, "no safetensors header")] {
            write(len);
            let error = Checkpoint::of_safetensors(&mut comm, &[&path]).await.unwrap_err();
            assert_says(error, &["checkpoint.safetensors", words]);
        }
    });
}

#[test]
fn two_hosts_with_different_models_of_one_shape_load_the_first() {
    jobs([2]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let header = r#"{"weight":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
        let bytes = [&header.len().to_le_bytes(), header.as_bytes(), &[7 + comm.rank() as u8]];
        fs::write(&file, bytes.concat()).unwrap();
        let checkpoint = Checkpoint::of_safetensors(&mut comm, &[&file]).await.unwrap();
        let (part, mut got) = (Part::whole("weight", [1]).unwrap(), [0_u8]);
        checkpoint.load(&mut comm, &mut [part.target(&mut got)]).await.unwrap();
        assert_eq!(got, [7]);
    });
}

/// The files were saved by two ranks, and must stay readable.
#[test]
fn a_stored_checkpoint_of_format_2_opens_whole() {
    jobs([3]).variants([""]).run(async |mut comm| {
        let folder = Path::new("tests/train/mesh/format-2");
        assert_eq!(State::new(&comm, 2).resume(&mut comm, folder).await, Ok(5));
    });
}
