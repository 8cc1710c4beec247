//! Embeds kernels/, for NVRTC to compile at run time. With feature `regenerate-bindings`, also
//! rewrites the checked-in UCX bindings.

use std::ffi::CString;
use std::path::Path;
use std::{env, fs, io};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = ["OS", "POINTER_WIDTH"].map(|it| env::var(format!("CARGO_CFG_TARGET_{it}")));
    if target.map(Result::unwrap_or_default) != ["linux", "64"] {
        println!("cargo::error=unisono needs 64-bit Linux");
    }
    embed_kernels().expect("kernels/ is readable, and the build directory writable");
    #[cfg(feature = "regenerate-bindings")]
    regenerate_ucx_bindings();
}

/// Writes a slice of each source's name and text, as C strings.
fn embed_kernels() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut rows = Vec::new();
    for entry in fs::read_dir("kernels")? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            rows.push(format!("(c{name:?}, c{:?})", CString::new(fs::read(path)?)?));
        }
    }
    rows.sort();
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&folder).join("kernels.rs"), format!("&[{}]", rows.join(",\n")))
}

/// Run it against the headers of UCX 1.13, the oldest that the crate supports. Later libraries
/// keep its functions, and only add fields to the ends of its structures.
#[cfg(feature = "regenerate-bindings")]
fn regenerate_ucx_bindings() {
    const FUNCTIONS: &str = "ucp_(get_version|init_version|cleanup|config_(read|modify|release)\
        |context_query\
        |worker_(create|destroy|get_address|release_address|get_efd|arm|progress|flush_nbx)\
        |ep_(create|close_nbx)|request_(cancel|free)\
        |tag_(send_nbx|recv_nbx|probe_nb|msg_recv_nbx))|ucs_status_string";
    const CONSTANTS: &str = "ucp_(feature|params_field|worker_params_field|ep_params_field\
        |context_attr_field|op_attr_t|ep_close_flags_t)";
    bindgen::builder()
        .header_contents("ucx.h", "#include <ucp/api/ucp.h>")
        .allowlist_function(FUNCTIONS)
        .allowlist_type(CONSTANTS)
        .allowlist_var("UCP_API_(MAJOR|MINOR)")
        .opaque_type("sockaddr")
        .dynamic_library_name("Ucp")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .raw_line("#![allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]")
        .generate()
        .expect("the UCX headers and libclang are installed")
        .write_to_file("src/transport/ucx/sys.rs")
        .expect("the checkout is writable");
}
