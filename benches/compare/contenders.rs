//! The commands that are timed: the peers' set-ups, and unisono's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::floor::Distance;
use crate::{Options, median};

/// Keeps every library on loopback.
const LOOPBACK: [&str; 4] =
    ["UCX_NET_DEVICES", "FI_TCP_IFACE", "I_MPI_HYDRA_IFACE", "PRTE_MCA_if_include"];

pub struct Contender {
    pub name: String,
    /// A command for each of [`Options::parts`].
    commands: Vec<Command>,
    /// Microseconds in each round, by distance, collective and size.
    times: HashMap<(Distance, String, u32), Vec<f64>>,
}

impl Contender {
    fn new(name: &str, options: &Options, command: impl Fn(&str) -> Command) -> Contender {
        let mut commands: Vec<_> = options.parts().map(command).collect();
        for command in &mut commands {
            command.envs(LOOPBACK.map(|variable| (variable, "lo")));
        }
        Contender { name: name.into(), commands, times: HashMap::new() }
    }

    pub fn run_once(&mut self, part: usize, options: &Options) -> Result<()> {
        let mut measure = || run(&mut self.commands[part]);
        let (distance, output) = match options.sorts_by_distance() {
            true => Distance::during(measure),
            false => (Distance::Any, measure()),
        };
        for line in output?.lines() {
            if let [collective, bytes, time] = line.split(' ').collect::<Vec<_>>()[..] {
                let key = (distance, collective.into(), bytes.parse()?);
                self.times.entry(key).or_default().push(time.parse()?);
            }
        }
        Ok(())
    }

    pub fn median(&self, distance: Distance, collective: &str, bytes: u32) -> Option<f64> {
        Some(median(self.times.get(&(distance, collective.into(), bytes))?.iter().copied()))
    }
}

fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Installs an MPI if it is missing, and builds `mpi.c` against it.
fn prepare(root: &Path, installer: &str) -> Result<PathBuf> {
    if !root.exists() {
        let mut words = installer.split(' ');
        run(Command::new(words.next().context("no installer")?).args(words).arg(root))?;
    }
    let (source, program) = (root.join("compare.c"), root.join("compare"));
    std::fs::write(&source, include_str!("mpi.c"))?;
    let flags = [("-I", "include"), ("-L", "lib"), ("-Wl,-rpath,", "lib")];
    let flags = flags.map(|(flag, folder)| format!("{flag}{}", root.join(folder).display()));
    run(Command::new("cc").arg("-O2").arg(source).args(flags).args(["-lmpi", "-o"]).arg(&program))?;
    Ok(program)
}

fn conda(packages: &str) -> String {
    format!("micromamba create -q -y -c conda-forge {packages} -p")
}

const OPEN_MPI: &str = "openmpi=5 ucx ucc";
const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe";
const UCX: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self";
const UCC: &str = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100";

/// A peer's name, its folder with the command that installs it, and its launcher's command line.
type SetUp = (&'static str, (&'static str, String), String);

fn set_ups_on_one_host(options: &Options) -> Vec<SetUp> {
    let binding = if options.has_cores() { "hwthread" } else { "none --mca mpi_yield_when_idle 1" };
    let (open_mpi, bound) = (("ompi", conda(OPEN_MPI)), format!("{MPIRUN} --bind-to {binding}"));
    let tcp = "-x UCX_TLS=tcp,self -x UCX_TCP_TX_SEG_SIZE=1M -x UCX_TCP_RX_SEG_SIZE=1M";
    let (btl, ucx, mpich, intel) = match options.tcp {
        true => (
            "tcp --mca btl_tcp_if_include lo",
            format!("{UCX} {tcp}"),
            tcp.replace("-x", "-genv") + " -genv MPIR_CVAR_NOLOCAL=1 ",
            "ofi -genv FI_PROVIDER tcp -genv I_MPI_COLL_INTRANODE pt2pt",
        ),
        false => ("sm", UCX.into(), String::new(), "shm"),
    };
    let mut set_ups = vec![
        ("Open MPI", open_mpi.clone(), format!("{bound} --mca pml ob1 --mca btl self,{btl}")),
        ("Open MPI over UCX", open_mpi.clone(), format!("{bound} {ucx}")),
        ("UCC", open_mpi, format!("{bound} {ucx} {UCC}")),
        (
            "MPICH",
            ("mpich", conda("mpich=5")),
            format!("mpiexec {mpich}-iface lo -bind-to hwthread"),
        ),
        (
            "Intel MPI",
            ("impi", "pip install -q impi-rt impi-devel --prefix".into()),
            format!("mpiexec -hosts 127.0.0.1 -genv I_MPI_FABRICS {intel}"),
        ),
    ];
    // The last two never yield, and take seconds a call without a core for each rank.
    set_ups.truncate(if options.has_cores() { 5 } else { 3 });
    set_ups
}

