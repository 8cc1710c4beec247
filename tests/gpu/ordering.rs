//! The memory ordering of the collective kernels, as their PTX states it. One GPU has one cache, so
//! no run there can show that a fence for other GPUs is missing.

use unisono::cuda::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

const SOURCES: [&str; 5] = [
    include_str!("../../kernels/numbers.cuh"),
    include_str!("../../kernels/copy.cuh"),
    include_str!("../../kernels/meeting.cuh"),
    include_str!("../../kernels/operators.cuh"),
    include_str!("../../kernels/collective.cu"),
];

const RELEASE: &str = "fence.acq_rel.sys";
const RELEASE_ON_GPU: &str = "fence.acq_rel.gpu";
const POST: &str = "st.relaxed.sys.global.v2.u64";
const ACQUIRE: &str = "ld.acquire.sys.global.v2.u64";
const BARRIER: &str = "bar.";

fn compile() -> String {
    let lines = SOURCES.iter().flat_map(|it| it.lines());
    let source =
        Vec::from_iter(lines.filter(|it| !it.starts_with("#include") && *it != "#pragma once"));
    let options = "--std=c++17 --device-as-default-execution-space --device-int128 -arch=compute_90 \
                   -DRANKS=4 -DINPUTS=RANKS -DSLOTS_AT=9999999 -DELEMENT=Bf16 -DOPERATOR=Sum";
    let options = options.split_whitespace().map(Into::into).collect();
    let ptx =
        compile_ptx_with_opts(source.join("\n"), CompileOptions { options, ..Default::default() });
    ptx.unwrap().to_src()
}

/// The kernel's instructions that are among `kinds`, in order, with repeats left out.
fn outline<'a>(ptx: &str, kernel: &str, kinds: &[&'a str]) -> Vec<&'a str> {
    let body = ptx.split(".entry ").find(|it| it.starts_with(kernel)).unwrap();
    let lines = body.lines().take_while(|&line| line != "}");
    let mut found =
        Vec::from_iter(lines.filter_map(|line| kinds.iter().copied().find(|it| line.contains(it))));
    found.dedup();
    found
}

#[test]
#[ignore = "needs NVRTC on the loader's path"]
fn ranks_release_and_acquire_at_system_scope() {
    let ptx = compile();
    let has = |outline: &[&str], part: &[&str]| outline.windows(part.len()).any(|it| it == part);

    // Every post of `staged` releases what the whole block has pushed, and the whole block waits
    // behind the threads that acquire the peers' posts.
    let staged = outline(&ptx, "staged", &[RELEASE, POST, ACQUIRE, BARRIER]);
    assert!(
        has(&staged, &[BARRIER, RELEASE, POST]) && has(&staged, &[ACQUIRE, BARRIER]),
        "{staged:?}"
    );
    assert!(staged.windows(2).all(|it| it[1] != POST || it[0] == RELEASE), "{staged:?}");
    // All ranks of `direct` are on one GPU.
    let direct = outline(&ptx, "direct", &[RELEASE_ON_GPU, POST, ACQUIRE, BARRIER]);
    assert!(has(&direct, &[BARRIER, RELEASE_ON_GPU, POST, ACQUIRE]), "{direct:?}");

    // A packet carries its own flag, so it only needs accesses that are atomic for the whole system.
    let kinds = [POST, "ld.relaxed.sys.global.v2.u64"];
    assert!(has(&outline(&ptx, "packets", &kinds), &kinds));
    // No load may come from a cache that is not coherent, or be atomic for one GPU only.
    for weaker in ["ld.global.nc", "ld.relaxed.gpu", "ld.acquire.gpu", "ld.volatile", "trap;"] {
        assert!(!ptx.contains(weaker), "{weaker}");
    }
}
