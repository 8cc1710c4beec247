//! `cargo +nightly fuzz run settings`
//!
//! Each line of the input sets one variable. Its first character chooses which.
#![no_main]

use std::env::{remove_var, set_var};

use unisono::Config;

const OTHERS: &str = "RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE MASTER_ADDR MASTER_PORT \
    TORCHELASTIC_RUN_ID OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMIX_RANK PMI_RANK PMI_SIZE PMI_ID \
    MPI_LOCALNRANKS SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_STEP_NUM_NODES UNISONORUN_ID UNISONO_TYPO";

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A tuning file could be any file of this machine. The target `rules` covers those.
    let config = Config::default();
    let settings = config.variables().map(|it| it.0).filter(|&it| it != "UNISONO_TUNING");
    let names = Vec::from_iter(settings.chain(OTHERS.split_whitespace()));
    // SAFETY: no other thread reads the environment.
    names.iter().for_each(|name| unsafe { remove_var(name) });
    for line in text.lines().filter(|line| !line.contains('\0')) {
        let mut value = line.chars();
        let name = names[value.next().map_or(0, |it| it as usize) % names.len()];
        // SAFETY: as above.
        unsafe { set_var(name, value.as_str()) };
    }
    if let Ok(config) = Config::from_env() {
        config.variables().for_each(drop);
        unisono::fuzzing::launch(&config);
    }
});
