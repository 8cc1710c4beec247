//! Runs the same calls on the same inputs through a real MPI, and compares the results.
//!
//! The test writes a script for each rank, `oracle.c` carries it out under `mpiexec` and writes
//! down each receive buffer, and then this crate's ranks make the calls and read along.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bytemuck::cast_slice;
use common::case::{Case, Form, Values, assert_same};
use common::random::length;
use unisono::Reduce::{self, *};
use unisono::{Comm, Element, Located};

/// An element type, by the name that the oracle knows.
struct Sample<T> {
    name: &'static str,
    operators: &'static [Reduce],
    values: Values<T>,
}

/// No result overflows or is rounded, so the order of the terms does not matter.
fn samples() -> (Sample<i32>, Sample<f64>, Sample<Located<i32>>) {
    let located = |it: usize| Located { value: (it % 5) as i32, index: (it % 999) as u32 };
    (
        Sample {
            name: "int",
            operators: &[Sum, Prod, Min, Max, BitAnd, BitOr, BitXor, And, Or, Xor],
            values: Values::new(|it| if it % 4 == 0 { 0 } else { (it % 101) as i32 - 50 }),
        },
        Sample {
            name: "double",
            operators: &[Sum, Prod, Min, Max],
            values: Values::new(|it| (it % 101) as f64 - 49.5),
        },
        Sample { name: "located", operators: &[MinLoc, MaxLoc], values: Values::new(located) },
    )
}

impl<T: Element> Sample<T> {
    /// Each form with each operator, and once with a long buffer.
    fn calls(&self, size: usize) -> impl Iterator<Item = (Case, Reduce)> {
        Form::ALL.iter().flat_map(move |&form| {
            let count = if Form::FOLDING.contains(&form) { self.operators.len() } else { 2 };
            // MPI does not turn a lone value into 0 or 1, as a scan's first result would need.
            let is_scan = matches!(form, Form::Scan | Form::ExclusiveScan);
            let is_comparable = move |it: &&Reduce| !(is_scan && matches!(it, And | Or | Xor));
            self.operators[..count].iter().filter(is_comparable).enumerate().map(
                move |(seed, &operator)| {
                    let [low, high] = if seed == 0 { [5000, 50_000] } else { [1, 300] };
                    let len = form.block_for(length((form, self.name, seed), low, high), size);
                    (Case::new(form, size, len, seed), operator)
                },
            )
        })
    }

    /// For each call a line of words, and then the two buffers.
    fn script(&self, rank: usize, size: usize) -> Vec<u8> {
        let mut script = Vec::new();
        for (case, operator) in self.calls(size) {
            let mut line = format!("{:?} {} {operator} {}", case.form, self.name, case.root);
            for layout in case.layouts(rank) {
                line += &format!(" {}", layout.len);
                line.extend(layout.blocks.iter().map(|it| format!(" {} {}", it.start, it.len())));
            }
            script.extend(line.bytes().chain([b'\n']));
            script.extend(cast_slice::<T, u8>(&case.inputs(rank, &self.values).concat()));
        }
        script
    }

    async fn compare(&self, comm: &mut Comm, results: &mut File) {
        for (case, operator) in self.calls(comm.size()) {
            let [send, recv] = case.inputs(comm.rank(), &self.values);
            let [_, ours] = case.call(comm, send, recv, operator.into()).await.unwrap();
            let mut theirs = vec![T::zeroed(); ours.len()];
            results.read_exact(bytemuck::cast_slice_mut(&mut theirs)).unwrap();
            assert_same(&ours, &theirs, (case, self.name, operator));
        }
    }
}

fn run(command: &mut Command) {
    let program = command.get_program().to_owned();
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| {
        panic!("cannot run {program:?}: {error}. Install MPICH (mpich and libmpich-dev on Debian)")
    });
    let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?} ended with {}\n{out}{errors}", output.status);
}

const SIZES: [usize; 2] = [2, 3];

/// Leaves `SIZE/RANK.results` in `folder`.
fn ask_mpi(folder: &Path) {
    let (oracle, (int, double, located)) = (folder.join("oracle"), samples());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi/oracle.c");
    run(Command::new("mpicc").args(["-Wall", "-Wextra", "-Werror", source, "-o"]).arg(&oracle));
    for size in SIZES {
        let job = folder.join(size.to_string());
        fs::create_dir(&job).unwrap();
        for rank in 0..size {
            let parts =
                [int.script(rank, size), double.script(rank, size), located.script(rank, size)];
            fs::write(job.join(format!("{rank}.script")), parts.concat()).unwrap();
        }
        // Variables and not options, as each MPI ignores those of the others.
        run(Command::new("mpiexec")
            .envs([("MPIEXEC_TIMEOUT", "150"), ("HYDRA_LAUNCHER", "fork"), ("HYDRA_IFACE", "lo")])
            .envs([("UCX_NET_DEVICES", "lo"), ("FI_TCP_IFACE", "lo")])
            .args(["-n", &size.to_string()])
            .arg(&oracle)
            .current_dir(job));
    }
}

#[test]
fn results_equal_those_of_mpi() {
    let folder = (!common::is_rank()).then(|| tempfile::tempdir().unwrap());
    if let Some(folder) = &folder {
        ask_mpi(folder.path());
        // SAFETY: this is the binary's only test, so no other thread reads the environment.
        unsafe { std::env::set_var("MPI_RESULTS", folder.path()) };
    }
    common::jobs(SIZES).run(async |mut comm| {
        let folder = PathBuf::from(std::env::var_os("MPI_RESULTS").unwrap());
        let file = folder.join(format!("{}/{}.results", comm.size(), comm.rank()));
        let (mut results, (int, double, located)) = (File::open(file).unwrap(), samples());
        int.compare(&mut comm, &mut results).await;
        double.compare(&mut comm, &mut results).await;
        located.compare(&mut comm, &mut results).await;
        assert_eq!(results.read(&mut [0]).unwrap(), 0, "MPI gave more results");
    });
}
