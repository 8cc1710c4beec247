//! The part of ucc.h that the crate uses. Fields that it leaves unset are opaque words.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::os::library::function_table;

pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;
/// A request begins with its status.
pub(super) type Request = *mut Status;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

// Each is `UCC_` and this name in the header.
constants! {
    OK: Status = 0;
    INPROGRESS: Status = 1;
    ERR_NO_MESSAGE: Status = -6;
    THREAD_SINGLE: c_uint = 0;
    THREAD_MULTIPLE: c_uint = 2;
    LIB_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
    CONTEXT_PARAM_FIELD_OOB: u64 = 1 << 2;
    TEAM_PARAM_FIELD_OOB: u64 = 1 << 7;
    TEAM_PARAM_FIELD_ID: u64 = 1 << 11;
    MEMORY_TYPE_HOST: c_uint = 0;
    COLL_TYPE_ALLGATHER: c_uint = 1 << 0;
    COLL_TYPE_ALLREDUCE: c_uint = 1 << 2;
    COLL_TYPE_ALLTOALL: c_uint = 1 << 3;
    COLL_TYPE_BCAST: c_uint = 1 << 6;
    COLL_TYPE_REDUCE: c_uint = 1 << 11;
    COLL_TYPE_REDUCE_SCATTER: c_uint = 1 << 12;
    DT_INT8: u64 = 0;
    DT_INT16: u64 = 1 << 3;
    DT_INT32: u64 = 2 << 3;
    DT_INT64: u64 = 3 << 3;
    DT_UINT8: u64 = 5 << 3;
    DT_UINT16: u64 = 6 << 3;
    DT_UINT32: u64 = 7 << 3;
    DT_UINT64: u64 = 8 << 3;
    DT_FLOAT32: u64 = 11 << 3;
    DT_FLOAT64: u64 = 12 << 3;
    OP_SUM: c_uint = 0;
    OP_PROD: c_uint = 1;
    OP_MAX: c_uint = 2;
    OP_MIN: c_uint = 3;
    OP_BAND: c_uint = 7;
    OP_BOR: c_uint = 8;
    OP_BXOR: c_uint = 9;
}

function_table!(Ucc {
    fn ucc_get_version(*mut c_uint, *mut c_uint, *mut c_uint) -> ();
    fn ucc_status_string(Status) -> *const c_char;
    fn ucc_lib_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    fn ucc_lib_config_release(Handle) -> ();
    fn ucc_init_version(c_uint, c_uint, *const LibParams, Handle, *mut Handle) -> Status;
    fn ucc_context_config_read(Handle, *const c_char, *mut Handle) -> Status;
    fn ucc_context_config_modify(Handle, *const c_char, *const c_char, *const c_char) -> Status;
    fn ucc_context_config_release(Handle) -> ();
    fn ucc_context_create(Handle, *const ContextParams, Handle, *mut Handle) -> Status;
    fn ucc_context_progress(Handle) -> Status;
    fn ucc_team_create_post(*mut Handle, u32, *const TeamParams, *mut Handle) -> Status;
    fn ucc_team_create_test(Handle) -> Status;
    fn ucc_team_destroy(Handle) -> Status;
    fn ucc_collective_init(*mut CollArgs, *mut Request, Handle) -> Status;
    fn ucc_collective_post(Request) -> Status;
    fn ucc_collective_finalize(Request) -> Status;
});

#[repr(C)]
pub(crate) struct LibParams {
    pub mask: u64,
    pub thread_mode: c_uint,
    pub rest: [u64; 3],
}

/// An allgather that UCC borrows to set itself up.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Oob {
    pub allgather: unsafe extern "C" fn(Handle, Handle, usize, Handle, *mut Handle) -> Status,
    pub req_test: unsafe extern "C" fn(Handle) -> Status,
    pub req_free: unsafe extern "C" fn(Handle) -> Status,
    pub coll_info: Handle,
    pub n_oob_eps: u32,
    pub oob_ep: u32,
}

#[repr(C)]
pub(crate) struct ContextParams {
    pub mask: u64,
    pub before: u64,
    pub oob: Oob,
    pub rest: [u64; 3],
}

#[repr(C)]
pub(crate) struct TeamParams {
    pub mask: u64,
    pub before: [u64; 8],
    pub oob: Oob,
    pub between: [u64; 11],
    pub id: u64,
}

/// The union in which a buffer is described, as its form for even blocks.
#[repr(C)]
pub(crate) struct Buffer {
    pub buffer: Handle,
    pub count: u64,
    pub datatype: u64,
    pub mem_type: c_uint,
    pub rest: u64,
}

#[repr(C)]
pub(crate) struct CollArgs {
    pub mask: u64,
    pub coll_type: c_uint,
    pub src: Buffer,
    pub dst: Buffer,
    pub op: c_uint,
    pub flags: u64,
    pub root: u64,
    /// UCC copies the whole of its own structure, which has grown from version to version.
    pub rest: [u64; 32],
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::path::PathBuf;

    use super::*;

    macro_rules! layouts {
        ($($ours:ident $theirs:literal $($field:ident)*;)*) => {
            [$(
                format!("sizeof({}) <= {}", $theirs, size_of::<$ours>()),
                $(format!("offsetof({}, {}) == {}", $theirs, stringify!($field), offset_of!($ours, $field)),)*
            )*]
        };
    }

    #[test]
    #[ignore = "needs UCC and its headers"]
    fn the_declarations_agree_with_the_header_of_ucc() {
        let layouts = layouts! {
            LibParams "ucc_lib_params_t" mask thread_mode;
            Oob "ucc_oob_coll_t" allgather req_test req_free coll_info n_oob_eps oob_ep;
            ContextParams "ucc_context_params_t" mask oob;
            TeamParams "ucc_team_params_t" mask oob id;
            Buffer "ucc_coll_buffer_info_t" buffer count datatype mem_type;
            CollArgs "ucc_coll_args_t" mask coll_type src dst op flags root;
        };
        let constants = CONSTANTS.iter().map(|(name, value)| format!("UCC_{name} == {value}"));
        let claims =
            constants.chain(layouts).chain(["offsetof(ucc_coll_req_t, status) == 0".into()]);
        let checks =
            String::from_iter(claims.map(|it| format!("_Static_assert({it}, \"{it}\");\n")));
        let library = PathBuf::from(std::env::var_os("UNISONO_UCC_LIBRARY").unwrap_or_default());
        assert_cmd::Command::new("cc")
            .args(["-fsyntax-only", "-x", "c", "-", "-I"])
            .arg(library.with_file_name("../include"))
            .write_stdin(format!("#include <stddef.h>\n#include <ucc/api/ucc.h>\n{checks}"))
            .assert()
            .success();
    }
}
