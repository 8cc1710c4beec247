//! The recipes in `deploy/`. The tests stand in for Kubernetes and Docker: they read each container's
//! command and variables from the manifest, and give it a host and the name that it would have.

use std::collections::BTreeMap;

use common::assert_says;
use serde::Deserialize;
use serde_norway::Value;

use crate::network::{Network, with_network, with_network_as_root};

const TRAINED: &str = "after 1000 steps, y = 3.000x -1.000";

struct Container {
    /// The name by which the others find it.
    name: String,
    variables: BTreeMap<String, String>,
    command: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value:?} is no string")).into()
}

fn texts(value: &Value) -> Vec<String> {
    value.as_sequence().unwrap().iter().map(text).collect()
}

/// Makes the example that the image has available as `elastic`.
fn install_example(network: &Network, example: std::path::PathBuf) {
    std::os::unix::fs::symlink(example, network.folder.path().join("elastic")).unwrap();
}

/// Starts the containers, kills rank 0's, and starts that again on a new host with a new address.
fn train_through_a_restart(network: &Network, containers: &[Container]) {
    let start = |Container { name, variables, command }: &Container| {
        let host = network.host();
        let variables =
            String::from_iter(variables.iter().map(|(name, value)| format!("{name}='{value}' ")));
        let process = host.start(&format!("{variables} exec {}", command.join(" ")));
        (format!("10.0.0.{} {name}", host.number), process)
    };
    let mut running = Vec::from_iter(containers.iter().map(start));
    for is_first_start in [true, false] {
        network.resolve(&Vec::from_iter(running.iter().map(|it| &*it.0)));
        for (rank, (_, process)) in running.iter_mut().enumerate() {
            process.line_with(&format!("is rank {rank} of {}", containers.len()));
        }
        if is_first_start {
            running.remove(0);
            running.insert(0, start(&containers[0]));
        }
    }
    running.into_iter().for_each(|(_, process)| assert_says(process.ends_with(0), &[TRAINED]));
}

#[test]
#[ignore = "needs user namespaces"]
fn the_kubernetes_manifest_trains_through_the_loss_of_pod_0() {
    let example = common::example!("elastic");
    with_network(|network| {
        install_example(network, example);
        let documents =
            serde_norway::Deserializer::from_str(include_str!("../../deploy/kubernetes.yaml"));
        let documents = Vec::from_iter(documents.map(|it| Value::deserialize(it).unwrap()));
        let [service, job] = &documents[..] else { panic!("a service and a job") };
        let (name, pod) = (&job["metadata"]["name"], &job["spec"]["template"]["spec"]);
        assert_eq!(service["spec"]["clusterIP"], "None");
        assert_eq!(
            (&service["spec"]["selector"]["job-name"], &pod["subdomain"]),
            (name, &service["metadata"]["name"])
        );
        assert_eq!(job["spec"]["parallelism"], job["spec"]["completions"]);

        let container = |index: u64| {
            let value = |variable: &Value| match variable["valueFrom"]["fieldRef"]["fieldPath"]
                .as_str()
            {
                Some("metadata.annotations['batch.kubernetes.io/job-completion-index']") => {
                    index.to_string()
                }
                Some("metadata.labels['batch.kubernetes.io/controller-uid']") => "4c1f9f0e".into(),
                None if variable["valueFrom"]["secretKeyRef"].is_mapping() => {
                    "open-sesame\n".into()
                }
                _ => text(&variable["value"]),
            };
            let variables = pod["containers"][0]["env"].as_sequence().unwrap().iter();
            Container {
                name: format!("{}-{index}.{}", text(name), text(&pod["subdomain"])),
                variables: variables.map(|it| (text(&it["name"]), value(it))).collect(),
                command: texts(&pod["containers"][0]["command"]),
            }
        };
        let count = job["spec"]["completions"].as_u64().unwrap();
        train_through_a_restart(network, &Vec::from_iter((0..count).map(container)));
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn the_compose_file_trains_through_the_loss_of_container_0() {
    let example = common::example!("elastic");
    with_network(|network| {
        install_example(network, example);
        let mut file: Value =
            serde_norway::from_str(include_str!("../../deploy/compose.yaml")).unwrap();
        file.apply_merge().unwrap();
        let container = |(name, service): (&Value, &Value)| {
            let value = |value| match text(value) {
                secret if secret.starts_with("${UNISONO_SECRET:?") => "open-sesame".into(),
                value => value,
            };
            let variables = service["environment"].as_mapping().unwrap().iter();
            let variables = variables.map(|(name, it)| (text(name), value(it))).collect();
            Container { name: text(name), variables, command: texts(&service["command"]) }
        };
        let services = file["services"].as_mapping().unwrap().iter();
        train_through_a_restart(network, &Vec::from_iter(services.map(container)));
    });
}

#[test]
#[ignore = "needs root, and Slurm's daemons and commands"]
fn the_slurm_script_runs_on_two_nodes() {
    with_network_as_root(|network| {
        let (hosts, folder) = (network.hosts::<2>(), network.folder.path().display());
        network.resolve(&["10.0.0.1 host1", "10.0.0.2 host2"]);
        network.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
        let settings = format!(
            "ClusterName=test SlurmctldHost=host1 SlurmUser=root AuthType=auth/none CredType=cred/none \
             ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MailProg=/bin/true \
             SlurmdParameters=config_overrides StateSaveLocation={folder} SlurmdSpoolDir={folder}/%n \
             SlurmctldPidFile={folder}/pid SlurmdPidFile={folder}/%n.pid"
        );
        let nodes = "NodeName=host[1-2] CPUs=2\nPartitionName=all Nodes=ALL Default=YES";
        network.write("slurm.conf", &format!("{}\n{nodes}\n", settings.replace(' ', "\n")));
        let slurm = format!("export SLURM_CONF={folder}/slurm.conf;");
        let _daemons = [(0, "slurmctld -i"), (0, "slurmd"), (1, "slurmd")].map(|(host, daemon)| {
            let mut daemon = hosts[host].start(&format!("{slurm} exec {daemon} -D"));
            daemon.line_with("started");
            daemon
        });
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/slurm.sh");
        let submit = |program: &str| {
            hosts[0].run(&format!("{slurm} sbatch --wait -o out {script} {program}; cat out"))
        };
        let output = submit("sh -c 'STEPS= NAME=$SLURMD_NODENAME rank'");
        assert_eq!(output.matches("= 0host1 1host1 2host2 3host2\n").count(), 4, "{output}");
        assert_says(submit("unisono doctor"), &["host2 (rank 2) -> host1 (rank 0)", "encrypted"]);
    });
}