fn set_ups_on_hosts(options: &Options) -> Vec<SetUp> {
    let host = |number| format!("10.77.0.{number}:{}", options.ranks / options.hosts);
    let spread = format!(
        "{MPIRUN} --bind-to none --mca mpi_yield_when_idle {} --leave-session-attached --host {} \
         --prtemca plm_ssh_no_tree_spawn 1 --prtemca plm_ssh_agent {}",
        u8::from(!options.has_cores()),
        (1..=options.hosts).map(host).collect::<Vec<_>>().join(","),
        options.script().display()
    );
    let tcp = format!("{spread} --mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include eth0");
    let ucx = format!(
        "{spread} {UCX} -x UCX_NET_DEVICES=eth0 -x UCX_TCP_TX_SEG_SIZE=1M -x UCX_TCP_RX_SEG_SIZE=1M"
    );
    let set_ups = [
        ("Open MPI without HAN", format!("{tcp} --mca coll ^han")),
        ("Open MPI", tcp),
        ("UCC", format!("{ucx} {UCC}")),
        ("UCC with its hierarchy", format!("{ucx} {UCC} --mca coll_ucc_cls basic,hier")),
        ("Open MPI over UCX", ucx),
    ];
    set_ups.map(|(name, launcher)| (name, ("ompi", conda(OPEN_MPI)), launcher)).into()
}

impl Options {
    pub fn has_cores(&self) -> bool {
        std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= self.ranks)
    }

    pub fn sorts_by_distance(&self) -> bool {
        self.ranks > 1 && self.has_cores()
    }

    /// The lists of collectives that one command times. The CPUs are less likely to move during a
    /// short run, so where that matters each collective has a command of its own.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.collectives.split(|it| it == ',' && self.sorts_by_distance())
    }

    fn sizes(&self) -> String {
        self.bytes.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn script(&self) -> PathBuf {
        self.peers.join("hosts.sh")
    }

    /// A command that runs `program`. With several hosts, the command first creates their namespaces.
    fn launcher(&self, before: &[&str], program: &Path) -> Command {
        if self.hosts == 1 {
            return Command::new(program);
        }
        let mut command = Command::new(self.script());
        command.args(["with", &self.hosts.to_string()]).args(before).arg(program);
        command.envs(self.rate.iter().map(|rate| ("LINK_RATE", rate)));
        command.envs(self.delay.map(|delay| ("LINK_DELAY_US", delay.to_string())));
        command
    }

    /// The words before each rank's program that bind the rank to CPUs, on several hosts.
    fn pinned(&self) -> Vec<PathBuf> {
        if self.hosts == 1 { Vec::new() } else { vec!["bash".into(), self.script(), "pin".into()] }
    }
}

pub fn peers(options: &Options) -> Result<Vec<Contender>> {
    let contender = |(name, (folder, installer), launcher): SetUp| {
        let root = options.peers.join(folder);
        let program = prepare(&root, &installer)?;
        let (launcher, words) = launcher.split_once(' ').context("no launcher")?;
        let launcher = root.join("bin").join(launcher);
        Ok(Contender::new(name, options, |collectives| {
            let mut command = options.launcher(&["env", "-u", "PRTE_MCA_if_include"], &launcher);
            command
                .args(words.split(' '))
                .args(["-n", &options.ranks.to_string()])
                .args(options.pinned());
            command.arg(&program).args([collectives, &options.sizes(), &options.element]);
            command.arg(if options.skew { "skewed" } else { "even" });
            command.env("I_MPI_ROOT", &root);
            if options.tcp && folder == "impi" {
                // Its provider of TCP has no path to its own libfabric.
                command
                    .envs(["FI_PROVIDER_PATH", "LD_LIBRARY_PATH"].map(|it| (it, root.join("lib"))));
            }
            command
        }))
    };
    let set_ups =
        if options.hosts == 1 { set_ups_on_one_host(options) } else { set_ups_on_hosts(options) };
    let is_wanted = |it: &SetUp| options.without.iter().all(|name| name != it.0);
    set_ups.into_iter().filter(is_wanted).map(contender).collect()
}

pub fn ours(options: &Options, buffer: &str, settings: &str) -> Contender {
    let name = format!("--buffer {buffer} {settings}");
    Contender::new(name.trim(), options, |collectives| {
        our_command(options, collectives, buffer, settings)
    })
}

fn our_command(options: &Options, collectives: &str, buffer: &str, settings: &str) -> Command {
    let [hosts, ranks] = [options.hosts, options.ranks / options.hosts].map(|it| it.to_string());
    let script = options.script().display().to_string();
    let mut command = options.launcher(&[&script, "job", &hosts, &ranks], &options.unisono);
    match options.hosts {
        1 => command.args(["run", "-n", &ranks, "--"]).arg(&options.unisono),
        _ => command.env("UNISONO_NETWORK", "eth0"),
    };
    if options.tcp {
        command.env("UNISONO_TRANSPORT", "tcp").env("UNISONO_NETWORK", "lo");
    }
    command.args(["bench", "--format", "plain", "--buffer", buffer]);
    command.args(["--collectives", collectives, "--bytes", &options.sizes()]);
    command.args(options.skew.then_some("--skew"));
    let (flags, variables): (Vec<_>, Vec<_>) =
        settings.split_whitespace().partition(|word| word.starts_with("--"));
    if !settings.contains("--type") {
        command.args(["--type", &options.element]);
    }
    command.args(flags).envs(variables.iter().filter_map(|variable| variable.split_once('=')));
    command
}
